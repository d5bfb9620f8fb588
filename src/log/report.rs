//! `outgate log report`: the chosen records as one page that needs nothing else.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use outgate_audit::query::html_report;
use outgate_daemon::Options;

use super::filter::{self, FilterArgs};
use super::note_damage;
use crate::output::print_whole;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Write the page here, or to standard output for -
    #[arg(long, value_name = "FILE")]
    html: PathBuf,
    #[command(flatten)]
    filter: FilterArgs,
}

pub(super) fn run(Args { html, filter }: Args, options: &Options) -> anyhow::Result<ExitCode> {
    let filter = filter.into();
    let mut reader = filter::open(&filter, options)?;
    let page = html_report(&mut reader, &filter)?;
    note_damage(reader.damaged_lines());
    if html == Path::new("-") {
        return print_whole(&page);
    }
    save(&html, &page).with_context(|| format!("cannot write {}", html.display()))?;
    Ok(ExitCode::SUCCESS)
}

/// An older page stays whole until the new one is. Like the journal, it is not for everyone.
fn save(path: &Path, page: &str) -> anyhow::Result<()> {
    // A rename would replace a device, a pipe or a link, rather than write to it.
    if path.symlink_metadata().is_ok_and(|existing| !existing.is_file()) {
        return Ok(std::fs::write(path, page)?);
    }
    outgate_common::file::replace(path, page.as_bytes(), 0o640)?;
    Ok(())
}
