//! What the load generator and the origin say to each other.
//!
//! The client sends a real ClientHello, an [`Order`] and its upload; the origin answers with the
//! download. Nothing is encrypted, so that no cipher's cost hides the relay's.

use std::cell::RefCell;
use std::io::ErrorKind;
use std::sync::{Arc, LazyLock};

use anyhow::{Result, ensure};
use outgate_lab::Lab;
use rustls::ClientConnection;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::task::yield_now;

/// What one connection carries.
#[derive(Clone, Copy)]
pub(crate) struct Order {
    pub(crate) up: u32,
    /// Never zero: it is also the receipt for the upload.
    pub(crate) down: u32,
    /// Afterwards the origin waits for the client to close, instead of closing.
    pub(crate) hold: bool,
}

/// Stands for a client's first encrypted record, which every real connection sends before it idles.
pub(crate) const FINISHED: [u8; 6] = [23, 3, 3, 0, 1, 0];

impl Order {
    /// A small page.
    pub(crate) const PAGE: Self = Self { up: 0, down: 1024, hold: false };
    pub(crate) const BYTES: usize = 14;
    /// That of a TLS record of early data: Squid parses whatever arrives with the hello.
    const HEAD: [u8; 5] = [23, 3, 3, 0, 9];

    /// How many bytes the origin sends before an upload. They stand for its half of the handshake,
    /// until which the gateway lets only TLS records follow a hello.
    pub(crate) fn go_ahead(self) -> u32 {
        self.up.min(1)
    }

    pub(crate) fn encode(self) -> Vec<u8> {
        let [up, down] = [self.up, self.down].map(u32::to_be_bytes);
        [&Self::HEAD[..], &up, &down, &[self.hold.into()]].concat()
    }

    pub(crate) fn decode([.., a, b, c, d, e, f, g, h, hold]: [u8; Self::BYTES]) -> Self {
        let [up, down] = [[a, b, c, d], [e, f, g, h]].map(u32::from_be_bytes);
        Self { up, down, hold: hold != 0 }
    }
}

/// The first flight of a rustls client that wants `name`.
pub(crate) fn hello(lab: &Lab, name: &'static str) -> Result<Vec<u8>> {
    let config = Arc::new(lab.authority().client(rustls::ALL_VERSIONS)?);
    let mut hello = Vec::new();
    ClientConnection::new(config, name.try_into()?)?.write_tls(&mut hello)?;
    Ok(hello)
}

/// Sends this many bytes of the pattern.
pub(crate) async fn send(stream: &mut TcpStream, bytes: u32) -> Result<()> {
    let (mut sent, bytes) = (0, bytes as usize);
    while sent < bytes {
        sent += stream.write(&PATTERN[sent % PERIOD..][..CHUNK.min(bytes - sent)]).await?;
        // A write that never blocks would keep the origin from its other connections for milliseconds.
        if sent < bytes {
            yield_now().await;
        }
    }
    Ok(())
}

/// Receives this many bytes of the pattern. Checking both ends of each read finds lost, repeated
/// and reordered data at no cost for each byte.
pub(crate) async fn receive(stream: &TcpStream, bytes: u32) -> Result<()> {
    let (mut received, bytes) = (0, bytes as usize);
    while received < bytes {
        stream.readable().await?;
        received += BUFFER.with_borrow_mut(|buffer| {
            let read = match stream.try_read(&mut buffer[..CHUNK.min(bytes - received)]) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(0),
                read => read?,
            };
            ensure!(read > 0, "the stream ended after {received} of {bytes} bytes");
            let expected = &PATTERN[received % PERIOD..];
            let intact = [0, read - 1].iter().all(|&at| buffer[at] == expected[at]);
            ensure!(intact, "the stream has wrong bytes after {received}");
            Ok(read)
        })?;
    }
    Ok(())
}

thread_local! {
    /// One for all of a thread's streams, so that it stays in the cache.
    static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; CHUNK]);
}

static PATTERN: LazyLock<Vec<u8>> =
    LazyLock::new(|| (0..=u8::MAX).take(PERIOD).cycle().take(CHUNK + PERIOD).collect());

/// A prime, so that no whole number of pages or segments can go missing unseen.
const PERIOD: usize = 251;
/// Large enough that system calls are a small part of a transfer.
const CHUNK: usize = 256 << 10;
