//! Frames that are cut short or mangled.

use super::frames::*;
use super::rig::*;
use crate::{DirectRule, Refusal, Settings};

/// One frame of each kind, with the size of its headers.
fn specimens(family: Family) -> [(Vec<u8>, usize); 6] {
    let transport = ETHERNET_SIZE + family.ip_size;
    let own = (OWN_MAC, family.own);
    let discovery = if family.own.is_ipv4() { 42 } else { transport + 24 };
    [
        (family.tcp(443, SYN).carrying(b"data").frame(), transport + 20),
        (family.udp(53).frame(), transport + 8),
        (family.udp(443).frame(), transport + 8),
        (family.icmp(family.echo).carrying(b"data").frame(), transport + 8),
        (question(own, family.peer), discovery),
        (answer(own, (PEER_MAC, family.peer)), discovery),
    ]
}

/// Runs a frame, unless it lacks a whole IP header and this kernel's test run insists on one.
fn try_run(rig: &mut Rig, program: &str, origin: u32, frame: &[u8]) -> Option<Fate> {
    let ip_size = match frame[12..14] {
        [0x08, 0x00] => V4.ip_size,
        [0x86, 0xdd] => V6.ip_size,
        _ => 0,
    };
    let fate = rig.run(program, origin, frame);
    assert!(fate.is_ok() || frame.len() < ETHERNET_SIZE + ip_size, "{fate:?} for {frame:02x?}");
    fate.ok()
}

#[test]
fn a_frame_cut_within_its_headers_is_dropped() {
    for family in FAMILIES {
        let service = DirectRule::ToService((family.remote, 443).into());
        let mut rig = Rig::new(&Settings {
            rules: vec![DirectRule::FromHost(0..=65_535), service],
            ..usual()
        });
        for (frame, headers) in specimens(family) {
            for size in ETHERNET_SIZE..headers {
                for (program, origin) in [("from_sandbox", LINK), ("to_sandbox", HOST)] {
                    let fate = try_run(&mut rig, program, origin, &frame[..size]);
                    assert!(fate.is_none_or(|fate| fate == Fate::Dropped), "{size}: {frame:02x?}");
                }
            }
        }
        assert!(matches!(rig.send(&family.tcp(443, SYN).frame()), Fate::Continued(_)));
    }
}

#[test]
fn a_cut_segment_is_reported_and_a_cut_reply_is_dropped() {
    let mut rig = Rig::new(&usual());
    for family in FAMILIES {
        let transport = ETHERNET_SIZE + family.ip_size;
        for (packet, header) in [(family.tcp(443, ACK), 20), (family.udp(53), 8)] {
            let reply = packet.source(alias(SANDBOX, family, 0)).reversed().frame();
            for size in transport..=transport + header {
                let cut = size < transport + header;
                assert_eq!(rig.send(&packet.frame()[..size]) == Fate::Dropped, cut, "{size}");
                assert_eq!(rig.refusals(), Vec::from_iter(cut.then_some(Refusal::Malformed)));
                assert_eq!(rig.reply(&reply[..size]) == Fate::Dropped, cut, "{size}");
            }
        }
    }
}

#[test]
fn no_mutation_gets_past_a_sandbox_without_direct_rules() {
    let mut rig = Rig::new(&Settings { udp_ports: vec![1000..=30_000], ..usual() });
    let specimens: Vec<_> = FAMILIES.into_iter().flat_map(specimens).collect();
    let mut random = Xorshift(0x9e37_79b9_7f4a_7c15);
    let (mut dropped, mut answered, mut aliased) = (0, 0, 0);
    for _ in 0..30_000 {
        let mut frame = specimens[random.below(specimens.len())].0.clone();
        for _ in 0..=random.below(4) {
            let offset = random.below(frame.len());
            match random.below(8) {
                0 => frame.truncate(offset.max(ETHERNET_SIZE)),
                1 => frame.extend((0..offset).map(|_| random.byte())),
                2..5 => frame[offset] ^= 1 << random.below(8),
                _ => frame[offset] = random.byte(),
            }
        }
        let inbound = try_run(&mut rig, "to_sandbox", NEIGHBOUR, &frame);
        assert!(inbound.is_none_or(|fate| fate == Fate::Dropped), "{frame:02x?} got in");
        match try_run(&mut rig, "from_sandbox", LINK, &frame) {
            None => {}
            Some(Fate::Continued(_)) => panic!("{frame:02x?} got out"),
            Some(Fate::Dropped) => dropped += 1,
            Some(Fate::Redirected(out)) if out[6..12] == LINK_MAC => answered += 1,
            Some(Fate::Redirected(out)) => {
                let source_end = if out[12] == 0x08 { 30 } else { 38 };
                let source =
                    u32::from_be_bytes(out[source_end - 4..source_end].try_into().unwrap());
                assert_eq!(source & !0xf, SANDBOX.alias().to_bits(), "{frame:02x?}");
                aliased += 1;
            }
        }
    }
    assert!(dropped.min(answered).min(aliased) > 1000, "{dropped}, {answered}, {aliased}");
}

struct Xorshift(u64);

impl Xorshift {
    fn below(&mut self, bound: usize) -> usize {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        usize::try_from(self.0 >> 32).unwrap() % bound
    }

    fn byte(&mut self) -> u8 {
        u8::try_from(self.below(256)).unwrap()
    }
}
