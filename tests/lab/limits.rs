//! What one sandbox may use, and what its excess costs the others.

use std::io::Write;
use std::net::{IpAddr, Ipv4Addr};
use std::thread;
use std::time::{Duration, Instant};

use hickory_proto::op::ResponseCode;
use hickory_proto::rr::RecordType;
use outgate_lab::Namespace;

use crate::support::live::*;
use crate::support::*;

#[test]
fn connections_are_limited_for_each_sandbox_and_a_closed_one_makes_room() -> Result<()> {
    let lab = lab()?;
    let good = echo(&lab, GOOD)?;
    let daemon = lab.daemon(&[])?;
    let guest = limited(&lab, "connections: 2")?;
    let neighbour = guarded(&lab, "next", 1, &echoes(&[GOOD]))?;
    let (first, _second) = (open(&guest, GOOD)?, open(&guest, GOOD)?);

    assert_refused(&guest, &good)?;
    lab.journal().wait_for(&json!({"sandbox": "box", "reason": "connection-limit"}))?;
    open(&neighbour, GOOD)?;

    drop(first);
    wait_until("room", || show(&daemon, "box").is_ok_and(|it| it["usage"]["connections"] == 1))?;
    open(&guest, GOOD).map(drop)
}

#[test]
fn a_sandbox_that_takes_all_it_can_leaves_descriptors_for_its_neighbour() -> Result<()> {
    let lab = lab()?;
    let good = echo(&lab, GOOD)?;
    let daemon = lab.daemon(&[])?;
    // The next worker inherits it, and has room for about 60 connections.
    let limit = ["--nofile=640", &format!("--pid={}", daemon.process().0)];
    lab.host().command("prlimit").args(limit).read()?;
    crate::survival::kill_child(&daemon, "worker")?;
    let greedy = guarded(&lab, "greedy", 0, &echoes(&[GOOD]))?;
    let neighbour = guarded(&lab, "next", 1, &echoes(&[GOOD]))?;

    let held: Vec<_> = (0..100).map_while(|_| open(&greedy, GOOD).ok()).collect();
    assert!((16..100).contains(&held.len()), "it opened {}", held.len());
    assert_refused(&greedy, &good)?;
    lab.journal().wait_for(&json!({"sandbox": "greedy", "reason": "connection-limit"}))?;
    (0..4).map(|_| open(&neighbour, GOOD)).collect::<Result<Vec<_>>>().map(drop)
}

#[test]
fn connections_past_the_rate_are_refused_until_time_has_passed() -> Result<()> {
    let lab = lab()?;
    let good = echo(&lab, GOOD)?;
    let _daemon = lab.daemon(&[])?;
    let guest = limited(&lab, "connections_per_second: 2")?;
    let (address, start) = (guest.resolve(GOOD)?, Instant::now());

    let opened = (0..60).filter(|_| open_at(&guest, address).is_ok()).count();

    assert!((2..=4 + 2 * start.elapsed().as_secs()).contains(&(opened as u64)), "{opened}");
    assert_eq!(good.visits().len(), opened);
    lab.journal().wait_for(&json!({"event": "connect", "reason": "connection-rate"}))?;
    Ok(wait_until("another connection", || open_at(&guest, address).is_ok())?)
}

#[test]
fn an_upload_stops_at_the_last_byte_of_its_budget() -> Result<()> {
    let lab = lab()?;
    let sink = lab.serve((lab.name(GOOD), ECHO), |mut client| {
        std::io::copy(&mut client, &mut std::io::sink()).map(drop)
    })?;
    let _daemon = lab.daemon(&[])?;
    let guest = limited(&lab, "upload: 10 kB")?;
    let received = || sink.visits().iter().map(|visit| visit.received.len()).sum::<usize>();
    let address = (guest.resolve(GOOD)?, ECHO);

    let mut streams = Vec::new();
    for (bytes, total) in [(6000, 6000), (4000, 10_000)] {
        let mut stream = guest.connect(address)?;
        stream.write_all(&vec![0; bytes])?;
        wait_until("the upload", || received() == total)?;
        streams.push(stream);
    }

    assert_reset(&streams[0], &sink);
    assert_refused(&guest, &sink)?;
    for event in ["close", "connect"] {
        lab.journal().wait_for(&json!({"event": event, "reason": "upload-limit"}))?;
    }
    assert_eq!(received(), 10_000);
    Ok(())
}

