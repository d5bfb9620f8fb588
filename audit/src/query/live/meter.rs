//! Totals, and rates over the last few seconds.

use std::collections::VecDeque;

use jiff::Timestamp;
use serde::Serialize;

use crate::query::tally::Counts;

/// Remembers the last `SECONDS` seconds in which something happened.
#[derive(Default)]
pub(super) struct Meter<const SECONDS: usize = { WINDOW as usize + 1 }> {
    pub(super) total: Counts,
    pub(super) last: Timestamp,
    seconds: VecDeque<(i64, Counts)>,
}

/// Each is per second.
#[derive(Clone, Copy, Serialize)]
pub struct Rates {
    /// Lookups, connections and requests that were allowed.
    pub allowed: f64,
    /// Those that were denied, or would have been.
    pub denials: f64,
    /// The part of `denials` that was blocked.
    pub denied: f64,
    /// The part that audit mode let pass.
    pub would_deny: f64,
    /// Bytes sent.
    pub bytes_out: u64,
    /// Bytes received.
    pub bytes_in: u64,
}

impl<const SECONDS: usize> Meter<SECONDS> {
    pub(super) fn add(&mut self, time: Timestamp, counts: Counts) {
        self.total.add(counts);
        self.last = self.last.max(time);
        let second = time.as_second();
        match self.seconds.binary_search_by_key(&second, |it| it.0) {
            Ok(index) => self.seconds[index].1.add(counts),
            Err(_) if counts.is_withdrawal => {}
            Err(index) => self.seconds.insert(index, (second, counts)),
        }
        if self.seconds.len() > SECONDS {
            self.seconds.pop_front();
        }
    }

    /// Over whole seconds only: the present one would make a steady rate wobble.
    pub(super) fn rates(&self, now: Timestamp) -> Rates {
        let mut sum = Counts::default();
        self.history(now).take(WINDOW.into()).for_each(|counts| sum.add(counts));
        Rates {
            allowed: sum.allowed as f64 / f64::from(WINDOW),
            denials: sum.denials() as f64 / f64::from(WINDOW),
            denied: sum.denied as f64 / f64::from(WINDOW),
            would_deny: sum.would_deny as f64 / f64::from(WINDOW),
            bytes_out: sum.bytes_out / u64::from(WINDOW),
            bytes_in: sum.bytes_in / u64::from(WINDOW),
        }
    }

    /// Second by second, from the last whole one backwards.
    pub(super) fn history(&self, now: Timestamp) -> impl Iterator<Item = Counts> {
        (i64::MIN..now.as_second()).rev().take(SECONDS).map(|second| {
            let found = self.seconds.binary_search_by_key(&second, |it| it.0);
            found.map(|index| self.seconds[index].1).unwrap_or_default()
        })
    }
}

/// The seconds that a rate is the mean of.
const WINDOW: u8 = 10;
