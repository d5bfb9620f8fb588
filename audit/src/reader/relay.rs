//! The journal for someone who may not open its files: both ends of the talk with a reader that the
//! daemon has started for them.
//!
//! The reader sends lines. One that starts with `{` is a record or a report, and one that starts with
//! `!` is an error. A number ends the batch and counts the damaged lines; the client then sends a byte
//! when it wants more.

use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use jiff::Timestamp;
use outgate_api::broker::{self, MAX_INTRODUCTION_BYTES, Reading, ReadingPermit, Request};
use outgate_api::roles::OwnRecords;
use outgate_common::text::error_chain;
use serde::Deserialize;

use super::{ReadError, Reader};

/// Has this process ask the daemon of `runtime_dir` for a journal that it may not open itself.
pub fn read_through_daemon(runtime_dir: &Path) {
    RUNTIME_DIR.get_or_init(|| runtime_dir.into());
}

static RUNTIME_DIR: OnceLock<PathBuf> = OnceLock::new();

/// The client's end.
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

/// Runs as the reader, in the journal's folder, until `client` leaves.
pub fn relay(client: &UnixStream) -> io::Result<()> {
    let permit: ReadingPermit = broker::read(client, MAX_INTRODUCTION_BYTES)?;
    let mut out = BufWriter::with_capacity(BUFFER_BYTES, client);
    let outcome = match permit.reading {
        Reading::Records(since) => send_records(&permit, since, &mut out),
        Reading::Verification => send_reports(&mut out),
    };
    // Nobody is left to hear that the client has gone.
    let _ = outcome.or_else(|error| writeln!(out, "!{}", error.to_string().replace('\n', " ")));
    let _ = out.flush();
    Ok(())
}

fn send_records(
    permit: &ReadingPermit,
    since: Option<Timestamp>,
    out: &mut BufWriter<&UnixStream>,
) -> io::Result<()> {
    let own = permit.owner.map(OwnRecords::of);
    let shows = |line: &str| {
        permit.all
            || own.as_ref().is_some_and(|own| own.include(line))
            || (permit.approvals && is_approval(line))
    };
    let mut reader = Reader::open(Path::new("."), since).map_err(io::Error::other)?;
    loop {
        while let Some(line) = reader.next_line().map_err(io::Error::other)? {
            if shows(line.text) {
                writeln!(out, "{}", line.text)?;
            }
        }
        writeln!(out, "{}", if permit.all { reader.damaged_lines() } else { 0 })?;
        out.flush()?;
        out.get_mut().read_exact(&mut [0])?;
        reader.refresh().map_err(io::Error::other)?;
    }
}

fn send_reports(out: &mut impl Write) -> io::Result<()> {
    for report in crate::verify(Path::new(".")).map_err(io::Error::other)? {
        writeln!(out, "{}", serde_json::to_string(&report.map_err(io::Error::other)?)?)?;
    }
    writeln!(out, "0")
}

fn is_approval(line: &str) -> bool {
    #[derive(Deserialize)]
    struct Kind<'a> {
        event: &'a str,
    }
    line.contains("approval")
        && serde_json::from_str(line).is_ok_and(|Kind { event }| event == "approval")
}

fn stopped() -> io::Error {
    io::Error::other("the daemon's reader has stopped")
}

const BUFFER_BYTES: usize = 64 << 10;
