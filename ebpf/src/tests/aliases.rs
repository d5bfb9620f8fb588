//! To the gateway under an alias, and back.

use std::net::IpAddr;

use super::frames::*;
use super::rig::*;
use crate::{SandboxId, Settings};

#[test]
fn tcp_and_dns_go_to_the_gateway_and_their_replies_come_back() {
    let mut rig = Rig::new(&usual());
    for family in FAMILIES {
        for packet in [
            family.tcp(443, SYN),
            family.tcp(1, ACK).carrying(&[0xab; 1401]),
            family.tcp(65_535, FIN | ACK),
            family.tcp(22, RST),
            family.udp(53),
        ] {
            let aliased = packet.source(alias(SANDBOX, family, 0));
            assert_eq!(rig.send(&packet.frame()), aliased.redirected(), "{packet:?}");
            let reply = aliased.reversed().macs(PEER_MAC, OTHER_MAC);
            assert_eq!(rig.reply(&reply.frame()), packet.reversed().redirected(), "{packet:?}");
        }
    }
    assert_eq!(rig.events(), []);
}

#[test]
fn udp_checksums_stay_right_for_every_sum() {
    let mut rig = Rig::new(&usual());
    // One of these sums to zero, which must be written as all ones.
    for filler in 0..=u16::MAX {
        let query = V4.udp(53).carrying(&filler.to_be_bytes());
        let aliased = query.source(alias(SANDBOX, V4, 0));
        if filler % 1024 == 0 || [&query, &aliased].iter().any(|p| p.frame()[40..42] == [0xff; 2]) {
            assert_eq!(rig.send(&query.frame()), aliased.redirected(), "{filler}");
        }
    }
}

#[test]
fn a_datagram_without_a_checksum_gets_none() {
    let mut rig = Rig::new(&usual());
    let bare = |packet: &Packet| packet.patched(40, &[0, 0]);
    let (query, aliased) = (V4.udp(53), V4.udp(53).source(alias(SANDBOX, V4, 0)));
    assert_eq!(rig.send(&bare(&query)), Fate::Redirected(bare(&aliased)));
    assert_eq!(rig.reply(&bare(&aliased.reversed())), Fate::Redirected(bare(&query.reversed())));
}

#[test]
fn two_sandboxes_with_one_address_are_told_apart() {
    let mut rig = Rig::new(&usual());
    rig.attach(SECOND_SANDBOX, &usual());
    for family in FAMILIES {
        let clones = [(SANDBOX, OWN_MAC), (SECOND_SANDBOX, OTHER_MAC)].map(|(id, mac)| {
            let syn = family.tcp(443, SYN).macs(mac, LINK_MAC);
            let aliased = syn.source(alias(id, family, 0));
            rig.id = id;
            assert_eq!(rig.send(&syn.frame()), aliased.redirected());
            (syn, aliased)
        });
        for (syn, aliased) in clones {
            assert_eq!(rig.reply(&aliased.reversed().frame()), syn.reversed().redirected());
        }
    }
}

#[test]
fn a_sandbox_cannot_pose_as_the_alias_of_another() {
    let mut rig = Rig::new(&usual());
    for family in FAMILIES {
        let forged = family.tcp(443, SYN).source(alias(SECOND_SANDBOX, family, 0));
        assert_eq!(
            rig.send(&forged.frame()),
            forged.source(alias(SANDBOX, family, 0)).redirected()
        );
    }
}

#[test]
fn more_sources_than_slots_evict_the_oldest() {
    let mut rig = Rig::new(&usual());
    for (family, prefix) in [(V4, "10.1.0."), (V6, "fd01::")] {
        let syn = |source: IpAddr| family.tcp(443, SYN).source(source);
        let nth = |n: u8| syn(ip(&format!("{prefix}{n}")));
        let aliased = |n: u8| syn(alias(SANDBOX, family, n % 8));
        for n in 0..20 {
            assert_eq!(rig.send(&nth(n).frame()), aliased(n).redirected(), "{n}");
        }
        for n in 12..20 {
            assert_eq!(rig.send(&nth(n).frame()), aliased(n).redirected(), "{n}");
            assert_eq!(rig.reply(&aliased(n).reversed().frame()), nth(n).reversed().redirected());
        }
    }
}

