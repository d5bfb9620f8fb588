//! What waits, what goes upstream meanwhile, and what is never asked about.

use std::io::BufReader;
use std::net::Shutdown;
use std::thread;

use hickory_proto::rr::RecordType;
use outgate_lab::Connection;

use super::*;
use crate::support::guests::name_policy;

#[test]
fn approval_lets_the_very_connections_through_and_nothing_leaves_before() -> Result<()> {
    let rig = Rig::new(ASK)?;
    let (origin, journal) = (echo(&rig.lab, GOOD)?, rig.lab.journal());
    let streams = [rig.knock(GOOD)?, rig.knock(GOOD)?, rig.knock(GOOD)?];
    for kind in [RecordType::AAAA, RecordType::TXT, RecordType::HTTPS] {
        assert_eq!(dns::data(&rig.guest.ask(GOOD, kind)?), []);
    }
    let asked = question(&rig.lab)?;
    let shown = ["sandbox", "host", "port", "rule", "entry", "status"].map(|key| &asked[key]);
    assert_eq!(json!(shown), json!(["box", GOOD, ECHO, RAW, "*.example.test:7000", "pending"]));
    rig.assert_silence(&origin);

    let id = rig.answer("approve")?;
    streams.iter().try_for_each(assert_released)?;
    open(&rig.guest, GOOD)?;
    let allowed =
        json!({"event": "connect", "verdict": "allow", "grant": id, "address": origin.address()});
    wait_until("four connections name the grant", || journal.count(&allowed) == 4)?;
    assert_eq!(journal.count(&json!({"action": "ask"})), 1);
    assert_eq!(journal.count(&json!({"verdict": "deny"})), 0);

    // It opened one name, and ends as any grant does.
    let _other = rig.knock(OTHER)?;
    assert_eq!(question(&rig.lab)?["host"], OTHER);
    outgate(&rig.lab, &["revoke", "box", RAW])?;
    assert_reset(&streams[0], &origin);
    let _again = rig.knock(GOOD)?;
    assert_ne!(questions(&rig.lab, 2)?[1]["id"], json!(id));
    Ok(())
}

#[test]
fn tls_and_plain_http_wait_too() -> Result<()> {
    let rig = Rig::new(&format!("ask: [{GOOD}]"))?;
    let (origin, address) = (rig.lab.site(GOOD)?, rig.guest.resolve(GOOD)?);
    // A browser's spare connection is no question.
    let _spare = rig.guest.connect((address, 443))?;
    thread::scope(|scope| {
        let page = scope.spawn(|| rig.guest.https(&rig.lab, GOOD, address));
        assert_eq!(question(&rig.lab)?["rule"], format!("{GOOD}:443"));
        rig.assert_silence(&origin);
        rig.answer("approve")?;
        assert_eq!(page.join().expect("the client panicked")?, greeting(GOOD));

        let page = scope.spawn(|| rig.guest.http(GOOD, origin.address()));
        let asked = question(&rig.lab)?;
        assert_eq!(json!([asked["rule"], asked["method"]]), json!([format!("{GOOD}:80"), "GET"]));
        assert_eq!(origin.visits().len(), 1);
        rig.answer("approve")?;
        assert_eq!(page.join().expect("the client panicked")?.text(), greeting(GOOD));
        Ok(())
    })
}

#[test]
fn an_address_a_datagram_and_a_neighbour_wait_too() -> Result<()> {
    let rig = Rig::new("allow: []")?;
    let origin = echo(&rig.lab, OTHER)?;
    rig.lab.echo_udp((rig.lab.name(GOOD), 123))?;
    let policy =
        format!("ask: ['{}/32:7000', 'udp://{GOOD}:123', 'peer:db:7000']", origin.address());
    name_policy(&rig.lab, "wide", &policy)?;
    let db = rig.lab.guest("db", 1)?;
    for (name, policy) in [("box", "--policy=wide"), ("db", "--deny=*")] {
        outgate(
            &rig.lab,
            &["attach", "--name", name, "--interface", name, "--network=task", policy],
        )?;
    }
    let server = rig.lab.serve_in(&db, ([10, 200, 1, 2], ECHO), Connection::echo)?;

    let mut by_address = rig.guest.connect((origin.address(), ECHO))?;
    by_address.write_all(EARLY.as_bytes())?;
    let (socket, neighbour) = (rig.guest.udp((rig.guest.resolve(GOOD)?, 123))?, rig.knock("db")?);
    socket.send(b"what time")?;
    let asked = questions(&rig.lab, 3)?;
    rig.assert_silence(&origin);
    assert_eq!(server.visits().len(), 0);

    asked.iter().try_for_each(|it| outgate(&rig.lab, &["approve", &id(it)]).map(drop))?;
    assert_released(&by_address)?;
    assert_released(&neighbour)?;
    assert_eq!(socket.recv(&mut [0; 64])?, b"what time".len());
    Ok(())
}

