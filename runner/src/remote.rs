//! The client of a [`Lasting`](crate::Lasting) sandbox that another process keeps.

use std::ffi::OsString;
use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::task::spawn_blocking;

use crate::error::During;
use crate::files::{self, Summary};
use crate::foreground::Foreground;
use crate::mux::Link;
use crate::process::Init;
use crate::protocol::{Kind, Launch, MAX_LAUNCH};
use crate::signals::Signals;
use crate::{Error, Exit, Spec, User, spec};

/// A connection that is good for one command or one copy.
pub struct Remote {
    init: Init,
    /// The sandbox's working directory, where relative paths start.
    workdir: PathBuf,
}

/// A command for a lasting sandbox.
#[derive(Clone, Debug, Default)]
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
}

impl Remote {
    /// Greets the process that has handed the other end to [`accept`](crate::Lasting::accept).
    pub async fn greet(stream: UnixStream) -> Result<Self, Error> {
        let (first, mut messages) = Link::open(stream, MAX_LAUNCH).during("reach the sandbox")?;
        let greeting = messages.recv().await.filter(|(kind, _)| *kind == Kind::Ready);
        let defaults = greeting.and_then(|(_, body)| Launch::decode(&body));
        let defaults = defaults.ok_or_else(gone).during("reach the sandbox")?;
        Ok(Self { workdir: defaults.workdir.clone().into(), init: Init::new(first.link, defaults) })
    }

    /// Runs a command to its end, with this process's stdio and signals as its own.
    pub async fn exec(self, exec: Exec) -> Result<Exit, Error> {
        let Exec { command, env, workdir, timeout, tty } = exec;
        let checked = Spec { env, timeout, ..Spec::new([""]) };
        checked.validate()?;
        let workdir = workdir.map_or(self.workdir.clone(), |given| self.workdir.join(given));
        let mut launch = Launch { workdir: workdir.clone().into(), ..self.init.launch(command) };
        if tty {
            launch.env.insert(0, ("TERM".into(), spec::TERM.into()));
        }
        launch.env.extend(checked.env);

        let mut signals = Signals::listen().during("handle signals")?;
        let command = Foreground::run(&self.init, launch, tty, timeout, &mut signals).await?;
        let report = command.report.ok_or_else(gone).during("follow the command to its end")?;
        command.drain(Exit::of(report, &workdir)?, &mut signals).await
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
