//! Patterns over text with slashes: `*` stays within a segment, and `**` crosses them.
//!
//! All the places that a match could have reached advance together, so each byte is read once.

use std::collections::{BTreeSet, HashSet, VecDeque};
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::errors::Flaw;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Glob(Box<[u8]>);

/// Whether a pattern matches something that some others do not.
pub(crate) enum Escape {
    Never,
    By(String),
    /// The search was too long.
    Unknown,
}

/// A set of offsets into a pattern.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Places([u64; 4]);

impl Glob {
    pub(crate) fn matches(&self, text: &[u8]) -> bool {
        self.run(text, |a, b| a == b)
    }

    pub(crate) fn matches_any_case(&self, text: &[u8]) -> bool {
        self.run(text, |a, b| a.eq_ignore_ascii_case(&b))
    }

    /// The length of the longest path above `text` that it matches in any case.
    pub(crate) fn parent_of(&self, text: &[u8]) -> Option<usize> {
        let slashes = text.iter().enumerate().filter(|&(_, &byte)| byte == b'/');
        // The sandbox chooses how many segments there are.
        let ends = slashes.map(|(at, _)| at).take(self.0.len());
        ends.filter(|&at| self.matches_any_case(&text[..at]) || self.matches_any_case(&text[..=at]))
            .last()
    }

    pub(crate) fn is_literal(&self) -> bool {
        !self.0.contains(&b'*')
    }

    /// The same pattern with its text rewritten, which must not lengthen it or add a star.
    pub(super) fn map(&self, rewrite: impl FnOnce(&[u8]) -> Vec<u8>) -> Self {
        Self(rewrite(&self.0).into())
    }

    /// The pattern with its stars filled in.
    pub(crate) fn sample(&self) -> String {
        self.to_string().replace("**", "*").replace('*', "x")
    }

    /// Looks for a text that this matches and none of `others` does, and says how many steps it took.
    pub(crate) fn escape(&self, others: &[&Self]) -> (Escape, usize) {
        let mut steps = others.len();
        (self.search(others, &mut steps), steps)
    }

    fn search(&self, others: &[&Self], steps: &mut usize) -> Escape {
        if others.contains(&self) {
            return Escape::Never;
        }
        // The sample reads better than the shortest text.
        let plain = self.sample();
        if !others.iter().any(|other| other.matches(plain.as_bytes())) {
            return Escape::By(plain);
        }
        let all = || [self].into_iter().chain(others.iter().copied());
        let mut bytes: BTreeSet<u8> = all().flat_map(|glob| glob.0.iter().copied()).collect();
        bytes.remove(&b'*');
        // One byte stands for all that no pattern spells, and none can spell a star.
        let unspelt = (b'a'..=b'z').rev().find(|byte| !bytes.contains(byte));
        bytes.extend([b'/', unspelt.unwrap_or(b'*')]);
        let start: Vec<_> = all().map(|glob| glob.start(0)).collect();
        let mut seen = HashSet::from([start.clone()]);
        let mut queue = VecDeque::from([(Vec::new(), start)]);
        while let Some((text, places)) = queue.pop_front() {
            let mut ends = all().zip(&places).map(|(glob, places)| places.has(glob.0.len()));
            if ends.next() == Some(true) && !ends.any(|ended| ended) {
                return Escape::By(String::from_utf8_lossy(&text).into_owned());
            }
            if seen.len() * places.len() > MAX_SEARCH {
                return Escape::Unknown;
            }
            for &byte in bytes.iter().rev() {
                let step = |(glob, &from): (&Self, &Places)| glob.step(from, byte, |a, b| a == b);
                if step((self, &places[0])) == Places::default() {
                    continue;
                }
                *steps += places.len();
                let next: Vec<_> = all().zip(&places).map(step).collect();
                if seen.insert(next.clone()) {
                    queue.push_back(([&text[..], &[byte]].concat(), next));
                }
            }
        }
        Escape::Never
    }

