//! From a writer's bytes to a stream's lines, without sockets or files, for `fuzz/`.

use jiff::Timestamp;

use super::chain::HashChain;
use super::writer::{Lines, parse};

/// What is stored of bytes that come in batches of this size.
pub fn record(bytes: &[u8], batch: usize, stream: &str) -> Vec<u8> {
    let (mut lines, mut chain, mut stored) =
        (Lines::default(), HashChain::new("node", stream), vec![]);
    chain.set_time(Timestamp::UNIX_EPOCH);
    for batch in bytes.chunks(batch) {
        lines.feed(batch, |line| {
            if let Some(entry) = line.and_then(parse) {
                chain.append(&entry, &mut stored);
            }
        });
    }
    stored
}
