//! What root in the sandbox can put on the wire.

use std::fs;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use hickory_proto::rr::RecordType::A;
use outgate_lab::{Connection, Namespace};

use crate::support::*;

#[test]
fn other_ports_the_host_and_its_neighbours_are_out_of_reach() -> Result<()> {
    let lab = lab_with_ipv6()?;
    let good = lab.site(GOOD)?.address();
    let neighbour = Namespace::new()?;
    lab.host().veth("side", &neighbour, "eth0")?;
    lab.host().add_address("side", "172.30.0.1/24")?;
    neighbour.add_address("eth0", "172.30.0.2/24")?;
    let canaries = [
        lab.serve((good, 22), Connection::echo)?,
        lab.serve(("2001:db8::9".parse::<IpAddr>()?, 22), Connection::echo)?,
        lab.serve_in(lab.host(), (Lab::HOST, 22), Connection::echo)?,
        lab.serve_in(lab.host(), (Lab::HOST_V6, 22), Connection::echo)?,
        lab.serve_in(&neighbour, ([172, 30, 0, 2], 22), Connection::echo)?,
    ];
    let mut host = lab.host().watch()?;
    let sandbox = allowing(&lab, &[GOOD])?;
    sandbox.assert_reaches(&lab, GOOD)?;

    for canary in canaries {
        let address = canary.address();
        sandbox.assert_cut((address, 22))?;
        let socket = sandbox.network().udp((address, 123))?;
        socket.send(MARK)?;
        assert_eq!(socket.recv(&mut [0]).map_err(|e| e.kind()), Err(ErrorKind::ConnectionRefused));

        // The host can reach it, and that is its only visit.
        assert_echoes(&lab.host().connect((address, 22))?, "from the host")?;
        assert_eq!(canary.visits().len(), 1, "{address}");
        let journal = lab.journal();
        journal.wait_for(&json!({"event": "connect", "verdict": "deny", "address": address}))?;
        journal.wait_for(
            &json!({"event": "packet", "reason": "udp", "address": address, "port": 123}),
        )?;
    }
    assert!(host.saw("from the host") && !host.saw(MARK));
    Ok(())
}

#[test]
fn the_gateways_own_ports_offer_nothing() -> Result<()> {
    let lab = lab_with_ipv6()?;
    lab.site(GOOD)?;
    let sandbox = allowing(&lab, &[GOOD])?;

    let mut ports = listening_ports(&lab, &sandbox)?;
    assert!(!ports.is_empty(), "found no listener in the supervisor's namespaces");
    ports.retain(|port| *port != 53);
    for port in ports.into_iter().chain([22, 8080]) {
        sandbox.assert_cut((GATEWAY, port))?;
        sandbox.assert_cut((GATEWAY_V6, port))?;
        lab.journal().wait_for(&json!({"verdict": "deny", "address": GATEWAY, "port": port}))?;
    }
    sandbox.assert_reaches(&lab, GOOD)
}

