//! Properties of every parser that sees a sandbox's, a guest's or a user's bytes.
//!
//! `make fuzz` explores them with libFuzzer. `tests/replay.rs` puts each target's seeds, and the
//! inputs in `findings/`, through the same checks.

mod archives;
mod asking;
mod bodies;
mod detect;
mod dns;
mod e2b;
mod engine;
mod frames;
mod git;
mod imports;
mod jail;
mod journal;
mod layers;
mod mux;
mod names;
mod packets;
mod paths;
mod policies;
mod records;
mod secrets;

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;
use tokio::runtime::{Builder, Runtime};

/// One parser, and what must hold of it.
pub struct Target {
    /// For `make fuzz`, and of its folder in `findings/`.
    pub name: &'static str,
    /// Panics if a property fails. Gives `None` if the input was refused, which no seed is.
    pub check: fn(&[u8]) -> Option<()>,
    /// Inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
    max_bytes: usize,
    uses_files: bool,
}

/// Every target.
pub const TARGETS: &[Target] = &[
    detect::HELLO,
    detect::SNIFFER,
    records::TARGET,
    dns::TARGET,
    frames::TARGET,
    git::TARGET,
    bodies::JSON,
    bodies::GRAPHQL,
    secrets::TARGET,
    names::TARGET,
    paths::TARGET,
    policies::TARGET,
    asking::TARGET,
    imports::TARGET,
    mux::TARGET,
    archives::TARGET,
    layers::ENTRIES,
    layers::BYTES,
    journal::READER,
    journal::RECORDER,
    packets::TARGET,
    e2b::STREAMS,
    e2b::REQUESTS,
];

impl Target {
    /// Panics if there is none.
    pub fn named(name: &str) -> &'static Self {
        let found = TARGETS.iter().find(|target| target.name == name);
        found.unwrap_or_else(|| panic!("there is no target {name}"))
    }

    /// The inputs that once broke a property.
    pub fn findings(&self) -> Vec<Vec<u8>> {
        let folder = format!("fuzz/findings/{}", self.name);
        if repository().join(&folder).exists() { fixtures(&folder) } else { Vec::new() }
    }

    /// Takes the network from this thread for good, and the machine's files if the target uses any.
    /// It comes before the first check.
    pub fn isolate(&self, keep_working_folder: bool) {
        jail::leave_network().expect("fuzzing needs root");
        if self.uses_files {
            jail::enter(keep_working_folder).expect("fuzzing needs root");
        }
    }
}

/// The files in one of the repository's folders, in the order of their names.
fn fixtures(folder: &str) -> Vec<Vec<u8>> {
    let entries = fs::read_dir(repository().join(folder)).expect("the folder is there");
    let mut paths: Vec<_> = entries.map(|entry| entry.expect("it can be listed").path()).collect();
    paths.retain(|path| path.is_file());
    paths.sort();
    paths.iter().map(|path| fs::read(path).expect("it can be read")).collect()
}

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    thread_local! {
        static RUNTIME: Runtime = Builder::new_current_thread().enable_time().build().expect("it starts");
    }
    RUNTIME.with(|it| it.block_on(future))
}

fn gzip(text: &[u8], level: Compression) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), level);
    encoder.write_all(text).and_then(|()| encoder.finish()).expect("a vector takes it")
}

fn texts(texts: &[&str]) -> Vec<Vec<u8>> {
    texts.iter().map(|text| text.as_bytes().to_vec()).collect()
}

/// A size for the pieces of an input, which varies without taking a byte of it.
fn piece_size(input: &[u8]) -> usize {
    1 + input.len() % 13
}

/// Takes bytes that follow their length of one byte, or as many of them as there are.
fn take<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = usize::from(*input.split_off_first()?);
    input.split_off(..length.min(input.len()))
}

/// Bytes after their length, which is big-endian and `width` bytes long.
fn prefixed(width: usize, content: &[u8]) -> Vec<u8> {
    [&content.len().to_be_bytes()[size_of::<usize>() - width..], content].concat()
}

#[track_caller]
fn assert_printable(text: &str) {
    assert!(text.bytes().all(|byte| matches!(byte, b' '..=b'~')), "not printable: {text:?}");
}

/// For text that may hold lines and any letter, but must not steer a terminal.
#[track_caller]
fn assert_harmless(text: &str) {
    let steers = |c: char| {
        c.is_control() && c != '\n'
            || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    assert!(!text.contains(steers), "it steers a terminal: {text:?}");
}
