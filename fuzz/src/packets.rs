//! The eBPF programs, through test-run.
//!
//! The kernel's code has no counters, so the fuzzer is guided by what the programs decide.

use std::cell::RefCell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::discriminant;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering};

use etherparse::{PacketBuilder, TcpHeader};
use outgate_ebpf::fuzz::{Fate, GATEWAY_VETH, HOST, LINK, NEIGHBOUR, Programs};
use outgate_ebpf::{DirectRule, Event, Settings};

use crate::{Target, prefixed, take};

pub(crate) const TARGET: Target =
    Target { name: "packets", check, seeds, max_bytes: 512, uses_files: false };

thread_local! {
    static PROGRAMS: RefCell<Programs> = RefCell::new(Programs::load().expect("the kernel takes them"));
}

/// libFuzzer keeps an input that raises a counter in this section for the first time.
#[allow(unsafe_code)]
#[unsafe(link_section = "__libfuzzer_extra_counters")]
#[used]
static DECISIONS: Counters = Counters([const { AtomicU8::new(0) }; 4096]);

/// It reads and clears them by words.
#[repr(align(64))]
struct Counters([AtomicU8; 4096]);

/// The input is a byte of settings and some frames, each after a byte for its way and its length.
fn check(input: &[u8]) -> Option<()> {
    let (&flags, mut frames) = input.split_first()?;
    let settings = &settings(flags);
    let mut passed = None;
    PROGRAMS.with_borrow_mut(|programs| {
        programs.reset(settings, LINK_MAC).expect("the maps take it");
        while let Some((way, frame)) = frames.split_off_first().zip(take(&mut frames)) {
            let (program, origin) = WAYS[usize::from(*way) % WAYS.len()];
            let (fate, events) = match programs.run(program, origin, frame) {
                Ok(outcome) => outcome,
                // The kernel's test run insists on whole Ethernet and IP headers.
                Err(_) if frame.len() < 54 => continue,
                Err(error) => panic!("{error}"),
            };
            note(flags, origin, Frame(frame), &fate, &events);
            match origin {
                LINK => assert_contained(Frame(frame), &fate, settings),
                GATEWAY_VETH => assert_returned(&fate),
                _ => assert_shielded(Frame(frame), &fate, origin, settings),
            }
            passed = passed.or((fate != Fate::Dropped).then_some(()));
        }
    });
    passed
}

/// Only direct flows continue to the host; all else is answered, or reaches the gateway by an alias.
fn assert_contained(sent: Frame, fate: &Fate, settings: &Settings) {
    match fate {
        Fate::Dropped => {}
        Fate::Continued(_) => {
            assert!(!settings.rules.is_empty() && !settings.quarantined, "it reaches the host");
            let is_direct = sent.protocol() == Some(TCP)
                && (is_service(sent.end(DESTINATION)) || sent.end(SOURCE).port() == INGRESS);
            assert!(is_direct || sent.is_discovery(2, 136), "it reaches the host");
        }
        // An answer has the MAC of the sandbox's interface, which a sandbox can also forge.
        Fate::Redirected(out) if out[..12] == [&sent.0[6..12], &LINK_MAC].concat() => {}
        Fate::Redirected(out) => {
            let (out, to) = (Frame(out), sent.end(DESTINATION));
            assert!(!settings.quarantined && is_alias(out.end(SOURCE).ip()), "{:02x?}", out.0);
            assert_eq!((out.end(DESTINATION), out.0.len()), (to, sent.0.len()));
            assert!(!to.ip().is_loopback() && !to.ip().is_multicast() && !is_alias(to.ip()));
            let is_open = out.protocol() == Some(UDP) && matches!(to.port(), 53 | 1000..=2000);
            assert!(is_open || out.protocol() == Some(TCP));
        }
    }
}

/// Nothing gets in but what a rule names, and the questions and errors that its flows need.
fn assert_shielded(sent: Frame, fate: &Fate, origin: u32, settings: &Settings) {
    if *fate == Fate::Dropped {
        return;
    }
    assert!(!settings.rules.is_empty() && !settings.quarantined, "it gets in");
    assert_eq!(*fate, Fate::Continued(sent.0.to_vec()));
    let is_from_host = origin == HOST;
    assert!(match sent.protocol() {
        Some(TCP) => {
            is_service(sent.end(SOURCE)) || is_from_host && sent.end(DESTINATION).port() == INGRESS
        }
        _ if sent.is_discovery(1, 135) => is_from_host,
        Some(ICMP | ICMP6) => matches!(sent.transport(), [2 | 3, ..]),
        _ => false,
    });
}