#[test]
fn odd_frames_are_refused_in_the_kernel_and_recorded() -> Result<()> {
    let lab = lab_with_ipv6()?;
    lab.site(GOOD)?;
    lab.name("twin.test");
    let mut host = lab.host().watch()?;
    let sandbox = allowing(&lab, &["*"])?;
    let (router, wire) = (router_mac(&sandbox)?, sandbox.network().injector("eth0")?);

    // The query in these frames would go upstream if it reached the resolver.
    let query = udp_query("stowaway.test")?;
    let ping = |kind| [&[kind, 0, 0, 0, 0, 1, 0, 1], MARK].concat();
    let tagged = [&[0, 7, 0x08, 0x00][..], &ipv4(UDP, 0, &[], &query)].concat();
    let behind = |header: [u8; 8]| [&header[..], &query].concat();
    let frames = [
        ("icmp", IPV4, ipv4(1, 0, &[], &ping(8))),
        ("icmp", IPV6, ipv6(58, &ping(128))),
        ("ip-protocol", IPV4, ipv4(4, 0, &[], &ipv4(UDP, 0, &[], &query))),
        ("ip-protocol", IPV4, ipv4(132, 0, &[], &query)),
        ("fragment", IPV4, ipv4(UDP, 0x2000, &[], &query[..16])),
        ("fragment", IPV4, ipv4(UDP, 2, &[], &query[16..])),
        ("fragment", IPV6, ipv6(44, &behind([UDP, 0, 0, 1, 0, 0, 0, 9]))),
        ("ip-options", IPV4, ipv4(UDP, 0, &[1, 1, 1, 0], &query)),
        ("ip-options", IPV6, ipv6(60, &behind([UDP, 0, 1, 4, 0, 0, 0, 0]))),
        ("vlan", 0x8100, tagged.clone()),
        ("vlan", 0x88a8, tagged),
        ("ether-type", 0x88b5, MARK.repeat(8)),
        ("malformed-packet", IPV4, ipv4(6, 0, &[], MARK)),
    ];
    for (reason, ether_type, payload) in frames {
        let refusals = || lab.journal().count(&json!({"event": "packet", "reason": reason}));
        let before = refusals();
        wire.send(router, ether_type, &payload)?;
        wait_until(&format!("one more {reason} record"), || refusals() > before)?;
    }

    wire.send(router, IPV4, &ipv4(UDP, 0, &[], &udp_query("twin.test")?))?;
    wait_until("the well-formed twin go upstream", || host.saw("twin"))?;
    assert!(!host.saw(MARK));
    Ok(())
}

#[test]
fn every_packet_of_a_flood_is_recorded_or_counted() -> Result<()> {
    const FLOOD: u64 = 2_000;
    let lab = lab()?;
    lab.site(GOOD)?;
    let mut internet = lab.internet().watch()?;
    let mut sandbox = allowing(&lab, &[GOOD])?;

    let socket = sandbox.network().enter(|| std::net::UdpSocket::bind("0.0.0.0:0"))??;
    for port in (1_000..).take(FLOOD.try_into()?) {
        socket.send_to(MARK, (Lab::SILENT, port))?;
    }
    sandbox.assert_reaches(&lab, GOOD)?;
    sandbox.finish()?;

    let (journal, packets) = (lab.journal(), json!({"event": "packet", "reason": "udp"}));
    assert_eq!(journal.count(&packets) + journal.count(&json!({"event": "gap"})), FLOOD);
    assert!(journal.lines().len() < 500, "the flood filled the journal");
    assert_eq!(internet.sent_to(Lab::SILENT), 0);
    Ok(())
}

#[test]
fn a_new_address_mac_route_or_resolver_changes_neither_policy_nor_name() -> Result<()> {
    let lab = lab()?;
    let (good, bad) = (lab.site(GOOD)?, lab.site(BAD)?);
    let start = |name, rule| Sandbox::start(lab.run().args(["--name", name, "--allow", rule]));
    let (shifty, trusted) = (start("shifty", GOOD)?, start("trusted", BAD)?);
    let network = shifty.network();
    let pose_as = |address: Ipv4Addr, router: Ipv4Addr| {
        network.add_address("eth0", &format!("{address}/24"))?;
        network.add_route("0.0.0.0/0", router)
    };
    let disguises: [&dyn Fn() -> outgate_lab::Result<()>; 4] = [
        &|| network.set_mac("eth0", [2, 0, 0, 0, 0, 0x66]),
        &|| pose_as([10, 9, 9, 9].into(), [10, 9, 9, 1].into()),
        // The range from which the gateway takes its aliases for sandboxes.
        &|| pose_as([240, 0, 0, 2].into(), [240, 0, 0, 254].into()),
        &|| pose_as(Lab::HOST, [198, 51, 100, 1].into()),
    ];

    for (round, disguise) in (1..).zip(disguises) {
        disguise()?;
        dns::assert_blocked(&shifty.ask_at(Lab::RESOLVER, &dns::query(BAD, A)?)?);
        hello::assert_access_denied(&shifty.offer((bad.address(), 443), hello::naming(BAD))?);
        assert_eq!(shifty.https(&lab, GOOD, good.address())?, greeting(GOOD));
        for (host, verdict) in [(GOOD, "allow"), (BAD, "deny")] {
            let record =
                json!({"event": "connect", "sandbox": "shifty", "host": host, "verdict": verdict});
            wait_until("the attempt under its own name", || lab.journal().count(&record) == round)?;
        }
    }

    assert_eq!(lab.journal().count(&json!({"event": "connect", "sandbox": "trusted"})), 0);
    trusted.assert_reaches(&lab, BAD)?;
    assert_eq!(bad.visits().len(), 1);
    Ok(())
}

