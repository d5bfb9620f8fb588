//! A sandbox's counters, in memory that all its workers share. A take-over thus adds nothing to a
//! budget, although the old worker goes on relaying.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::sync::atomic::{AtomicU8, AtomicU64};

use memmap2::MmapRaw;
use outgate_api::worker::QUARANTINE_FLAG_AT;

pub(super) struct SharedCounters(MmapRaw);

/// Workers of different builds share this, so fields may only be added at its end.
#[repr(C)]
pub(super) struct Counters {
    /// Bytes out and in.
    pub(super) spent: [AtomicU64; 2],
    /// When the bytes that were reserved under a bandwidth limit will all have gone, in nanoseconds
    /// of the monotonic clock.
    pub(super) bandwidth_due: AtomicU64,
    pub(super) quarantine_flag: AtomicU8,
}

const _: () = assert!(offset_of!(Counters, quarantine_flag) == QUARANTINE_FLAG_AT);

impl SharedCounters {
    pub(super) fn map(memory: &File) -> io::Result<Self> {
        let map = MmapRaw::map_raw(memory)?;
        if map.len() < size_of::<Counters>() {
            return Err(io::Error::other("its counters are cut short"));
        }
        Ok(Self(map))
    }

    #[allow(unsafe_code, clippy::cast_ptr_alignment)]
    pub(super) fn get(&self) -> &Counters {
        // SAFETY: the mapping is page-aligned, is large enough and lives as long as `self`. Any bytes
        // are valid atomics, every process uses them as such, and no worker can shorten a file.
        unsafe { &*self.0.as_ptr().cast() }
    }
}
