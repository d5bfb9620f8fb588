//! Records what the datapath reports: refused packets, and direct flows.

use outgate_api::denial::advise;
use outgate_api::record::{Direction, Ending, Entry, Event, Reason, Remedy, Verdict};
use outgate_common::random;
use outgate_ebpf::{self as ebpf, Flow, FlowEnd, Refused, SandboxId};

use super::State;
use crate::sandbox::AttachedSandbox;

impl State {
    /// Records a batch of what is waiting in the kernel's ring, and says whether there was any.
    pub(super) fn record_kernel_events(&mut self) -> bool {
        let events = self.parts.gateway.events();
        let any = !events.is_empty();
        events.into_iter().for_each(|(slot, event)| self.record(slot, event));
        any
    }

    pub(super) fn record(&mut self, slot: SandboxId, event: ebpf::Event) {
        let leaving = || self.departures.iter().map(|it| &it.sandbox).find(|it| it.slot == slot);
        let attached = self.names.get(&slot).and_then(|name| self.desired.sandboxes.get(name));
        let Some(sandbox) = attached.or_else(leaving) else {
            return;
        };
        let denial = |event, refusal, count| {
            self.parts.metrics.count_drops(reason(refusal), count);
            Entry {
                verdict: Some(Verdict::Deny),
                reason: Some(reason(refusal)),
                ..sandbox.entry(event)
            }
        };
        let mut entry = match event {
            ebpf::Event::Refused(packet) => Entry {
                direction: Some(if packet.inbound { Direction::In } else { Direction::Out }),
                protocol: Some(protocol(&packet).into()),
                address: packet.peer,
                port: packet.port,
                ..denial(Event::Packet, packet.refusal, 1)
            },
            ebpf::Event::Unreported(refusal, count) => {
                Entry { count: Some(count), ..denial(Event::Gap, refusal, count) }
            }
            ebpf::Event::Opened(flow) => {
                self.parts
                    .metrics
                    .direct_flows
                    .with_label_values(&[if flow.inbound { "in" } else { "out" }])
                    .inc();
                let id =
                    self.flow_ids.entry((slot, flow)).or_insert_with(|| random::id::<8>().into());
                Entry { flow: Some(id.clone()), ..direct(sandbox, Event::Connect, flow) }
            }
            ebpf::Event::Closed(flow, totals) => Entry {
                flow: self.flow_ids.remove(&(slot, flow)),
                bytes_out: Some(totals.bytes_out),
                bytes_in: Some(totals.bytes_in),
                duration_ms: totals.duration.as_millis().try_into().ok(),
                ended: Some(match totals.end {
                    FlowEnd::Finished => Ending::Closed,
                    FlowEnd::Reset => Ending::Reset,
                    FlowEnd::Unanswered => Ending::Unreachable,
                    FlowEnd::Cut => Ending::Aborted,
                }),
                upstream_local: Some(flow.own),
                upstream_remote: Some(flow.peer),
                ..direct(sandbox, Event::Close, flow)
            },
        };
        if (entry.event, entry.reason) == (Event::Packet, Some(Reason::Udp)) {
            let how = Remedy::of(sandbox.state.attachment.one_command);
            advise(&mut entry, &self.desired.judge(&sandbox.effective.policy), how, false);
        }
        self.parts.journal.append(&entry);
    }
}

fn direct(sandbox: &AttachedSandbox, event: Event, flow: Flow) -> Entry {
    let (direction, reason, port) = match flow.inbound {
        true => (Direction::In, Reason::Ingress, flow.own.port()),
        false => (Direction::Out, Reason::Passthrough, flow.peer.port()),
    };
    Entry {
        direction: Some(direction),
        verdict: Some(Verdict::Allow),
        reason: Some(reason),
        protocol: Some("tcp".into()),
        address: Some(flow.peer.ip()),
        port: Some(port),
        ..sandbox.entry(event)
    }
}

fn protocol(packet: &Refused) -> String {
    match (packet.peer, i32::from(packet.protocol)) {
        (None, ether_type) => format!("ether:{ether_type:#06x}"),
        (Some(_), libc::IPPROTO_TCP) => "tcp".into(),
        (Some(_), libc::IPPROTO_UDP) => "udp".into(),
        (Some(_), libc::IPPROTO_ICMP | libc::IPPROTO_ICMPV6) => "icmp".into(),
        (Some(_), number) => format!("ip:{number}"),
    }
}

fn reason(refusal: ebpf::Refusal) -> Reason {
    use ebpf::Refusal::*;
    match refusal {
        Udp => Reason::Udp,
        Icmp => Reason::Icmp,
        IpProtocol => Reason::IpProtocol,
        EtherType => Reason::EtherType,
        Vlan => Reason::Vlan,
        Fragment => Reason::Fragment,
        IpOptions => Reason::IpOptions,
        Malformed => Reason::MalformedPacket,
        Multicast => Reason::Multicast,
        Reserved => Reason::ReservedAddress,
        NoIpv6 => Reason::NoIpv6,
        Inbound => Reason::Inbound,
        ProxyInbound => Reason::SandboxAddress,
        ForeignSource => Reason::ForeignSource,
        Quarantine => Reason::Quarantine,
        ConnectionRate => Reason::ConnectionRate,
        QueryRate => Reason::QueryLimit,
        DatagramRate => Reason::DatagramLimit,
        FlowLimit => Reason::ConnectionLimit,
        Unrecorded => Reason::JournalUnavailable,
    }
}
