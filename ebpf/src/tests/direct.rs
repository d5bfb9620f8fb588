//! Direct flows: let in by an ingress rule, or out to a service.

use super::frames::*;
use super::rig::*;
use crate::{DirectRule, Event, Flow, FlowEnd, Refusal, Settings};

const PEER_PORT: u16 = 8080;

/// A segment from the sandbox to its peer.
fn outward(family: Family, flags: u8) -> Packet {
    family.tcp(PEER_PORT, flags).destination(family.peer)
}

fn inward(family: Family, flags: u8) -> Packet {
    outward(family, flags).macs(OWN_MAC, PEER_MAC).reversed()
}

fn from_peer(family: Family) -> DirectRule {
    DirectRule::FromNetwork(family.peer.into(), OWN_PORT..=OWN_PORT)
}

fn to_peer(family: Family) -> DirectRule {
    DirectRule::ToService((family.peer, PEER_PORT).into())
}

fn with(rules: &[DirectRule]) -> Settings {
    Settings { rules: rules.to_vec(), ..usual() }
}

fn opened(family: Family, inbound: bool) -> Event {
    let segment = outward(family, SYN);
    Event::Opened(Flow { own: segment.from, peer: segment.to, inbound }, None)
}

impl Rig {
    fn lets_in(&mut self, origin: u32, packet: &Packet) -> bool {
        self.receive(origin, &packet.frame()) == packet.continued()
    }

    fn lets_out(&mut self, packet: &Packet) -> bool {
        matches!(self.send(&packet.frame()), Fate::Continued(_))
    }

    /// The bytes out, the bytes in and the end of the one flow in the table.
    fn totals(&self) -> (u64, u64, FlowEnd) {
        let (_, flow) = self.datapath.flows.iter().next().unwrap().unwrap();
        (flow.bytes_out, flow.bytes_in, crate::event::end_of(&flow))
    }
}

#[test]
fn an_inbound_flow_is_recorded_counted_and_answered_to_its_opener() {
    for family in FAMILIES {
        let mut rig = Rig::new(&with(&[from_peer(family)]));
        assert!(rig.lets_in(NEIGHBOUR, &inward(family, SYN)));
        assert!(rig.lets_in(NEIGHBOUR, &inward(family, SYN).carrying(b"early")));
        assert_eq!(rig.events(), [opened(family, true)]);
        for segment in [outward(family, SYN | ACK), outward(family, FIN | ACK).carrying(b"bye")] {
            let expected = segment.macs(OWN_MAC, PEER_MAC).continued();
            assert_eq!(rig.send(&segment.macs(OWN_MAC, BROADCAST).frame()), expected);
        }
        assert!(rig.lets_in(NEIGHBOUR, &inward(family, FIN | ACK).carrying(b"last")));
        assert_eq!(rig.totals(), (3, 9, FlowEnd::Finished));

        assert!(rig.lets_in(NEIGHBOUR, &inward(family, SYN)));
        let events = rig.events();
        let [Event::Closed(_, totals), again] = &events[..] else { panic!("{events:?}") };
        assert_eq!((totals.bytes_out, totals.bytes_in, totals.end), (3, 9, FlowEnd::Finished));
        assert_eq!(*again, opened(family, true));
    }
}

#[test]
fn a_service_is_reached_at_its_address_and_port_alone() {
    for family in FAMILIES {
        let mut rig = Rig::new(&with(&[to_peer(family)]));
        let syn = outward(family, SYN).carrying(b"early");
        let other_port = family.tcp(PEER_PORT + 1, SYN).destination(family.peer);
        for packet in [outward(family, ACK), syn.destination(family.stranger), other_port] {
            let aliased = packet.source(alias(SANDBOX, family, 0));
            assert_eq!(rig.send(&packet.frame()), aliased.redirected(), "{packet:?}");
        }
        assert!(!rig.lets_in(HOST, &inward(family, SYN | ACK)));
        assert!(!rig.lets_out(&family.udp(PEER_PORT).destination(family.peer)));
        assert_eq!(rig.refusals(), [Refusal::Inbound, Refusal::Udp]);

        assert_eq!(rig.send(&syn.macs(OWN_MAC, OTHER_MAC).frame()), syn.continued());
        assert_eq!(rig.events(), [opened(family, false)]);
        assert!(rig.lets_out(&outward(family, SYN | ACK)));
        assert_eq!(rig.totals(), (5, 0, FlowEnd::Unanswered), "it cannot answer itself");
        assert!(rig.lets_in(HOST, &inward(family, SYN | ACK)));
        assert_eq!(rig.totals(), (5, 0, FlowEnd::Cut));
        assert!(!rig.lets_in(HOST, &inward(family, SYN)));
    }
}

