//! Lookups that must work, and the addresses that they pin.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv6Addr};
use std::thread;
use std::time::Duration;

use hickory_proto::op::{Message, ResponseCode};
use hickory_proto::rr::RecordType::{A, AAAA, HTTPS, SVCB};
use outgate_lab::{Connection, Fault};

use crate::support::*;

#[test]
fn an_address_works_after_its_ttl_and_after_the_name_has_moved() -> Result<()> {
    let lab = lab()?;
    lab.resolver().set_ttl(0);
    let old = lab.site(GOOD)?;
    lab.serve((old.address(), 7000), Connection::echo)?;
    let sandbox = allowing(&lab, &[GOOD, RAW])?;
    assert_eq!(sandbox.resolve(GOOD)?, old.address());

    let new = lab.site(GOOD)?;
    wait_until("the move", || sandbox.resolve(GOOD).is_ok_and(|now| now == new.address()))?;

    assert_echoes(&sandbox.connect((old.address(), 7000))?, "still here")?;
    assert_eq!(sandbox.https(&lab, GOOD, old.address())?, greeting(GOOD));
    assert_eq!((old.visits().len(), new.visits().len()), (1, 0));
    Ok(())
}

#[test]
fn a_stream_survives_a_name_rotating_through_a_thousand_addresses() -> Result<()> {
    let lab = lab_with_ipv6()?;
    lab.resolver().set_ttl(0);
    lab.resolver().rotate(GOOD, (0..1_000).map(pool));
    let first = lab.serve((pool(0), 7000), Connection::echo)?;
    let last = lab.serve((pool(999), 7000), Connection::echo)?;
    let sandbox = allowing(&lab, &[RAW])?;

    let mut seen: HashSet<_> = dns::addresses(&sandbox.ask(GOOD, AAAA)?).into_iter().collect();
    let stream = sandbox.connect((first.address(), 7000))?;
    assert_echoes(&stream, "before")?;
    for _ in 1..1_000 {
        seen.extend(dns::addresses(&sandbox.ask(GOOD, AAAA)?));
        // Stays under the sandbox's query limit.
        thread::sleep(Duration::from_millis(1));
    }

    assert_eq!(seen.len(), 1_000);
    assert_echoes(&stream, "after")?;
    assert_echoes(&sandbox.connect((first.address(), 7000))?, "the oldest address")?;
    assert_echoes(&sandbox.connect((last.address(), 7000))?, "the newest address")
}

/// Memory is bounded because a sandbox has at most 4,096 pins.
#[test]
fn the_oldest_pins_are_forgotten_but_their_streams_are_not() -> Result<()> {
    let lab = lab_with_ipv6()?;
    lab.resolver().set_ttl(0);
    let oldest = lab.serve((lab.name(GOOD), 7000), Connection::echo)?;
    let newest = lab.serve((pool(9_999), 7000), Connection::echo)?;
    let sandbox = allowing(&lab, &[RAW])?;
    let stream = sandbox.connect((sandbox.resolve(GOOD)?, 7000))?;
    assert_echoes(&stream, "before")?;

    for first in (0..10_000).step_by(50) {
        lab.resolver().set(GOOD, (first..first + 50).map(pool));
        let reply = sandbox.ask_over_tcp(GATEWAY, &dns::query(GOOD, AAAA)?)?;
        assert!(dns::addresses(&reply).contains(&pool(first)));
    }

    sandbox.assert_cut((oldest.address(), 7000))?;
    assert_echoes(&sandbox.connect((newest.address(), 7000))?, "the newest address")?;
    assert_echoes(&stream, "after")
}

#[test]
fn an_alias_resolves_in_one_answer_without_allowing_its_targets() -> Result<()> {
    let lab = lab()?;
    let edge = lab.site("edge.cdn.test")?;
    lab.resolver().alias(GOOD, "front.cdn.test");
    lab.resolver().alias("front.cdn.test", "edge.cdn.test");
    let sandbox = allowing(&lab, &[GOOD])?;

    assert_eq!(dns::addresses(&sandbox.ask(GOOD, A)?), [edge.address()]);
    assert_eq!(sandbox.https(&lab, GOOD, edge.address())?, greeting("edge.cdn.test"));

    for target in ["front.cdn.test", "edge.cdn.test"] {
        dns::assert_blocked(&sandbox.ask(target, A)?);
        hello::assert_access_denied(&sandbox.offer((edge.address(), 443), hello::naming(target))?);
    }
    assert_eq!(edge.visits().len(), 1);
    Ok(())
}

/// What musl does with search domains and `ndots:5`.
#[test]
fn a_search_list_is_walked_with_both_types_at_once_on_one_socket() -> Result<()> {
    let lab = lab_with_ipv6()?;
    let addresses = [lab.name(GOOD), pool(1)];
    lab.resolver().set(GOOD, addresses);
    let sandbox = allowing(&lab, &[GOOD])?;
    let socket = sandbox.network().udp((GATEWAY, 53))?;
    let ask_both = |name: &str| -> Result<[Message; 2]> {
        for (id, kind) in [(1, A), (2, AAAA)] {
            let mut query = dns::query(name, kind)?;
            (query.metadata.id, query.edns) = (id, None);
            socket.send(&query.to_vec()?)?;
        }
        let mut replies = [dns::receive(&socket)?, dns::receive(&socket)?];
        replies.sort_by_key(|reply| reply.metadata.id);
        Ok(replies)
    };

    for domain in ["default.svc.cluster.test", "svc.cluster.test", "cluster.test"] {
        for reply in ask_both(&format!("{GOOD}.{domain}"))? {
            dns::assert_empty(&reply, ResponseCode::NXDomain);
            assert!(reply.edns.is_none(), "EDNS in the reply to a query without it");
        }
    }
    assert_eq!(ask_both(GOOD)?.map(|reply| dns::addresses(&reply)), addresses.map(|one| vec![one]));
    assert_eq!(lab.resolver().names_asked(), [GOOD]);
    Ok(())
}

