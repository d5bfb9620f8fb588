//! One form of a value (as it is, in Base64 or in hex), found however its characters are escaped.
//!
//! Each character may be escaped or not, so the spellings are too many to list for a string search.

use std::collections::BTreeSet;

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::prelude::BASE64_STANDARD_NO_PAD;

use super::escapes::{Decoded, EscapeError, INTRODUCERS};

/// A pattern holds a secret's value, so it must not implement `Debug`.
pub(super) struct SecretPattern {
    alphabet: Alphabet,
    text: Vec<u8>,
    replacement: Vec<u8>,
    /// The Base64 characters before and after `text`, which the value shares with its neighbours.
    edges: [Option<Edge>; 2],
}

#[derive(Clone, Copy, PartialEq)]
enum Alphabet {
    Literal,
    /// Base64 in the standard or the URL alphabet, perhaps broken into lines.
    Base64,
    /// Hexadecimal digits in upper or lower case.
    Hex,
}

/// Which of a character's six bits are the value's, what they are, and what they become.
#[derive(Clone, Copy)]
struct Edge {
    mask: usize,
    old: usize,
    new: usize,
}

/// The result of trying a pattern at one position of a text.
#[derive(Default)]
pub(super) struct PatternMatch {
    /// The end of the longest match.
    pub(super) end: Option<usize>,
    /// More text could make a match, or a longer one.
    pub(super) is_open: bool,
}

impl SecretPattern {
    pub(super) fn literal(text: &[u8], replacement: &[u8]) -> Self {
        Self::new(Alphabet::Literal, text, replacement)
    }

    pub(super) fn base64(text: &str, replacement: &str) -> Self {
        Self::new(Alphabet::Base64, text.as_bytes(), replacement.as_bytes())
    }

    /// Returns every form of `value`, each with the same form of `placeholder` to replace it.
    pub(super) fn all_for(value: &[u8], placeholder: &[u8]) -> Vec<Self> {
        let mut patterns = vec![Self::literal(value, placeholder)];
        if value.len() >= MIN_ENCODED_BYTES {
            // Another length would garble the Base64 that follows.
            let fitted = fit(placeholder, value.len());
            patterns.extend([0, 1, 2].map(|offset| Self::base64_at(offset, value, &fitted)));
            let [text, replacement] = [value, placeholder].map(hex::encode);
            patterns.push(Self::new(Alphabet::Hex, text.as_bytes(), replacement.as_bytes()));
        }
        patterns
    }

    /// Whether the character at `place` may be written as `byte`.
    pub(super) fn accepts(&self, place: usize, byte: u8) -> bool {
        self.text.get(place).is_some_and(|&wanted| {
            wanted == byte
                || match self.alphabet {
                    Alphabet::Literal => (wanted, byte) == (b' ', b'+'),
                    Alphabet::Base64 => matches!((wanted, byte), (b'+', b'-') | (b'/', b'_')),
                    Alphabet::Hex => wanted == byte.to_ascii_lowercase(),
                }
        })
    }

    /// Returns the bytes that [`Self::accepts`] at `place`.
    pub(super) fn accepted(&self, place: usize) -> impl Iterator<Item = u8> {
        let wanted = self.text.get(place).copied().unwrap_or_default();
        let candidates = [wanted, wanted.to_ascii_uppercase(), b'+', b'-', b'_'];
        candidates.into_iter().filter(move |&byte| self.accepts(place, byte))
    }

