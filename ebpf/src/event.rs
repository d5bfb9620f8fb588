//! What the programs report: refused packets, and the beginning and end of direct flows.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use aya::maps::{MapData, RingBuf};

use crate::layout;
use crate::process::{Process, ProcessTable};
use crate::refusal::Refusal;
use crate::sandbox_id::SandboxId;

/// Something that happened to a sandbox in the kernel.
#[derive(Debug, PartialEq)]
pub enum Event {
    /// A packet was refused.
    Refused(Refused),
    /// This many more were refused, too fast to be reported singly.
    Unreported(Refusal, u64),
    /// A direct flow began, by a process of the sandbox if that is known.
    Opened(Flow, Option<Process>),
    /// A direct flow is still open, and has moved these bytes out and in.
    Counted(Flow, [u64; 2]),
    /// A direct flow is over.
    Closed(Flow, FlowTotals),
}

/// A refused packet.
#[derive(Debug, PartialEq)]
pub struct Refused {
    /// Why.
    pub refusal: Refusal,
    /// It was on its way to the sandbox.
    pub inbound: bool,
    /// The IP protocol, or without a `peer` the EtherType.
    pub protocol: u16,
    /// The address at the other end from the sandbox, if the packet was IP.
    pub peer: Option<IpAddr>,
    /// The destination port, if it had one.
    pub port: Option<u16>,
    /// The process of the sandbox that sent it, if that is known.
    pub process: Option<Process>,
}

/// A TCP connection that passes the proxy by: inbound, or to a passthrough.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Flow {
    /// The sandbox's end.
    pub own: SocketAddr,
    /// The other end.
    pub peer: SocketAddr,
    /// The peer opened it.
    pub inbound: bool,
}

/// How a direct flow went.
#[derive(Debug, PartialEq)]
pub struct FlowTotals {
    /// Payload from the sandbox, retransmissions included.
    pub bytes_out: u64,
    /// Payload to the sandbox, likewise.
    pub bytes_in: u64,
    /// From its first packet to its last.
    pub duration: Duration,
    /// How it ended.
    pub end: FlowEnd,
}

/// How a direct flow ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FlowEnd {
    /// Both sides sent a FIN.
    Finished,
    /// One sent a reset.
    Reset,
    /// The SYN was never answered.
    Unanswered,
    /// We forgot it: it was idle for too long, or is no longer allowed.
    Cut,
}

/// Takes each event. The kernel forgets an event only after this has returned, so that whatever
/// process is killed when, none is lost.
pub type EventHandler<'a> = &'a mut dyn FnMut(SandboxId, Event);

/// Passes on up to `most` entries of the ring, and returns whether there were any.
pub(crate) fn drain(
    ring: &mut RingBuf<MapData>,
    processes: Option<&ProcessTable>,
    most: usize,
    handle: EventHandler,
) -> bool {
    let mut taken = 0;
    while taken < most
        && let Some(bytes) = ring.next()
    {
        layout::RawEvent::read(&bytes).iter().for_each(|raw| decode(raw, processes, handle));
        taken += 1;
    }
    taken > 0
}

fn decode(raw: &layout::RawEvent, processes: Option<&ProcessTable>, handle: EventHandler) {
    let id = SandboxId(raw.key.id);
    let process = processes.and_then(|table| table.get(id, raw.process));
    let inbound = raw.inbound != 0;
    let refusal = usize::from(raw.refusal).checked_sub(1).and_then(|n| Refusal::ALL.get(n));
    let Some(&refusal) = refusal else {
        if raw.replaced.opened != 0 {
            handle(id, closed(&raw.key, &raw.replaced));
        }
        return handle(id, Event::Opened(flow(&raw.key, inbound), process));
    };
    let peer = (raw.key.peer.0 != [0; 16]).then(|| raw.key.peer.into());
    let port = Some(if inbound { raw.key.own_port } else { raw.key.peer_port }).filter(|&p| p != 0);
    let refused = Refused { refusal, inbound, protocol: raw.protocol, peer, port, process };
    handle(id, Event::Refused(refused));
}

pub(crate) fn closed(key: &layout::FlowKey, entry: &layout::FlowState) -> Event {
    let totals = FlowTotals {
        bytes_out: entry.bytes_out,
        bytes_in: entry.bytes_in,
        duration: Duration::from_nanos(entry.seen.saturating_sub(entry.opened)),
        end: end_of(entry),
    };
    Event::Closed(flow_of(key, entry), totals)
}

pub(crate) fn counted(key: &layout::FlowKey, entry: &layout::FlowState) -> Event {
    Event::Counted(flow_of(key, entry), [entry.bytes_out, entry.bytes_in])
}

/// How the flow would have ended, were it over now.
pub(crate) fn end_of(entry: &layout::FlowState) -> FlowEnd {
    if entry.flags & layout::FLOW_FINISHED == layout::FLOW_FINISHED {
        FlowEnd::Finished
    } else if entry.flags & layout::FLOW_RESET != 0 {
        FlowEnd::Reset
    } else if entry.flags & layout::FLOW_ANSWERED == 0 {
        FlowEnd::Unanswered
    } else {
        FlowEnd::Cut
    }
}

fn flow_of(key: &layout::FlowKey, entry: &layout::FlowState) -> Flow {
    flow(key, u32::from(entry.kinds) != layout::TO_SERVICE)
}

fn flow(key: &layout::FlowKey, inbound: bool) -> Flow {
    Flow {
        own: SocketAddr::new(key.own.into(), key.own_port),
        peer: SocketAddr::new(key.peer.into(), key.peer_port),
        inbound,
    }
}
