//! `outgate log verify`: each stream's head, and where its chain is broken.

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use anyhow::Context;
use outgate_audit::{Head, StreamReport};
use outgate_daemon::Options;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print one JSON object for each stream
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args, options: &Options) -> anyhow::Result<ExitCode> {
    let mut out = BufWriter::new(io::stdout().lock());
    let mut printed = Ok(());
    let (mut streams, mut records, mut broken) = (0, 0, 0);
    for report in outgate_audit::verify(&options.audit_dir())? {
        let report = report?;
        streams += u64::from(report.stream.is_some());
        records += report.records;
        broken += u64::from(!report.intact);
        // The exit status must cover the whole journal, even if nobody reads on.
        printed = printed.and_then(|()| match args.json {
            true => writeln!(out, "{}", serde_json::to_string(&report)?),
            false => print(&report, &mut out),
        });
    }
    if !args.json {
        let summary = format!("streams: {streams}, records: {records}, broken: {broken}");
        printed = printed.and_then(|()| writeln!(out, "{summary}"));
    }
    match printed.and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
        printed => printed.context("cannot print the findings")?,
    }
    Ok(if broken == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn print(report: &StreamReport, out: &mut impl Write) -> io::Result<()> {
    let state = if report.intact { "intact" } else { "BROKEN" };
    let live = if report.live { ", still being written" } else { "" };
    match &report.stream {
        Some(stream) => writeln!(out, "{stream}: {state}, records: {}{live}", report.records)?,
        None => writeln!(out, "no stream: {state}")?,
    }
    if let (Some(stream), Some(Head { seq, time, prev, hash })) = (&report.stream, &report.head) {
        writeln!(out, "  head {stream}-{seq} at {time:.6}\n  prev {prev}\n  hash {hash}")?;
    }
    for finding in &report.findings {
        writeln!(out, "  {finding}")?;
    }
    if report.unlisted > 0 {
        writeln!(out, "  and {} more", report.unlisted)?;
    }
    Ok(())
}
