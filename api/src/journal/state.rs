//! What a journal's handles share under its lock: the spool's writer, and what is still owed to it.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::share::Share;
use super::{RECORDER_DEADLINE, Unavailable};
use crate::record::{Entry, Event, Reason};
use crate::spool::{Full, MAX_ENTRY_BYTES, RING_BYTES, Slot, Spool, SpoolWriter, encode};

pub(super) struct State {
    writer: SpoolWriter,
    spool: Arc<Spool>,
    /// The open connections.
    flows: HashMap<Slot, FlowState>,
    /// The entries that wait for their outcome, by number and so by age, and their total length.
    held: BTreeMap<u64, HeldEntry>,
    held_bytes: usize,
    next_number: u64,
    /// Last entries that the ring had no room for. Their slots stay open, so a crash loses none.
    deferred: VecDeque<(Slot, Vec<u8>, Timestamp)>,
    /// For each sandbox, the gap that counts the other entries that it had no room for.
    lost: BTreeMap<Option<Arc<str>>, Entry>,
    /// The recorder's position, and when it last moved or had nothing to do.
    recorder: (u64, Instant),
    next_progress: Instant,
    is_timer_running: bool,
    is_closed: bool,
}

struct FlowState {
    share: Option<Arc<Share>>,
    /// When it began, or last had a `progress` record.
    reported: Instant,
}

struct HeldEntry {
    slot: Slot,
    bytes: usize,
    share: Option<Arc<Share>>,
    /// When it is appended without its outcome.
    due: Instant,
}

impl State {
    pub(super) fn new(writer: SpoolWriter, spool: Arc<Spool>) -> Self {
        let now = Instant::now();
        Self {
            recorder: (spool.tail(), now),
            writer,
            spool,
            flows: HashMap::new(),
            held: BTreeMap::new(),
            held_bytes: 0,
            // At random, so that the ids of different writers differ.
            next_number: outgate_common::random::number() >> 1,
            deferred: VecDeque::new(),
            lost: BTreeMap::new(),
            next_progress: now,
            is_timer_running: false,
            is_closed: false,
        }
    }

    pub(super) fn head(&self) -> u64 {
        self.writer.head()
    }

    pub(super) fn is_available(&mut self) -> bool {
        let backlog = self.writer.backlog();
        !self.is_closed
            && self.spool.is_writable()
            && backlog < MAX_BACKLOG_BYTES
            && (backlog == 0 || self.recorder_silence() < RECORDER_DEADLINE)
    }

    pub(super) fn is_behind(&self) -> bool {
        self.writer.backlog() > PACED_BACKLOG_BYTES
    }

    pub(super) fn close(&mut self) {
        self.write_overdue();
        self.is_closed = true;
    }

    pub(super) fn append(
        &mut self,
        json: &[u8],
        time: Timestamp,
        share: Option<&Share>,
    ) -> Result<(), Unavailable> {
        self.commit(share, json.len(), |writer| writer.append(json, time))
    }

    pub(super) fn count_lost(&mut self, entry: &Entry) {
        let gap = self.lost.entry(entry.sandbox_id.clone()).or_insert_with(|| Entry {
            occurred: Some(Timestamp::now()),
            sandbox: entry.sandbox.clone(),
            sandbox_id: entry.sandbox_id.clone(),
            labels: entry.labels.clone(),
            reason: Some(Reason::JournalUnavailable),
            detail: Some("records were lost: they did not fit in the spool".into()),
            ..Entry::new(Event::Gap)
        });
        gap.count = Some(gap.count.unwrap_or(0).saturating_add(entry.count.unwrap_or(1)));
    }

    /// Appends a `connect` record, and opens its slot in place of the slot `replaced`.
    pub(super) fn open_flow(
        &mut self,
        json: &[u8],
        replaced: Option<Slot>,
        share: Option<&Arc<Share>>,
    ) -> Result<Slot, Unavailable> {
        let open = |writer: &mut SpoolWriter| writer.open(json, Timestamp::now(), replaced);
        let slot = self.commit(share.map(|it| &**it), json.len(), open)?;
        replaced.and_then(|old| self.flows.remove(&old));
        self.track_flow(slot, share);
        Ok(slot)
    }

