//! Replaces the echoes of a host's secrets, in a whole text or in one that is still arriving.

use std::rc::Rc;
use std::sync::Arc;

use hyper::body::Bytes;

use super::escapes::{Decoded, EscapeError, INTRODUCERS};
use super::pattern::{SecretPattern, fit};
use super::report::{EchoPlace, SecretRecorder, Withheld};

/// The patterns to find, each with the name of its secret.
pub(super) struct Patterns {
    all: Vec<(Arc<str>, SecretPattern)>,
    /// Two tables give each byte a [`bit`] for the patterns that may have it first, or second. Two
    /// look-ups thus rule out nearly every position.
    starts: [[u16; 256]; 2],
}

/// Whether a replacement may change the length of the text.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Length {
    Free,
    /// The placeholder is cut, or padded with zeros, to the length of the echo.
    Fixed,
}

/// Masks one text after another, and records the echoes.
#[derive(Clone)]
pub(super) struct Mask {
    patterns: Rc<Patterns>,
    report: Rc<SecretRecorder>,
    place: EchoPlace,
    /// The end of the text so far, which may begin an echo.
    tail: Vec<u8>,
    /// All of `tail` up to here has been let through already.
    released: usize,
    has_found: bool,
}

/// An echo, or the place from which a text cannot be judged yet.
enum ScanResult<'a> {
    Echo { start: usize, end: usize, name: &'a Arc<str>, pattern: &'a SecretPattern },
    Undecided(usize),
}

impl Patterns {
    pub(super) fn new(all: Vec<(Arc<str>, SecretPattern)>) -> Self {
        let mut starts = [[0; 256]; 2];
        for (place, table) in starts.iter_mut().enumerate() {
            let mut mark = |byte: u8, bits| {
                table.get_mut(usize::from(byte)).into_iter().for_each(|it| *it |= bits);
            };
            for (index, (_, pattern)) in all.iter().enumerate() {
                pattern.accepted(place).for_each(|byte| mark(byte, bit(index)));
            }
            if place == 0 {
                INTRODUCERS.into_iter().for_each(|byte| mark(byte, ESCAPE));
            } else {
                (0..=u8::MAX).for_each(|byte| mark(byte, ESCAPE));
                INTRODUCERS.into_iter().chain(*b"\r\n").for_each(|byte| mark(byte, u16::MAX));
            }
        }
        Self { all, starts }
    }

    pub(super) fn occur_in(&self, text: &[u8]) -> bool {
        matches!(self.find(text, 0, true), ScanResult::Echo { .. })
    }

    /// Finds the leftmost echo at or after `from`, and the longest one there.
    fn find(&self, text: &[u8], from: usize, is_whole: bool) -> ScanResult<'_> {
        let mut start = from;
        while let Some((at, candidates)) = self.next_candidates(text, start) {
            let mut longest: Option<(usize, _, _)> = None;
            for (index, (name, pattern)) in self.all.iter().enumerate() {
                if candidates & bit(index) == 0 {
                    continue;
                }
                let search = pattern.search(text, at);
                if search.is_open && !is_whole {
                    return ScanResult::Undecided(at);
                }
                if search.end > longest.map(|(end, ..)| end) {
                    longest = search.end.map(|end| (end, name, pattern));
                }
            }
            if let Some((end, name, pattern)) = longest {
                return ScanResult::Echo { start: at, end, name, pattern };
            }
            start = at + 1;
        }
        ScanResult::Undecided(text.len())
    }

    /// Returns the next position where a match may start, and the bits of the patterns to try.
    #[allow(clippy::indexing_slicing, reason = "a table has an item for every byte")]
    fn next_candidates(&self, text: &[u8], from: usize) -> Option<(usize, u16)> {
        let [firsts, seconds] = &self.starts;
        let mut rest = text.get(from..)?;
        while let [first, tail @ ..] = rest {
            let mut bits = firsts[*first as usize];
            if let [second, ..] = tail {
                bits &= seconds[*second as usize];
            }
            if bits & ESCAPE != 0 {
                bits = match Decoded::from(*first).unescape(tail) {
                    Ok((decoded, _)) => match decoded.as_bytes() {
                        &[byte, ..] if !INTRODUCERS.contains(&byte) => bits | firsts[byte as usize],
                        _ => u16::MAX,
                    },
                    Err(EscapeError::Unfinished) => u16::MAX,
                    Err(EscapeError::NoEscape) => bits,
                } & !ESCAPE;
            }
            if bits != 0 {
                return Some((text.len() - rest.len(), bits));
            }
            rest = tail;
        }
        None
    }
}