#[test]
fn a_download_over_http_is_cut_at_its_budget() -> Result<()> {
    let lab = lab()?;
    let site = lab.web(lab.name(GOOD), |_| Response::new(200, payload(60_000)))?;
    let daemon = lab.daemon(&[])?;
    let guest = guarded(&lab, "box", 0, &format!("allow: [{GOOD}]\nlimits: {{download: 100 kB}}"))?;
    let address = guest.resolve(GOOD)?;

    assert_eq!(guest.http(GOOD, address)?.body, payload(60_000));
    assert!(guest.offer((address, 80), get(GOOD, "/"))?.len() <= 40_000);

    lab.journal().wait_for(&json!({"event": "close", "reason": "download-limit"}))?;
    assert!(show(&daemon, "box")?["usage"]["bytes_in"].as_u64().context("no usage")? <= 100_000);
    assert_eq!(site.requests().len(), 2);
    Ok(())
}

#[test]
fn bandwidth_is_shared_by_a_sandboxs_streams_and_loses_nothing() -> Result<()> {
    let lab = lab()?;
    echo(&lab, GOOD)?;
    let _daemon = lab.daemon(&[])?;
    let guest = limited(&lab, "bandwidth: 100 kB/s")?;
    let (streams, start) = ([open(&guest, GOOD)?, open(&guest, GOOD)?], Instant::now());

    thread::scope(|scope| {
        let echoes =
            streams.each_ref().map(|it| scope.spawn(move || assert_echoes(it, payload(50_000))));
        echoes.into_iter().try_for_each(|echo| echo.join().expect("an echo differs"))
    })?;

    // 200 kB crossed. A slow machine only makes this truer.
    assert!(start.elapsed() > Duration::from_millis(1500), "{:?}", start.elapsed());
    Ok(())
}

#[test]
fn names_under_a_wildcard_count_whether_or_not_they_resolve() -> Result<()> {
    let lab = lab()?;
    let [first, absent, third] = ["a.wild.test", "absent.wild.test", "c.wild.test"];
    let (_first, _good, beyond) = (lab.site(first)?, lab.site(GOOD)?, lab.site(third)?);
    let _daemon = lab.daemon(&[])?;
    let policy = format!("allow: ['*.wild.test', {GOOD}]\nlimits: {{wildcard_names: 2}}");
    let guest = guarded(&lab, "box", 0, &policy)?;

    guest.assert_reaches(&lab, first)?;
    dns::assert_empty(&guest.ask(absent, RecordType::A)?, ResponseCode::NXDomain);
    guest.assert_unresolved(third)?;
    guest.assert_tls_denied(&lab, third, beyond.address());

    for event in ["dns", "connect"] {
        lab.journal().wait_for(&json!({"event": event, "host": third, "reason": "name-limit"}))?;
    }
    guest.assert_reaches(&lab, first)?;
    guest.assert_reaches(&lab, GOOD)?;
    assert_eq!(lab.resolver().names_asked(), [first, absent, GOOD]);
    assert!(beyond.visits().is_empty());
    Ok(())
}

#[test]
fn a_sandbox_past_max_sandboxes_is_refused_and_closed_until_there_is_room() -> Result<()> {
    let lab = lab()?;
    let good = echo(&lab, GOOD)?;
    let daemon = lab.daemon(&["--max-sandboxes=1"])?;
    let _first = guarded(&lab, "box", 0, "allow: []")?;
    let second = lab.guest("next", 1)?;
    let request = json!({"interface": "next", "policy": [{"allow": RAW}]}).to_string();

    let refusal = daemon.call("PUT", "/v1/sandboxes/next", &request)?;
    assert_eq!(refusal.status(), 503);
    assert_contains(&refusal.text(), "max_sandboxes");
    assert_fails(knock(&second, good.address()), "timed out");
    assert!(good.visits().is_empty());

    outgate(&lab, &["detach", "box"])?;
    assert_eq!(daemon.call("PUT", "/v1/sandboxes/next", &request)?.status(), 200);
    open(&second, GOOD).map(drop)
}

