//! What the kernel refuses, what it reports, and how it answers. The refusals of direct flows and
//! of floods have modules of their own.

use std::net::IpAddr;

use super::frames::*;
use super::rig::*;
use crate::{Event, Refusal, Refused, Settings};

fn outbound(refusal: Refusal, protocol: u16, peer: Option<IpAddr>, port: Option<u16>) -> Event {
    Event::Refused(Refused { refusal, inbound: false, protocol, peer, port, process: None })
}

#[test]
fn udp_and_pings_are_answered_at_once() {
    let mut rig = Rig::new(&usual());
    for (family, icmp) in [(V4, 1), (V6, 58)] {
        for payload in [&[][..], &[7; 1200]] {
            let quic = family.udp(443).carrying(payload);
            assert_eq!(rig.send(&quic.frame()), quic.error(family.port_unreachable).redirected());
            assert_eq!(rig.events(), [outbound(Refusal::Udp, 17, Some(family.remote), Some(443))]);

            let ping = family.icmp(family.echo).carrying(payload);
            assert_eq!(rig.send(&ping.frame()), ping.error(family.prohibited).redirected());
            assert_eq!(rig.events(), [outbound(Refusal::Icmp, icmp, Some(family.remote), None)]);
        }
        assert_eq!(rig.send(&family.icmp(family.port_unreachable).frame()), Fate::Dropped);
        assert_eq!(rig.refusals(), [Refusal::Icmp]);
    }
}

#[test]
fn only_the_udp_ports_that_are_open_reach_the_gateway() {
    let mut rig = Rig::new(&Settings { udp_ports: vec![5000..=5010, 123..=123], ..usual() });
    for family in FAMILIES {
        for datagram in [53, 123, 5000, 5010].map(|port| family.udp(port)) {
            let aliased = datagram.source(alias(SANDBOX, family, 0));
            assert_eq!(rig.send(&datagram.frame()), aliased.redirected());
        }
        for datagram in [0, 122, 124, 4999, 5011, 53 << 8].map(|port| family.udp(port)) {
            let error = datagram.error(family.port_unreachable);
            assert_eq!(rig.send(&datagram.frame()), error.redirected());
        }
    }
}

#[test]
fn what_is_not_plain_ip_is_dropped_and_reported() {
    use Refusal::{EtherType, Fragment, IpOptions, IpProtocol, Malformed, Vlan};
    let (v4, v6) = (V4.tcp(443, SYN), V6.tcp(443, SYN));
    let (to_v4, to_v6) = (Some(V4.remote), Some(V6.remote));
    let mapped = ip("::ffff:203.0.113.10");
    let mut rig = Rig::new(&usual());
    #[rustfmt::skip]
    let table = [
        ("LLDP",             v4.patched(12, &[0x88, 0xcc]),  EtherType,  0x88cc, None),
        ("MPLS",             v4.patched(12, &[0x88, 0x47]),  EtherType,  0x8847, None),
        ("802.1Q",           v4.patched(12, &[0x81, 0x00]),  Vlan,       0x8100, None),
        ("802.1ad",          v4.patched(12, &[0x88, 0xa8]),  Vlan,       0x88a8, None),
        ("GRE",              v4.patched(23, &[47]),          IpProtocol, 47,     to_v4),
        ("unicast IGMP",     v4.patched(23, &[2]),           IpProtocol, 2,      to_v4),
        ("ICMPv6 in IPv4",   v4.patched(23, &[58]),          IpProtocol, 58,     to_v4),
        ("SCTP",             v6.patched(20, &[132]),         IpProtocol, 132,    to_v6),
        ("ICMP in IPv6",     v6.patched(20, &[1]),           IpProtocol, 1,      to_v6),
        ("first fragment",   v4.patched(20, &[0x20, 0]),     Fragment,   6,      to_v4),
        ("later fragment",   v4.patched(20, &[0, 1]),        Fragment,   6,      to_v4),
        ("fragment header",  v6.patched(20, &[44]),          Fragment,   44,     to_v6),
        ("options",          v4.patched(14, &[0x46]),        IpOptions,  6,      to_v4),
        ("hop-by-hop",       v6.patched(20, &[0]),           IpOptions,  0,      to_v6),
        ("routing header",   v6.patched(20, &[43]),          IpOptions,  43,     to_v6),
        ("final options",    v6.patched(20, &[60]),          IpOptions,  60,     to_v6),
        ("short header",     v4.patched(14, &[0x44]),        Malformed,  0x0800, None),
        ("IPv6 as IPv4",     v6.patched(12, &[8, 0]),        Malformed,  0x0800, None),
        ("wrong version",    v6.patched(14, &[0x40]),        Malformed,  0x86dd, None),
        ("mapped source",    v6.source(mapped).frame(),      Malformed,  6,      to_v6),
        ("mapped target",    v6.destination(mapped).frame(), Malformed,  6,      to_v4),
    ];
    for (case, frame, refusal, protocol, peer) in table {
        assert_eq!(rig.send(&frame), Fate::Dropped, "{case}");
        assert_eq!(rig.events(), [outbound(refusal, protocol, peer, None)], "{case}");
    }
}

#[test]
fn multicast_is_dropped_without_an_answer() {
    let mut rig = Rig::new(&usual());
    for (family, group) in [(V4, "224.0.0.251"), (V4, "255.255.255.255"), (V6, "ff02::fb")] {
        assert_eq!(rig.send(&family.udp(53).destination(ip(group)).frame()), Fate::Dropped);
        assert_eq!(rig.events(), [outbound(Refusal::Multicast, 17, Some(ip(group)), Some(53))]);
    }
}

