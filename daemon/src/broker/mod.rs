//! The broker: it checks a caller's roles, and connects them to a shim, a launcher or a reader of the
//! journal. [`outgate_api::broker`] describes the exchange.

mod launcher;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use outgate_api::actor::Claim;
use outgate_api::broker::{self, Admission, MAX_MESSAGE_BYTES, Reading, ReadingPermit, Request};
use outgate_api::channel;
use outgate_api::roles::{Access, Credentials, Role};
use outgate_api::server::Server;
use outgate_api::shim::{self, Introduction, Permit};
use outgate_common::socket;
use tokio::net::UnixStream;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::children::{self, Process};
use crate::desired::Desired;
use crate::error::{Refusal, Step};
use crate::rights::{self, Quota, Rights};
use crate::supervisor::Supervisor;

/// One caller's request.
struct Call {
    credentials: Credentials,
    rights: Rights,
    desired: Desired,
}

pub(crate) fn serve(
    supervisor: &Arc<Supervisor>,
    listener: UnixListener,
    server: &Server,
) -> io::Result<()> {
    let (supervisor, server) = (Arc::clone(supervisor), server.clone());
    let listener = tokio::net::UnixListener::from_std(listener)?;
    let (callers, readers) = (Quota::new(MAX_CALLS), Quota::new(MAX_READERS));
    tokio::spawn(async move {
        loop {
            // A caller never holds a take-over up. One that is cut off by it asks again.
            let ((stream, _), _) = server.accept(|| listener.accept()).await;
            let Ok(credentials) = rights::credentials(&stream) else { continue };
            let rights = Rights::of(&credentials, &supervisor.snapshot().global.config.roles);
            let Some(share) = callers.take(&rights) else { continue };
            let answer = answer(stream, credentials, Arc::clone(&supervisor), readers.clone());
            tokio::spawn(async move { drop((answer.await, share)) });
        }
    });
    Ok(())
}

async fn answer(
    stream: UnixStream,
    credentials: Credentials,
    supervisor: Arc<Supervisor>,
    readers: Quota,
) -> Option<()> {
    let (mut answers, mut requests) =
        channel::open(stream.into_std().ok()?.into(), MAX_MESSAGE_BYTES).ok()?;
    let (request, _) = timeout(PATIENCE, requests.recv()).await.ok()?.ok()??;
    let desired = supervisor.snapshot();
    let rights = Rights::of(&credentials, &desired.global.config.roles);
    let call = Call { credentials, rights, desired };
    let outcome = match request {
        Request::Launcher { reason } => call.start_launcher(reason).await,
        Request::Shim { name, access, reason } => call.reach_shim(name, access, reason).await,
        Request::Journal { folder, reading } => call.start_reader(&folder, reading, &readers),
    };
    let (answer, socket) = match outcome {
        Ok(socket) => (Ok(()), Some(socket)),
        Err(Refusal::NoSandbox(_)) => (Err(broker::Refusal::NoSandbox), None),
        Err(refusal) => (Err(broker::Refusal::Other(refusal.to_string())), None),
    };
    let socket = socket.as_ref().map(AsFd::as_fd);
    timeout(PATIENCE, answers.send(&answer, socket.as_slice())).await.ok()?.ok()
}

impl Call {
    async fn start_launcher(self, reason: Option<String>) -> Result<OwnedFd, Refusal> {
        self.rights.require(&[Role::User], "without sudo, a sandbox or an image")?;
        let config = &self.desired.global.config;
        let admission = Admission {
            claim: self.claim(reason)?,
            credentials: self.credentials,
            limits: config.user_limits,
            state_dir: config.state_dir.clone(),
            runtime_dir: config.runtime_dir.clone(),
            policy_dir: config.policy_dir.clone(),
            preset_dir: config.preset_dir.clone(),
        };
        let started = timeout(LAUNCHER_PATIENCE, launcher::start(&admission)).await;
        let started = started.map_err(io::Error::from).flatten().step("start a launcher")?;
        started.map_err(Refusal::Unavailable)
    }