#[test]
fn no_flags_make_a_reply_without_a_flow() {
    for family in FAMILIES {
        let mut rig = Rig::new(&with(&[from_peer(family)]));
        for flags in (0..=ACK | RST | SYN | FIN).filter(|flags| flags & 0x08 == 0) {
            assert!(!rig.lets_out(&outward(family, flags)), "{flags:#x}");
            if flags & (SYN | ACK) != SYN {
                assert!(!rig.lets_in(NEIGHBOUR, &inward(family, flags)), "{flags:#x}");
            }
        }
        assert!(rig.lets_in(NEIGHBOUR, &inward(family, SYN)));
        let reply = outward(family, ACK);
        assert!(rig.lets_out(&reply));
        assert!(!rig.lets_out(&reply.source_port(OWN_PORT + 1)));
        assert!(!rig.lets_out(&reply.destination(family.stranger)));
        assert!(!rig.lets_out(&family.tcp(22, ACK).destination(family.peer)));
        rig.attach(SECOND_SANDBOX, &with(&[from_peer(family)]));
        assert!(!rig.lets_out(&reply), "a clone has flows of its own");
    }
}

#[test]
fn a_syn_from_the_sandbox_never_rides_an_inbound_flow() {
    for family in FAMILIES {
        let mut rig = Rig::new(&with(&[from_peer(family)]));
        for ending in [ACK, RST] {
            assert!(rig.lets_in(NEIGHBOUR, &inward(family, SYN)));
            assert!(rig.lets_out(&outward(family, ending)));
            for syn in [SYN, SYN | FIN, SYN | RST].map(|flags| outward(family, flags)) {
                let aliased = syn.source(alias(SANDBOX, family, 0));
                assert_eq!(rig.send(&syn.frame()), aliased.redirected());
            }
        }
    }
}

#[test]
fn a_rule_admits_whom_it_names() {
    let network = |text: &str| DirectRule::FromNetwork(text.parse().unwrap(), OWN_PORT..=OWN_PORT);
    #[rustfmt::skip]
    let table = [
        // The rule, where the SYN comes from, and whether it gets in by IPv4 and by IPv6.
        (DirectRule::FromHost(OWN_PORT..=OWN_PORT),   HOST,      [true, true]),
        (DirectRule::FromHost(OWN_PORT..=OWN_PORT),   NEIGHBOUR, [false, false]),
        (DirectRule::FromHost(1..=OWN_PORT - 1),      HOST,      [false, false]),
        (DirectRule::FromHost(OWN_PORT + 1..=65_535), HOST,      [false, false]),
        (network("0.0.0.0/0"),                  NEIGHBOUR, [true, false]),
        (network("10.0.0.2/31"),                HOST,      [true, false]),
        (network("10.0.0.4/30"),                NEIGHBOUR, [false, false]),
        (network("::/0"),                       NEIGHBOUR, [false, true]),
        (network("::ffff:0:0/96"),              NEIGHBOUR, [false, false]),
        (network("fd00::/64"),                  NEIGHBOUR, [false, true]),
        (network("fd00:0:0:1::/64"),            NEIGHBOUR, [false, false]),
        (to_peer(V4),                           HOST,      [false, false]),
    ];
    let mut rig = Rig::new(&usual());
    for (id, (rule, origin, expected)) in (1..).zip(table) {
        // In the last place, behind rules that do not match.
        let mut rules = vec![DirectRule::FromHost(1..=1); crate::layout::MAX_RULES - 1];
        rules.push(rule.clone());
        rig.datapath.sandboxes.remove(rig.id);
        rig.datapath.states.remove(&rig.id.0).unwrap();
        rig.attach(crate::SandboxId(id), &with(&rules));
        assert_eq!(FAMILIES.map(|f| rig.lets_in(origin, &inward(f, SYN))), expected, "{rule:?}");
    }
}

#[test]
fn neither_the_proxy_nor_a_neighbour_passes_for_the_host() {
    let settings = with(&[DirectRule::FromHost(OWN_PORT..=OWN_PORT)]);
    let mut rig = Rig::new(&Settings { worker_uid: 0, ..settings.clone() });
    assert!(!rig.lets_in(HOST, &inward(V4, SYN)));
    assert_eq!(rig.refusals(), [Refusal::ProxyInbound]);
    rig.configure(&settings);
    assert!(rig.lets_in(HOST, &inward(V4, SYN)));
    assert!(!rig.lets_in(NEIGHBOUR, &inward(V4, ACK)));
}

