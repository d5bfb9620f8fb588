//! `outgate exec`.

use std::ffi::OsString;
use std::io::{self, PipeReader, Read};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use outgate_common::duration::parse_duration;
use outgate_runner::{Exit, Registry, Step};
use serde_json::json;
use tokio::task::{JoinHandle, spawn_blocking};

use super::denials::Denials;
use super::flags::{DockerHabits, variable};
use super::status_of;
use crate::output::print_whole;

#[derive(clap::Args)]
pub(crate) struct Exec {
    /// The sandbox
    name: String,
    /// Where the command starts [default: the sandbox's working directory]
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// Set a variable; with a name alone, copy it from this environment
    #[arg(short, long, value_name = "K[=V]")]
    env: Vec<OsString>,
    /// Who the command runs as, such as root or 1000:1000 [default: the sandbox's user]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// End the command after this long, such as 30s or 1h30m, and exit with 124
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Leave the command running as a job, and print the job's number
    #[arg(short, long, conflicts_with = "tty")]
    detach: bool,
    /// Print the command's status, output and denials as one JSON object
    #[arg(long, conflicts_with = "tty")]
    json: bool,
    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
    #[command(flatten)]
    _habits: DockerHabits,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Exec {
    pub(super) async fn perform(self, registry: &Registry) -> anyhow::Result<ExitCode> {
        let Self { name, workdir, env, user, timeout, detach, json, tty, command, .. } = self;
        let env = env.iter().map(|text| variable(text)).collect::<Result<_, _>>()?;
        let exec = outgate_runner::Exec {
            command,
            env,
            workdir,
            timeout,
            tty,
            user,
            detach,
            outputs: None,
        };
        let step = Step::for_command(registry, &name, &exec).await?;
        let number = step.number;
        if detach {
            let exit = step.exec(exec).await?;
            let text = if json { json!({ "job": number }) } else { json!(number) };
            return if exit == Exit::Code(0) {
                print_whole(&format!("{text}\n"))
            } else {
                Ok(status_of(exit))
            };
        }
        if json {
            return report(registry, &name, step, exec).await;
        }
        let denials = Denials::follow(registry.gateway_of(&name), &name, Some(number)).await;
        let exit = step.exec(exec).await?;
        denials.finish().await;
        Ok(status_of(exit))
    }
}

/// Runs a command, and prints all that there is to know of it.
async fn report(
    registry: &Registry,
    name: &str,
    step: Step,
    mut exec: outgate_runner::Exec,
) -> anyhow::Result<ExitCode> {
    let (number, (notices, noticed)) = (step.number, mpsc::channel());
    let keep = move |notice| drop(notices.send(notice));
    let denials = Denials::pass_to(registry.gateway_of(name), name, Some(number), keep).await;
    let ((stdout, to_stdout), (stderr, to_stderr)) = (io::pipe()?, io::pipe()?);
    exec.outputs = Some([to_stdout.into(), to_stderr.into()]);
    let (stdout, stderr, started) = (capture(stdout), capture(stderr), Instant::now());
    let exit = step.exec(exec).await?;
    let duration = started.elapsed();
    denials.finish().await;

    let ((stdout, lacks_output), (stderr, lacks_errors)) = (stdout.await??, stderr.await??);
    let denial = |(message, record)| json!({ "message": message, "record": record });
    let report = json!({
        "step": number,
        "exit_status": exit.status(),
        "limit": exit.limit(),
        "duration_ms": duration.as_millis(),
        "stdout": stdout,
        "stderr": stderr,
        "truncated": lacks_output || lacks_errors,
        "denials": Vec::from_iter(noticed.try_iter().map(denial)),
    });
    print_whole(&format!("{report}\n")).map(|_| exit.status().into())
}

/// The text that comes through a pipe, and whether some is left out.
fn capture(mut pipe: PipeReader) -> JoinHandle<io::Result<(String, bool)>> {
    spawn_blocking(move || {
        let mut bytes = Vec::new();
        pipe.by_ref().take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes)?;
        let rest = io::copy(&mut pipe, &mut io::sink())?;
        Ok((String::from_utf8_lossy(&bytes).into_owned(), rest > 0))
    })
}

/// Of each of stdout and stderr.
const MAX_OUTPUT_BYTES: u64 = 16 << 20;
