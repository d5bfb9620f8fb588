//! Passes on what a shim and its gateway write to stderr, for as long as this process listens.
//!
//! They never get our own stderr: whoever reads that to its end must not wait for them to exit.

use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Write};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::lines::interject;

pub(super) struct Warnings {
    pipe: PipeWriter,
    reader: JoinHandle<()>,
}

impl Warnings {
    /// Also returns the stderr to give the shim.
    pub(super) fn forward() -> io::Result<(Self, PipeWriter)> {
        let (lines, pipe) = io::pipe()?;
        Ok((Self::from_pipe(lines, pipe.try_clone()?)?, pipe))
    }

    /// For a shim that has made the pipe itself.
    pub(super) fn from_pipe(lines: PipeReader, pipe: PipeWriter) -> io::Result<Self> {
        let forward = move || {
            let lines = BufReader::new(lines).split(b'\n').map_while(Result::ok);
            lines
                .take_while(|line| line != END)
                .for_each(|line| interject(&String::from_utf8_lossy(&line)));
        };
        let reader = thread::Builder::new().name("warnings".into()).spawn(forward)?;
        Ok(Self { pipe, reader })
    }

    /// Returns once all that was written so far has been passed on, or our stderr has stalled.
    pub(super) async fn finish(mut self) {
        let finish =
            move || self.pipe.write_all(&[END, b"\n"].concat()).map(|()| drop(self.reader.join()));
        let _ = timeout(PATIENCE, spawn_blocking(finish)).await;
    }
}

/// A line that nobody else writes. The pipe itself may stay open in a shared gateway.
const END: &[u8] = b"\0";
const PATIENCE: Duration = Duration::from_secs(2);