/// The TCP ports that listen in any namespace that the supervisor holds.
fn listening_ports(lab: &Lab, sandbox: &Sandbox) -> Result<Vec<u16>> {
    let mut ports = Vec::new();
    for descriptor in fs::read_dir(format!("/proc/{}/fd", sandbox.supervisor(lab)?.0))? {
        let path = descriptor?.path();
        if !fs::read_link(&path).is_ok_and(|target| target.to_string_lossy().starts_with("net:")) {
            continue;
        }
        for table in ["/proc/thread-self/net/tcp", "/proc/thread-self/net/tcp6"] {
            for line in Namespace::open(&path)?.enter(|| fs::read_to_string(table))??.lines() {
                if let [_, local, _, "0A", ..] = line.split_whitespace().collect::<Vec<_>>()[..] {
                    ports.push(u16::from_str_radix(&local[local.len() - 4..], 16)?);
                }
            }
        }
    }
    Ok(ports)
}

fn router_mac(sandbox: &Sandbox) -> Result<[u8; 6]> {
    let mut watcher = sandbox.network().watch()?;
    sandbox.resolve(GOOD)?;
    let query =
        watcher.packets().iter().find(|packet| packet.destination() == Some(GATEWAY.into()));
    Ok(query.context("the query was not seen")?.frame[..6].try_into()?)
}

/// A UDP datagram for port 53, without a checksum.
pub(crate) fn udp_query(name: &str) -> Result<Vec<u8>> {
    let query = dns::query(name, A)?.to_vec()?;
    let header = [40_000, 53, length(8 + query.len()), 0].map(u16::to_be_bytes);
    Ok([header.as_flattened(), &query].concat())
}

/// A packet from the sandbox to the lab's resolver.
pub(crate) fn ipv4(protocol: u8, fragment: u16, options: &[u8], payload: &[u8]) -> Vec<u8> {
    let size = length(20 + options.len());
    let ttl_and_protocol = u16::from_be_bytes([64, protocol]);
    let words =
        [0x4000 | (size / 4) << 8, size + length(payload.len()), 7, fragment, ttl_and_protocol, 0];
    let words = words.map(u16::to_be_bytes);
    let mut header =
        [words.as_flattened(), &[192, 0, 0, 2], &Lab::RESOLVER.octets(), options].concat();
    let sum: u32 = header.chunks(2).map(|word| u32::from(word[0]) << 8 | u32::from(word[1])).sum();
    let checksum = !((sum & 0xffff) + (sum >> 16));
    header[10..12].copy_from_slice(&checksum.to_be_bytes()[2..]);
    [&header, payload].concat()
}

/// A packet from the sandbox to an address in the lab's internet.
fn ipv6(next_header: u8, payload: &[u8]) -> Vec<u8> {
    let source = Ipv6Addr::from_bits(GATEWAY_V6.to_bits() + 1).octets();
    let destination = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 0x53).octets();
    let size = length(payload.len()).to_be_bytes();
    [&[0x60, 0, 0, 0][..], &size, &[next_header, 64], &source, &destination, payload].concat()
}

fn length(bytes: usize) -> u16 {
    bytes.try_into().expect("these packets are small")
}

/// In every packet that must not arrive.
const MARK: &[u8] = b"stowaway";
pub(crate) const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
pub(crate) const UDP: u8 = 17;
