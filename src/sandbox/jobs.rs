//! `outgate jobs`, `follow` and `kill`, for the commands of `exec --detach`.

use std::process::ExitCode;

use anyhow::Context;
use nix::sys::signal::Signal;
use outgate_common::text::{self, escaped};
use outgate_runner::{Exit, Job, Registry, Shim};

use super::denials::Denials;
use super::status_of;
use crate::control::Output;
use crate::flags::ReasonArg;

#[derive(clap::Args)]
pub(crate) struct Jobs {
    /// The sandbox
    name: String,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
pub(crate) struct Follow {
    /// The sandbox
    name: String,
    /// The job's number
    job: u64,
}

#[derive(clap::Args)]
pub(crate) struct Kill {
    /// The sandbox
    name: String,
    /// The job's number
    job: u64,
    /// Send its process group this signal in place of killing it, such as TERM or 1
    #[arg(short, long, value_parser = parse_signal)]
    signal: Option<u8>,
    #[command(flatten)]
    pub(super) why: ReasonArg,
}

impl Jobs {
    pub(super) async fn perform(self, registry: &Registry) -> anyhow::Result<()> {
        let jobs = Shim { registry, name: &self.name }.jobs().await?;
        let row = |Job { id, command, started, exit_status }: &Job| {
            let state = exit_status.map_or("running".into(), |status| format!("exited {status}"));
            [id.to_string(), state, format!("{started:.0}"), escaped(&command.join(" "))]
        };
        let table = text::columns(["JOB", "STATE", "STARTED", "COMMAND"], jobs.iter().map(row));
        self.output.show(&jobs, table.trim_end().into())
    }
}

impl Follow {
    pub(super) async fn perform(self, registry: &Registry) -> anyhow::Result<ExitCode> {
        let (Self { name, job }, mut denials) = (&self, None);
        let shim = Shim { registry, name };
        if shim.jobs().await?.iter().any(|it| it.id == *job && it.exit_status.is_none()) {
            denials = Some(Denials::of_job(registry.gateway_of(name), name, *job).await);
        }
        let exit = shim.follow(*job).await?;
        // After a broken pipe the job still runs, and its last denial is not worth waiting for.
        if let Some(denials) = denials.filter(|_| exit != Exit::Signal(Signal::SIGPIPE as u8)) {
            denials.finish().await;
        }
        Ok(status_of(exit))
    }
}

impl Kill {
    pub(super) async fn perform(self, registry: &Registry) -> anyhow::Result<()> {
        Ok(Shim { registry, name: &self.name }.kill(self.job, self.signal).await?)
    }
}

fn parse_signal(text: &str) -> anyhow::Result<u8> {
    let name = format!("SIG{}", text.to_ascii_uppercase().trim_start_matches("SIG"));
    let named = || (name.parse::<Signal>().ok()? as i32).try_into().ok();
    let number = text.parse().ok().filter(|number| (1..=64).contains(number)).or_else(named);
    number.context("expected a signal's name or number, such as TERM or 15")
}
