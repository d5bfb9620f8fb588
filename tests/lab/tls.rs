//! TLS, judged by the name in the hello and relayed untouched.

use std::io::{BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use outgate_lab::Connection;
use rustls::crypto::ring::DEFAULT_KX_GROUPS;
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConnection, HandshakeKind, StreamOwned};

use crate::support::hello::{self, assert_access_denied};
use crate::support::*;

#[test]
fn a_large_hello_is_judged_whole_however_it_is_cut() -> Result<()> {
    let lab = lab()?;
    let origin = lab.serve((lab.name(GOOD), 443), Connection::echo)?;
    let sandbox = allowing(&lab, &[GOOD])?;
    let target = (sandbox.resolve(GOOD)?, 443);

    let mut sent = Vec::new();
    for size in [2_000, 7_000, 16_000] {
        for segments in cut_hellos(GOOD, size) {
            let mut stream = send_apart(sandbox.connect(target)?, &segments)?;
            let whole = segments.concat();
            stream.read_exact(&mut vec![0; whole.len()]).context("the hello was not echoed")?;
            sent.push(whole);
        }
        for segments in cut_hellos(BAD, size) {
            let mut stream = send_apart(sandbox.connect(target)?, &segments)?;
            assert_access_denied(&read_rest(&mut stream)?);
        }
    }

    let received: Vec<_> = origin.visits().into_iter().map(|visit| visit.received).collect();
    assert!(received == sent, "the origin got other bytes, or other connections");
    Ok(())
}

#[test]
fn grease_ech_is_judged_by_the_outer_name_and_noted() -> Result<()> {
    let lab = lab()?;
    let origin = lab.serve((lab.name(GOOD), 443), Connection::echo)?;
    let sandbox = allowing(&lab, &[GOOD])?;
    let target = (sandbox.resolve(GOOD)?, 443);
    let with_ech = |name: &str| {
        hello::record(&hello::message(&[
            hello::grease_ech(),
            hello::server_names(&[name.as_bytes()]),
        ]))
    };

    assert_access_denied(&sandbox.offer(target, with_ech(BAD))?);
    assert_echoes(&sandbox.connect(target)?, with_ech(GOOD))?;

    assert_eq!(origin.visits().len(), 1);
    lab.journal().wait_for(&json!({"event": "connect", "verdict": "allow", "ech": true}))?;
    Ok(())
}

#[test]
fn both_versions_connect_and_resume() -> Result<()> {
    let lab = lab()?;
    lab.site(GOOD)?;
    let sandbox = allowing(&lab, &[GOOD])?;
    let address = sandbox.resolve(GOOD)?;

    for version in [&TLS12, &TLS13] {
        let config = Arc::new(lab.authority().client(&[version])?);
        for kind in [HandshakeKind::Full, HandshakeKind::Resumed] {
            let (page, stream) = sandbox.fetch(config.clone(), GOOD, address)?;
            assert_eq!(page, greeting(GOOD));
            assert_eq!(stream.conn.protocol_version(), Some(version.version));
            assert_eq!(stream.conn.handshake_kind(), Some(kind));
        }
    }
    Ok(())
}

#[test]
fn a_hello_retry_request_completes() -> Result<()> {
    let lab = lab()?;
    // The client's first hello has a share for its first group only.
    let picky = lab.authority().server(&DEFAULT_KX_GROUPS[1..])?;
    lab.serve((lab.name(GOOD), 443), move |client| {
        client.tls(picky.clone())?.answer(|_| Response::new(200, "second try"))
    })?;
    let sandbox = allowing(&lab, &[GOOD])?;

    let config = lab.authority().client(&[&TLS13])?.into();
    let (page, stream) = sandbox.fetch(config, GOOD, sandbox.resolve(GOOD)?)?;
    assert_eq!(page, "second try");
    assert_eq!(stream.conn.handshake_kind(), Some(HandshakeKind::FullWithHelloRetryRequest));
    Ok(())
}

