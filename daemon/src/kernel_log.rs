//! The records of what the datapath reports of one sandbox: refused packets, and direct flows.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use outgate_api::journal::{GapOnCrash, Journal, OpenFlow};
use outgate_api::record::{Direction, Ending, Entry, Event, Identity, Process, Reason, Verdict};
use outgate_common::random;
use outgate_ebpf::{self as ebpf, Flow, FlowEnd, FlowTotals, OrphanedFlows, Refused, SandboxId};
use outgate_policy::escape;

/// Dropping it closes the flows that are still open.
pub(crate) struct KernelLog {
    journal: Journal,
    /// Each open flow, with its `connect` record.
    flows: HashMap<Flow, (Entry, OpenFlow)>,
    /// The refusals that were only counted, because half of the sandbox's share was spent. Anyone
    /// outside can cause them, and must not get the sandbox's direct flows closed by that.
    counts: Option<RefusalCounts>,
}

struct RefusalCounts {
    by_reason: BTreeMap<Reason, Entry>,
    since: Instant,
    _gap: GapOnCrash,
}

impl KernelLog {
    pub(crate) fn new(journal: Journal) -> Self {
        Self { journal, flows: HashMap::new(), counts: None }
    }

    pub(crate) fn is_share_spent(&self) -> bool {
        self.journal.is_share_spent()
    }

    /// Goes on with a flow that an earlier supervisor recorded.
    pub(crate) fn resume(&mut self, connect: Entry, mut open: OpenFlow) {
        let inbound = connect.direction == Some(Direction::In);
        let Some((own, peer)) = connect.upstream_local.zip(connect.upstream_remote) else {
            return open.leave_open();
        };
        open.resume(&self.journal);
        self.flows.insert(Flow { own, peer, inbound }, (connect, open));
    }

    /// Ends the log without closing its flows.
    pub(crate) fn leave_open(mut self) {
        self.flows.drain().for_each(|(_, (_, open))| open.leave_open());
    }

    /// Records an event. `blank` makes an entry about the sandbox, and `complete` may add to a denial.
    pub(crate) fn record(
        &mut self,
        event: ebpf::Event,
        blank: impl Fn(Event) -> Entry,
        complete: impl FnOnce(&mut Entry),
    ) {
        let denial = |event, refusal| Entry {
            verdict: Some(Verdict::Deny),
            reason: Some(match reason(refusal) {
                Reason::JournalUnavailable if self.is_share_spent() => Reason::JournalShare,
                reason => reason,
            }),
            ..blank(event)
        };
        let mut entry = match event {
            ebpf::Event::Refused(packet) => Entry {
                direction: Some(if packet.inbound { Direction::In } else { Direction::Out }),
                protocol: Some(protocol(&packet).into()),
                address: packet.peer,
                port: packet.port,
                ..caused_by(packet.process, denial(Event::Packet, packet.refusal))
            },
            ebpf::Event::Unreported(refusal, count) => {
                Entry { count: Some(count), ..denial(Event::Gap, refusal) }
            }
            ebpf::Event::Opened(flow, process) => {
                return self.open(flow, caused_by(process, blank(Event::Connect)));
            }
            ebpf::Event::Counted(flow, bytes) => {
                return self.flows.get_mut(&flow).into_iter().for_each(|it| it.1.set_bytes(bytes));
            }
            ebpf::Event::Closed(flow, totals) => return self.close(flow, &totals),
        };
        complete(&mut entry);
        match entry.reason.filter(|_| self.journal.is_share_half_spent()) {
            Some(reason) => self.count(reason, entry.count.unwrap_or(1), blank(Event::Gap)),
            None => self.journal.append(&entry),
        }
    }

    /// Writes the counted refusals, if they are old enough.
    pub(crate) fn flush_if_due(&mut self) {
        if self.counts.as_ref().is_some_and(|counts| counts.since.elapsed() >= COUNT_FOR) {
            self.flush();
        }
    }

    fn flush(&mut self) {
        if let Some(counts) = self.counts.take() {
            counts.by_reason.values().for_each(|gap| self.journal.append(gap));
        }
    }

