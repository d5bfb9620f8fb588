//! The search for a second hello, without its sockets, for `fuzz/`.

use super::records::{NextRecord, RecordScanner};
use super::server_hello::{OriginReply, ServerHelloObserver};

/// Whether the origin's bytes answer a hello, and how many of the client's then pass as harmless
/// records. Both come in segments of this size.
pub fn follow(origin: &[u8], client: &[u8], segment: usize) -> (bool, usize) {
    let (observer, mut scanner) = (ServerHelloObserver::default(), RecordScanner::default());
    origin.chunks(segment).all(|bytes| observer.observe(bytes));
    let (mut passed, mut arrived) = (0, 0_usize);
    loop {
        match scanner.next(client.get(passed..arrived).unwrap_or_default(), observer.reply()) {
            NextRecord::Record(size) => passed += size,
            NextRecord::Partial if arrived < client.len() => {
                arrived = arrived.saturating_add(segment).min(client.len());
            }
            _ => return (observer.reply() != OriginReply::Awaited, passed),
        }
    }
}
