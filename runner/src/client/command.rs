//! One command or copy in a sandbox, through its shim.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use outgate_api::roles::Access;
use outgate_guest::protocol::{Kind, Launch, MAX_LAUNCH};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::task::spawn_blocking;

use super::control::{Shim, hung_up};
use super::foreground::Foreground;
use super::signals::Signals;
use crate::error::{During, Error};
use crate::exit::Exit;
use crate::files::{self, Summary};
use crate::mux::Connection;
use crate::process::Init;
use crate::registry::{Registry, Verb};
use crate::shim::calls::{NO_ROOM, no_room};
use crate::shim::requests::{ExecOptions, Request};
use crate::spec::{self, SandboxSpec};
use crate::user::User;

/// A connection that is good for one command or one copy.
pub struct Step {
    /// Its number in the sandbox's records.
    pub number: u64,
    init: Init,
    /// The sandbox's working directory, where relative paths start.
    workdir: PathBuf,
}

/// A command for a sandbox.
#[derive(Debug, Default)]
pub struct Exec {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// Variables that add to or replace the sandbox's.
    pub env: Vec<(OsString, OsString)>,
    /// Where it starts, if not in the sandbox's working directory.
    pub workdir: Option<PathBuf>,
    /// How long it may run.
    pub timeout: Option<Duration>,
    /// Whether it gets a terminal.
    pub tty: bool,
    /// Who it runs as, `USER[:GROUP]`, if not as the sandbox's user.
    pub user: Option<String>,
    /// It becomes a job with the step's number, and the step ends once it has started.
    pub detach: bool,
    /// Where its stdout and stderr go, in place of this process's.
    pub outputs: Option<[OwnedFd; 2]>,
}

impl Exec {
    /// Refuses a command that no sandbox could run.
    pub fn validate(&self) -> Result<(), Error> {
        if self.command.is_empty() {
            return Err(Error::Invalid("there is no command to run".to_owned()));
        }
        SandboxSpec {
            env: self.env.clone(),
            timeout: self.timeout,
            ..SandboxSpec::new(String::new())
        }
        .validate()
    }
}

impl Step {
    /// Begins a step that will run `exec` in the sandbox `name`.
    pub async fn for_command(registry: &Registry, name: &str, exec: &Exec) -> Result<Self, Error> {
        exec.validate()?;
        let (user, detach) = (exec.user.clone(), exec.detach);
        let options = ExecOptions { user, detach, timeout: exec.timeout.filter(|_| detach) };
        if options == ExecOptions::default() {
            return Self::begin(registry.call(name, Verb::Exec, Access::Use)?)
                .await
                .during(format_args!("reach {name}"));
        }
        let (ours, theirs) = std::os::unix::net::UnixStream::pair().during("make a socket")?;
        Shim { registry, name }.send(&Request::Exec(options), &[theirs.as_fd()]).await?;
        drop(theirs);
        Self::begin(ours).await.map_err(|error| match error.kind() {
            io::ErrorKind::QuotaExceeded => Error::Invalid(error.to_string()),
            _ => hung_up(name),
        })
    }

    /// Begins a step that will copy files.
    pub async fn for_copy(registry: &Registry, name: &str) -> Result<Self, Error> {
        Self::begin(registry.call(name, Verb::Copy, Access::Use)?)
            .await
            .during(format_args!("reach {name}"))
    }

    pub(super) async fn begin(stream: std::os::unix::net::UnixStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        let mut stream = UnixStream::from_std(stream)?;
        let number = stream.read_u64().await.map_err(|_| gone())?;
        if number == NO_ROOM {
            return Err(io::Error::new(io::ErrorKind::QuotaExceeded, no_room()));
        }
        let (first, mut messages) = Connection::open(stream.into_std()?, MAX_LAUNCH)?;
        let ready = messages.recv().await.filter(|(kind, _)| *kind == Kind::Ready);
        let defaults = ready.and_then(|(_, body)| Launch::decode(&body)).ok_or_else(gone)?;
        let workdir = defaults.workdir.clone().into();
        Ok(Self { number, workdir, init: Init::new(first.connection, defaults) })
    }

    /// Runs a command to its end, with this process's stdio and signals as its own.
    ///
    /// Meanwhile, write to stderr through [`interject`](crate::interject).
    pub async fn exec(self, exec: Exec) -> Result<Exit, Error> {
        self.exec_with(exec, &mut Signals::listen().during("handle signals")?).await
    }

    pub(super) async fn exec_with(self, exec: Exec, signals: &mut Signals) -> Result<Exit, Error> {
        let Exec { command, env, workdir, timeout, tty, detach, outputs, .. } = exec;
        let workdir = workdir.map_or(self.workdir.clone(), |given| self.workdir.join(given));
        let mut launch = Launch { workdir: workdir.clone().into(), ..self.init.launch(command) };
        if tty {
            launch.env.insert(0, ("TERM".into(), spec::TERM.into()));
        }
        launch.env.extend(env);

        let command = Foreground::run(
            &self.init,
            launch,
            (tty, outputs),
            timeout.filter(|_| !detach),
            signals,
        )
        .await?;
        let report = command.report.ok_or_else(gone).during("follow the command to its end")?;
        command.drain(Exit::of(report, &workdir)?, signals).await
    }

    /// Copies `host` to `inside`, with the rights of the person who started this process.
    pub async fn copy_in(self, host: &Path, inside: &Path) -> Result<Summary, Error> {
        let (host, inside) = (host.to_owned(), self.workdir.join(inside));
        let copy = move || files::copy_in(&self.init, &host, &inside, User::invoking());
        spawn_blocking(copy).await.during("copy")?
    }

    /// Copies `inside` to `host`, likewise.
    pub async fn copy_out(self, inside: &Path, host: &Path) -> Result<Summary, Error> {
        let (inside, host) = (self.workdir.join(inside), host.to_owned());
        let copy = move || files::copy_out(&self.init, &inside, &host, User::invoking());
        spawn_blocking(copy).await.during("copy")?
    }
}

fn gone() -> io::Error {
    io::Error::other("the sandbox has ended")
}