#[test]
fn after_the_hold_the_question_stays_and_its_answer_serves_the_retry() -> Result<()> {
    let rig = Rig::with_config(&format!("ask: [{GOOD}]"), "approvals: {hold: 50ms}")?;
    let (origin, address) = (rig.lab.site(GOOD)?, rig.guest.resolve(GOOD)?);
    let refusal = rig.guest.http(GOOD, address)?;
    let id = id(&question(&rig.lab)?);
    assert_eq!(refusal.status(), 403);
    assert_contains(
        &refusal.text(),
        &format!("has not answered yet; try again after outgate approve {id}"),
    );
    assert_eq!(rig.guest.http(GOOD, address)?.status(), 403);
    rig.lab
        .journal()
        .wait_for(&json!({"verdict": "deny", "reason": "unanswered", "question": id}))?;
    assert_eq!((pending(&rig.lab)?.len(), &show(&rig.daemon, "box")?["grants"]), (1, &json!([])));
    rig.assert_silence(&origin);

    rig.answer("approve")?;
    assert_eq!(rig.guest.http(GOOD, address)?.text(), greeting(GOOD));
    Ok(())
}

#[test]
fn nothing_is_sent_for_a_client_that_has_left() -> Result<()> {
    const UPLOAD: usize = 1 << 20;
    let rig = Rig::new(&format!("ask: [{GOOD}]"))?;
    let (origin, address) = (rig.lab.site(GOOD)?, rig.guest.resolve(GOOD)?);
    let mut stream = rig.guest.connect((address, 80))?;
    stream.write_all(get(GOOD, "/abandoned").as_bytes())?;
    question(&rig.lab)?;
    stream.shutdown(Shutdown::Write)?;
    assert_eq!(Response::read(&mut BufReader::new(stream))?.status(), 403);

    // This client's close is behind more of a body than the gateway takes in.
    let mut upload = rig.guest.connect((address, 80))?;
    nix::sys::socket::setsockopt(&upload, nix::sys::socket::sockopt::SndBufForce, &(4 << 20))?;
    let head =
        format!("POST /abandoned HTTP/1.1\r\nHost: {GOOD}\r\nContent-Length: {UPLOAD}\r\n\r\n");
    upload.write_all(&[head.into_bytes(), payload(UPLOAD)].concat())?;
    upload.shutdown(Shutdown::Write)?;

    rig.answer("approve")?;
    read_rest(&mut upload)?;
    assert_eq!(rig.guest.http(GOOD, address)?.status(), 200);
    assert_eq!(Vec::from_iter(origin.requests().iter().map(|it| it.target())), ["/"]);
    Ok(())
}

#[test]
fn only_ask_asks_and_no_approval_exceeds_the_guard() -> Result<()> {
    const PRIVATE: &str = "private.example.test";
    let rig = Rig::new(&format!("ask: ['*:7000', '0.0.0.0/0:7000']\ndeny: [{BAD}]"))?;
    write_policy(&rig.lab, rig.lab.path("ceiling.yaml"), echoes(&[GOOD, BAD, PRIVATE]))?;
    write_config(&rig.lab, "approvals: {hold: 10m}\nceiling: ceiling.yaml")?;
    outgate(&rig.lab, &["reload"])?;
    let (bad, other) = (echo(&rig.lab, BAD)?, echo(&rig.lab, OTHER)?);
    let canary = rig.lab.serve(([10, 9, 8, 7], ECHO), Connection::echo)?;
    rig.lab.resolver().set(PRIVATE, [canary.address()]);

    [BAD, OTHER].iter().try_for_each(|name| rig.guest.assert_unresolved(name))?;
    [&bad, &other, &canary].iter().try_for_each(|origin| assert_refused(&rig.guest, origin))?;
    assert_eq!(pending(&rig.lab)?.len(), 0);

    let stream = rig.knock(PRIVATE)?;
    rig.answer("approve")?;
    assert_dropped(&stream)?;
    rig.lab.journal().wait_for(&json!({"host": PRIVATE, "reason": "private-address"}))?;
    assert_eq!(canary.visits().len(), 0);
    assert!(rig.lab.journal().lines().iter().all(|it| !it.contains("private: [\\\"192.88")));

    write_policy(&rig.lab, rig.lab.path("ceiling.yaml"), ASK)?;
    assert_fails(outgate(&rig.lab, &["reload"]), "a ceiling cannot have `ask`");
    Ok(())
}

#[test]
fn a_sandbox_has_a_limit_on_questions_that_is_its_own() -> Result<()> {
    let rig = Rig::new(ASK)?;
    let next = guarded(&rig.lab, "next", 1, ASK)?;
    let _held =
        (0..32).map(|n| rig.knock(&format!("n{n}.example.test"))).collect::<Result<Vec<_>>>()?;
    questions(&rig.lab, 32)?;
    rig.assert_turned_away(GOOD)?;
    rig.lab.journal().wait_for(&json!({"host": GOOD, "reason": "question-limit"}))?;

    let _theirs = next.connect((next.resolve(GOOD)?, ECHO))?;
    assert_eq!(questions(&rig.lab, 33)?[32]["sandbox"], "next");
    Ok(())
}

#[test]
fn the_stand_in_address_that_is_used_again_is_the_oldest() -> Result<()> {
    let rig = Rig::new(ASK)?;
    let resolve = |n: usize| rig.guest.resolve(&format!("n{n}.example.test"));
    let given = (0..200).map(resolve).collect::<Result<Vec<_>>>()?;
    assert_eq!(given[190..], given[..10]);
    assert_eq!(resolve(10)?, given[10]);
    assert_eq!(resolve(200)?, given[11]);
    Ok(())
}
