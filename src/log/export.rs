//! `outgate log export`: one exporter in the foreground.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::anyhow;
use outgate_api::exporter::{FOLDER, Progress};
use outgate_audit::{ExportError, ExportTarget, Exporter, ProgressHandler};
use outgate_common::duration::parse_duration;
use outgate_daemon::{Export, Options};
use serde_json::json;
use tracing::Level;

use crate::output::start_logging;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    export: Export,
    /// Keep delivering new records, and never give up
    #[arg(short, long)]
    follow: bool,
    /// Give up when nothing has got through for this long
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_duration)]
    #[arg(conflicts_with = "follow")]
    patience: Duration,
    /// Keep the cursor under this folder [default: .export in the journal's]
    #[arg(long, value_name = "DIR")]
    cursor_dir: Option<PathBuf>,
    /// Print the counts as JSON (on standard error with `--to -`)
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args, options: &Options) -> anyhow::Result<ExitCode> {
    start_logging(Level::WARN, options.gateway.json_logs);
    let spec = args.export.choose(&options.gateway.exporters)?;
    let journal = options.audit_dir();
    let cursors = args.cursor_dir.unwrap_or_else(|| journal.join(FOLDER));
    let exporter = Exporter::open(&journal, &cursors, &spec.name, ExportTarget::of(&spec)?)
        .map_err(explain)?;
    let (dead_letters, to_stdout) = (exporter.dead_letter_file(), spec.to == "-");
    // A pipe that has closed will not open again.
    let patience =
        if to_stdout { Some(Duration::ZERO) } else { (!args.follow).then_some(args.patience) };
    let mut command = Command { patience, to_stdout, progress: Progress::default() };
    let outcome = exporter.run(args.follow, &mut command);

    let Progress { delivered, refused, missing, failures, lag_bytes, .. } = command.progress;
    let counts = json!({
        "name": spec.name, "delivered": delivered, "refused": refused, "missing": missing,
        "failures": failures, "lag_bytes": lag_bytes, "refused_file": dead_letters.to_string_lossy(),
    });
    match (args.json, to_stdout) {
        (true, true) => eprintln!("{counts}"),
        (true, false) => writeln!(io::stdout(), "{counts}")?,
        (false, _) if refused > 0 || missing > 0 => eprintln!(
            "outgate: {delivered} delivered, {refused} dead letters, {missing} missing; see {}",
            dead_letters.display()
        ),
        (false, true) => {}
        (false, false) => eprintln!("outgate: {delivered} delivered"),
    }
    match outcome {
        Err(error @ ExportError::Undelivered(_)) => {
            eprintln!("outgate: {error}; the next run resumes here");
            Ok(ExitCode::FAILURE)
        }
        other => other.map(|()| ExitCode::SUCCESS).map_err(explain),
    }
}

struct Command {
    patience: Option<Duration>,
    to_stdout: bool,
    progress: Progress,
}

impl ProgressHandler for Command {
    fn report(&mut self, progress: &Progress) {
        self.progress = *progress;
    }

    fn pause(&mut self, span: Duration) -> bool {
        if self.to_stdout {
            return !super::output_closes_within(span);
        }
        std::thread::sleep(span);
        true
    }

    fn patience(&self) -> Option<Duration> {
        self.patience
    }
}

fn explain(error: ExportError) -> anyhow::Error {
    match error {
        ExportError::State(path, error) if error.kind() == io::ErrorKind::PermissionDenied => {
            anyhow!("cannot use {}: permission denied; use sudo or --cursor-dir", path.display())
        }
        other => other.into(),
    }
}
