//! Puts a request or a lookup together again from its record, its `response` and its `push` records.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use outgate_api::record::{Entry, Event, Record};

/// Holds back each record that others may complete, and passes on the rest.
pub(super) struct Joiner<F> {
    visit: F,
    /// In the order of arrival, each with the size of its lines.
    held: BTreeMap<u64, (Record, usize)>,
    /// Where in `held` each request is.
    positions: HashMap<RequestKey, u64>,
    arrivals: u64,
    bytes: usize,
}

/// The sandbox's id and the request's.
type RequestKey = (Option<Arc<str>>, Arc<str>);

impl<F: FnMut(&Record)> Joiner<F> {
    pub(super) fn new(visit: F) -> Self {
        Self { visit, held: BTreeMap::new(), positions: HashMap::new(), arrivals: 0, bytes: 0 }
    }

    /// `size` is that of the record's line.
    pub(super) fn add(&mut self, record: Record, size: usize) {
        let Some(key) = key_of(&record) else { return (self.visit)(&record) };
        let position = self.positions.get(&key).copied();
        let first = position.and_then(|position| self.held.get_mut(&position));
        match (record.entry.event, first) {
            (Event::Dns | Event::Request | Event::Push, None) => {
                self.arrivals += 1;
                self.positions.insert(key, self.arrivals);
                self.held.insert(self.arrivals, (record, size));
                self.bytes += size;
            }
            // A request follows its `push` records, and takes their place.
            (Event::Push | Event::Request, Some((first, held_size))) => {
                let earlier = std::mem::replace(first, record).entry.ref_updates;
                first
                    .entry
                    .ref_updates
                    .get_or_insert_default()
                    .extend(earlier.into_iter().flatten());
                *held_size += size;
                self.bytes += size;
            }
            (Event::Response, Some((first, _))) => {
                complete(&mut first.entry, record.entry);
                position.into_iter().for_each(|position| self.release(position));
            }
            // Its first record is older than those that were chosen, and it is a denial by itself.
            (Event::Response, None) if record.entry.verdict.is_some() => {
                let is_lookup = record.entry.protocol.as_deref() == Some("dns");
                let event = if is_lookup { Event::Dns } else { Event::Request };
                (self.visit)(&Record { entry: Entry { event, ..record.entry }, ..record });
            }
            _ => (self.visit)(&record),
        }
        while self.bytes > MAX_BYTES
            && let Some(&oldest) = self.held.keys().next()
        {
            self.release(oldest);
        }
    }

    /// Passes on the records that got no outcome.
    pub(super) fn finish(mut self) {
        self.held.values().for_each(|(record, _)| (self.visit)(record));
    }

    fn release(&mut self, position: u64) {
        let Some((record, size)) = self.held.remove(&position) else { return };
        key_of(&record).and_then(|key| self.positions.remove(&key));
        self.bytes -= size;
        (self.visit)(&record);
    }
}

fn key_of(record: &Record) -> Option<RequestKey> {
    Some((record.entry.sandbox_id.clone(), record.entry.request_id.clone()?))
}

fn complete(first: &mut Entry, response: Entry) {
    let Entry { status, rcode, answers, withheld, detail, verdict, reason, rule, .. } = response;
    (first.status, first.rcode, first.answers, first.withheld) = (status, rcode, answers, withheld);
    first.detail = detail.or(first.detail.take());
    if verdict.is_some() {
        (first.verdict, first.reason, first.rule) = (verdict, reason, rule);
    }
}

/// Some 20,000 records. Past it the oldest are taken as they are, as if no outcome had come.
const MAX_BYTES: usize = 16 << 20;