#[test]
fn replies_follow_a_change_of_mac() {
    let mut rig = Rig::new(&usual());
    rig.send(&V4.tcp(443, SYN).frame());
    let moved = V4.tcp(443, ACK).macs(OTHER_MAC, LINK_MAC);
    rig.send(&moved.frame());
    let reply = moved.source(alias(SANDBOX, V4, 0)).reversed();
    assert_eq!(rig.reply(&reply.frame()), moved.reversed().redirected());
}

#[test]
fn an_unknown_id_moves_nothing() {
    let mut rig = Rig::new(&usual());
    for id in [SandboxId::NOBODY, SECOND_SANDBOX] {
        rig.id = id;
        for family in FAMILIES {
            let syn = family.tcp(443, SYN);
            assert_eq!(rig.send(&syn.frame()), Fate::Dropped);
            assert_eq!(rig.send(&question((OWN_MAC, family.own), family.peer)), Fate::Dropped);
            assert_eq!(rig.receive(GATEWAY_VETH, &syn.reversed().frame()), Fate::Dropped);
        }
    }
}

#[test]
fn the_gateway_reaches_only_aliases_in_use_on_its_veth() {
    let mut rig = Rig::new(&usual());
    for family in FAMILIES {
        rig.send(&family.tcp(443, SYN).frame());
    }
    let reply = |to: IpAddr| {
        let family = if to.is_ipv4() { V4 } else { V6 };
        family.tcp(443, ACK).source(to).reversed().frame()
    };
    for (case, to) in [
        ("an unused slot", alias(SANDBOX, V4, 1)),
        ("an unused slot", alias(SANDBOX, V6, 1)),
        ("an IPv6 slot", alias(SANDBOX, V4, 8)),
        ("an IPv4 slot", SANDBOX.alias_v6().into()),
        ("no such sandbox", alias(SECOND_SANDBOX, V4, 0)),
        ("the id under another prefix", ip("1.35.69.96")),
        ("the id under another prefix", ip("2001:db8::f123:4568")),
        ("the real address", V4.own),
    ] {
        assert_eq!(rig.reply(&reply(to)), Fate::Dropped, "{case}: {to}");
    }
    let good = reply(alias(SANDBOX, V4, 0));
    assert_ne!(rig.reply(&good), Fate::Dropped);
    rig.edit(|sandbox| sandbox.gateway_veth += 1);
    assert_eq!(rig.reply(&good), Fate::Dropped);
}

#[test]
fn our_own_redirects_pass_the_hook_towards_the_sandbox() {
    let mut rig = Rig::new(&usual());
    let reply = V4.udp(53).reversed();
    assert_eq!(rig.receive(GATEWAY_VETH, &reply.frame()), reply.continued());
    assert_eq!(rig.receive(LINK, &reply.frame()), reply.continued());
    assert_eq!(rig.receive(NEIGHBOUR, &reply.frame()), Fate::Dropped);
    assert_eq!(rig.receive(HOST, &reply.frame()), Fate::Dropped);
}

#[test]
fn errors_from_the_gateway_quote_the_real_address() {
    let mut rig = Rig::new(&Settings { udp_ports: vec![123..=123], ..usual() });
    for family in FAMILIES {
        let datagram = family.udp(123);
        let aliased = datagram.source(alias(SANDBOX, family, 0));
        assert_eq!(rig.send(&datagram.frame()), aliased.redirected());

        let error = aliased.error(family.port_unreachable);
        let mut expected = datagram.error(family.port_unreachable);
        // The quoted UDP checksum stays the alias's. No stack can check it against half a packet.
        expected.payload[family.ip_size..].copy_from_slice(&error.payload[family.ip_size..]);
        assert_eq!(rig.reply(&error.frame()), expected.redirected());

        assert_eq!(rig.reply(&aliased.error(family.echo).frame()), Fate::Dropped);
        assert_eq!(rig.reply(&error.carrying(&[0; 8]).frame()), Fate::Dropped);
    }
}
