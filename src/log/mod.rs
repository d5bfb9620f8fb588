//! `outgate log`: the journal as a table, as it is stored, or added up.

mod denials;
pub(crate) mod export;
mod filter;
mod report;
mod row;
mod seen;
mod summary;
mod table;
mod tally;
mod verify;

use std::io::{self, BufWriter, ErrorKind, Write};
use std::process::ExitCode;

use anyhow::{anyhow, ensure};
use outgate_audit::{Line, ReadError, Reader};
use rustix::event::{PollFd, PollFlags, Timespec};

pub(crate) use self::denials::{Denials, Kind};
pub(crate) use self::filter::{Filter, parse_since};
pub(crate) use self::seen::Seen;
use self::summary::Summary;
use self::table::Table;
use self::tally::Tally;
pub(crate) use self::tally::{Counts, shown};
use crate::options::Options;

/// How often `--follow` looks for new records.
const FOLLOW_PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

const OUTPUT_BUFFER_BYTES: usize = 64 << 10;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    filter: Filter,
    /// Keep printing new records
    #[arg(short, long, conflicts_with = "until")]
    follow: bool,
    /// Add the records up by host and by rule
    #[arg(long, conflicts_with = "follow")]
    summary: bool,
    /// Print the stored lines, one JSON object each, or the summary as one object
    #[arg(long)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Deliver the journal to a SIEM, resuming where the last run stopped
    ///
    /// Exits 0 once it is delivered, and 1 if the receiver cannot be got to take it.
    Export(Box<export::Args>),
    /// Check that no record was edited, removed, inserted or reordered
    Verify(verify::Args),
    /// Write one self-contained page about the chosen records
    Report(report::Args),
}

pub(crate) fn run(args: Args, options: &Options) -> anyhow::Result<ExitCode> {
    // Clap's own check would refuse the gateway's options in that place too.
    let has_flags = args.follow || args.summary || args.json || !args.filter.flags().is_empty();
    ensure!(args.command.is_none() || !has_flags, "a subcommand's flags go after its name");
    match args.command {
        Some(Command::Export(args)) => export::run(*args, options),
        Some(Command::Verify(args)) => verify::run(args, options),
        Some(Command::Report(args)) => report::run(&args, options),
        None if args.summary => summarise(&args, options),
        None => list(args, options),
    }
}

fn list(args: Args, options: &Options) -> anyhow::Result<ExitCode> {
    let mut reader = args.filter.open(options)?;
    match print(&mut reader, &args) {
        Ok(0) if !args.json && !args.follow => eprintln!("outgate: no records to show"),
        Ok(_) => {}
        Err(Stop::Output(error)) if error.kind() == ErrorKind::BrokenPipe => {}
        Err(Stop::Output(error)) => return Err(anyhow!(error).context("cannot print the journal")),
        Err(Stop::Journal(error)) => return Err(advise(error)),
    }
    Ok(ExitCode::SUCCESS)
}

fn summarise(args: &Args, options: &Options) -> anyhow::Result<ExitCode> {
    let mut summary = Summary::default();
    scan(&args.filter, options, |line, seen| summary.add(line.time, seen))?;
    if summary.records == 0 && !args.json {
        eprintln!("outgate: no records to show");
    }
    print_whole(&if args.json { format!("{}\n", summary.json()) } else { summary.text() })
}

/// Hands over each chosen record, and returns how many damaged lines were skipped.
fn scan(
    filter: &Filter,
    options: &Options,
    mut take: impl FnMut(Line<'_>, &Seen<'_>),
) -> anyhow::Result<u64> {
    let mut reader = filter.open(options)?;
    while let Some(line) = reader.next_line().map_err(advise)? {
        if let Some(seen) = filter.select(line) {
            take(line, &seen);
        }
    }
    if reader.damaged_lines() > 0 {
        eprintln!("outgate: damaged lines skipped: {}", reader.damaged_lines());
    }
    Ok(reader.damaged_lines())
}

/// A reader that has seen enough is no failure.
pub(crate) fn print_whole(text: &str) -> anyhow::Result<ExitCode> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(anyhow!(error).context("cannot write to standard output"))
        }
        _ => Ok(ExitCode::SUCCESS),
    }
}

enum Stop {
    Journal(ReadError),
    Output(io::Error),
}

/// Returns how many records were printed.
fn print(reader: &mut Reader, args: &Args) -> Result<u64, Stop> {
    // Stored lines must not pass through the filter that strips colour.
    let stdout: Box<dyn Write> =
        if args.json { Box::new(io::stdout().lock()) } else { Box::new(anstream::stdout().lock()) };
    let mut out = BufWriter::with_capacity(OUTPUT_BUFFER_BYTES, stdout);
    let mut table = (!args.json).then(|| Table::new(terminal_width()));
    let (mut printed, mut damaged) = (0, 0);
    loop {
        while let Some(line) = reader.next_line().map_err(Stop::Journal)? {
            if args.filter.admits(line) {
                match &mut table {
                    Some(table) => table.print(line, &mut out),
                    None => writeln!(out, "{}", line.text),
                }
                .map_err(Stop::Output)?;
                printed += 1;
            }
        }
        out.flush().map_err(Stop::Output)?;
        if reader.damaged_lines() > damaged {
            eprintln!("outgate: damaged lines skipped: {}", reader.damaged_lines() - damaged);
            damaged = reader.damaged_lines();
        }
        if !args.follow || output_closes_during_pause() {
            return Ok(printed);
        }
        reader.refresh().map_err(Stop::Journal)?;
    }
}

/// Lets `outgate log --follow | head` end without waiting for another record.
fn output_closes_during_pause() -> bool {
    let stdout = io::stdout();
    let hang_up = &mut [PollFd::new(&stdout, PollFlags::empty())];
    rustix::event::poll(hang_up, Some(&FOLLOW_PAUSE)).is_ok_and(|events| events > 0)
}

fn terminal_width() -> Option<usize> {
    let size = rustix::termios::tcgetwinsize(io::stdout()).ok()?;
    (size.ws_col > 0).then_some(size.ws_col.into())
}

pub(crate) fn advise(error: ReadError) -> anyhow::Error {
    let path = error.path.display();
    match error.source.kind() {
        ErrorKind::NotFound => anyhow!(
            "there is no journal in {path}; `outgate run` starts one, and --state-dir names \
             another place"
        ),
        ErrorKind::PermissionDenied => anyhow!(
            "cannot read {path}: permission denied; use sudo, or join the group that owns the \
             journal"
        ),
        _ => error.into(),
    }
}
