//! The watch for a second hello without its sockets, for `fuzz/`.

use super::answer::{Answer, ServerHelloObserver};
use super::sequel::{Next, RecordScanner};

/// Whether the origin's bytes answer a hello, and how many of the client's then pass as harmless
/// records. Both come in segments of this size.
pub fn follow(origin: &[u8], client: &[u8], segment: usize) -> (bool, usize) {
    let (observer, mut sequel) = (ServerHelloObserver::default(), RecordScanner::default());
    origin.chunks(segment).all(|bytes| observer.hear(bytes));
    let (mut passed, mut arrived) = (0, 0_usize);
    loop {
        match sequel.next(client.get(passed..arrived).unwrap_or_default(), observer.answer()) {
            Next::Record(size) => passed += size,
            Next::Partial if arrived < client.len() => {
                arrived = arrived.saturating_add(segment).min(client.len());
            }
            _ => return (observer.answer() != Answer::Awaited, passed),
        }
    }
}
