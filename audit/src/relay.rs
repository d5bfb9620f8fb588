//! The reader that the daemon starts for someone who may not open the journal's files.
//!
//! It sends lines. One that starts with `{` is a record or a report, and one that starts with `!` is an
//! error. A number ends the batch and counts the damaged lines; the client then sends a byte when it
//! wants more.

use std::io::{self, BufWriter, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use jiff::Timestamp;
use outgate_api::broker::{self, MAX_INTRODUCTION_BYTES, Reading, ReadingPermit};
use outgate_api::roles::OwnRecords;
use serde::Deserialize;

use crate::reader::Reader;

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

const BUFFER_BYTES: usize = 64 << 10;
