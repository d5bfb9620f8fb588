//! Checks the hash chain of every stream in a journal. `docs/audit.md` says what that proves.
//!
//! Streams are checked one after another, each holding one line and a bounded list of findings.

mod chain;
mod report;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use outgate_api::broker::Reading;

use self::chain::ChainVerifier;
pub use self::report::{BreakKind, ChainBreak, Head, StreamReport};
use crate::reader::{MAX_LINE_BYTES, Relay};
use crate::{ReadError, segment};

/// Reports on each stream, oldest first, and then on each file that belongs to none.
///
/// Recorders may write and prune meanwhile.
pub fn verify(dir: &Path) -> Result<Reports<'_>, ReadError> {
    let failed = |source| ReadError { path: dir.into(), source };
    let listing = match Listing::of(dir) {
        Ok(listing) => listing,
        Err(source) => {
            let mut relay = Relay::open(failed(source), dir, Reading::Verification)?;
            let mut next = move || Ok(relay.next()?.map(serde_json::from_str).transpose()?);
            return Ok(Box::new(std::iter::from_fn(move || next().map_err(failed).transpose())));
        }
    };
    let mut streams: Vec<_> = listing.streams.into_iter().collect();
    streams.sort_by(|(_, a), (_, b)| a.values().next().cmp(&b.values().next()));
    let checked = streams.into_iter().map(move |(stream, files)| check(dir, &stream, &files));
    let foreign = listing.foreign.into_iter().map(|name| Ok(StreamReport::foreign(name)));
    Ok(Box::new(checked.chain(foreign)))
}

type Reports<'a> = Box<dyn Iterator<Item = Result<StreamReport, ReadError>> + 'a>;

/// A stream's file names, by number.
type StreamFiles = BTreeMap<u64, String>;

#[derive(Default)]
struct Listing {
    streams: BTreeMap<String, StreamFiles>,
    /// `outgate log` and the exporters would read these too.
    foreign: Vec<String>,
}

impl Listing {
    fn of(dir: &Path) -> io::Result<Self> {
        let mut names = Vec::new();
        for entry in fs::read_dir(dir)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.ends_with(segment::EXTENSION) {
                names.push((name, entry.file_type()?.is_file()));
            }
        }
        names.sort_unstable();
        let mut listing = Self::default();
        for (name, is_file) in names {
            let slot = place(&name).filter(|_| is_file).map(|(stream, number)| {
                (listing.streams.entry(stream.into()).or_default(), number)
            });
            match slot {
                Some((files, number)) if !files.contains_key(&number) => {
                    files.insert(number, name);
                }
                _ => listing.foreign.push(name),
            }
        }
        Ok(listing)
    }
}

/// The stream and the number, if a recorder could have chosen the name.
fn place(name: &str) -> Option<(&str, u64)> {
    let (_, rest) = name.strip_suffix(segment::EXTENSION)?.split_once('-')?;
    let (stream, number) = rest.split_once('-')?;
    let number = number.parse().ok()?;
    let is_ours = stream.bytes().all(|byte| byte.is_ascii_alphanumeric())
        && segment::name(segment::start(name)?, stream, number) == name;
    is_ours.then_some((stream, number))
}

fn check(dir: &Path, stream: &str, files: &StreamFiles) -> Result<StreamReport, ReadError> {
    let mut chain = ChainVerifier::new(stream);
    let mut last_read = None;
    for (&number, name) in files {
        let path = dir.join(name);
        let read = File::open(&path).and_then(|file| {
            chain.begin_file(name, number);
            read(file, &mut chain)
        });
        match read {
            Ok(()) => last_read = Some(path),
            // Pruning takes the oldest first, so it has overtaken us only if that one is gone too.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                if last_read.take().is_some_and(|path| !path.exists()) {
                    chain.restart();
                }
            }
            Err(source) => return Err(ReadError { path, source }),
        }
    }
    Ok(chain.finish())
}

fn read(file: File, chain: &mut ChainVerifier) -> io::Result<()> {
    // Asked first: a recorder that ends later may have finished the line that we saw half of.
    let is_live = segment::is_live(&file);
    chain.set_live(is_live);
    let length = file.metadata()?.len();
    let mut reader = BufReader::with_capacity(READ_BYTES, file.take(length));
    let mut line = Vec::new();
    loop {
        line.clear();
        reader.by_ref().take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut line)?;
        match line.strip_suffix(b"\n") {
            Some(whole) => chain.line(whole),
            None if line.len() == MAX_LINE_BYTES => {
                reader.skip_until(b'\n')?;
                chain.line(&[]);
            }
            None => {
                if !line.is_empty() && !is_live {
                    chain.tail(&line);
                }
                return Ok(());
            }
        }
    }
}

const READ_BYTES: usize = 64 << 10;
