//! The writer's side of a spool. Each method is one step that a crash cannot split.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use jiff::Timestamp;

use super::slot::{Field, Slot};
use super::{
    ENTRY_HEADER, Header, MAX_ENTRY_BYTES, RING, RING_WORDS, SLOTS, Spool, SpoolReader, WORD,
    WORDS, ring_offset, store_bytes,
};
use crate::record::{Entry, Event};

pub(crate) struct SpoolWriter {
    spool: Arc<Spool>,
    head: u64,
    slots_end: usize,
    /// How many words at the start of the ring, and of the slots, are known to have memory.
    reserved: [usize; 2],
    /// The slots that can be used again, by size.
    free: BTreeMap<usize, Vec<Slot>>,
}

/// The ring, the slots or the file system has no room, or the entry is too long.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Full;

/// The spool of a dead writer, whose open slots the recorder turns into entries.
pub struct AbandonedSpool {
    writer: SpoolWriter,
    open: Vec<Slot>,
    died: Timestamp,
}

pub(crate) fn encode(entry: &Entry) -> Vec<u8> {
    let mut json = Vec::with_capacity(USUAL_ENTRY_BYTES);
    json.push(b'{');
    entry.write_fields(&mut json).expect("plain data can always be written to memory");
    json.push(b'}');
    json
}

impl SpoolWriter {
    /// Becomes the only writer, and returns the slots that an earlier one left open, oldest first.
    pub(crate) fn adopt(spool: Arc<Spool>) -> (Self, Vec<Slot>) {
        let head = spool.get(Header::Head).max(spool.tail());
        let used = usize::try_from(spool.get(Header::SlotsEnd)).unwrap_or(0).min(WORDS - SLOTS);
        let (mut open, mut slots_end) = (Vec::new(), 0);
        while slots_end < used {
            let slot = Slot(slots_end);
            let size = usize::try_from(slot.get(&spool, Field::Size)).unwrap_or(0);
            if !(MIN_SLOT_WORDS..=used - slots_end).contains(&size) {
                break;
            }
            open.extend(Some(slot).filter(|slot| slot.roll_back(&spool, head)));
            slots_end += size;
        }
        open.sort_by_cached_key(|slot| slot.started(&spool));
        (Self { spool, head, slots_end, reserved: [0; 2], free: BTreeMap::new() }, open)
    }

    /// The position after the last entry.
    pub(crate) fn head(&self) -> u64 {
        self.head
    }

    /// How many bytes of the ring are not in the journal yet.
    pub(crate) fn backlog(&self) -> usize {
        let words = usize::try_from(self.head.saturating_sub(self.spool.tail()));
        words.unwrap_or(usize::MAX).saturating_mul(WORD)
    }

    pub(crate) fn append(&mut self, json: &[u8], time: Timestamp) -> Result<(), Full> {
        self.commit(json, time, |_, _| ())
    }

    /// Opens a slot for an entry, and appends nothing.
    pub(crate) fn hold(&mut self, json: &[u8], time: Timestamp) -> Result<Slot, Full> {
        let slot = self.allocate(json, time)?;
        slot.set(&self.spool, Field::Opened, 1);
        Ok(slot)
    }

    /// Appends an entry and opens a slot for it, in place of the slot `replaced`.
    pub(crate) fn open(
        &mut self,
        json: &[u8],
        time: Timestamp,
        replaced: Option<Slot>,
    ) -> Result<Slot, Full> {
        let slot = self.allocate(json, time)?;
        let committed = self.commit(json, time, |spool, commit| {
            slot.set(spool, Field::Opened, commit);
            replaced.iter().for_each(|old| old.set(spool, Field::Closed, commit));
        });
        let unused = if committed.is_ok() { replaced } else { Some(slot) };
        unused.into_iter().for_each(|unused| self.discard(unused));
        committed.map(|()| slot)
    }

    /// Appends an entry in place of a slot.
    pub(crate) fn close(&mut self, slot: Slot, json: &[u8], time: Timestamp) -> Result<(), Full> {
        self.commit(json, time, |spool, commit| slot.set(spool, Field::Closed, commit))?;
        self.discard(slot);
        Ok(())
    }

    /// Closes a slot, and appends nothing.
    pub(crate) fn discard(&mut self, slot: Slot) {
        slot.set(&self.spool, Field::Opened, 0);
        let size = usize::try_from(slot.get(&self.spool, Field::Size)).unwrap_or(0);
        self.free.entry(size).or_default().push(slot);
    }

    /// Appends a connection's `progress` record, and returns its length.
    pub(crate) fn report(&mut self, slot: Slot, now: Timestamp) -> Result<usize, Full> {
        let bytes = slot.bytes(&self.spool);
        let json = encode(&slot.progress(&self.spool, bytes, now).ok_or(Full)?);
        self.commit(&json, now, |spool, commit| slot.note_report(spool, commit, bytes))?;
        Ok(json.len())
    }