#[test]
fn what_every_stack_sends_as_its_link_comes_up_is_no_event() {
    let mut rig = Rig::new(&usual());
    for frame in [
        V4.udp(0).destination(ip("224.0.0.22")).patched(23, &[2]),
        V6.udp(0).destination(ip("ff02::16")).patched(20, &[0]),
        V6.icmp([133, 0]).destination(ip("ff02::2")).frame(),
    ] {
        assert_eq!(rig.send(&frame), Fate::Dropped);
    }
    assert_eq!(rig.events(), []);
}

#[test]
fn addresses_that_are_never_routed_get_a_reset() {
    let mut rig = Rig::new(&usual());
    for (family, addresses) in
        [(V4, ["0.1.2.3", "127.0.0.1", "240.0.0.32"]), (V6, ["::1", "::10.0.0.1", "100::f000:28"])]
    {
        for address in addresses.map(ip) {
            let syn = family.tcp(80, SYN).destination(address);
            assert_eq!(rig.send(&syn.frame()), syn.reset().redirected(), "{address}");
            assert_eq!(rig.events(), [outbound(Refusal::Reserved, 6, Some(address), Some(80))]);
        }
    }
}

/// The addresses are table data: a test run hands the frame back, and sends nothing.
#[test]
fn metadata_addresses_never_reach_the_hosts_network() {
    let mut rig = Rig::new(&usual());
    for (family, address) in [
        (V4, "169.254.169.254"),
        (V4, "169.254.170.2"),
        (V4, "168.63.129.16"),
        (V4, "100.100.100.200"),
        (V6, "fd00:ec2::254"),
        (V6, "fe80::a9fe:a9fe"),
        (V6, "64:ff9b::a9fe:a9fe"),
    ] {
        for packet in [family.tcp(80, SYN), family.tcp(80, ACK), family.udp(53)] {
            let packet = packet.destination(ip(address));
            let aliased = packet.source(alias(SANDBOX, family, 0));
            assert_eq!(rig.send(&packet.frame()), aliased.redirected(), "{address}");
        }
        let datagram = family.udp(80).destination(ip(address));
        let error = datagram.error(family.port_unreachable);
        assert_eq!(rig.send(&datagram.frame()), error.redirected(), "{address}");
    }
}

#[test]
fn without_ipv6_on_the_host_only_dns_may_use_it() {
    let mut rig = Rig::new(&Settings { ipv6: false, ..usual() });
    let syn = V6.tcp(443, SYN);
    assert_eq!(rig.send(&syn.frame()), syn.reset().redirected());
    assert_eq!(rig.events(), [outbound(Refusal::NoIpv6, 6, Some(V6.remote), Some(443))]);
    for (family, packet) in [(V6, V6.tcp(53, SYN)), (V6, V6.udp(53)), (V4, V4.tcp(443, SYN))] {
        let aliased = packet.source(alias(SANDBOX, family, 0));
        assert_eq!(rig.send(&packet.frame()), aliased.redirected());
    }
}

#[test]
fn quarantine_lets_only_resets_and_errors_move() {
    let mut rig = Rig::new(&usual());
    for family in FAMILIES {
        let aliased = |packet: &Packet| packet.source(alias(SANDBOX, family, 0));
        let (data, query) = (family.tcp(443, ACK).carrying(b"secret"), family.udp(53));
        assert_eq!(rig.send(&data.frame()), aliased(&data).redirected());

        rig.configure(&Settings { quarantined: true, ..usual() });
        let (syn, reset) = (family.tcp(443, SYN), family.tcp(443, RST));
        assert_eq!(rig.send(&syn.frame()), syn.reset().redirected());
        assert_eq!(rig.send(&data.frame()), data.reset().redirected());
        assert_eq!(rig.send(&reset.frame()), Fate::Dropped);
        assert_eq!(rig.send(&query.frame()), query.error(family.port_unreachable).redirected());
        assert_eq!(rig.receive(HOST, &syn.reversed().frame()), Fate::Dropped);
        assert_eq!(rig.refusals(), [Refusal::Quarantine; 5]);
        assert_eq!(rig.reply(&aliased(&data).reversed().frame()), Fate::Dropped);
        assert_eq!(rig.reply(&aliased(&query).reversed().frame()), Fate::Dropped);
        assert_eq!(rig.reply(&aliased(&reset).reversed().frame()), reset.reversed().redirected());

        rig.configure(&usual());
        assert_eq!(rig.send(&syn.frame()), aliased(&syn).redirected());
    }
}

#[test]
fn nothing_gets_in_by_default() {
    let mut rig = Rig::new(&usual());
    for family in FAMILIES {
        for origin in [HOST, NEIGHBOUR] {
            for (packet, protocol) in
                [(family.tcp(1, SYN), 6), (family.tcp(1, ACK), 6), (family.udp(53), 17)]
            {
                assert_eq!(rig.receive(origin, &packet.reversed().frame()), Fate::Dropped);
                let (refusal, peer, port) = (Refusal::Inbound, Some(family.remote), Some(OWN_PORT));
                let refused =
                    Refused { refusal, inbound: true, protocol, peer, port, process: None };
                assert_eq!(rig.events(), [Event::Refused(refused)]);
            }
            let ping = family.icmp(family.echo).reversed();
            assert_eq!(rig.receive(origin, &ping.frame()), Fate::Dropped);
            assert_eq!(rig.receive(origin, &ping.macs(PEER_MAC, BROADCAST).frame()), Fate::Dropped);
            assert_eq!(rig.refusals(), [Refusal::Inbound], "a broadcast is no event");
        }
    }
}
