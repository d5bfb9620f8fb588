//! What all commands print in the same way: results, warnings, errors and the gateway's log.

use std::io::{self, ErrorKind, Write, stderr};
use std::process::ExitCode;

use anyhow::anyhow;
use outgate_api::control::Sandbox;
use outgate_api::secret::Status;
use outgate_common::text;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

/// A reader that has seen enough is no failure.
pub(crate) fn print_whole(text: &str) -> anyhow::Result<ExitCode> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(anyhow!(error).context("cannot write to standard output"))
        }
        _ => Ok(ExitCode::SUCCESS),
    }
}

pub(crate) fn warn(warning: &str) {
    anstream::eprintln!("outgate: warning: {}", text::escaped(warning));
}

/// Says what will not work in a new sandbox: a secret whose host is denied, or anything in a quarantine.
pub(crate) fn warn_of_restrictions(sandbox: &Sandbox) {
    for Status { name, host, host_denied, .. } in &sandbox.secrets {
        if let Some(why) = host_denied {
            warn(&format!("the secret {name} is for {host}, which is denied: {why}"));
        }
    }
    sandbox.warnings.iter().for_each(|warning| warn(warning));
}

/// Prints an error, and turns it into the exit status `failure`.
pub(crate) fn conclude(outcome: anyhow::Result<ExitCode>, failure: u8) -> ExitCode {
    outcome.unwrap_or_else(|error| {
        let cause = error.downcast_ref::<std::io::Error>().map(std::io::Error::kind);
        if cause == Some(std::io::ErrorKind::BrokenPipe) && error.chain().count() == 1 {
            // Our reader has seen enough, as `head` does.
            return ExitCode::from(failure);
        }
        match error.downcast_ref::<outgate_policy::Errors>() {
            Some(errors) => anstream::eprintln!("{}", errors.coloured()),
            None => anstream::eprintln!("outgate: {error:#}"),
        }
        ExitCode::from(failure)
    })
}

/// Sends our own messages to stderr. Libraries' are left out: they may quote a sandbox.
pub(crate) fn start_logging(level: Level, json: bool) {
    let lines = tracing_subscriber::fmt::layer().with_writer(stderr).with_target(false);
    let lines = if json { lines.json().flatten_event(true).boxed() } else { lines.boxed() };
    let ours = Targets::new().with_target("outgate", level);
    tracing_subscriber::registry().with(lines).with(ours).init();
}
