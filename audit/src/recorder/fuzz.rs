//! From a writer's entries to a stream's lines, without spools or files, for `fuzz/`.

use jiff::Timestamp;
use outgate_api::record::Entry;

use super::chain::HashChain;

/// What is stored of these entries.
pub fn record(entries: &[Entry], stream: &str) -> Vec<u8> {
    let (mut chain, mut stored) = (HashChain::new("node", stream), vec![]);
    chain.set_time(Timestamp::UNIX_EPOCH);
    entries.iter().for_each(|entry| chain.append(entry, &mut stored));
    stored
}