    /// Gives a connection `progress` records from now on.
    pub(super) fn track_flow(&mut self, slot: Slot, share: Option<&Arc<Share>>) {
        self.flows.insert(slot, FlowState { share: share.cloned(), reported: Instant::now() });
    }

    /// Moves a connection that has no `progress` record yet to a slot with another entry.
    pub(super) fn describe_flow(&mut self, old: Slot, json: &[u8]) -> Slot {
        let Ok(new) = self.writer.hold(json, old.started(&self.spool)) else { return old };
        new.set_bytes(&self.spool, old.bytes(&self.spool));
        self.writer.discard(old);
        let flow = self.flows.remove(&old);
        self.flows.extend(flow.map(|flow| (new, flow)));
        new
    }

    /// Appends a connection's `progress` record. If there is no room, a later one has its bytes.
    pub(super) fn report_flow(&mut self, slot: Slot) {
        let report = |writer: &mut SpoolWriter| writer.report(slot, Timestamp::now());
        if let Ok(bytes) = self.commit(None, 0, report)
            && let Some(flow) = self.flows.get_mut(&slot)
        {
            flow.reported = Instant::now();
            flow.share.iter().for_each(|share| share.charge(bytes, self.writer.head()));
        }
    }

    /// Appends the entry that ends a slot, now or when there is room.
    pub(super) fn close_slot(&mut self, slot: Slot, json: Vec<u8>, share: Option<&Share>) {
        self.flows.remove(&slot);
        let now = Timestamp::now();
        if json.len() > MAX_ENTRY_BYTES {
            self.abandon_slot(slot, "its last record was too long", share);
        } else if self.commit(share, json.len(), |writer| writer.close(slot, &json, now)).is_err() {
            self.deferred.push_back((slot, json, now));
        }
    }

    /// Ends a slot with what it holds.
    pub(super) fn abandon_slot(&mut self, slot: Slot, cause: &str, share: Option<&Share>) {
        let (_, json) = self.writer.last_record(slot, Timestamp::now(), cause);
        self.close_slot(slot, json, share);
    }

    /// Opens a slot that only a crash turns into a record.
    pub(super) fn hold_slot(&mut self, json: &[u8]) -> Option<Slot> {
        (!self.is_closed).then(|| self.writer.hold(json, Timestamp::now()).ok())?
    }

    pub(super) fn discard_slot(&mut self, slot: Slot) {
        self.writer.discard(slot);
    }

    /// Keeps an entry in a slot until its outcome is known or overdue. Returns its number.
    pub(super) fn hold(
        &mut self,
        json: &[u8],
        due: Instant,
        share: Option<&Arc<Share>>,
    ) -> Result<u64, Unavailable> {
        let (slot, number) = (self.hold_slot(json).ok_or(Unavailable)?, self.next_number);
        let (bytes, share) = (json.len(), share.cloned());
        self.held.insert(number, HeldEntry { slot, bytes, share, due });
        (self.next_number, self.held_bytes) = (number + 1, self.held_bytes + bytes);
        while self.held_bytes > MAX_HELD_BYTES
            && self.held.keys().next().copied().is_some_and(|oldest| self.release(oldest))
        {}
        Ok(number)
    }

    /// Stops holding an entry and returns its slot, unless it has been appended already.
    pub(super) fn take_held(&mut self, number: u64) -> Option<Slot> {
        let held = self.held.remove(&number)?;
        self.held_bytes -= held.bytes;
        Some(held.slot)
    }

    /// Appends a held entry without its outcome. Returns false if that cannot be done.
    fn release(&mut self, number: u64) -> bool {
        let Some(held) = self.held.get(&number) else { return false };
        let (slot, share) = (held.slot, held.share.clone());
        let Some(mut entry) = slot.entry(&self.spool) else { return false };
        entry.request_id.get_or_insert_with(|| request_id(number));
        let json = encode(&entry);
        let started = slot.started(&self.spool);
        let close = |writer: &mut SpoolWriter| writer.close(slot, &json, started);
        self.commit(share.as_deref(), json.len(), close).is_ok() && self.take_held(number).is_some()
    }

    /// Whether the timer is stopped and has work. The caller must then start it.
    pub(super) fn must_start_timer(&mut self) -> bool {
        let must_start = !self.is_timer_running && self.has_work();
        self.is_timer_running |= must_start;
        must_start
    }

