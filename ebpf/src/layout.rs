//! The types of `bpf/maps.h` and `bpf/socket_owner.h`, which document them.
#![allow(unsafe_code)]

use std::net::{IpAddr, Ipv6Addr};

use crate::refusal::Refusal;

pub(crate) const MAX_RULES: usize = 32;
pub(crate) const MAX_UDP_RANGES: usize = 8;
pub(crate) const MAX_ADDRESSES: usize = 4;
pub(crate) const PROCESSES_EACH: u32 = 256;
/// `NOT_REFUSED` and each refusal.
const REFUSAL_COUNT: usize = 1 + Refusal::ALL.len();

pub(crate) const FROM_IPV4: u32 = 1;
pub(crate) const FROM_IPV6: u32 = 2;
pub(crate) const FROM_HOST: u32 = 4;
pub(crate) const TO_SERVICE: u32 = 8;

pub(crate) const HAS_PEER: u32 = 1;
pub(crate) const QUARANTINED: u32 = 2;
pub(crate) const NO_IPV6: u32 = 4;
pub(crate) const UNRECORDED: u32 = 8;
pub(crate) const NO_PROCESSES: u32 = 16;
pub(crate) const HAS_STEPS: u32 = 32;

pub(crate) const FLOW_ANSWERED: u32 = 1;
pub(crate) const FLOW_FINISHED: u32 = 2 | 4;
pub(crate) const FLOW_RESET: u32 = 8;

#[derive(Clone, Copy, Default)]
#[repr(C, align(4))]
pub(crate) struct RawAddress(pub(crate) [u8; 16]);

impl From<IpAddr> for RawAddress {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(v4) => Self(v4.to_ipv6_mapped().octets()),
            IpAddr::V6(v6) => Self(v6.octets()),
        }
    }
}

impl From<RawAddress> for IpAddr {
    fn from(address: RawAddress) -> Self {
        Ipv6Addr::from(address.0).to_canonical()
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct RawRule {
    pub(crate) network: RawAddress,
    pub(crate) mask: RawAddress,
    pub(crate) ports: [u16; 2],
    pub(crate) kind: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct SandboxEntry {
    pub(crate) id: u32,
    pub(crate) ifindex: u32,
    pub(crate) gateway_veth: u32,
    pub(crate) flags: u32,
    pub(crate) worker_uid: u32,
    pub(crate) connections_per_second: u32,
    pub(crate) flows_retired: u32,
    pub(crate) rule_count: u32,
    pub(crate) mac: [u8; 6],
    pub(crate) padding: u16,
    pub(crate) udp: [[u16; 2]; MAX_UDP_RANGES],
    pub(crate) addresses: [RawAddress; MAX_ADDRESSES],
    pub(crate) rules: [RawRule; MAX_RULES],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct SandboxCounters {
    pub(crate) unreported: [u64; REFUSAL_COUNT],
    private: [u64; 66],
}

impl SandboxCounters {
    pub(crate) const NEW: Self = Self { unreported: [0; REFUSAL_COUNT], private: [0; 66] };
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct FlowKey {
    pub(crate) id: u32,
    pub(crate) own: RawAddress,
    pub(crate) peer: RawAddress,
    pub(crate) own_port: u16,
    pub(crate) peer_port: u16,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct FlowState {
    pub(crate) bytes_out: u64,
    pub(crate) bytes_in: u64,
    pub(crate) opened: u64,
    pub(crate) seen: u64,
    pub(crate) flags: u32,
    pub(crate) kinds: u16,
    peer_mac: [u8; 6],
    padding: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct RawEvent {
    pub(crate) replaced: FlowState,
    pub(crate) key: FlowKey,
    pub(crate) process: u32,
    pub(crate) refusal: u8,
    pub(crate) inbound: u8,
    pub(crate) protocol: u16,
}

impl RawEvent {
    pub(crate) fn read(bytes: &[u8]) -> Option<Self> {
        let bytes: [u8; size_of::<Self>()] = bytes.try_into().ok()?;
        // SAFETY: the sizes are equal, and `RawEvent` is `Pod`.
        Some(unsafe { std::mem::transmute::<[u8; size_of::<Self>()], Self>(bytes) })
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct RawProcess {
    pub(crate) pid: u32,
    pub(crate) is_whole: u32,
    pub(crate) step_limit: u64,
    pub(crate) path: [u8; 256],
    pub(crate) sandbox: u32,
    pub(crate) number: u32,
}

impl RawProcess {
    pub(crate) const EMPTY: Self =
        Self { pid: 0, is_whole: 0, step_limit: 0, path: [0; 256], sandbox: 0, number: 0 };
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct ProcessNumbers {
    pub(crate) last: u32,
    by_pid: [u32; 32],
}

macro_rules! shared {
    ($($type:ty = $size:literal),+) => {$(
        // SAFETY: repr(C) with integer fields only, and their sizes sum to the size asserted below,
        // so there is no padding and any bytes form a valid value.
        unsafe impl aya::Pod for $type {}
        const _: () = assert!(size_of::<$type>() == $size);
    )+};
}

shared!(SandboxEntry = 1416, SandboxCounters = 696, FlowKey = 40, FlowState = 48, RawEvent = 96);
shared!(RawProcess = 280, ProcessNumbers = 132);
