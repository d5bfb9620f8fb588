//! The requests that are about a sandbox as a whole, and about its jobs.

use std::net::TcpListener;
use std::os::fd::OwnedFd;

use outgate_api::channel::{Receiver, Sender};
use outgate_api::control::Command;
use tokio::time::Instant;

use super::command::Commands;
use super::ports::Listener;
use super::requests::{Reply, Request, Status};
use super::session::Expiry;
use crate::error::{During, Error};
use crate::exit::OWN_FAILURE;
use crate::unprivileged::check_loopback;

/// A client that has sent a request.
pub(super) struct Caller {
    pub(super) request: Request,
    pub(super) is_root: bool,
    pub(super) socket: Option<OwnedFd>,
    pub(super) replies: Sender<Reply>,
    /// It ends when the client hangs up.
    pub(super) presence: Receiver<Request>,
}

impl Commands<'_> {
    /// Carries a request out, and answers it.
    pub(super) async fn answer(self, caller: Caller) {
        let Caller { request, is_root, socket, mut replies, mut presence } = caller;
        let (Self { instance, init, gateway, session, .. }, name) =
            (self, &self.instance.spec.name);
        let reply = async {
            match request {
                // A command has its own way.
                Request::Exec(_) => {}
                Request::Status => return Ok(Reply::Status(self.status())),
                // Stopping a sandbox must not depend on the daemon.
                Request::Pause => {
                    self.recorded("pause", None, true, instance.set_paused(true)).await?
                }
                Request::Resume => {
                    self.recorded("resume", None, false, instance.set_paused(false)).await?
                }
                Request::Extend(ttl) => {
                    let expiry =
                        Expiry::after(ttl).ok_or(Error::Invalid("--ttl is too long".into()))?;
                    let extend = async {
                        session.expiry.send_replace(Some(expiry));
                        Ok(())
                    };
                    self.recorded(
                        "extend",
                        Some(format!("until {:.0}", expiry.time)),
                        true,
                        extend,
                    )
                    .await?;
                    return Ok(Reply::Status(self.status()));
                }
                Request::Snapshot(tag) => {
                    let detail = Some(format!("as {tag}"));
                    self.recorded("snapshot", detail, true, instance.snapshot(init, tag)).await?;
                }
                Request::Forward(port) => {
                    let socket = socket.ok_or(Error::Invalid("no socket was sent".into()))?;
                    let socket = TcpListener::from(socket);
                    if !is_root {
                        check_loopback(socket.local_addr().during("use the socket")?.ip())?;
                    }
                    let listener = Listener::open(socket, port, gateway, name).await?;
                    let _ = replies.send(&Reply::Done, &[]).await;
                    tokio::select! { _ = presence.recv() => {}, () = listener.serve(init, gateway, name) => {} }
                }
                Request::Jobs => return Ok(Reply::Jobs(session.jobs.list())),
                Request::Follow(id) => tokio::select! {
                    exit = session.jobs.follow(id, &mut replies) => return exit.map(Reply::Ended),
                    _ = presence.recv() => {}
                },
                Request::Kill(..) if instance.is_paused() => {
                    return Err(Error::Paused(name.clone()));
                }
                Request::Kill(id, signal) => {
                    let with = signal.map(|it| format!(" with signal {it}")).unwrap_or_default();
                    let detail = Some(format!("job {id}{with}"));
                    self.recorded("kill", detail, true, session.jobs.kill(id, signal)).await?;
                }
            }
            Ok(Reply::Done)
        };
        let refuse = |error: Error| Reply::Refused(outgate_common::text::error_chain(&error));
        let reply = reply.await.unwrap_or_else(refuse);
        let _ = replies.send(&reply, &[]).await;
    }

    fn status(self) -> Status {
        let spec = &self.instance.spec;
        Status {
            runtime: spec.runtime.name().into(),
            image: spec.image_name.clone(),
            expires: self.session.expiry.borrow().map(|expiry| expiry.time),
            paused: self.instance.is_paused(),
            published: self.session.listeners.iter().map(|listener| listener.route).collect(),
        }
    }

    /// Does `work` between two `command` records. Unless they `may_wait` in a file for a daemon that
    /// is down, it is not done without one.
    async fn recorded(
        self,
        command: &str,
        detail: Option<String>,
        may_wait: bool,
        work: impl Future<Output = Result<(), Error>>,
    ) -> Result<(), Error> {
        let (mut record, started) =
            (Command { command: command.into(), detail, ..Command::default() }, Instant::now());
        self.record_start(&record, may_wait).await?;
        let outcome = work.await;
        record.exit_status = Some(if outcome.is_ok() { 0 } else { OWN_FAILURE });
        record.duration_ms = started.elapsed().as_millis().try_into().ok();
        let _ = self.late_records.report(self.gateway, &record).await;
        outcome
    }
}
