//! Frames for the tables. etherparse computes every length and checksum, so to equal one of these
//! is to be valid by an independent reckoning.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use etherparse::{PacketBuilder, TcpHeader};

pub(super) type Mac = [u8; 6];

pub(super) const OWN_MAC: Mac = [2, 0, 0, 0, 0, 0xa];
/// That of the sandbox's host-side interface.
pub(super) const LINK_MAC: Mac = [2, 0, 0, 0, 0, 0xb];
pub(super) const PEER_MAC: Mac = [2, 0, 0, 0, 0, 0xc];
pub(super) const OTHER_MAC: Mac = [2, 0, 0, 0, 0, 0xd];
pub(super) const BROADCAST: Mac = [0xff; 6];

pub(super) const FIN: u8 = 0x01;
pub(super) const SYN: u8 = 0x02;
pub(super) const RST: u8 = 0x04;
pub(super) const ACK: u8 = 0x10;

pub(super) const ETHERNET_SIZE: usize = 14;
pub(super) const OWN_PORT: u16 = 40_000;

/// The addresses and numbers of one IP version.
#[derive(Clone, Copy)]
pub(super) struct Family {
    pub(super) own: IpAddr,
    /// On the sandbox's link.
    pub(super) peer: IpAddr,
    /// Also on the link, and named by no rule.
    pub(super) stranger: IpAddr,
    pub(super) remote: IpAddr,
    pub(super) ip_size: usize,
    /// ICMP types and codes.
    pub(super) echo: [u8; 2],
    pub(super) port_unreachable: [u8; 2],
    pub(super) prohibited: [u8; 2],
    pub(super) too_big: [u8; 2],
}

pub(super) const V4: Family = Family {
    own: IpAddr::V4(Ipv4Addr::new(10, 0, 0, 2)),
    peer: IpAddr::V4(Ipv4Addr::new(10, 0, 0, 3)),
    stranger: IpAddr::V4(Ipv4Addr::new(10, 0, 0, 4)),
    remote: IpAddr::V4(Ipv4Addr::new(203, 0, 113, 10)),
    ip_size: 20,
    echo: [8, 0],
    port_unreachable: [3, 3],
    prohibited: [3, 13],
    too_big: [3, 4],
};

pub(super) const V6: Family = Family {
    own: IpAddr::V6(Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 2)),
    peer: IpAddr::V6(Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 3)),
    stranger: IpAddr::V6(Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 4)),
    remote: IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 0x10)),
    ip_size: 40,
    echo: [128, 0],
    port_unreachable: [1, 4],
    prohibited: [1, 1],
    too_big: [2, 0],
};

pub(super) const FAMILIES: [Family; 2] = [V4, V6];

/// Each of these goes from the sandbox to the remote address.
impl Family {
    pub(super) fn tcp(self, port: u16, flags: u8) -> Packet {
        self.packet(port, Kind::Tcp { flags, sequence: 1000, acknowledgement: 2000 })
    }

    pub(super) fn udp(self, port: u16) -> Packet {
        self.packet(port, Kind::Udp).carrying(b"odd")
    }

    pub(super) fn icmp(self, [kind, code]: [u8; 2]) -> Packet {
        self.packet(0, Kind::Icmp { kind, code, rest: [0; 4] })
    }