    /// Does what time has made due, and returns whether the timer must go on.
    pub(super) fn tick(&mut self) -> bool {
        self.write_overdue();
        let now = Instant::now();
        if now >= self.next_progress {
            self.next_progress = now + PROGRESS_SCAN;
            self.report_flows(now);
        }
        self.is_timer_running = self.has_work();
        self.is_timer_running
    }

    fn has_work(&self) -> bool {
        let is_owed = !self.deferred.is_empty() || !self.lost.is_empty();
        !self.is_closed && (is_owed || !self.flows.is_empty() || !self.held.is_empty())
    }

    fn write_overdue(&mut self) {
        while let Some((slot, json, time)) = self.deferred.pop_front() {
            if self.commit(None, 0, |writer| writer.close(slot, &json, time)).is_err() {
                return self.deferred.push_front((slot, json, time));
            }
        }
        let now = Instant::now();
        let late = self.held.iter().filter(|(_, held)| held.due <= now).map(|(&number, _)| number);
        for number in Vec::from_iter(late) {
            if !self.release(number) {
                break;
            }
        }
        while self.writer.backlog() < MAX_BACKLOG_BYTES
            && let Some((sandbox, gap)) = self.lost.pop_first()
        {
            if self.append(&encode(&gap), Timestamp::now(), None).is_err() {
                self.lost.insert(sandbox, gap);
                break;
            }
        }
    }

    fn report_flows(&mut self, now: Instant) {
        let is_due = |(slot, flow): &(&Slot, &FlowState)| {
            if now - flow.reported < PROGRESS_INTERVAL {
                return false;
            }
            // Long streams must not spend a share, and a spent one must not hide a large transfer.
            let is_scarce = || flow.share.as_ref().is_some_and(|it| it.is_half_spent(&self.spool));
            let unreported = slot.unreported(&self.spool);
            unreported >= LARGE_TRANSFER_BYTES || (unreported > 0 && !is_scarce())
        };
        for slot in Vec::from_iter(self.flows.iter().filter(is_due).map(|(&slot, _)| slot)) {
            // These can wait for the next scan, and must not get new work refused.
            if self.writer.backlog() < MAX_BACKLOG_BYTES / 2 {
                self.report_flow(slot);
            }
        }
    }

    /// Runs `work`, which appends an entry of this length, and charges that to `share`.
    fn commit<T>(
        &mut self,
        share: Option<&Share>,
        bytes: usize,
        work: impl FnOnce(&mut SpoolWriter) -> Result<T, Full>,
    ) -> Result<T, Unavailable> {
        if self.is_closed {
            return Err(Unavailable);
        }
        let was_empty = self.writer.backlog() == 0;
        let outcome = work(&mut self.writer).map_err(|Full| Unavailable)?;
        if was_empty {
            self.recorder = (self.spool.tail(), Instant::now());
        }
        share.iter().for_each(|share| share.charge(bytes, self.writer.head()));
        Ok(outcome)
    }

    /// How long the recorder has been seen to make no progress on the backlog.
    fn recorder_silence(&mut self) -> Duration {
        let (tail, now) = (self.spool.tail(), Instant::now());
        if tail != self.recorder.0 {
            self.recorder = (tail, now);
        }
        now - self.recorder.1
    }
}

pub(super) fn request_id(number: u64) -> Arc<str> {
    format!("{number:016x}").into()
}

/// A transfer of this size gets a `progress` record early, and whatever its sandbox has spent.
pub(super) const LARGE_TRANSFER_BYTES: u64 = 1 << 20;

/// Past this, new work is refused: some 20,000 entries, more than gather while a recorder restarts.
/// The rest of the ring is for the records of what is under way.
const MAX_BACKLOG_BYTES: usize = RING_BYTES / 2;
/// Past this, sandboxes that add to the backlog wait for the recorder.
const PACED_BACKLOG_BYTES: usize = 1 << 20;
/// Past this, the oldest held records are appended early. It keeps the slots free for connections.
const MAX_HELD_BYTES: usize = 2 << 20;
/// Together these give an active connection a `progress` record at least every 10 s.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(7);
const PROGRESS_SCAN: Duration = Duration::from_secs(1);