    async fn reach_shim(
        self,
        name: String,
        access: Access,
        reason: Option<String>,
    ) -> Result<OwnedFd, Refusal> {
        let rights = &self.rights;
        let sandbox = self.desired.sandboxes.get(&name);
        let is_own = sandbox.is_some_and(|it| rights.owns(&it.state.attachment.labels));
        match access {
            Access::Look => rights.require(&[Role::Approver, Role::User, Role::Auditor], "that")?,
            Access::Manage | Access::Use => rights.require(&[Role::User], "without sudo, that")?,
        }
        match access {
            _ if is_own => {}
            Access::Look if rights.sees_all() => {}
            Access::Manage if rights.has(Role::Admin) => {}
            // Its mounts have the rights of whoever made it.
            Access::Use if rights.has(Role::Admin) && sandbox.is_some() => {
                return Err(Refusal::NotPermitted(format!(
                    "{name} is not yours, so that needs sudo"
                )));
            }
            Access::Look | Access::Manage | Access::Use => return Err(Refusal::NoSandbox(name)),
        }
        if name.contains('/') || name.starts_with('.') {
            return Err(Refusal::NoSandbox(name));
        }
        let permit = Some(Permit { uid: rights.uid, access });
        let introduction = Introduction { claim: self.claim(reason)?, permit };
        let folder = self.desired.global.config.runtime_dir.join(shim::FOLDER).join(&name);
        let connect = spawn_blocking(move || shim::connect(&folder, &introduction)).await;
        match connect.map_err(|_| Refusal::stopping())? {
            Err(error) if socket::is_absent(&error) => Err(Refusal::NoSandbox(name)),
            stream => Ok(stream.step(format!("reach the shim of {name}"))?.into()),
        }
    }

    fn start_reader(
        self,
        folder: &Path,
        reading: Reading,
        readers: &Quota,
    ) -> Result<OwnedFd, Refusal> {
        let (rights, config) = (&self.rights, &self.desired.global.config);
        match reading {
            Reading::Records(_) => {
                rights.require(&[Role::Auditor, Role::User, Role::Approver], "the journal")?;
            }
            Reading::Verification => rights.require(&[Role::Auditor], "`log verify`")?,
        }
        let journal = config.state_dir.join("audit");
        if folder != journal {
            return Err(Refusal::Unavailable("it is not the daemon's journal".into()));
        }
        let full = format!("you have {MAX_READERS} commands reading the journal already");
        let share = readers.take(rights).ok_or(Refusal::Unavailable(full))?;
        let permit = ReadingPermit {
            reading,
            all: rights.has(Role::Auditor),
            owner: rights.has(Role::User).then_some(rights.uid),
            approvals: rights.has(Role::Approver),
        };
        let start = || {
            let (process, socket) = Process::spawn(children::Role::Reader, &journal, config)?;
            let socket = std::os::unix::net::UnixStream::from(socket);
            broker::write(&socket, &permit)?;
            // It ends with its client, and so outlasts a take-over.
            io::Result::Ok((process.let_go()?, socket))
        };
        let (ended, socket) = start().step("start a reader of the journal")?;
        tokio::spawn(async move { drop((ended.await, share)) });
        Ok(socket.into())
    }

    /// The gateway looks the name up.
    fn claim(&self, reason: Option<String>) -> Result<Claim, Refusal> {
        let reason = rights::checked_reason(reason)?;
        Ok(Claim { login_uid: Some(self.rights.uid), reason, ..Claim::default() })
    }
}

/// For each person. `ps` asks for one shim at a time.
const MAX_CALLS: usize = 64;
/// For each person. Each is a process, and may read the whole journal.
const MAX_READERS: usize = 8;
/// A client sends its request at once.
const PATIENCE: Duration = Duration::from_secs(5);
/// systemd may be busy.
const LAUNCHER_PATIENCE: Duration = Duration::from_secs(60);