/// What the gateway sends goes to the sandbox, or nowhere.
fn assert_returned(fate: &Fate) {
    match fate {
        Fate::Dropped => {}
        Fate::Redirected(out) => assert_eq!(out[6..12], LINK_MAC),
        Fate::Continued(_) => panic!("it reaches the host"),
    }
}

fn note(flags: u8, origin: u32, frame: Frame, fate: &Fate, events: &[Event]) {
    let mut hasher = DefaultHasher::new();
    let protocol = frame.protocol().filter(|it| [TCP, UDP, ICMP, ICMP6].contains(it));
    (flags & 3, origin, frame.is_v6(), protocol, discriminant(fate)).hash(&mut hasher);
    for event in events {
        let refusal = if let Event::Refused(it) = event { Some(it.refusal as u8) } else { None };
        refusal.hash(&mut hasher);
    }
    let index = usize::try_from(hasher.finish() % 4096).expect("it is small");
    DECISIONS.0[index].store(1, Ordering::Relaxed);
}

fn settings(flags: u8) -> Settings {
    let direct = SERVICES
        .map(DirectRule::ToService)
        .into_iter()
        .chain([DirectRule::FromHost(INGRESS..=INGRESS)]);
    Settings {
        rules: direct.filter(|_| flags & 1 != 0).collect(),
        quarantined: flags & 2 != 0,
        ipv6: flags & 4 == 0,
        recording: flags & 8 == 0,
        worker_uid: 1000,
        udp_ports: vec![1000..=2000],
        addresses: OWN.into_iter().filter(|_| flags & 16 == 0).collect(),
        ..Settings::default()
    }
}

fn is_service(end: SocketAddr) -> bool {
    SERVICES.contains(&end)
}

fn is_alias(address: IpAddr) -> bool {
    let (prefix, bits) = match address {
        IpAddr::V4(address) => (0, address.to_bits().into()),
        IpAddr::V6(address) => (ALIAS_PREFIX_V6, address.to_bits()),
    };
    bits & !0xf == prefix | u128::from(Programs::ID.alias().to_bits())
}

/// Read by fixed offsets, since no packet with options may pass.
#[derive(Clone, Copy)]
struct Frame<'a>(&'a [u8]);

impl Frame<'_> {
    fn is_v6(self) -> bool {
        self.0[12..14] == [0x86, 0xdd]
    }

    /// `None` unless it is IP, without options and no fragment.
    fn protocol(self) -> Option<u8> {
        match self.0[12..] {
            [8, 0, 0x45, _, _, _, _, _, high, 0, _, it, ..] if high & 0x3f == 0 => Some(it),
            [0x86, 0xdd, 0x60..=0x6f, _, _, _, _, _, it, ..] => Some(it),
            _ => None,
        }
    }

    fn transport(&self) -> &[u8] {
        &self.0[if self.is_v6() { 54 } else { 34 }..]
    }

    fn end(self, end: usize) -> SocketAddr {
        let number = |bytes: &[u8]| bytes.iter().fold(0, |sum, &it| sum << 8 | u128::from(it));
        let field = |Range { start, end: next }: Range<usize>| {
            number(&self.0[start + end * (next - start)..][..next - start])
        };
        let address = match self.is_v6() {
            true => IpAddr::V6(field(22..38).into()),
            false => IpAddr::V4(u32::try_from(field(26..30)).expect("it has four bytes").into()),
        };
        let port = &self.transport()[2 * end..];
        (address, u16::from_be_bytes([port[0], port[1]])).into()
    }

    fn is_discovery(self, arp_operation: u8, icmp6_type: u8) -> bool {
        self.0[12..].starts_with(&[8, 6, 0, 1, 8, 0, 6, 4, 0, arp_operation])
            || self.is_v6() && self.protocol() == Some(ICMP6) && self.transport()[0] == icmp6_type
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let [out, host, neighbour, gateway] = [0, 1, 2, 3];
    let input = |flags: u8, frames: &[(u8, Vec<u8>)]| {
        let frames =
            frames.iter().flat_map(|(way, frame)| [vec![*way], prefixed(1, frame)].concat());
        Vec::from_iter([flags].into_iter().chain(frames))
    };
    let alias = Programs::ID.alias();
    let aliases: [IpAddr; 2] =
        [alias.into(), Ipv6Addr::from(ALIAS_PREFIX_V6 | u128::from(alias.to_bits() + 8)).into()];
    let mut seeds = Vec::new();
    for ((ip, service), alias) in OWN.into_iter().zip(SERVICES).zip(aliases) {
        let at = |ip, port| SocketAddr::new(ip, port);
        let (own, server, web) = (at(ip, 40_000), at(ip, INGRESS), at(service.ip(), 443));
        let (syn, syn_ack) = (&Content::Tcp(false), &Content::Tcp(true));
        let quote = frame(own, service, syn)[14..].to_vec();
        let error = &Content::Icmp(if ip.is_ipv4() { 3 } else { 2 }, quote);
        let query = frame(own, at(web.ip(), 53), &Content::Udp);
        seeds.extend([
            input(0, &[(out, frame(own, web, syn)), (gateway, frame(web, at(alias, 1), syn_ack))]),
            input(0, &[(out, query), (gateway, frame(web, at(alias, 1), error))]),
            input(0, &[(out, frame(own, web, &Content::Udp)), (out, frame(own, web, error))]),
            input(1, &[(host, frame(web, server, syn)), (out, frame(server, web, syn_ack))]),
            input(1, &[(out, frame(own, service, syn)), (neighbour, frame(service, own, syn_ack))]),
            input(1, &[(out, frame(own, service, syn)), (neighbour, frame(web, own, error))]),
        ]);
        let [question, answer] = [(web, own, 0), (own, web, 1)].map(|(from, to, answers)| {
            match (from.ip(), to.ip(), ip) {
                (IpAddr::V4(from), IpAddr::V4(to), _) => {
                    let header = [8, 6, 0, 1, 8, 0, 6, 4, 0, 1 + answers];
                    let ends = [&OWN_MAC[..], &from.octets(), &LINK_MAC, &to.octets()].concat();
                    [&LINK_MAC[..], &OWN_MAC, &header, &ends].concat()
                }
                _ => frame(from, to, &Content::Icmp(135 + answers, OWN_V6.octets().into())),
            }
        });
        seeds.push(input(1, &[(host, question.clone()), (out, answer), (out, question)]));
    }
    seeds
}

