//! Telling the datapath what to let through, and recording what it reports.

use std::cell::OnceCell;

use jiff::Timestamp;
use outgate_api::denial::advise;
use outgate_api::record::{Action, Direction, Ending, Entry, Event, Reason, Remedy, Verdict};
use outgate_ebpf::{
    self as ebpf, Finding, Flow, FlowEnd, Interface, Refused, Rule, SandboxId, Settings,
};
use outgate_policy::{Guard, Ingress, Judge, Limits, Peer, Policy};
use tracing::{error, warn};

use super::{Supervisor, new_id};
use crate::error::Refusal;
use crate::sandbox::{Facts, Sandbox};

impl Supervisor {
    /// Records a batch of what is waiting in the kernel's ring, and says whether there was any.
    pub(crate) fn record_kernel_events(&mut self) -> bool {
        let events = self.gateway.events();
        let any = !events.is_empty();
        self.record_all(events);
        any
    }

    pub(crate) async fn follow_links(&mut self) {
        let findings = self.gateway.follow_links();
        self.act_on(findings).await;
    }

    pub(super) async fn patrol_kernel(&mut self) {
        let findings = self.gateway.check_attachments();
        self.act_on(findings).await;
        // A flow's beginning must be recorded before its end.
        self.record_kernel_events();
        let events = self.gateway.collect();
        self.record_all(events);
    }

    /// Closes a sandbox in the kernel for good, and records its last events.
    pub(super) fn unlatch(&mut self, slot: SandboxId) -> Option<Interface> {
        let (interface, events) = self.gateway.remove(slot)?;
        self.record_kernel_events();
        self.record_all(events.into_iter().map(|event| (slot, event)));
        self.flow_ids.retain(|(owner, _), _| *owner != slot);
        self.names.remove(&slot);
        Some(interface)
    }

    /// Gives the kernel a sandbox's present settings.
    pub(super) fn try_open(&mut self, name: &str) -> Result<(), Refusal> {
        let sandbox = self.sandbox(name)?;
        let (slot, mut settings) =
            (sandbox.slot, self.settings(&sandbox.facts, &sandbox.effective.policy));
        // A new ceiling can cut `ingress` into more ranges than fit.
        if let Err(error) = settings.check() {
            error!(sandbox = name, %error, "its inbound and passthrough flows are closed");
            settings.rules.clear();
        }
        Ok(self.gateway.configure(slot, settings)?)
    }

    /// Like [`Self::try_open`]. If it fails the sandbox is closed, and the next patrol tries again.
    pub(super) fn open(&mut self, name: &str) {
        if let Err(refusal) = self.try_open(name) {
            error!(sandbox = name, %refusal, "cannot configure the datapath; the sandbox is closed");
            self.unopened = true;
        }
    }

    pub(super) fn open_all(&mut self) {
        self.all_names().iter().for_each(|name| self.open(name));
    }

    pub(super) fn settings(&self, facts: &Facts, policy: &Policy) -> Settings {
        let ceiling = self.ceiling().map(|ceiling| &**ceiling);
        let judge = Judge { policy, ceiling, guard: &Guard::default(), now: Timestamp::now() };
        let probes = facts.attachment.pod.iter().flat_map(|_| probes(&judge));
        let ingress =
            judge.ingress().into_iter().chain(probes).map(|Ingress { from, ports }| match from {
                Peer::Host => Rule::FromHost(ports),
                Peer::Net(network) => Rule::FromNetwork(network, ports),
            });
        // The worker holds a policy's exact limit and says why; the kernel sheds what is far past it.
        let shed_rate = match judge.limits().connections_per_second {
            Some(rate) => rate.saturating_mul(2).max(MIN_SHED_RATE),
            None => Limits::DEFAULT_RATE,
        };
        Settings {
            quarantined: facts.quarantined,
            ipv6: self.host.ipv6,
            recording: self.recording,
            worker_uid: self.config.worker_uid,
            connections_per_second: Some(shed_rate),
            udp_ports: judge.udp_ports(),
            addresses: facts.addresses.clone(),
            rules: ingress
                .chain(facts.attachment.passthrough.iter().copied().map(Rule::ToService))
                .collect(),
        }
    }

    async fn act_on(&mut self, findings: Vec<(SandboxId, Finding)>) {
        for (slot, finding) in findings {
            let Some(name) = self.names.get(&slot).cloned() else { continue };
            let outcome = match finding {
                Finding::Vanished => {
                    self.remove(&name, None, "its interface vanished").await;
                    continue;
                }
                Finding::Restored => "ours is first again",
                Finding::TakenDown => "the link was taken down",
            };
            warn!(sandbox = name, outcome, "another program got in front of ours");
            self.metrics.tamperings.inc();
            if let Ok(sandbox) = self.sandbox(&name) {
                self.journal.append(&sandbox.change(Action::Tamper, None, Some(outcome.into())));
            }
            if finding == Finding::TakenDown {
                self.remove(&name, None, outcome).await;
            }
        }
    }

    fn record_all(&mut self, events: impl IntoIterator<Item = (SandboxId, ebpf::Event)>) {
        // It lists every sandbox's addresses, so it is made once, if any advice needs it.
        let guard = OnceCell::new();
        events.into_iter().for_each(|(slot, event)| self.record(slot, event, &guard));
    }

    fn record(&mut self, slot: SandboxId, event: ebpf::Event, guard: &OnceCell<Guard>) {
        let Some(sandbox) = self.names.get(&slot).and_then(|name| self.sandboxes.get(name)) else {
            return;
        };
        let denial = |event, refusal, count| {
            self.metrics.count_drops(reason(refusal), count);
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
                self.metrics
                    .direct_flows
                    .with_label_values(&[if flow.inbound { "in" } else { "out" }])
                    .inc();
                let id = self.flow_ids.entry((slot, flow)).or_insert_with(|| new_id().into());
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
            let guard = guard.get_or_init(|| self.host_facts().guard);
            let how = Remedy::of(sandbox.facts.attachment.one_command);
            advise(&mut entry, &self.judge(sandbox, guard), how, false);
        }
        self.journal.append(&entry);
    }
}

/// The ways in for a kubelet's probes. CNI does not say which ports a pod has, so they are all
/// those that the ceiling opens to the host.
fn probes(judge: &Judge) -> Vec<Ingress> {
    let Some(ceiling) = judge.ceiling else {
        return vec![Ingress { from: Peer::Host, ports: 1..=u16::MAX }];
    };
    let mut ways = Judge { policy: ceiling, ceiling: None, ..*judge }.ingress();
    ways.retain(|way| way.from == Peer::Host);
    ways
}

fn direct(sandbox: &Sandbox, event: Event, flow: Flow) -> Entry {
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

/// Under this many SYNs a second, the worker can refuse each one itself.
const MIN_SHED_RATE: u32 = 100;
