//! The running daemon's side of a take-over.

use std::env;
use std::io;
use std::path::Path;
use std::time::Duration;

use outgate_api::http::accepted;
use outgate_api::server::{Pause, Server};
use outgate_common::text::error_chain;
use sd_notify::NotifyState;
use tokio::net::UnixListener;
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep, timeout};
use tracing::{error, info};

use super::handles::Handles;
use super::protocol::{Conversation, FromSuccessor, ToSuccessor, VERSION};
use super::{Servers, notify};
use crate::desired::Desired;
use crate::supervisor::{FrozenConfig, Supervisor};

type Peer = Conversation<ToSuccessor, FromSuccessor>;

/// A new daemon that is ready to take over, and for which our servers are paused.
pub(super) struct Successor {
    peer: Peer,
    pid: Option<i32>,
    /// The command on whose behalf we started it.
    requester: Option<Peer>,
    offered: Desired,
    _paused: Paused,
}

/// Keeps Docker's driver and the API from accepting, and the config from being reloaded.
type Paused = ([Pause; 2], FrozenConfig);

/// What a successor is found with.
pub(super) struct Negotiator<'a> {
    pub(super) listener: UnixListener,
    pub(super) supervisor: &'a Supervisor,
    pub(super) handles: &'a Handles,
    pub(super) servers: &'a Servers,
}

impl Negotiator<'_> {
    /// Waits for a successor that is ready. Until this returns, nothing has been given up.
    pub(super) async fn next(&self) -> Successor {
        loop {
            let Ok((mut peer, pid, program)) = self.hello().await else { continue };
            // In the caller's cgroup, systemd would not count the new daemon as part of the unit, and would end our workers.
            let is_delegated = env::var_os("NOTIFY_SOCKET").is_some();
            let mut spawned = None;
            let ready = async {
                if !is_delegated {
                    return Ok((None, self.prepare(&mut peer).await?));
                }
                let (mut child, pid) = self.hello_of(spawned.insert(spawn(&program)?)).await?;
                let prepared = self.prepare(&mut child).await?;
                io::Result::Ok((Some((child, pid)), prepared))
            };
            let late = |_| {
                Err(io::Error::other("the new daemon did not get ready, or the API was never idle"))
            };
            match timeout(DEADLINE, ready).await.unwrap_or_else(late) {
                Ok((None, (offered, _paused))) => {
                    return Successor { peer, pid, requester: None, offered, _paused };
                }
                Ok((Some((child, pid)), (offered, _paused))) => {
                    return Successor { peer: child, pid, requester: Some(peer), offered, _paused };
                }
                Err(error) => {
                    // One that hangs would keep our locks and our sockets.
                    let _ = spawned.as_mut().map(Child::start_kill);
                    let error = error_chain(&error);
                    error!(error, "a take-over failed; this daemon goes on");
                    let _ = timeout(HELLO_PATIENCE, peer.send(ToSuccessor::Refused(error))).await;
                }
            }
        }
    }

    /// Accepts a process of root's that speaks our version. Returns it, its id and its program.
    async fn hello(&self) -> io::Result<(Peer, Option<i32>, std::path::PathBuf)> {
        let (stream, _) =
            accepted(self.listener.accept().await).await.ok_or(io::ErrorKind::NotConnected)?;
        let credentials = stream.peer_cred()?;
        let mut peer = Peer::open(stream.into_std()?.into())?;
        match timeout(HELLO_PATIENCE, peer.receive()).await??.0 {
            _ if credentials.uid() != 0 => {}
            FromSuccessor::Hello { version: VERSION, program } => {
                return Ok((peer, credentials.pid(), program));
            }
            _ => peer.send(ToSuccessor::Incompatible(VERSION)).await?,
        }
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Waits for the hello of a program that we have started.
    async fn hello_of(&self, child: &mut Child) -> io::Result<(Peer, Option<i32>)> {
        let id = child.id().and_then(|id| id.try_into().ok());
        loop {
            tokio::select! {
                hello = self.hello() => match hello {
                    Ok((peer, pid, _)) if pid == id => return Ok((peer, pid)),
                    Ok((mut other, ..)) => drop(other.send(ToSuccessor::Refused("another is under way".into())).await),
                    Err(_) => {}
                },
                status = child.wait() => {
                    return Err(io::Error::other(format!("the new daemon ended with {}; the unit's log says why", status?)));
                }
            }
        }
    }

    /// Makes the offer, waits until the peer is ready, and pauses the servers.
    async fn prepare(&self, peer: &mut Peer) -> io::Result<(Desired, Paused)> {
        let (offer, mut descriptors, offered) = self.supervisor.offer().await?;
        let digest = offer.config.digest.clone();
        let offer = ToSuccessor::Offer(offer.into(), self.handles.share(&mut descriptors)?);
        peer.send_with(offer, &descriptors.all()).await?;
        drop(descriptors);
        match peer.receive().await?.0 {
            FromSuccessor::Ready => {}
            other => return Err(failure(other)),
        }
        let pause = async {
            self.supervisor.await_room_for_old_worker().await;
            let (pauses, config) = self.pause().await;
            if config.digest() != digest.as_deref() {
                return Err(io::Error::other("the config was reloaded meanwhile; try again"));
            }
            Ok((offered, (pauses, config)))
        };
        tokio::select! {
            biased;
            message = peer.receive() => Err(message.map_or_else(|error| error, |(it, _)| failure(it))),
            paused = pause => paused,
        }
    }

    /// Tries again and again for a moment, since a quarantine must not wait for a slow request to end.
    async fn pause(&self) -> Paused {
        let began = Instant::now();
        loop {
            let limit = if began.elapsed() < SHORT_PAUSES_FOR { SHORT_PAUSE } else { LONG_PAUSE };
            if let Some(paused) = self.try_to_pause(limit).await {
                return paused;
            }
            sleep(2 * limit).await;
        }
    }

    async fn try_to_pause(&self, limit: Duration) -> Option<Paused> {
        // Docker's requests call the API, and so end first.
        let docker = timeout(LONG_PAUSE, self.servers.docker.pause()).await.ok()?;
        self.supervisor.settle().await;
        let pause = async { (self.servers.api.pause().await, self.supervisor.settle().await).0 };
        let api = timeout(limit, pause).await.ok()?;
        Some(([docker, api], self.supervisor.freeze_config()?))
    }
}