enum Content {
    /// A SYN, and whether it acknowledges one.
    Tcp(bool),
    Udp,
    Icmp(u8, Vec<u8>),
}

fn frame(from: SocketAddr, to: SocketAddr, content: &Content) -> Vec<u8> {
    let ethernet = PacketBuilder::ethernet2(OWN_MAC, LINK_MAC);
    let ip = match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => ethernet.ipv6(from.octets(), to.octets(), 255),
        mixed => panic!("{mixed:?} are of two families"),
    };
    let mut frame = Vec::new();
    let written = match content {
        &Content::Tcp(ack) => {
            let mut header = TcpHeader::new(from.port(), to.port(), 1, 512);
            (header.syn, header.ack) = (true, ack);
            ip.tcp_header(header).write(&mut frame, &[])
        }
        Content::Udp => ip.udp(from.port(), to.port()).write(&mut frame, b"data"),
        Content::Icmp(kind, body) if from.is_ipv4() => {
            ip.icmpv4_raw(*kind, 4, [0; 4]).write(&mut frame, body)
        }
        Content::Icmp(kind, body) => ip.icmpv6_raw(*kind, 0, [0; 4]).write(&mut frame, body),
    };
    written.expect("a vector takes it");
    frame
}

const WAYS: [(&str, u32); 4] = [
    ("from_sandbox", LINK),
    ("to_sandbox", HOST),
    ("to_sandbox", NEIGHBOUR),
    ("from_gateway", GATEWAY_VETH),
];
const OWN_MAC: [u8; 6] = [2, 0, 0, 0, 0, 0xa];
const LINK_MAC: [u8; 6] = [2, 0, 0, 0, 0, 0xb];
const OWN_V6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 2);
const OWN: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::new(10, 0, 0, 2)), IpAddr::V6(OWN_V6)];
const SERVICES: [SocketAddr; 2] = [
    SocketAddr::new(IpAddr::V4(Ipv4Addr::new(203, 0, 113, 10)), 5432),
    SocketAddr::new(IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 0x10)), 5432),
];
const INGRESS: u16 = 8080;
const ALIAS_PREFIX_V6: u128 = 0x100 << 112;
const SOURCE: usize = 0;
const DESTINATION: usize = 1;
const ICMP: u8 = 1;
const TCP: u8 = 6;
const UDP: u8 = 17;
const ICMP6: u8 = 58;
