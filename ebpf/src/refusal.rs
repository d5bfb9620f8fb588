//! Why the kernel refuses packets.

macro_rules! refusals {
    ($($name:ident: $doc:literal,)+) => {
        /// Why the kernel refused a packet, in the order of `enum refusal`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Refusal {
            $(#[doc = $doc] $name,)+
        }

        impl Refusal {
            pub(crate) const ALL: &[Self] = &[$(Self::$name),+];
        }
    };
}

refusals! {
    Udp: "UDP to a port that no rule opens.",
    Icmp: "ICMP.",
    IpProtocol: "Neither TCP, UDP nor ICMP.",
    EtherType: "Neither IP nor ARP.",
    Vlan: "It had a VLAN tag.",
    Fragment: "An IP fragment.",
    IpOptions: "It had IP options or an extension header.",
    Malformed: "Its headers were cut short or impossible.",
    Multicast: "To a multicast or broadcast address.",
    Reserved: "To an address that is never routed.",
    NoIpv6: "An IPv6 connection from a host without IPv6.",
    Inbound: "Towards the sandbox, with no rule or flow.",
    ProxyInbound: "Towards the sandbox, from our own proxy.",
    ForeignSource: "On a direct flow, from an address or MAC that is not the sandbox's.",
    Quarantine: "The sandbox is in quarantine.",
    ConnectionRate: "Too many SYNs.",
    QueryRate: "Too many DNS queries.",
    DatagramRate: "Too many UDP datagrams.",
    FlowLimit: "Too many direct flows.",
    Unrecorded: "A direct flow that could not have been recorded.",
}