#[test]
fn an_unlisted_sni_gets_an_alert_and_causes_no_lookup_or_dial() -> Result<()> {
    let lab = lab()?;
    let (good, bad) = (lab.site(GOOD)?, lab.site(BAD)?);
    let mut internet = lab.internet().watch()?;
    let sandbox = allowing(&lab, &[GOOD])?;

    for address in [bad.address(), sandbox.resolve(GOOD)?] {
        assert_access_denied(&sandbox.offer((address, 443), hello::naming(BAD))?);
    }
    sandbox.assert_reaches(&lab, GOOD)?;

    assert_eq!(lab.resolver().names_asked(), [GOOD]);
    assert_eq!(good.visits().len(), 1);
    assert_eq!(internet.sent_to(bad.address()), 0);
    lab.journal().wait_for(&json!({
        "event": "connect", "protocol": "tls", "host": BAD, "verdict": "deny", "reason": "no-rule",
    }))?;
    Ok(())
}

#[test]
fn an_allowed_sni_sent_elsewhere_reaches_the_names_owner() -> Result<()> {
    let lab = lab()?;
    let (good, bad) = (lab.site(GOOD)?, lab.site(BAD)?);
    let (other, private) = (lab.site("other.test")?, lab.site_at("private.test", [10, 77, 0, 7])?);
    let mut internet = lab.internet().watch()?;
    let sandbox = allowing(&lab, &[GOOD, "other.test"])?;

    // An address that is pinned, but to another name, is no better than an unknown one.
    assert_eq!(sandbox.resolve("other.test")?, other.address());
    for decoy in [&bad, &other, &private] {
        assert_eq!(sandbox.https(&lab, GOOD, decoy.address())?, greeting(GOOD));
        assert_eq!(internet.sent_to(decoy.address()), 0);
    }
    lab.journal().wait_for(&json!({
        "event": "connect", "address": good.address(), "original_address": bad.address(),
    }))?;
    Ok(())
}

#[test]
fn a_hello_without_exactly_one_name_is_denied_and_logged() -> Result<()> {
    let lab = lab()?;
    let origin = lab.site(GOOD)?;
    let sandbox = allowing(&lab, &[GOOD])?;
    let target = (sandbox.resolve(GOOD)?, 443);
    let (good, bad) = (GOOD.as_bytes(), BAD.as_bytes());
    let names = hello::server_names;
    let with = |extensions: &[Vec<u8>]| hello::record(&hello::message(extensions));

    let openings = [
        ("no name", with(&[])),
        ("an empty list", with(&[names(&[])])),
        ("two names in a list", with(&[names(&[good, bad])])),
        ("two lists", with(&[names(&[good]), names(&[bad])])),
        ("two lists, the allowed one last", with(&[names(&[bad]), names(&[good])])),
        ("another handshake message", hello::record(&[2, 0, 0, 1, 0])),
        ("SSH", b"SSH-2.0-OpenSSH_9.2\r\n".to_vec()),
        ("plain HTTP", get(GOOD, "/").into_bytes()),
    ];
    for (what, opening) in &openings {
        sandbox.offer(target, opening).context(*what)?;
        assert!(origin.visits().is_empty(), "{what} got through");
    }

    let (journal, denial) = (lab.journal(), json!({"verdict": "deny", "port": 443}));
    wait_until("every denial recorded", || journal.count(&denial) == openings.len() as u64)?;
    journal.wait_for(&json!({"verdict": "deny", "reason": "missing-name"}))?;
    sandbox.assert_reaches(&lab, GOOD)?;
    assert_eq!(origin.visits().len(), 1);
    Ok(())
}

