//! `outgate log export`, and the same exporter as a child of the daemon.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{self, ExitCode};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use outgate_api::exporter::{FOLDER, Progress, Spec};
use outgate_audit::{Destination, ExportError, Exporter, Outlet, ProgressHandler};
use outgate_daemon::{Role, confine};
use rustix::event::{PollFd, PollFlags};
use serde_json::json;
use tracing::Level;

use super::advise;
use crate::options::{Export, Options, parse_duration};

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
    crate::gateway::start_logging(Level::WARN, options.gateway.json_logs);
    let spec = args.export.choose(&options.gateway.exporters)?;
    let journal = options.audit_dir();
    let cursors = args.cursor_dir.unwrap_or_else(|| journal.join(FOLDER));
    let exporter =
        Exporter::open(&journal, &cursors, &spec.name, outlet(&spec)?).map_err(explain)?;
    let (aside, to_stdout) = (exporter.dead_letter_file(), spec.to == "-");
    // A pipe that has closed will not open again.
    let patience =
        if to_stdout { Some(Duration::ZERO) } else { (!args.follow).then_some(args.patience) };
    let mut command = Command { patience, to_stdout, progress: Progress::default() };
    let outcome = exporter.run(args.follow, &mut command);

    let Progress { delivered, refused, missing, failures, lag_bytes, .. } = command.progress;
    let counts = json!({
        "name": spec.name, "delivered": delivered, "refused": refused, "missing": missing,
        "failures": failures, "lag_bytes": lag_bytes, "refused_file": aside.to_string_lossy(),
    });
    match (args.json, to_stdout) {
        (true, true) => eprintln!("{counts}"),
        (true, false) => writeln!(io::stdout(), "{counts}")?,
        (false, _) if refused > 0 || missing > 0 => eprintln!(
            "outgate: {delivered} delivered, {refused} set aside, {missing} missing; see {}",
            aside.display()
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

/// Runs the exporter that the supervisor names on standard input, in the journal's folder.
pub(crate) fn serve(uid: u32) -> anyhow::Result<()> {
    let mut order = String::new();
    io::stdin().read_line(&mut order).context("cannot hear the supervisor")?;
    let spec: Spec = serde_json::from_str(&order).context("cannot hear the supervisor")?;
    // Only root may be able to read the token and the key.
    let outlet = outlet(&spec)?;
    let socket = confine(Role::Exporter(&spec.name), uid)?.into();
    let exporter = Exporter::open(Path::new("."), Path::new(FOLDER), &spec.name, outlet)?;
    Ok(exporter.run(true, &mut Supervisor { socket, told: None })?)
}

/// Reads the exporter's files and checks its settings, without a word to the receiver.
pub(crate) fn outlet(spec: &Spec) -> anyhow::Result<Outlet> {
    let read = |path: &Option<PathBuf>| path.as_deref().map(read_small).transpose();
    let destination = Destination {
        url: spec.to.clone(),
        format: spec.format.as_deref().map(str::parse).transpose().map_err(anyhow::Error::msg)?,
        token: read(&spec.token_file)?,
        ca: read(&spec.ca)?,
        fingerprints: spec.fingerprints.clone(),
        client_cert: read(&spec.cert)?,
        client_key: read(&spec.key)?,
        ack: spec.ack,
        gzip: spec.no_gzip.then_some(false),
    };
    Ok(Outlet::open(&destination)?)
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
            return !happens(io::stdout(), PollFlags::empty(), span);
        }
        std::thread::sleep(span);
        true
    }

    fn patience(&self) -> Option<Duration> {
        self.patience
    }
}

struct Supervisor {
    socket: UnixStream,
    told: Option<Progress>,
}

impl ProgressHandler for Supervisor {
    fn report(&mut self, progress: &Progress) {
        let is_news = self.told.replace(*progress) != Some(*progress);
        if is_news && self.socket.write_all(format!("{}\n", json!(progress)).as_bytes()).is_err() {
            // It is dead, and its successor's exporter needs the cursor.
            process::exit(0);
        }
    }

    /// The supervisor asks us to finish by closing its half of the socket.
    fn pause(&mut self, span: Duration) -> bool {
        !happens(&self.socket, PollFlags::IN, span)
    }

    fn patience(&self) -> Option<Duration> {
        None
    }
}

/// Whether one of the events, or a hang-up, comes within `span`.
fn happens(descriptor: impl AsFd, events: PollFlags, span: Duration) -> bool {
    let watched = &mut [PollFd::new(&descriptor, events)];
    rustix::event::poll(watched, Some(&span.try_into().unwrap_or_default())).is_ok_and(|n| n > 0)
}

fn read_small(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() <= MAX_FILE_BYTES, "{} is too long for a token or PEM", path.display());
    Ok(bytes)
}

fn explain(error: ExportError) -> anyhow::Error {
    match error {
        ExportError::Journal(error) => advise(error),
        ExportError::State(path, error) if error.kind() == io::ErrorKind::PermissionDenied => {
            anyhow!("cannot use {}: permission denied; use sudo or --cursor-dir", path.display())
        }
        other => other.into(),
    }
}

/// Many times a whole system's authorities.
const MAX_FILE_BYTES: usize = 4 << 20;