#[test]
fn a_flood_of_denials_is_folded_into_counts_that_add_up() -> Result<()> {
    const PACKETS: u64 = 5000;
    const QUERIES: u64 = 1500;
    let lab = lab()?;
    let (_good, bad) = (echo(&lab, GOOD)?, lab.name(BAD));
    let daemon = lab.daemon(&[])?;
    let guest = guarded(&lab, "box", 0, &echoes(&[GOOD]))?;
    let neighbour = guarded(&lab, "next", 1, &echoes(&[GOOD]))?;

    let socket = guest.enter(|| std::net::UdpSocket::bind("0.0.0.0:0"))??;
    let resolver = guest.udp((GATEWAY, 53))?;
    let start = Instant::now();
    beside(&neighbour, || {
        (0..PACKETS).try_for_each(|_| socket.send_to(b"flood", (bad, 9)).map(drop))?;
        (0..QUERIES).try_for_each(|n| {
            resolver.send(&dns::query(&format!("n{n}.{BAD}"), RecordType::A)?.to_vec()?)?;
            dns::receive(&resolver).map(drop)
        })
    })?;
    let seconds = start.elapsed().as_secs() + 2;

    for (reason, sent) in [("udp", PACKETS), ("no-rule", QUERIES)] {
        let pattern = json!({"sandbox": "box", "reason": reason});
        wait_until("every denial counted", || lab.journal().count(&pattern) == sent)?;
        let records = lab.journal().find(&pattern).len() as u64;
        assert!(records <= 256 + 40 * seconds, "{records} records for {reason}");
    }
    assert_eq!(metric(&daemon, r#"outgate_kernel_drops_total{reason="udp"}"#)?, PACKETS);
    Ok(())
}

#[test]
fn a_flood_of_queries_is_shed_in_the_kernel() -> Result<()> {
    let lab = lab()?;
    echo(&lab, GOOD)?;
    let _daemon = lab.daemon(&[])?;
    let guest = guarded(&lab, "box", 0, &echoes(&[GOOD]))?;
    let neighbour = guarded(&lab, "next", 1, &echoes(&[GOOD]))?;
    let (socket, query) = (guest.udp((GATEWAY, 53))?, dns::query(BAD, RecordType::A)?.to_vec()?);

    beside(&neighbour, || Ok((0..20_000).try_for_each(|_| socket.send(&query).map(drop))?))?;

    lab.journal().wait_for(&json!({"event": "gap", "sandbox": "box", "reason": "query-limit"}))?;
    assert_eq!(lab.journal().count(&json!({"sandbox": "next", "verdict": "deny"})), 0);
    Ok(())
}

#[test]
fn half_open_handshakes_are_shed_in_the_kernel_and_never_reach_the_origin() -> Result<()> {
    let lab = lab()?;
    let (_good, other) = (echo(&lab, GOOD)?, echo(&lab, OTHER)?);
    let daemon = lab.daemon(&[])?;
    let policy = format!("{}limits: {{connections_per_second: 500}}", echoes(&[OTHER]));
    let guest = guarded(&lab, "box", 0, &policy)?;
    let neighbour = guarded(&lab, "next", 1, &echoes(&[GOOD]))?;
    let IpAddr::V4(target) = guest.resolve(OTHER)? else { panic!("an A record is IPv4") };
    let injector = guest.injector("eth0")?;

    beside(&neighbour, || {
        let send = |port| injector.send([2, 0, 0, 0, 0, 1], 0x0800, &syn(port, target));
        Ok((10_000..30_000).try_for_each(send)?)
    })?;

    lab.journal()
        .wait_for(&json!({"event": "gap", "sandbox": "box", "reason": "connection-rate"}))?;
    assert_eq!(show(&daemon, "box")?["usage"]["connections"], 0);
    assert!(other.visits().is_empty());
    Ok(wait_until("the sandbox recover", || open(&guest, OTHER).is_ok())?)
}

/// The sandbox `box`, which may reach the echo server of [`GOOD`] within this limit.
fn limited(lab: &Lab, limit: &str) -> Result<Namespace> {
    guarded(lab, "box", 0, &format!("{}limits: {{{limit}}}", echoes(&[GOOD])))
}

/// Runs `flood`, and has `neighbour` resolve and connect while it lasts and straight after.
fn beside(neighbour: &Namespace, flood: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    thread::scope(|scope| {
        let flood = scope.spawn(flood);
        for _ in (0..200).take_while(|_| !flood.is_finished()) {
            open(neighbour, GOOD)?;
        }
        flood.join().expect("the flood panicked")?;
        open(neighbour, GOOD).map(drop)
    })
}

/// A SYN from an address that the guest does not have, so that nothing answers the SYN-ACK.
fn syn(port: u16, to: Ipv4Addr) -> Vec<u8> {
    let checksum = |bytes: &[u8]| {
        let words = bytes.as_chunks().0.iter().map(|&word| u16::from_be_bytes(word));
        let sum = words.fold(0_u16, |sum, word| {
            let (sum, carry) = sum.overflowing_add(word);
            sum + u16::from(carry)
        });
        (!sum).to_be_bytes()
    };
    let addresses = [[10, 200, 0, 99], to.octets()].concat();
    let mut ip = [&[0x45, 0, 0, 40, 0, 0, 0, 0, 64, 6, 0, 0], &addresses[..]].concat();
    let mut tcp = [port, ECHO, 0, 1, 0, 0, 0x5002, 1024, 0, 0].map(u16::to_be_bytes).concat();
    let sums = [checksum(&ip), checksum(&[&addresses[..], &[0, 6, 0, 20], &tcp].concat())];
    ip[10..12].copy_from_slice(&sums[0]);
    tcp[16..18].copy_from_slice(&sums[1]);
    [ip, tcp].concat()
}
