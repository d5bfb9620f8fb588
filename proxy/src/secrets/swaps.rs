//! Replacing a few byte strings at once, in a whole text or in one that is still arriving.

use std::cmp::Reverse;

use hyper::body::Bytes;
use memchr::{memchr_iter, memmem};

/// What to find, the longest first, and what to put there. It holds values, so it has no `Debug`.
#[derive(Default)]
pub(super) struct Swaps(Vec<(Text, Text)>);

type Text = Box<[u8]>;

impl Swaps {
    pub(super) fn add(&mut self, old: &[u8], new: &[u8]) {
        if !old.is_empty() && self.olds().all(|known| known != old) {
            self.0.push((old.into(), new.into()));
            self.0.sort_by_key(|(old, _)| Reverse(old.len()));
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn keeps_length(&self) -> bool {
        self.0.iter().all(|(old, new)| old.len() == new.len())
    }

    pub(super) fn olds(&self) -> impl Iterator<Item = &[u8]> {
        self.0.iter().map(|(old, _)| &**old)
    }

    /// A whole text after the swaps, if they change it.
    pub(super) fn apply(&self, text: &[u8]) -> Option<Vec<u8>> {
        let (mut swapped, end) = self.swap_before(text, text.len());
        swapped.extend(text.get(end..).filter(|_| end > 0)?);
        Some(swapped)
    }

    /// Splits the text so far into what can be sent, after the swaps, and an end that must wait
    /// for more because it may begin a match. Text without a match is not copied.
    pub(super) fn apply_so_far(&self, mut text: Bytes) -> (Bytes, Bytes) {
        let mut limit = self.undecided(&text, 0);
        let (mut swapped, mut end) = self.swap_before(&text, limit);
        // A match has run into the undecided end, which is then to be found anew.
        while end > limit {
            limit = self.undecided(&text, end);
            let (more, length) = self.swap_before(text.get(end..).unwrap_or_default(), limit - end);
            swapped.extend(more);
            end += length;
        }
        let held = text.split_off(limit);
        if end == 0 {
            return (text, held);
        }
        swapped.extend(text.get(end..).unwrap_or_default());
        (swapped.into(), held)
    }

    /// Swaps the matches that start before `limit`. Gives the text up to the end of the last, and
    /// where that was.
    fn swap_before(&self, text: &[u8], limit: usize) -> (Vec<u8>, usize) {
        let find = |old: &[u8], from: usize| Some(from + memmem::find(text.get(from..)?, old)?);
        // Each string's next match is kept, so that no stretch is searched for it twice.
        let mut next: Vec<_> = self.olds().map(|old| find(old, 0)).collect();
        let (mut swapped, mut end) = (Vec::new(), 0);
        loop {
            let matches = next.iter().zip(&self.0).filter_map(|(at, swap)| Some(((*at)?, swap)));
            let first = matches.min_by_key(|&(at, _)| at).filter(|&(at, _)| at < limit);
            let Some((at, (old, new))) = first else { return (swapped, end) };
            swapped.extend(text.get(end..at).unwrap_or_default());
            swapped.extend(new.iter());
            end = at + old.len();
            for (at, old) in next.iter_mut().zip(self.olds()) {
                if at.is_some_and(|at| at < end) {
                    *at = find(old, end);
                }
            }
        }
    }

    /// The first place, at or after `from`, where the rest of `text` is a string's unfinished start.
    fn undecided(&self, text: &[u8], from: usize) -> usize {
        let start_of = |old: &[u8]| {
            let from = from.max((text.len() + 1).saturating_sub(old.len()));
            let mut starts = memchr_iter(*old.first()?, text.get(from..)?).map(|at| from + at);
            starts.find(|&at| text.get(at..).is_some_and(|rest| old.starts_with(rest)))
        };
        self.olds().filter_map(start_of).min().unwrap_or(text.len())
    }
}
