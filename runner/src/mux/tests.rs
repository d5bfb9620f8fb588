//! The mux against another end that breaks the rules.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use outgate_guest::protocol::{CHUNK, Header, Kind, OVERDRAFT, STDOUT, WINDOW, frame};

use super::{Channel, Connection, Messages};

#[test]
fn a_stream_holds_its_window_and_overdraft_and_not_a_byte_more() {
    let full = frame(0, Kind::Data, STDOUT, &[7; CHUNK]).repeat((WINDOW + OVERDRAFT) / CHUNK);
    assert!(hear(&full).1.blocking_recv().is_some());

    let (channel, mut messages) = hear(&[full, frame(0, Kind::Data, STDOUT, b"x")].concat());
    assert!(messages.blocking_recv().is_none());
    let mut kept = Vec::new();
    channel.source(STDOUT).read_to_end(&mut kept).unwrap();
    assert_eq!(kept.len(), WINDOW + OVERDRAFT);
}

#[test]
fn a_malformed_frame_ends_the_stream_and_a_late_one_does_not() {
    let huge = Header { channel: 0, kind: Kind::Data, stdio: STDOUT, length: usize::MAX }.encode();
    let (no_stream, no_amount) = (frame(0, Kind::Data, 3, b"x"), frame(0, Kind::Credit, 0, b"x"));
    for bad in [&huge[..], &[0xff; Header::SIZE], &no_stream, &no_amount] {
        assert!(hear(bad).1.blocking_recv().is_none(), "{bad:?}");
    }
    assert!(hear(&frame(9, Kind::Data, STDOUT, b"x")).1.blocking_recv().is_some());
}

/// Channel 0 after `bytes`. It gets a message only if the stream has survived them.
fn hear(bytes: &[u8]) -> (Channel, Messages) {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    let first = Connection::open(ours, CHUNK).unwrap();
    let _ = theirs.write_all(&[bytes, &frame(0, Kind::Ready, 0, &[])].concat());
    first
}
