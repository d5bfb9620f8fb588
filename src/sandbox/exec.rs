//! `outgate exec`, `cp` and `rm`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{bail, ensure};
use outgate_common::duration::parse_duration;
use outgate_runner::{Registry, Step};

use super::denials::Denials;
use super::flags::variable;
use super::status_of;
use crate::output::conclude;

#[derive(clap::Args)]
pub(crate) struct Exec {
    /// The sandbox
    name: String,
    /// Where the command starts [default: the sandbox's working directory]
    #[arg(long, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// Set a variable; with a name alone, copy it from this environment
    #[arg(long, value_name = "K[=V]")]
    env: Vec<OsString>,
    /// End the command after this long, such as 30s or 1h30m, and exit with 124
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
pub(crate) struct Cp {
    /// A file or folder: PATH on the host, or NAME:PATH in a sandbox; `/.` at its end means the contents
    source: OsString,
    /// The folder to copy it into, or its new name, on the other side
    destination: OsString,
}

#[derive(clap::Args)]
pub(crate) struct Rm {
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
}

impl Exec {
    pub(super) async fn perform(self, registry: &Registry) -> anyhow::Result<ExitCode> {
        let Self { name, workdir, env, timeout, tty, command } = self;
        let env = env.iter().map(|text| variable(text)).collect::<Result<_, _>>()?;
        let step = Step::for_command(registry, &name).await?;
        let denials = Denials::follow(registry.gateway_of(&name), &name, Some(step.number)).await;
        let exit = step.exec(outgate_runner::Exec { command, env, workdir, timeout, tty }).await?;
        denials.finish().await;
        Ok(status_of(exit))
    }
}

impl Cp {
    pub(super) async fn perform(self, registry: &Registry) -> anyhow::Result<ExitCode> {
        let step = async |name| Step::for_copy(registry, name).await;
        let summary = match (locate(&self.source)?, locate(&self.destination)?) {
            ((None, host), (Some(name), inside)) => step(name).await?.copy_in(host, inside).await,
            ((Some(name), inside), (None, host)) => step(name).await?.copy_out(inside, host).await,
            _ => bail!("exactly one of the two must be NAME:PATH; write a host's `a:b` as `./a:b`"),
        };
        summary?.notes.iter().for_each(|note| anstream::eprintln!("outgate: {note}"));
        Ok(ExitCode::SUCCESS)
    }
}

impl Rm {
    /// One that cannot be removed does not save the others.
    pub(super) fn perform(self, registry: &Registry) -> ExitCode {
        let failures =
            self.names.iter().filter_map(|name| outgate_runner::remove(registry, name).err());
        failures.fold(ExitCode::SUCCESS, |_, error| conclude(Err(error.into()), 1))
    }
}

/// The sandbox that an argument of `cp` names, if any, and the path.
fn locate(text: &OsStr) -> anyhow::Result<(Option<&str>, &Path)> {
    let mut parts = text.as_bytes().splitn(2, |byte| *byte == b':').map(OsStr::from_bytes);
    let name = parts.next().and_then(OsStr::to_str).filter(|name| Registry::is_name(name));
    let (name, path) =
        name.zip(parts.next()).map_or((None, text), |(name, path)| (Some(name), path));
    ensure!(!path.is_empty(), "a path is empty; the working directory is `.`");
    ensure!(
        text != "-",
        "`cp` takes no archive on stdin or stdout; use `outgate exec NAME -- tar`"
    );
    Ok((name, Path::new(path)))
}
