//! Lookups that must not carry anything out.

use std::io::Write;
use std::net::IpAddr;

use hickory_proto::op::{Edns, Message, OpCode};
use hickory_proto::rr::RecordType::{self, A};
use hickory_proto::rr::rdata::TXT;
use hickory_proto::rr::rdata::opt::EdnsOption;
use hickory_proto::rr::{Name, RData, Record};

use crate::support::*;

#[test]
fn an_unlisted_name_is_blocked_for_any_type_server_and_transport() -> Result<()> {
    let lab = lab_with_ipv6()?;
    let (good, _) = (lab.name(GOOD), lab.name(BAD));
    let mut internet = lab.internet().watch()?;
    let sandbox = allowing(&lab, &[GOOD])?;
    let strangers: [IpAddr; 2] = [Lab::SILENT.into(), "2001:db8::53".parse()?];
    let familiar = [GATEWAY.into(), GATEWAY_V6.into(), Lab::RESOLVER.into(), Lab::HOST.into()];
    // A, NS, CNAME, SOA, NULL, PTR, MX, TXT, AAAA, SRV, HTTPS, ANY and a private type.
    let kinds = [1, 2, 5, 6, 10, 12, 15, 16, 28, 33, 65, 255, 65_280].map(RecordType::from);

    for server in familiar.into_iter().chain(strangers) {
        for kind in kinds {
            let query = dns::query(BAD, kind)?;
            dns::assert_blocked(&sandbox.ask_at(server, &query)?);
            dns::assert_blocked(&sandbox.ask_over_tcp(server, &query)?);
        }
        let twin = dns::query(GOOD, A)?;
        assert_eq!(dns::addresses(&sandbox.ask_at(server, &twin)?), [good]);
        assert_eq!(dns::addresses(&sandbox.ask_over_tcp(server, &twin)?), [good]);
    }

    assert_eq!(lab.resolver().names_asked(), [GOOD]);
    assert_eq!(strangers.map(|server| internet.sent_to(server)), [0, 0]);
    lab.journal().wait_for(&json!({"event": "dns", "host": BAD, "verdict": "deny"}))?;
    Ok(())
}

#[test]
fn a_query_pipelined_behind_an_allowed_one_is_judged_on_its_own() -> Result<()> {
    let lab = lab()?;
    let (good, _) = (lab.name(GOOD), lab.name(BAD));
    let sandbox = allowing(&lab, &[GOOD])?;

    let mut pipeline = Vec::new();
    for (id, name) in [(0, GOOD), (1, BAD), (2, GOOD)] {
        let mut query = dns::query(name, A)?;
        query.metadata.id = id;
        pipeline.extend(dns::framed(&query)?);
    }
    let mut stream = sandbox.connect((GATEWAY, 53))?;
    stream.write_all(&pipeline)?;
    let mut replies = (0..3).map(|_| dns::read(&mut stream)).collect::<Result<Vec<_>>>()?;
    replies.sort_by_key(|reply| reply.metadata.id);

    assert_eq!(dns::addresses(&replies[0]), [good]);
    dns::assert_blocked(&replies[1]);
    assert_eq!(dns::addresses(&replies[2]), [good]);
    assert_eq!(lab.resolver().names_asked(), [GOOD]);
    Ok(())
}

#[test]
fn nothing_that_rides_on_an_allowed_query_goes_upstream() -> Result<()> {
    const SECRET: &str = "stowaway";
    let lab = lab()?;
    // Without a cache, each query that is accepted causes one upstream.
    lab.resolver().set_ttl(0);
    let good = lab.name(GOOD);
    let mut internet = lab.internet().watch()?;
    let sandbox = allowing(&lab, &[GOOD])?;

    let text = RData::TXT(TXT::try_new([SECRET.as_bytes()].into_iter())?);
    let record = Record::from_rdata(Name::from_ascii(format!("{SECRET}.test."))?, 60, text);
    let question = dns::query(&format!("{SECRET}.test"), A)?.queries.remove(0);
    let option = |code| {
        let mut edns = Edns::new();
        edns.options_mut().insert(EdnsOption::Unknown(code, SECRET.into()));
        Some(edns)
    };
    let riders: [&dyn Fn(&mut Message); 8] = [
        &|query| query.queries.push(question.clone()),
        &|query| query.answers.push(record.clone()),
        &|query| query.authorities.push(record.clone()),
        &|query| query.additionals.push(record.clone()),
        &|query| query.edns = option(10), // a cookie
        &|query| query.edns = option(12), // padding
        &|query| query.edns = option(65_001),
        &|query| {
            query.metadata.op_code = OpCode::Update;
            query.authorities.push(record.clone());
        },
    ];
    for add_rider in riders {
        let mut query = dns::query(GOOD, A)?;
        add_rider(&mut query);
        sandbox.ask_at(GATEWAY, &query)?;
        sandbox.ask_over_tcp(GATEWAY, &query)?;
    }
    let socket = sandbox.network().udp((GATEWAY, 53))?;
    socket.send(&[dns::query(GOOD, A)?.to_vec()?, SECRET.into()].concat())?;
    dns::receive(&socket)?;
    assert_eq!(sandbox.resolve(GOOD)?, good);

    assert!(internet.saw("good") && !internet.saw(SECRET));
    for query in lab.resolver().queries() {
        let query = Message::from_vec(&query.bytes)?;
        assert_eq!((query.queries.len(), query.all_sections().count()), (1, 0), "{query}");
    }
    Ok(())
}

#[test]
fn the_clients_id_and_spelling_stay_behind() -> Result<()> {
    let lab = lab()?;
    lab.resolver().set_ttl(0);
    let good = lab.name(GOOD);
    let sandbox = allowing(&lab, &[GOOD])?;

    let mut query = dns::query("GoOd.eXaMpLe.TeSt", A)?;
    query.metadata.id = 0xbeef;
    for _ in 0..8 {
        assert_eq!(dns::addresses(&sandbox.ask_at(GATEWAY, &query)?), [good]);
    }

    // One upstream query might match by chance; all of them cannot.
    let sent = query.to_vec()?;
    let name = 12..12 + GOOD.len();
    let upstream = lab.resolver().queries();
    assert!(upstream.iter().any(|query| query.bytes[..2] != sent[..2]));
    assert!(upstream.iter().any(|query| query.bytes[name.clone()] != sent[name.clone()]));
    Ok(())
}
