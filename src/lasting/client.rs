//! `outgate exec`, `cp` and `rm`.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use outgate_runner::Remote;

use super::home::{self, REMOVED, Verb};
use crate::options::parse_duration;
use crate::run::{self, Denials, variable};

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
    pub(super) async fn perform(self, runtime_dir: &Path) -> anyhow::Result<ExitCode> {
        let Self { name, workdir, env, timeout, tty, command } = self;
        let env = env.iter().map(|text| variable(text)).collect::<Result<_, _>>()?;
        let (remote, step) = begin(runtime_dir, &name, Verb::Exec).await?;
        let gateway = home::gateway_of(runtime_dir, &name).context("the sandbox has ended")?;
        let denials = Denials::follow(gateway, &name, Some(step)).await;
        let exit =
            remote.exec(outgate_runner::Exec { command, env, workdir, timeout, tty }).await?;
        denials.finish().await;
        Ok(run::conclude(exit))
    }
}

impl Cp {
    pub(super) async fn perform(self, runtime_dir: &Path) -> anyhow::Result<ExitCode> {
        let remote = async |name| anyhow::Ok(begin(runtime_dir, name, Verb::Copy).await?.0);
        let summary = match (locate(&self.source)?, locate(&self.destination)?) {
            ((None, host), (Some(name), inside)) => remote(name).await?.copy_in(host, inside).await,
            ((Some(name), inside), (None, host)) => {
                remote(name).await?.copy_out(inside, host).await
            }
            _ => bail!("exactly one of the two must be NAME:PATH; write a host's `a:b` as `./a:b`"),
        };
        summary?.notes.iter().for_each(|note| anstream::eprintln!("outgate: {note}"));
        Ok(ExitCode::SUCCESS)
    }
}

impl Rm {
    /// One that cannot be removed does not save the others.
    pub(super) fn perform(self, runtime_dir: &Path) -> ExitCode {
        let failures = self.names.iter().filter_map(|name| remove(runtime_dir, name).err());
        failures.fold(ExitCode::SUCCESS, |_, error| crate::conclude(Err(error), 1))
    }
}

fn remove(runtime_dir: &Path, name: &str) -> anyhow::Result<()> {
    let answer = io::read_to_string(home::call(runtime_dir, name, Verb::Remove)?);
    let answer = answer.unwrap_or_default();
    ensure!(!answer.is_empty(), "{name} was already ending");
    ensure!(answer == REMOVED, "{name} is removed, but: {answer}");
    Ok(())
}

/// A connection for one step, and that step's number.
async fn begin(runtime_dir: &Path, name: &str, verb: Verb) -> anyhow::Result<(Remote, u64)> {
    let (mut stream, mut step) = (home::call(runtime_dir, name, verb)?, [0; 8]);
    stream.read_exact(&mut step).ok().with_context(|| format!("{name} has just ended"))?;
    Ok((Remote::greet(stream).await?, u64::from_be_bytes(step)))
}

/// The sandbox that an argument of `cp` names, if any, and the path.
fn locate(text: &OsStr) -> anyhow::Result<(Option<&str>, &Path)> {
    let mut parts = text.as_bytes().splitn(2, |byte| *byte == b':').map(OsStr::from_bytes);
    let name = parts.next().and_then(OsStr::to_str).filter(|name| home::is_name(name));
    let (name, path) =
        name.zip(parts.next()).map_or((None, text), |(name, path)| (Some(name), path));
    ensure!(!path.is_empty(), "a path is empty; the working directory is `.`");
    ensure!(
        text != "-",
        "`cp` takes no archive on stdin or stdout; use `outgate exec NAME -- tar`"
    );
    Ok((name, Path::new(path)))
}