    fn packet(self, port: u16, kind: Kind) -> Packet {
        let (from, to) = ((self.own, OWN_PORT).into(), (self.remote, port).into());
        Packet { macs: [OWN_MAC, LINK_MAC], from, to, kind, payload: Vec::new() }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Packet {
    /// From and to.
    pub(super) macs: [Mac; 2],
    pub(super) from: SocketAddr,
    pub(super) to: SocketAddr,
    pub(super) kind: Kind,
    pub(super) payload: Vec<u8>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Tcp { flags: u8, sequence: u32, acknowledgement: u32 },
    Udp,
    Icmp { kind: u8, code: u8, rest: [u8; 4] },
}

impl Packet {
    pub(super) fn source(&self, address: IpAddr) -> Self {
        Self { from: (address, self.from.port()).into(), ..self.clone() }
    }

    pub(super) fn source_port(&self, port: u16) -> Self {
        Self { from: (self.from.ip(), port).into(), ..self.clone() }
    }

    pub(super) fn destination(&self, address: IpAddr) -> Self {
        Self { to: (address, self.to.port()).into(), ..self.clone() }
    }

    pub(super) fn macs(&self, from: Mac, to: Mac) -> Self {
        Self { macs: [from, to], ..self.clone() }
    }

    pub(super) fn carrying(&self, payload: &[u8]) -> Self {
        Self { payload: payload.to_vec(), ..self.clone() }
    }

    pub(super) fn reversed(&self) -> Self {
        Self { from: self.to, to: self.from, ..self.macs(self.macs[1], self.macs[0]) }
    }

    /// The ICMP error that quotes this packet's IP header and eight bytes more.
    pub(super) fn error(&self, [kind, code]: [u8; 2]) -> Self {
        let ip_size = if self.from.is_ipv4() { V4.ip_size } else { V6.ip_size };
        let quote = &self.frame()[ETHERNET_SIZE..][..ip_size + 8];
        Self { kind: Kind::Icmp { kind, code, rest: [0; 4] }, ..self.reversed().carrying(quote) }
    }

    /// The reset that this segment's sender would accept.
    pub(super) fn reset(&self) -> Self {
        let Kind::Tcp { flags, sequence, acknowledgement } = self.kind else { panic!("not TCP") };
        let next = sequence.wrapping_add(1);
        let (flags, sequence) =
            if flags & ACK == 0 { (RST | ACK, 0) } else { (RST, acknowledgement) };
        Self { kind: Kind::Tcp { flags, sequence, acknowledgement: next }, ..self.reversed() }
    }

    pub(super) fn frame(&self) -> Vec<u8> {
        let ethernet = PacketBuilder::ethernet2(self.macs[0], self.macs[1]);
        let ip = match (self.from.ip(), self.to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), 64),
            (IpAddr::V6(from), IpAddr::V6(to)) => ethernet.ipv6(from.octets(), to.octets(), 255),
            mixed => panic!("{mixed:?} are of two families"),
        };
        let (mut frame, payload) = (Vec::new(), &self.payload);
        let written = match self.kind {
            Kind::Udp => ip.udp(self.from.port(), self.to.port()).write(&mut frame, payload),
            Kind::Icmp { kind, code, rest } if self.from.is_ipv4() => {
                ip.icmpv4_raw(kind, code, rest).write(&mut frame, payload)
            }
            Kind::Icmp { kind, code, rest } => {
                ip.icmpv6_raw(kind, code, rest).write(&mut frame, payload)
            }
            Kind::Tcp { flags, sequence, acknowledgement } => {
                let mut tcp = TcpHeader::new(self.from.port(), self.to.port(), sequence, 512);
                tcp.acknowledgment_number = acknowledgement;
                [tcp.fin, tcp.syn, tcp.rst, tcp.ack] = [FIN, SYN, RST, ACK].map(|f| flags & f != 0);
                ip.tcp_header(tcp).write(&mut frame, payload)
            }
        };
        written.unwrap();
        frame
    }

    /// The frame with `bytes` written at `offset`, and no checksum fixed.
    pub(super) fn patched(&self, offset: usize, bytes: &[u8]) -> Vec<u8> {
        let mut frame = self.frame();
        frame[offset..][..bytes.len()].copy_from_slice(bytes);
        frame
    }
}

pub(super) fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// Asks for the MAC of `target`: an ARP request or a neighbour solicitation.
pub(super) fn question(asker: (Mac, IpAddr), target: IpAddr) -> Vec<u8> {
    if target.is_ipv4() {
        return arp(1, asker, ([0; 6], target), BROADCAST);
    }
    let group = ([0x33, 0x33, 0xff, 0, 0, 1], ip("ff02::1:ff00:1"));
    discovery([135, 0], asker, group, &[&octets(target), &[1, 1], &asker.0])
}

/// Gives the MAC of `owner`: an ARP reply or a neighbour advertisement.
pub(super) fn answer(owner: (Mac, IpAddr), asker: (Mac, IpAddr)) -> Vec<u8> {
    if owner.1.is_ipv4() {
        return arp(2, owner, asker, asker.0);
    }
    discovery([136, 0xe0], owner, asker, &[&octets(owner.1), &[2, 1], &owner.0])
}

fn arp(operation: u8, sender: (Mac, IpAddr), target: (Mac, IpAddr), to: Mac) -> Vec<u8> {
    let header = [8, 6, 0, 1, 8, 0, 6, 4, 0, operation];
    [&to[..], &sender.0, &header, &sender.0, &octets(sender.1), &target.0, &octets(target.1)]
        .concat()
}

fn discovery(
    [kind, flags]: [u8; 2],
    from: (Mac, IpAddr),
    to: (Mac, IpAddr),
    body: &[&[u8]],
) -> Vec<u8> {
    let packet = V6.packet(0, Kind::Icmp { kind, code: 0, rest: [flags, 0, 0, 0] });
    packet.macs(from.0, to.0).source(from.1).destination(to.1).carrying(&body.concat()).frame()
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(v4) => v4.octets().to_vec(),
        IpAddr::V6(v6) => v6.octets().to_vec(),
    }
}
