//! The spool: a file that one writer and the recorder both map, where records wait for the journal.
//!
//! What is stored in it outlives every process, and storing costs no system call. It has three parts:
//!
//! - The *header* holds the positions of both sides.
//! - The *ring* holds entries in order. One store to `HEAD` commits an entry, and with it the opening
//!   or closing of a slot, so a writer may be killed at any instruction.
//! - The *slots* hold what has begun and not ended, such as a connection and its byte counts. If the
//!   writer dies, whoever adopts the spool makes records of them.
//!
//! Format version 1 is made of 64-bit words in the machine's byte order, since no spool outlives a
//! boot. Sizes and positions count words, and positions never wrap. An entry is its length in bytes,
//! its time in Unix microseconds, and the JSON of an [`Entry`](crate::record::Entry).
//!
//! The worker may be compromised, so no value in the file is trusted to be in range.

#![warn(clippy::indexing_slicing)]

mod reader;
mod slot;
mod writer;

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use memmap2::{Advice, MmapRaw};

pub use self::reader::{Batch, SpoolReader, SpooledEntry};
pub(crate) use self::slot::Slot;
pub use self::writer::AbandonedSpool;
pub(crate) use self::writer::{Full, SpoolWriter, encode};

/// The longest entry. The sandbox's text is cut well before it could make one this long.
pub const MAX_ENTRY_BYTES: usize = 256 << 10;

/// The size of the ring.
pub(crate) const RING_BYTES: usize = 16 << 20;

/// A mapped spool.
pub struct Spool(MmapRaw);

/// The header's words. The writer's and the recorder's lie in different cache lines.
#[derive(Clone, Copy)]
enum Header {
    Version = 0,
    /// The position after the last entry.
    Head = 8,
    /// No entry lies before this. The writer raises it to go back to the start of an empty ring.
    Floor,
    /// The writer wants to hear when `Tail` has reached this.
    Awaited,
    /// How much of the slots' part is in use.
    SlotsEnd,
    /// The position after the last entry that is in the journal.
    Tail = 16,
    /// The entries that are being written. They become the lines after `BatchSeq` in `BatchStream`.
    BatchStart,
    BatchEnd,
    BatchStream,
    BatchSeq,
    /// Nonzero while the journal cannot be written.
    Unwritable,
    /// The percentage of the journal's size that exporters have yet to deliver.
    Undelivered,
    /// Nonzero if the recorder must be woken for the next entry.
    Sleeping = 24,
}

impl Spool {
    /// Makes an empty file into a spool. It is sparse, and takes room only as it is used.
    pub fn format(file: &File) -> io::Result<()> {
        let mut header = [0; RING * WORD];
        header[..WORD].copy_from_slice(&VERSION.to_ne_bytes());
        file.write_all_at(&header, 0)?;
        file.set_len((WORDS * WORD) as u64)
    }

    /// Maps a spool. No process that has the file may be able to shorten it.
    pub fn map(file: &File) -> io::Result<Self> {
        let spool = Self(MmapRaw::map_raw(file)?);
        match spool.words().first().map(|_| spool.get(Header::Version)) {
            Some(VERSION) if spool.words().len() == WORDS => Ok(spool),
            Some(version) if version > VERSION => Err(io::Error::new(
                io::ErrorKind::Unsupported,
                format!("its version {version} needs a newer Outgate"),
            )),
            _ => Err(io::Error::new(io::ErrorKind::InvalidData, "it is not a spool")),
        }
    }

    /// The position after the last entry that is in the journal.
    pub(crate) fn tail(&self) -> u64 {
        self.get(Header::Tail).max(self.get(Header::Floor))
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.get(Header::Unwritable) == 0
    }

    pub(crate) fn undelivered_percent(&self) -> u64 {
        self.get(Header::Undelivered)
    }

    /// Asks the recorder for a byte on the socket when it has written up to `position`.
    pub(crate) fn await_position(&self, position: u64) {
        self.word(Header::Awaited as usize).fetch_max(position, SeqCst);
    }

    /// Whether the caller must wake the recorder. Only one caller is told so.
    pub(crate) fn take_sleeping(&self) -> bool {
        self.get(Header::Sleeping) != 0 && self.word(Header::Sleeping as usize).swap(0, SeqCst) != 0
    }

    fn get(&self, field: Header) -> u64 {
        self.word(field as usize).load(SeqCst)
    }

    fn set(&self, field: Header, value: u64) {
        self.word(field as usize).store(value, SeqCst);
    }

    fn ring_word(&self, position: u64) -> &AtomicU64 {
        self.word(RING + ring_offset(position))
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        self.words().get(index % WORDS).expect("the length was checked when it was mapped")
    }

    #[allow(unsafe_code)]
    fn words(&self) -> &[AtomicU64] {
        // SAFETY: a mapping starts on a page, and this one lives as long as `self`. Any bytes are
        // valid atomics, and other processes may change those.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() / WORD) }
    }

    /// Gives these words memory now. A store to a hole in a full file system would be a SIGBUS.
    fn reserve(&self, start: usize, words: usize) -> Result<(), Full> {
        self.0.advise_range(Advice::PopulateWrite, start * WORD, words * WORD).map_err(|_| Full)
    }
}

fn ring_offset(position: u64) -> usize {
    usize::try_from(position % RING_WORDS as u64).unwrap_or_default()
}

fn store_bytes<'a>(bytes: &[u8], words: impl Iterator<Item = &'a AtomicU64>) {
    let (whole, rest) = bytes.as_chunks::<WORD>();
    let mut last = [0; WORD];
    last.iter_mut().zip(rest).for_each(|(to, from)| *to = *from);
    let values = whole.iter().chain((!rest.is_empty()).then_some(&last));
    values.zip(words).for_each(|(value, word)| word.store(u64::from_ne_bytes(*value), Relaxed));
}

fn load_bytes<'a>(length: usize, words: impl Iterator<Item = &'a AtomicU64>, out: &mut Vec<u8>) {
    out.clear();
    let words = words.take(length.div_ceil(WORD));
    words.for_each(|word| out.extend_from_slice(&word.load(Relaxed).to_ne_bytes()));
    out.truncate(length);
}

const VERSION: u64 = 1;
const WORD: usize = size_of::<u64>();
/// Where the ring and the slots start, and where the file ends. The slots hold about 250,000
/// connections.
const RING: usize = 512;
const SLOTS: usize = RING + RING_WORDS;
const WORDS: usize = SLOTS + (256 << 20) / WORD;
const RING_WORDS: usize = RING_BYTES / WORD;
/// The words before an entry's JSON.
const ENTRY_HEADER: usize = 2;