    fn count(&mut self, reason: Reason, count: u64, blank: Entry) {
        let counts = self.counts.get_or_insert_with(|| {
            let detail = Some("the gateway died while it was counting refusals".into());
            let _gap = self.journal.gap_on_crash(Entry { detail, ..blank.clone() });
            RefusalCounts { by_reason: BTreeMap::new(), since: Instant::now(), _gap }
        });
        let new = Entry { verdict: Some(Verdict::Deny), reason: Some(reason), ..blank };
        let gap = counts.by_reason.entry(reason).or_insert(new);
        gap.count = Some(gap.count.unwrap_or(0) + count);
    }

    fn open(&mut self, flow: Flow, blank: Entry) {
        // A supervisor that died may have recorded this, and not yet have told the kernel so.
        if self.flows.contains_key(&flow) {
            return;
        }
        let (direction, reason, port) = match flow.inbound {
            true => (Direction::In, Reason::Ingress, flow.own.port()),
            false => (Direction::Out, Reason::Passthrough, flow.peer.port()),
        };
        let connect = Entry {
            flow: Some(random::id::<8>().into()),
            direction: Some(direction),
            verdict: Some(Verdict::Allow),
            reason: Some(reason),
            protocol: Some("tcp".into()),
            address: Some(flow.peer.ip()),
            port: Some(port),
            upstream_local: Some(flow.own),
            upstream_remote: Some(flow.peer),
            ..blank
        };
        match self.journal.open_flow(&connect) {
            Ok(open) => drop(self.flows.insert(flow, (connect, open))),
            // It has begun already, so it is at least counted.
            Err(_) => self.journal.append(&connect),
        }
    }

    fn close(&mut self, flow: Flow, totals: &FlowTotals) {
        let Some((connect, open)) = self.flows.remove(&flow) else { return };
        let close = Entry {
            event: Event::Close,
            duration_ms: totals.duration.as_millis().try_into().ok(),
            ended: Some(match totals.end {
                FlowEnd::Finished => Ending::Closed,
                FlowEnd::Reset => Ending::Reset,
                FlowEnd::Unanswered => Ending::Unreachable,
                FlowEnd::Cut => Ending::Aborted,
            }),
            ..connect
        };
        open.close([totals.bytes_out, totals.bytes_in], close);
    }
}

impl Drop for KernelLog {
    fn drop(&mut self) {
        self.flush();
    }
}

/// Brings the spool of a dead supervisor up to what the kernel still knows. `open` are the flows in
/// that spool. Those that had not ended are left for the recorder to close.
pub(crate) fn recover_flows(
    journal: &Journal,
    sandboxes: &BTreeMap<SandboxId, Identity>,
    open: Vec<(Entry, OpenFlow)>,
    orphaned: Option<OrphanedFlows>,
) {
    let new_log = |sandbox: &Identity| (sandbox.id.clone(), KernelLog::new(journal.clone()));
    let mut logs = HashMap::<_, _>::from_iter(sandboxes.values().map(new_log));
    for (connect, open) in open {
        match connect.sandbox_id.as_ref().and_then(|id| logs.get_mut(id)) {
            Some(log) => log.resume(connect, open),
            None => open.leave_open(),
        }
    }
    if let Some(orphaned) = orphaned {
        orphaned.read(&mut |slot, event| {
            if let Some(sandbox) = sandboxes.get(&slot)
                && let Some(log) = logs.get_mut(&sandbox.id)
            {
                log.record(event, |event| sandbox.entry(event), |_| ());
            }
        });
    }
    logs.into_values().for_each(KernelLog::leave_open);
}

fn caused_by(process: Option<ebpf::Process>, entry: Entry) -> Entry {
    let Some(ebpf::Process { pid, exe, step }) = process else { return entry };
    Entry { process: Some(Process { pid, exe: Some(escape(&exe).into()) }), step, ..entry }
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

/// How long refusals are counted before they get a record.
const COUNT_FOR: Duration = Duration::from_secs(60);
