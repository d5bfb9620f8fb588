//! `outgate log report`: the chosen records as one page that needs nothing else.

mod commands;
mod html;
mod page;
mod timeline;

use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;

use self::commands::Commands;
use self::timeline::Timeline;
use super::summary::{Few, Summary};
use super::tally::Tally;
use super::{Counts, Denials, Filter, print_whole, scan};
use crate::options::Options;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Write the page here, or to standard output for -
    #[arg(long, value_name = "FILE")]
    html: PathBuf,
    #[command(flatten)]
    filter: Filter,
}

#[derive(Default)]
struct Report {
    summary: Summary,
    timeline: Timeline,
    denials: Denials,
    /// With the hosts that each was allowed to reach.
    sandboxes: Tally<Few>,
    commands: Commands,
    damaged: u64,
}

pub(super) fn run(args: &Args, options: &Options) -> anyhow::Result<ExitCode> {
    let mut report = Report::default();
    report.damaged = scan(&args.filter, options, |line, seen| {
        let counts = Counts::of(seen);
        report.summary.add(line.time, seen);
        report.timeline.add(line.time, counts);
        report.denials.add(line, seen);
        report.commands.add(line.time, seen);
        if !seen.sandbox.is_empty() {
            let hosts = report.sandboxes.add(&seen.sandbox, counts, Few::default);
            hosts.note(if counts.allowed > 0 { seen.destination() } else { "" });
        }
    })?;
    let page = page::render(&report, &args.filter.flags());
    if args.html == Path::new("-") {
        return print_whole(&page);
    }
    save(&args.html, &page).with_context(|| format!("cannot write {}", args.html.display()))?;
    Ok(ExitCode::SUCCESS)
}

/// An older page stays whole until the new one is. Like the journal, it is not for everyone.
fn save(path: &Path, page: &str) -> anyhow::Result<()> {
    // A rename would replace a device, a pipe or a link, rather than write to it.
    if path.symlink_metadata().is_ok_and(|existing| !existing.is_file()) {
        return Ok(std::fs::write(path, page)?);
    }
    let folder = path.parent().context("it names no file")?;
    let mode = Permissions::from_mode(0o640);
    let mut file = tempfile::Builder::new().permissions(mode).tempfile_in(folder)?;
    file.write_all(page.as_bytes())?;
    file.persist(path)?;
    Ok(())
}
