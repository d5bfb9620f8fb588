//! The journal for someone who may not open its files: the client of [the daemon's reader](crate::relay()).

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use outgate_api::broker::{self, Reading, Request};
use outgate_common::text::error_chain;

use super::ReadError;

/// Has this process ask the daemon of `runtime_dir` for a journal that it may not open itself.
pub fn read_through_daemon(runtime_dir: &Path) {
    RUNTIME_DIR.get_or_init(|| runtime_dir.into());
}

static RUNTIME_DIR: OnceLock<PathBuf> = OnceLock::new();

pub(crate) struct Relay {
    lines: BufReader<UnixStream>,
    line: String,
    is_at_end: bool,
    pub(super) damaged: u64,
}

impl Relay {
    /// Asks the daemon, if `failure` to open the journal in `dir` is one that it can help with.
    pub(crate) fn open(
        failure: ReadError,
        dir: &Path,
        reading: Reading,
    ) -> Result<Self, ReadError> {
        let is_closed = failure.source.kind() == ErrorKind::PermissionDenied;
        let Some(runtime_dir) = RUNTIME_DIR.get().filter(|_| is_closed) else {
            return Err(failure);
        };
        let request = Request::Journal { folder: dir.into(), reading };
        match request.send(runtime_dir) {
            Ok(stream) => {
                let lines = BufReader::with_capacity(BUFFER_BYTES, stream);
                Ok(Self { lines, line: String::new(), is_at_end: false, damaged: 0 })
            }
            Err(broker::Error::Unavailable) => Err(failure),
            Err(error) => {
                Err(ReadError { source: io::Error::other(error_chain(&error)), ..failure })
            }
        }
    }

    /// The next line of this batch.
    pub(crate) fn next(&mut self) -> io::Result<Option<&str>> {
        if self.is_at_end {
            return Ok(None);
        }
        self.line.clear();
        self.lines.read_line(&mut self.line)?;
        let line = self.line.strip_suffix('\n').ok_or_else(stopped)?;
        if let Some(error) = line.strip_prefix('!') {
            self.is_at_end = true;
            return Err(io::Error::other(error));
        }
        let Ok(damaged) = line.parse() else { return Ok(Some(line)) };
        (self.damaged, self.is_at_end) = (damaged, true);
        Ok(None)
    }

    /// Asks for the next batch, once this one has been read.
    pub(super) fn refresh(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.is_at_end) {
            self.lines.get_mut().write_all(b"?").map_err(|_| stopped())?;
        }
        Ok(())
    }
}

fn stopped() -> io::Error {
    io::Error::other("the daemon's reader has stopped")
}

const BUFFER_BYTES: usize = 64 << 10;