    fn run(&self, text: &[u8], same: impl Fn(u8, u8) -> bool + Copy) -> bool {
        let fixed = self.0.iter().position(|&byte| byte == b'*').unwrap_or(self.0.len());
        let Some((head, rest)) = text.split_at_checked(fixed) else { return false };
        if !head.iter().zip(&self.0).all(|(&a, &b)| same(a, b)) {
            return false;
        }
        let step = |from, &byte: &u8| {
            Some(self.step(from, byte, same)).filter(|next| *next != Places::default())
        };
        self.0[fixed..] == *b"**"
            || rest.iter().try_fold(self.start(fixed), step).is_some_and(|p| p.has(self.0.len()))
    }

    fn start(&self, at: usize) -> Places {
        let mut places = Places::default();
        self.enter(&mut places, at);
        places
    }

    fn step(&self, from: Places, byte: u8, same: impl Fn(u8, u8) -> bool) -> Places {
        let mut next = Places::default();
        for at in from.iter() {
            match self.0[at..] {
                [b'*', b'*', ..] => self.stay(&mut next, at),
                [b'*', ..] if byte != b'/' => self.stay(&mut next, at),
                [own, ..] if own != b'*' && same(own, byte) => self.enter(&mut next, at + 1),
                _ => {}
            }
        }
        next
    }

    /// Arrives at a place. A `**` between slashes may stand for no segment at all.
    fn enter(&self, places: &mut Places, mut at: usize) {
        self.stay(places, at);
        while self.0[..at].ends_with(b"/") && self.0[at..].starts_with(b"**/") {
            at += 3;
            self.stay(places, at);
        }
    }

    /// Holds a place and, since a star may end at once, the one after its star.
    fn stay(&self, places: &mut Places, at: usize) {
        places.add(at);
        places.add(at + self.0[at..].iter().take_while(|&&byte| byte == b'*').count());
    }
}

impl TryFrom<String> for Glob {
    type Error = Flaw;

    fn try_from(text: String) -> Result<Self, Flaw> {
        let is_plain = |c: char| c.is_ascii_graphic() && !"\"\\?#;[]{}".contains(c);
        let flaw = if text.len() > MAX_BYTES {
            Flaw::new(format!("a pattern has at most {MAX_BYTES} bytes"))
        } else if text.contains('?') {
            Flaw::new("a pattern cannot hold `?`").help("rules do not read the query; leave it out")
        } else if let Some(odd) = text.chars().find(|&c| !is_plain(c)) {
            Flaw::new(format!("a pattern cannot hold {odd:?}"))
                .help("the wildcards are * and **; in a path, write other characters as %XX")
        } else if text.contains("***") {
            Flaw::new("there are too many stars").help("* stays within a segment, ** crosses them")
        } else if text.contains("//") || text.split('/').any(|part| matches!(part, "." | "..")) {
            Flaw::new("a pattern cannot hold `//`, or `.` or `..` as a segment")
        } else {
            return Ok(Self(text.into_bytes().into()));
        };
        Err(flaw)
    }
}

impl From<Glob> for String {
    fn from(glob: Glob) -> Self {
        glob.to_string()
    }
}

impl fmt::Display for Glob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&String::from_utf8_lossy(&self.0))
    }
}

impl Places {
    fn add(&mut self, at: usize) {
        self.0[at / 64] |= 1 << (at % 64);
    }

    fn has(self, at: usize) -> bool {
        self.0[at / 64] & 1 << (at % 64) != 0
    }

    fn iter(self) -> impl Iterator<Item = usize> {
        self.0.into_iter().enumerate().flat_map(|(word, bits)| {
            let some = |bits: u64| (bits != 0).then_some(bits);
            std::iter::successors(some(bits), move |bits| some(bits & (bits - 1)))
                .map(move |bits| word * 64 + bits.trailing_zeros() as usize)
        })
    }
}

/// Every place, the end included, then has a bit in [`Places`].
const MAX_BYTES: usize = 255;
/// The sets of places that one search may hold. Patterns with many stars have exponentially many.
const MAX_SEARCH: usize = 20_000;