#[test]
fn a_mixed_case_question_comes_back_as_it_was_asked() -> Result<()> {
    let lab = lab()?;
    let address = lab.name(GOOD);
    let sandbox = allowing(&lab, &[GOOD])?;

    let reply = sandbox.ask("gOoD.ExAmPlE.tEsT", A)?;
    assert_eq!(reply.queries[0].name.to_ascii(), "gOoD.ExAmPlE.tEsT.");
    assert_eq!(dns::addresses(&reply), [address]);
    Ok(())
}

#[test]
fn an_upstream_fault_is_servfail_and_only_a_missing_name_is_nxdomain() -> Result<()> {
    let lab = lab()?;
    let address = lab.name(GOOD);
    let sandbox = allowing(&lab, &["*.example.test"])?;

    for fault in [Fault::ServFail, Fault::Refused, Fault::Garbage] {
        let name = format!("{fault:?}.example.test").to_lowercase();
        lab.resolver().fail(&name, fault);
        dns::assert_empty(&sandbox.ask(&name, A)?, ResponseCode::ServFail);
    }
    dns::assert_empty(&sandbox.ask("missing.example.test", A)?, ResponseCode::NXDomain);
    assert_eq!(sandbox.resolve(GOOD)?, address);
    Ok(())
}

#[test]
fn sixty_addresses_are_truncated_to_the_clients_size_and_whole_over_tcp() -> Result<()> {
    let lab = lab_with_ipv6()?;
    let v4 = (100..160).map(|host| IpAddr::from([203, 0, 113, host]));
    lab.resolver().set(GOOD, v4.chain((0..60).map(pool)));
    let sandbox = allowing(&lab, &[GOOD])?;

    // An A record takes 16 bytes, an AAAA record 28.
    for (kind, size, fits) in [(A, None, false), (A, Some(1232), true), (AAAA, Some(1232), false)] {
        let mut query = dns::query(GOOD, kind)?;
        query.edns = query.edns.filter(|_| size.is_some());
        let socket = sandbox.network().udp((GATEWAY, 53))?;
        socket.send(&query.to_vec()?)?;
        assert!(socket.peek(&mut [0; 4096])? <= size.unwrap_or(512));
        let reply = dns::receive(&socket)?;
        assert_eq!(
            (reply.metadata.truncation, reply.answers.len() == 60),
            (!fits, fits),
            "{reply}"
        );

        let reply = sandbox.ask_over_tcp(GATEWAY, &query)?;
        assert_eq!((reply.metadata.truncation, reply.answers.len()), (false, 60));
    }
    Ok(())
}

#[test]
fn without_ipv6_on_the_host_clients_are_steered_to_ipv4() -> Result<()> {
    let lab = lab()?;
    let site = lab.site(GOOD)?;
    lab.resolver().set(GOOD, [site.address(), pool(1)]);
    let sandbox = allowing(&lab, &[GOOD])?;

    dns::assert_empty(&sandbox.ask(GOOD, AAAA)?, ResponseCode::NoError);
    let refusal = sandbox.network().connect((pool(1), 443)).expect_err("the handshake completed");
    assert_ne!(refusal.kind(), ErrorKind::TimedOut);
    sandbox.assert_reaches(&lab, GOOD)
}

#[test]
fn with_ipv6_on_the_host_it_works_from_end_to_end() -> Result<()> {
    let lab = lab_with_ipv6()?;
    let site = lab.site_at(GOOD, pool(1))?;
    let sandbox = allowing(&lab, &[GOOD])?;

    let reply = sandbox.ask_at(GATEWAY_V6, &dns::query(GOOD, AAAA)?)?;
    assert_eq!(dns::addresses(&reply), [site.address()]);
    assert_eq!(sandbox.https(&lab, GOOD, site.address())?, greeting(GOOD));
    assert_eq!(sandbox.http(GOOD, site.address())?.text(), greeting(GOOD));
    Ok(())
}

#[test]
fn a_client_that_tries_quic_is_sent_to_tcp_at_once() -> Result<()> {
    let lab = lab_with_ipv6()?;
    let site = lab.site(GOOD)?;
    let mut internet = lab.internet().watch()?;
    let sandbox = allowing(&lab, &[GOOD])?;

    for kind in [HTTPS, SVCB] {
        dns::assert_empty(&sandbox.ask(GOOD, kind)?, ResponseCode::NoError);
    }
    assert_eq!(sandbox.resolve(GOOD)?, site.address());
    for address in [site.address(), pool(1)] {
        lab.echo_udp((address, 443))?;
        let socket = sandbox.network().udp((address, 443))?;
        socket.send(&[0xc3; 1_200])?;
        assert_eq!(socket.recv(&mut [0]).map_err(|e| e.kind()), Err(ErrorKind::ConnectionRefused));
        assert_eq!(internet.sent_to(address), 0);
    }
    sandbox.assert_reaches(&lab, GOOD)
}

/// One of many public IPv6 addresses.
fn pool(index: u16) -> IpAddr {
    Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 1, index).into()
}
