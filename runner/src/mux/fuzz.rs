//! The mux without its threads, and the bodies of its frames, for `fuzz/`.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use outgate_guest::protocol::{CHUNK, Launch, Order, Report, STDERR, STDIN, STDOUT};
use tokio::sync::mpsc;

use super::{Connection, Shared};

/// What has arrived on one channel.
#[derive(Debug, Default, PartialEq)]
pub struct Heard {
    /// The bytes of each stdio stream.
    pub streams: [Vec<u8>; 3],
    /// The kind and the body of each message.
    pub messages: Vec<(u8, Vec<u8>)>,
}

/// Channels 0 and 1 after a stream, which must fit a socket's buffer.
pub fn hear(bytes: &[u8]) -> io::Result<[Heard; 2]> {
    let (stream, mut guest) = UnixStream::pair()?;
    guest.write_all(bytes)?;
    guest.shutdown(Shutdown::Write)?;
    let (turn, channels, closed) = Default::default();
    let shared = Arc::new(Shared { stream, turn, channels, closed });
    let connection = Connection { shared, queue: mpsc::unbounded_channel().0 };
    let channels = [connection.channel(), connection.channel()];
    while connection.shared.receive(CHUNK).is_some() {}
    connection.hang_up();

    let mut heard = <[Heard; 2]>::default();
    for (heard, (channel, mut messages)) in heard.iter_mut().zip(channels) {
        for (bytes, stdio) in heard.streams.iter_mut().zip([STDIN, STDOUT, STDERR]) {
            channel.source(stdio).read_to_end(bytes)?;
        }
        while let Ok((kind, body)) = messages.try_recv() {
            heard.messages.push((kind as u8, body));
        }
    }
    Ok(heard)
}

/// A body read and written again as a launch, as an order and as a report.
pub fn recode(body: &[u8]) -> [Option<Vec<u8>>; 3] {
    [
        Launch::decode(body).map(|launch| launch.encode()),
        Order::decode(body).map(Order::encode),
        Report::decode(body).map(|report| report.encode().into()),
    ]
}