/// Only a silent connection to an allowed host outlasts it.
#[test]
fn a_silent_unfinished_or_dripping_hello_meets_the_deadline() -> Result<()> {
    let lab = lab()?;
    let origin = lab.site(GOOD)?;
    let mut sandbox = allowing(&lab, &[GOOD, "tls://other.test:2222"])?;
    let target = (sandbox.resolve(GOOD)?, 443);
    let opening =
        hello::message(&[hello::server_names(&[GOOD.as_bytes()]), hello::key_share(2_000)]);
    let opening = hello::record(&opening);

    let mut silent = sandbox.connect((lab.name(BAD), 443))?;
    // As a browser does: some are used after the deadline, some closed, and one is left open.
    let [secure, closed, _open] = [(); 3].map(|()| sandbox.connect(target));
    let (secure, mut plain) = (secure?, sandbox.connect((target.0, 80))?);
    drop(closed?);
    // Another host's rule makes the gateway wait for a hello on this port.
    let mut awaiting_a_banner = sandbox.connect((target.0, 2222))?;
    let mut unfinished = sandbox.connect(target)?;
    unfinished.write_all(&opening[..opening.len() - 1])?;
    // A deadline that each byte renewed would let this run for a minute.
    let mut dripping = sandbox.connect(target)?;
    let cut_short = opening.iter().take(300).any(|byte| {
        thread::sleep(Duration::from_millis(200));
        dripping.write_all(&[*byte]).is_err()
    });
    assert!(cut_short);
    read_rest(&mut silent)?;
    read_rest(&mut unfinished)?;

    let timeout = json!({"event": "connect", "verdict": "deny", "reason": "timeout"});
    wait_until("two timeouts recorded", || lab.journal().count(&timeout) == 2)?;
    assert_eq!(read_rest(&mut awaiting_a_banner)?, b"");
    assert_eq!(origin.visits().len(), 0);

    let session = ClientConnection::new(
        lab.authority().client(rustls::ALL_VERSIONS)?.into(),
        GOOD.try_into()?,
    )?;
    let mut secure = StreamOwned::new(session, secure);
    secure.write_all(get(GOOD, "/").as_bytes())?;
    plain.write_all(get(GOOD, "/").as_bytes())?;
    assert_eq!(Response::read(&mut BufReader::new(secure))?.text(), greeting(GOOD));
    assert_eq!(Response::read(&mut BufReader::new(plain))?.text(), greeting(GOOD));

    sandbox.finish()?;
    let unused = json!({"event": "connect", "verdict": null, "reason": "unused", "host": GOOD});
    assert_eq!(lab.journal().count(&unused), 2);
    assert_eq!(lab.journal().count(&json!({"verdict": "deny"})), 4);
    let stderr = sandbox.stderr();
    assert_contains(&stderr, &format!("--allow {GOOD}:2222"));
    assert!(!stderr.contains("tcp://"), "{stderr}");
    Ok(())
}

/// One hello with its name last, as lists of segments: cut in each header and inside the name,
/// between segments, between records and between both, and minced into tiny records.
fn cut_hellos(name: &str, size: usize) -> Vec<Vec<Vec<u8>>> {
    let message =
        hello::message(&[hello::key_share(size), hello::server_names(&[name.as_bytes()])]);
    let (whole, end) = (hello::record(&message), message.len());
    let mut hellos = Vec::new();
    for at in [1, 3, 5, 8, 44, end / 2, end - name.len() - 1, end - 4, end - 1] {
        let records = vec![hello::record(&message[..at]), hello::record(&message[at..])];
        hellos.push(vec![whole[..at].to_vec(), whole[at..].to_vec()]);
        hellos.push(vec![records.concat()]);
        hellos.push(records);
    }
    let minced: Vec<u8> = message.chunks(size / 2_000).flat_map(hello::record).collect();
    hellos.push(minced.chunks(1_399).map(<[u8]>::to_vec).collect());
    hellos
}

fn send_apart(mut stream: TcpStream, segments: &[Vec<u8>]) -> Result<TcpStream> {
    for segment in segments {
        // Lets the proxy read each piece alone. The verdict must be the same if it does not.
        thread::sleep(Duration::from_millis(2));
        stream.write_all(segment)?;
    }
    Ok(stream)
}