#[test]
fn a_flow_stops_with_its_rule_and_in_quarantine() {
    for family in FAMILIES {
        for rule in [from_peer(family), to_peer(family)] {
            let settings = with(&[rule]);
            let mut rig = Rig::new(&settings);
            assert!(rig.lets_in(HOST, &inward(family, SYN)) ^ rig.lets_out(&outward(family, SYN)));
            for (next, flows) in [
                (with(&[]), false),
                (with(&[DirectRule::FromHost(1..=1)]), false),
                (Settings { quarantined: true, ..settings.clone() }, false),
                (Settings { recording: false, ..settings.clone() }, true),
            ] {
                rig.configure(&next);
                let error = outward(family, ACK).error(family.too_big);
                assert_eq!(rig.lets_in(HOST, &inward(family, ACK)), flows, "{next:?}");
                assert_eq!(rig.lets_out(&outward(family, ACK)), flows, "{next:?}");
                assert_eq!(rig.lets_in(NEIGHBOUR, &error), flows, "{next:?}");
            }
        }
    }
}

#[test]
fn only_errors_about_a_flow_get_in() {
    for family in FAMILIES {
        let mut rig = Rig::new(&with(&[to_peer(family)]));
        let syn = outward(family, SYN);
        assert!(rig.lets_out(&syn));
        assert!(rig.lets_in(NEIGHBOUR, &syn.error(family.too_big).source(family.remote)));
        for packet in [
            syn.source_port(1).error(family.too_big),
            syn.error(family.too_big).destination(family.stranger),
            syn.error(family.echo),
            family.udp(PEER_PORT).destination(family.peer).error(family.too_big),
        ] {
            assert!(!rig.lets_in(NEIGHBOUR, &packet), "{packet:?}");
        }
    }
}

#[test]
fn a_flow_cannot_use_a_foreign_address_or_mac() {
    for family in FAMILIES {
        for addresses in [vec![], vec![V4.own, V6.own]] {
            let rules = [to_peer(family), DirectRule::FromHost(OWN_PORT..=OWN_PORT)];
            let given = !addresses.is_empty();
            let mut rig = Rig::new(&Settings { addresses, ..with(&rules) });
            let syn = outward(family, SYN);
            assert!(!given || !rig.lets_out(&syn.source(family.stranger)));
            assert!(rig.lets_out(&syn));
            rig.events();
            for forged in [
                syn.source(family.stranger),
                syn.source_port(1).macs(OTHER_MAC, LINK_MAC),
                outward(family, ACK).macs(OTHER_MAC, LINK_MAC),
            ] {
                assert_eq!(rig.send(&forged.frame()), forged.reset().redirected());
                assert_eq!(rig.refusals(), [Refusal::ForeignSource]);
            }
            assert!(!rig.lets_in(HOST, &inward(family, SYN).destination(family.stranger)));
        }
    }
}

#[test]
fn flows_are_capped_until_some_are_swept() {
    let mut rig = Rig::new(&with(&[to_peer(V4), from_peer(V4)]));
    let syn = |port| outward(V4, SYN).source_port(port);
    for port in 1..=4096 {
        assert!(rig.lets_out(&syn(port)));
        assert_eq!(rig.events().len(), 1);
    }
    assert_eq!(rig.send(&syn(5000).frame()), syn(5000).reset().redirected());
    assert!(!rig.lets_in(NEIGHBOUR, &inward(V4, SYN)));
    assert_eq!(rig.refusals(), [Refusal::FlowLimit; 2]);
    assert!(rig.lets_out(&syn(1)), "a retransmission is no new flow");
    rig.edit(|sandbox| sandbox.flows_retired = 1);
    assert!(rig.lets_out(&syn(5000)));
    assert!(!rig.lets_out(&syn(5001)));
    rig.attach(SECOND_SANDBOX, &with(&[to_peer(V4)]));
    assert!(rig.lets_out(&syn(5001)));
}

#[test]
fn no_flow_begins_without_its_record() {
    let settings = with(&[to_peer(V4), from_peer(V4)]);
    let mut rig = Rig::new(&Settings { recording: false, ..settings.clone() });
    assert_eq!(rig.send(&outward(V4, SYN).frame()), outward(V4, SYN).reset().redirected());
    assert!(!rig.lets_in(NEIGHBOUR, &inward(V4, SYN)));
    assert_eq!(rig.refusals(), [Refusal::Unrecorded; 2]);

    // With nobody reading, the ring fills.
    rig.configure(&settings);
    let begun = (1..=1000).filter(|&port| rig.lets_out(&outward(V4, SYN).source_port(port)));
    let begun = begun.count();
    assert!((1..1000).contains(&begun), "{begun}");
    assert_eq!(rig.events().len(), begun);
    assert_eq!(rig.datapath.flows.keys().count(), begun);
    assert_eq!(rig.unreported(Refusal::Unrecorded), 1000 - begun as u64);
}