    /// Follows every reading of `text` from `start`, since a value may itself hold `%`, `\` or `&`.
    pub(super) fn search(&self, text: &[u8], start: usize) -> PatternMatch {
        let (mut search, mut readings) = (PatternMatch::default(), BTreeSet::new());
        // A reading is how much of the pattern has matched, up to where, and any line break just
        // skipped.
        let mut first = Some((0, start, None));
        while let Some((mut done, mut at, mut line_break)) =
            first.take().or_else(|| readings.pop_first())
        {
            while text
                .get(at)
                .is_some_and(|it| !INTRODUCERS.contains(it) && self.accepts(done, *it))
            {
                (done, at, line_break) = (done + 1, at + 1, None);
            }
            if done == self.text.len() {
                search.end = search.end.max(Some(at));
                search.is_open |= at == text.len() && self.edges[1].is_some();
                continue;
            }
            let mut reading =
                text.get(at).map(|&byte| (Decoded::from(byte), 1)).ok_or(EscapeError::Unfinished);
            for _ in 0..=MAX_NESTED_ESCAPES {
                let Ok((decoded, length)) = reading else { break };
                at += length;
                let bytes = decoded.as_bytes();
                if bytes.iter().zip(done..).all(|(&byte, place)| self.accepts(place, byte)) {
                    readings.insert((done + bytes.len(), at, None));
                } else if let (&[byte @ b'\r'], None) | (&[byte @ b'\n'], None | Some(b'\r')) =
                    (bytes, line_break)
                    && self.alphabet == Alphabet::Base64
                    && done > 0
                {
                    readings.insert((done, at, Some(byte)));
                }
                reading = decoded.unescape(text.get(at..).unwrap_or_default());
            }
            search.is_open |= matches!(reading, Err(EscapeError::Unfinished));
        }
        search
    }

    pub(super) fn replacement(&self) -> &[u8] {
        &self.replacement
    }

    /// Returns what the characters before and after a match become, if they hold bits of the value.
    pub(super) fn replace_edges(&self, neighbours: [Option<u8>; 2]) -> [Option<u8>; 2] {
        let replace = |edge: Option<Edge>, byte: Option<u8>| {
            let (Edge { mask, old, new }, bits) = edge.zip(sextet(byte?))?;
            let replaced = STANDARD.as_str().as_bytes().get(bits & !mask | new);
            replaced.copied().filter(|_| bits & mask == old)
        };
        let ([lead, trail], [before, after]) = (self.edges, neighbours);
        [replace(lead, before), replace(trail, after)]
    }

    fn new(alphabet: Alphabet, text: &[u8], replacement: &[u8]) -> Self {
        Self { alphabet, text: text.into(), replacement: replacement.into(), edges: [None; 2] }
    }

    /// Returns the Base64 of `value` where it begins `offset` bytes into a group of three.
    fn base64_at(offset: usize, value: &[u8], replacement: &[u8]) -> Self {
        let encode = |text: &[u8]| BASE64_STANDARD_NO_PAD.encode([&vec![0; offset], text].concat());
        let [old, new] = [value, replacement].map(|text| encode(text).into_bytes());
        let (first_bit, end_bit) = (offset * 8, (offset + value.len()) * 8);
        let edge = |bit: usize, mask| {
            let [old, new] = [&old, &new].map(|text| sextet(*text.get(bit / 6)?));
            Some(Edge { mask, old: old?, new: new? }).filter(|_| !bit.is_multiple_of(6))
        };
        let after = |bit: usize| 0x3f >> (bit % 6);
        let whole = first_bit.div_ceil(6)..end_bit / 6;
        let [text, replacement] = [&old, &new].map(|it| it.get(whole.clone()).unwrap_or_default());
        Self {
            edges: [edge(first_bit, after(first_bit)), edge(end_bit, 0x3f ^ after(end_bit))],
            ..Self::new(Alphabet::Base64, text, replacement)
        }
    }
}

/// Returns `text`, cut or padded with zeros to `length`.
pub(super) fn fit(text: &[u8], length: usize) -> Vec<u8> {
    text.iter().copied().chain(std::iter::repeat(b'0')).take(length).collect()
}

fn sextet(character: u8) -> Option<usize> {
    STANDARD.as_str().bytes().position(|it| it == character)
}

/// The Base64 of a shorter value would occur by chance, and spoil large downloads.
const MIN_ENCODED_BYTES: usize = 6;
/// JSON within JSON writes `/` as `\\\/`, which takes three steps to decode.
const MAX_NESTED_ESCAPES: usize = 4;