impl Successor {
    /// Gives the gateway up, and returns once this process may exit.
    pub(super) async fn hand_over(
        mut self,
        supervisor: &Supervisor,
        servers: &Servers,
    ) -> io::Result<()> {
        // Anyone on the network can keep these two busy, so they are not waited for long. An answer
        // that is under way goes on to the successor's API.
        let pauses = async { tokio::join!(servers.probes.pause(), servers.answers.pause()) };
        let _paused = timeout(SHORT_PAUSE, pauses).await;
        let closed =
            [&servers.api, &servers.probes, &servers.answers, &servers.docker].map(Server::close);
        let (handover, descriptors) = supervisor.hand_over(&self.offered).await?;
        self.pid
            .and_then(|pid| pid.try_into().ok())
            .inspect(|&pid| notify(NotifyState::MainPid(pid)));
        self.peer.send_with(ToSuccessor::Handover(handover.into()), &descriptors.all()).await?;
        // A worker must not outlive its new supervisor because we hold its socket.
        drop((descriptors, self.offered));
        let answer = async { timeout(DEADLINE, self.peer.receive()).await? };
        let outcome = match answer.await.map(|(message, _)| message) {
            Ok(FromSuccessor::Started) => Ok(()),
            Ok(other) => Err(failure(other)),
            Err(error) => Err(error),
        };
        if let Some(mut requester) = self.requester {
            let answer = outcome.as_ref().map_or_else(
                |it| ToSuccessor::Refused(error_chain(it)),
                |()| ToSuccessor::Delegated,
            );
            let _ = requester.send(answer).await;
        }
        outcome?;
        info!(pid = self.pid, "a new daemon has taken over");
        supervisor.leave().await;
        let _ = timeout(LAST_RESPONSES, futures_util::future::join_all(closed)).await;
        Ok(())
    }
}

/// Starts `program` with our own arguments and environment.
fn spawn(program: &Path) -> io::Result<Child> {
    let arguments = env::args_os().skip(1).filter(|argument| argument != TAKE_OVER);
    Command::new(program).args(arguments).arg(TAKE_OVER).spawn()
}

fn failure(message: FromSuccessor) -> io::Error {
    match message {
        FromSuccessor::Failed(why) => io::Error::other(why),
        FromSuccessor::Hello { .. } | FromSuccessor::Ready | FromSuccessor::Started => {
            io::Error::other("it spoke out of turn")
        }
    }
}

const TAKE_OVER: &str = "--take-over";
const HELLO_PATIENCE: Duration = Duration::from_secs(5);
/// For the policies to compile and the secrets' commands to answer, within systemd's 90 s for a reload.
const DEADLINE: Duration = Duration::from_secs(80);
/// Most requests take a millisecond or two.
const SHORT_PAUSE: Duration = Duration::from_millis(30);
/// A daemon that is never idle for that long must still be upgraded.
const SHORT_PAUSES_FOR: Duration = Duration::from_secs(20);
const LONG_PAUSE: Duration = Duration::from_secs(2);
/// For clients to read what has been answered.
const LAST_RESPONSES: Duration = Duration::from_secs(1);
