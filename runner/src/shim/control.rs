//! The requests that are about a sandbox as a whole, and about its jobs.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::time::Duration;

use outgate_api::channel::{Receiver, Sender};
use outgate_api::narrowing::NewNarrowing;

use super::command::Commands;
use super::ports::{self, Listener};
use super::requests::{Reply, Request, Status, Usage};
use super::session::Expiry;
use crate::error::{During, Error};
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
                Request::Pause => self.pause(None).await?,
                Request::PauseFor(time) => self.pause(Some(time)).await?,
                Request::Resume => self.recorded("resume", None, false, self.resume()).await?,
                Request::Extend(ttl) => {
                    let pauses_for = session.expiry.borrow().and_then(|it| it.pauses_for);
                    return self.extend(ttl, pauses_for).await;
                }
                Request::Expire(ttl, pauses_for) => return self.extend(ttl, pauses_for).await,
                Request::Usage => {
                    let (cpu, (memory, cache), disk) = instance.usage();
                    return Ok(Reply::Usage(Usage {
                        cpu,
                        memory: memory.saturating_sub(cache),
                        cache,
                        disk,
                    }));
                }
                Request::Note => {
                    let note = Reply::Note(session.note.borrow().clone());
                    tokio::select! {
                        _ = async { (replies.send(&note, &[]).await, presence.recv().await) } => {}
                        () = self.cancelled() => {}
                    }
                }
                Request::SetNote(note) => drop(session.note.replace(note)),
                Request::Narrow(narrowing) => {
                    self.recorded("narrow", None, false, self.narrow(narrowing)).await?
                }
                Request::Dial(port) => {
                    let stream =
                        gateway.inbound(name, port, local_socket(socket, is_root)?).await?;
                    let _ = replies.send(&Reply::Done, &[]).await;
                    tokio::select! { _ = ports::carry(stream, init, port) => {}, () = self.cancelled() => {} }
                }
                Request::Snapshot(tag) => {
                    let detail = Some(format!("as {tag}"));
                    self.recorded("snapshot", detail, true, instance.snapshot(init, tag)).await?;
                }
                Request::Forward(port) => {
                    let socket = local_socket(socket, is_root)?.into();
                    let listener = Listener::open(socket, port, gateway, name).await?;
                    let _ = replies.send(&Reply::Done, &[]).await;
                    tokio::select! { _ = presence.recv() => {}, () = listener.serve(init, gateway, name) => {} }
                }
                Request::Jobs => return Ok(Reply::Jobs(session.jobs.list())),
                Request::Processes => return Ok(Reply::Processes(session.jobs.processes())),
                Request::Follow(id) => {
                    let job = session.jobs.get(id)?;
                    tokio::select! {
                        exit = job.log.follow(&mut replies) => return exit.map(Reply::Ended),
                        _ = presence.recv() => {}
                    }
                }
                Request::Kill(..) | Request::Steer(..) | Request::Start(_) | Request::Tool(_)
                    if instance.is_paused() =>
                {
                    return Err(Error::Paused(name.clone()));
                }
                Request::Kill(id, signal) => self.kill_job(&*session.jobs.get(id)?, signal).await?,
                Request::Start(spec) => {
                    return self.start_process(spec, &mut replies, &mut presence).await;
                }
                Request::Steer(selector, steering) => {
                    return self.steer((selector, steering), &mut replies, &mut presence).await;
                }
                Request::Tool(tool) => {
                    return self.run_tool(tool, &mut replies, &mut presence).await;
                }
            }
            Ok(Reply::Done)
        };
        let reply = reply.await.unwrap_or_else(|error| Reply::refusal(&error));
        // A client that has stalled must not hold the sandbox's end up.
        tokio::select! { biased; _ = replies.send(&reply, &[]) => {}, () = self.cancelled() => {} }
    }

    /// Waits until the sandbox's time is up, and pauses it on the way if that is asked for.
    pub(super) async fn expire(self) {
        while let Some(time) = self.session.expired().await.pauses_for {
            self.session.suspend_expiry(time);
            let (detail, pause) =
                (Some("its time was up".into()), || self.instance.set_paused(true));
            // A record that cannot be written must not cost it its files.
            if self.recorded("pause", detail, true, pause()).await.is_err()
                && pause().await.is_err()
            {
                return;
            }
        }
    }

    /// With a `time`, that replaces its time limit while it is paused.
    async fn pause(self, time: Option<Duration>) -> Result<(), Error> {
        let Self { instance, session, .. } = self;
        // No share of the journal pays for a pause, so one that changes nothing has no record.
        if instance.is_paused() && (time.is_some() || session.paused_by_command.get()) {
            return Ok(());
        }
        let pause = async {
            instance.set_paused(true).await?;
            match time {
                Some(time) => session.suspend_expiry(time),
                None => session.paused_by_command.set(true),
            }
            Ok(())
        };
        // Stopping a sandbox must not depend on the daemon.
        self.recorded("pause", None, true, pause).await
    }

    async fn resume(self) -> Result<(), Error> {
        self.instance.set_paused(false).await?;
        self.session.paused_by_command.set(false);
        self.session.restore_expiry();
        Ok(())
    }

    async fn extend(self, ttl: Duration, pauses_for: Option<Duration>) -> Result<Reply, Error> {
        let expiry = Expiry::after(ttl).ok_or(Error::Invalid("--ttl is too long".into()))?;
        let extend = async {
            self.session.expiry.send_replace(Some(expiry.then_pause_for(pauses_for)));
            Ok(())
        };
        self.recorded("extend", Some(format!("until {:.0}", expiry.time)), true, extend).await?;
        Ok(Reply::Status(self.status()))
    }

    /// The gateway refuses any secret but a header with its value, although we ask as root.
    async fn narrow(self, narrowing: NewNarrowing) -> Result<(), Error> {
        self.gateway.narrow(&self.instance.spec.name, &narrowing).await?;
        let mut kept = self.session.secrets.borrow_mut();
        kept.retain(|secret| secret.header.is_none());
        kept.extend(narrowing.secrets);
        Ok(())
    }

    fn status(self) -> Status {
        let spec = &self.instance.spec;
        Status {
            runtime: spec.runtime.name().into(),
            image: spec.image_name.clone(),
            expires: self.session.expiry.borrow().map(|expiry| expiry.time),
            paused: self.instance.is_paused(),
            paused_by_command: self.session.paused_by_command.get(),
            published: self.session.listeners.iter().map(|listener| listener.route).collect(),
        }
    }
}

/// The socket that came with a request. Only root's may be beyond loopback.
fn local_socket(socket: Option<OwnedFd>, is_root: bool) -> Result<OwnedFd, Error> {
    let socket = TcpListener::from(socket.ok_or(Error::Invalid("no socket was sent".into()))?);
    if !is_root {
        check_loopback(socket.local_addr().during("use the socket")?.ip())?;
    }
    Ok(socket.into())
}