    /// The entry that ends a slot whose owner did not close it, and its time.
    pub(crate) fn last_record(
        &self,
        slot: Slot,
        ended: Timestamp,
        cause: &str,
    ) -> (Timestamp, Vec<u8>) {
        let record = slot.last_record(&self.spool, ended, cause);
        let record = record.map(|(time, entry)| (time, encode(&entry)));
        record.filter(|(_, json)| json.len() <= MAX_ENTRY_BYTES).unwrap_or_else(|| {
            let detail = Some("a writer left a slot that holds no entry".into());
            (ended, encode(&Entry { count: Some(1), detail, ..Entry::new(Event::Gap) }))
        })
    }

    /// `prepare` gets the commit that will hold once the entry is in the ring.
    fn commit(
        &mut self,
        json: &[u8],
        time: Timestamp,
        prepare: impl FnOnce(&Spool, u64),
    ) -> Result<(), Full> {
        let (words, backlog) = (ENTRY_HEADER + json.len().div_ceil(WORD), self.backlog() / WORD);
        if json.len() > MAX_ENTRY_BYTES || backlog + words > RING_WORDS {
            return Err(Full);
        }
        // While the recorder keeps up, only the first pages of the ring are ever used.
        if backlog == 0 && ring_offset(self.head) >= CHUNK_WORDS {
            self.head = self.head.checked_next_multiple_of(RING_WORDS as u64).ok_or(Full)?;
            self.spool.set(Header::Floor, self.head);
        }
        let (start, end) = (self.head, self.head.checked_add(words as u64 + 1).ok_or(Full)? - 1);
        self.reserve(Part::Ring, ring_offset(start) + words)?;

        let spool = &*self.spool;
        spool.ring_word(start).store(json.len() as u64, Relaxed);
        spool.ring_word(start + 1).store(time.as_microsecond().cast_unsigned(), Relaxed);
        store_bytes(json, (start + ENTRY_HEADER as u64..end).map(|at| spool.ring_word(at)));
        prepare(spool, end + 1);
        spool.set(Header::Head, end);
        self.head = end;
        Ok(())
    }

    fn allocate(&mut self, json: &[u8], time: Timestamp) -> Result<Slot, Full> {
        let words = Field::Json as usize + json.len().div_ceil(WORD);
        let size = words.next_power_of_two().max(MIN_SLOT_WORDS);
        if json.len() > MAX_ENTRY_BYTES {
            return Err(Full);
        }
        let slot = match self.free.get_mut(&size).and_then(Vec::pop) {
            Some(slot) => slot,
            None => self.grow(size)?,
        };
        slot.fill(&self.spool, json, time);
        Ok(slot)
    }

    fn grow(&mut self, size: usize) -> Result<Slot, Full> {
        let (slot, end) = (Slot(self.slots_end), self.slots_end + size);
        if end > WORDS - SLOTS {
            return Err(Full);
        }
        self.reserve(Part::Slots, end)?;
        slot.set(&self.spool, Field::Size, size as u64);
        self.spool.set(Header::SlotsEnd, end as u64);
        self.slots_end = end;
        Ok(slot)
    }

    /// Makes sure that the first `words` of a part have memory.
    fn reserve(&mut self, part: Part, words: usize) -> Result<(), Full> {
        let [ring, slots] = &mut self.reserved;
        let (reserved, start, size) = match part {
            Part::Ring => (ring, RING, RING_WORDS),
            Part::Slots => (slots, SLOTS, WORDS - SLOTS),
        };
        if words.min(size) > *reserved {
            let wanted = words.next_multiple_of(CHUNK_WORDS).min(size);
            self.spool.reserve(start + *reserved, wanted - *reserved)?;
            *reserved = wanted;
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
enum Part {
    Ring,
    Slots,
}

impl AbandonedSpool {
    /// Takes over the spool of `reader`, whose writer `died` at that time.
    pub fn adopt(reader: &SpoolReader, died: Timestamp) -> Self {
        let (writer, mut open) = SpoolWriter::adopt(Arc::clone(&reader.0));
        if writer.head > MAX_POSITION {
            open.clear();
        }
        open.reverse();
        Self { writer, open, died }
    }

    /// Closes as many slots as the ring has room for, and returns whether none is left.
    pub fn close_slots(&mut self) -> bool {
        while let Some(&slot) = self.open.last() {
            let (time, json) = self.writer.last_record(slot, self.died, "the gateway died");
            if self.writer.close(slot, &json, time).is_err() {
                return false;
            }
            self.open.pop();
        }
        true
    }
}

const USUAL_ENTRY_BYTES: usize = 768;
/// Only a compromised writer gets this far. Its slots are dropped, since their entries might not fit.
const MAX_POSITION: u64 = u64::MAX / 2;
const MIN_SLOT_WORDS: usize = 64;
/// Memory is reserved in pieces of this size.
const CHUNK_WORDS: usize = (64 << 10) / WORD;