impl Mask {
    pub(super) fn new(
        patterns: Rc<Patterns>,
        report: Rc<SecretRecorder>,
        place: EchoPlace,
    ) -> Self {
        Self { patterns, report, place, tail: Vec::new(), released: 0, has_found: false }
    }

    /// Takes more of the text, and returns what can be sent now. Text without an echo is not copied.
    pub(super) fn pass(&mut self, data: Bytes, length: Length) -> Bytes {
        self.replace(data, length, false)
    }

    /// Takes the end of a text, or all of one, and returns all that is left to send.
    pub(super) fn end(&mut self, data: Bytes, length: Length) -> Bytes {
        self.replace(data, length, true)
    }

    /// Masks a whole text. Returns `None` if it has no echo.
    pub(super) fn changed(&mut self, text: &[u8], length: Length) -> Option<Bytes> {
        self.patterns.occur_in(text).then(|| self.end(Bytes::copy_from_slice(text), length))
    }

    /// Does the same for a long text, and lets other connections run after each slice of it.
    pub(super) async fn changed_in_slices(&self, mut text: Bytes, length: Length) -> Option<Bytes> {
        let (mut mask, mut masked) = (self.clone(), Vec::with_capacity(text.len()));
        while text.len() > SLICE_BYTES {
            masked.extend_from_slice(&mask.pass(text.split_to(SLICE_BYTES), length));
            tokio::task::yield_now().await;
        }
        masked.extend_from_slice(&mask.end(text, length));
        mask.has_found.then(|| masked.into())
    }

    /// Passes on compressed data whose text is clean. Its own bytes may still hold an echo: in a
    /// gzip header, or because it is plain text that happens to decompress.
    pub(super) fn verify(&mut self, data: Bytes, is_last: bool) -> Result<Bytes, Withheld> {
        let data = self.replace(data, Length::Fixed, is_last);
        if self.has_found { Err(Withheld::Echo) } else { Ok(data) }
    }

    /// Returns how many bytes are held back until more of the text comes.
    pub(super) fn held(&self) -> usize {
        self.tail.len() - self.released
    }

    pub(super) fn has_found(&self) -> bool {
        self.has_found
    }

    fn replace(&mut self, data: Bytes, length: Length, is_last: bool) -> Bytes {
        let text = if self.tail.is_empty() { data } else { [&*self.tail, &*data].concat().into() };
        let part = |start: usize, end: usize| text.get(start..end).unwrap_or_default();
        // `masked` stands for the text from `released` to `done`.
        let (mut masked, mut done) = (Vec::new(), 0);
        let undecided = loop {
            match self.patterns.find(&text, done, is_last) {
                ScanResult::Undecided(at) => break at,
                ScanResult::Echo { start, end, name, pattern } => {
                    self.report.echo(name, self.place);
                    self.has_found = true;
                    let before = part(done.max(self.released), start);
                    let neighbours = [before.last().copied(), text.get(end).copied()];
                    let [lead, trail] = pattern.replace_edges(neighbours);
                    masked.extend(before);
                    masked.last_mut().into_iter().zip(lead).for_each(|(old, new)| *old = new);
                    match (length, self.released.saturating_sub(start)) {
                        (Length::Free, 0) => masked.extend(pattern.replacement()),
                        (_, gone) => {
                            masked.extend(fit(pattern.replacement(), end - start).iter().skip(gone))
                        }
                    }
                    masked.extend(trail);
                    done = end + usize::from(trail.is_some());
                }
            }
        };
        // Base64 may continue on the next line, but a line that matches by chance must not be
        // delayed.
        let is_line = text.ends_with(b"\n") && text.len() - undecided <= MAX_CHANCE_BYTES;
        let start = done.max(self.released);
        let end = if is_line { text.len() } else { undecided.max(start) };
        (self.tail, self.released) = (part(undecided, text.len()).into(), end - undecided);
        if done == 0 {
            return text.slice(start..end);
        }
        masked.extend(part(start, end));
        masked.into()
    }
}

/// Returns a pattern's bit. Patterns share a bit when there are many.
fn bit(index: usize) -> u16 {
    1 << (index % ESCAPE.trailing_zeros() as usize)
}

/// This bit marks a byte that begins an escape, behind which any pattern may start.
const ESCAPE: u16 = 1 << 15;
/// How much of a long text is searched while the thread's other connections wait.
const SLICE_BYTES: usize = 32 << 10;
/// A line ends in at most this much of a value's Base64 by chance, counting its line break.
const MAX_CHANCE_BYTES: usize = 8;
