//! What can be asked of a sandbox's shim, beyond commands and copies.

use std::io::{self, Write};
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use outgate_api::channel::{self, Receiver, Sender};
use outgate_api::roles::Access;
use outgate_guest::protocol::STDOUT;

use crate::error::{During, Error};
use crate::exit::Exit;
use crate::registry::{Registry, Verb};
use crate::shim::requests::{Job, MAX_MESSAGE_BYTES, Reply, Request, Status};

/// A sandbox of `run` or `create`, by its name.
#[derive(Clone, Copy)]
pub struct Shim<'a> {
    /// Where it is registered.
    pub registry: &'a Registry,
    /// Its name.
    pub name: &'a str,
}

/// A request that was sent. Dropping it hangs up.
pub struct Call {
    name: String,
    _requests: Sender<Request>,
    replies: Receiver<Reply>,
}

impl Shim<'_> {
    /// Its runtime, its image and its time limit.
    pub async fn status(self) -> Result<Status, Error> {
        self.ask_status(&Request::Status).await
    }

    /// Stops its processes where they are, or lets them go on.
    pub async fn set_paused(self, paused: bool) -> Result<(), Error> {
        self.ask(if paused { &Request::Pause } else { &Request::Resume }).await.map(drop)
    }

    /// Has it end `ttl` from now.
    pub async fn extend(self, ttl: Duration) -> Result<Status, Error> {
        self.ask_status(&Request::Extend(ttl)).await
    }

    /// Keeps its files as the snapshot `tag`.
    pub async fn snapshot(self, tag: &str) -> Result<(), Error> {
        self.ask(&Request::Snapshot(tag.into())).await.map(drop)
    }

    /// Has `listener` lead to its `port`, for as long as the returned call lives.
    pub async fn forward(self, listener: &TcpListener, port: u16) -> Result<Call, Error> {
        let mut call = self.send(&Request::Forward(port), &[listener.as_fd()]).await?;
        call.reply().await.map(|_| call)
    }

    /// The commands that were started with `--detach`.
    pub async fn jobs(self) -> Result<Vec<Job>, Error> {
        match self.ask(&Request::Jobs).await? {
            Reply::Jobs(jobs) => Ok(jobs),
            _ => Err(unexpected()),
        }
    }

    /// Sends a job a signal. With none, it kills the job and all that it has started.
    pub async fn kill(self, id: u64, signal: Option<u8>) -> Result<(), Error> {
        self.ask(&Request::Kill(id, signal)).await.map(drop)
    }

    /// Writes a job's output to this process's, until the job has ended.
    pub async fn follow(self, id: u64) -> Result<Exit, Error> {
        let mut call = self.send(&Request::Follow(id), &[]).await?;
        loop {
            let written = match call.reply().await? {
                Reply::Output(STDOUT, bytes) => {
                    io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush())
                }
                Reply::Output(_, bytes) => io::stderr().write_all(&bytes),
                Reply::Skipped => writeln!(
                    io::stderr(),
                    "outgate: some output is left out; a job keeps its last MiB"
                ),
                Reply::Ended(exit) => return Ok(exit),
                _ => return Err(unexpected()),
            };
            match written {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                    return Ok(Exit::Signal(SIGPIPE));
                }
                written => written.during("write the job's output")?,
            }
        }
    }

    pub(super) async fn send(
        self,
        request: &Request,
        sockets: &[BorrowedFd<'_>],
    ) -> Result<Call, Error> {
        let access = match request.access() {
            None if !Registry::is_privileged() => return Err(Error::OnlyForRoot("a snapshot")),
            access => access.unwrap_or(Access::Use),
        };
        let stream = self.registry.call(self.name, Verb::Request, access)?;
        Call::send(self.name, stream.into(), request, sockets).await
    }

    async fn ask(self, request: &Request) -> Result<Reply, Error> {
        self.send(request, &[]).await?.reply().await
    }

    async fn ask_status(self, request: &Request) -> Result<Status, Error> {
        match self.ask(request).await? {
            Reply::Status(status) => Ok(status),
            _ => Err(unexpected()),
        }
    }
}

impl Call {
    /// Sends `request` to the shim of `name`, on a connection from [`Registry::connect_for`].
    pub async fn send(
        name: &str,
        shim: OwnedFd,
        request: &Request,
        sockets: &[BorrowedFd<'_>],
    ) -> Result<Self, Error> {
        let (mut requests, replies) =
            channel::open(shim, MAX_MESSAGE_BYTES).during(format_args!("reach {name}"))?;
        requests.send(request, sockets).await.map_err(|_| hung_up(name))?;
        Ok(Self { name: name.into(), _requests: requests, replies })
    }

    /// The next reply and its socket, or `None` once the shim has hung up. Cancel-safe.
    pub async fn next(&mut self) -> Option<(Reply, Option<OwnedFd>)> {
        self.replies.recv().await.ok().flatten().map(|(reply, mut sockets)| (reply, sockets.pop()))
    }

    /// Waits until the shim hangs up, as it does when the sandbox ends.
    pub async fn ended(mut self) {
        while self.reply().await.is_ok() {}
    }

    async fn reply(&mut self) -> Result<Reply, Error> {
        match self.next().await {
            Some((Reply::Refused(cause), _)) => Err(Error::Reported(cause)),
            Some((reply, _)) => Ok(reply),
            None => Err(hung_up(&self.name)),
        }
    }
}

pub(super) fn hung_up(name: &str) -> Error {
    Error::Reported(format!(
        "{name} has ended, or was made by an earlier Outgate that cannot do this"
    ))
}

fn unexpected() -> Error {
    Error::Reported("the shim gave an answer to another question".into())
}

const SIGPIPE: u8 = 13;
