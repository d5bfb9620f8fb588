//! The line to the worker.

use std::collections::HashSet;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use outgate_api::channel::{self, Receiver, Sender};
use outgate_api::worker::{FromWorker, ToWorker};
use outgate_policy::Policy;
use tokio::time::timeout;

use super::heartbeat::Heartbeat;
use super::process::Process;
use super::{Launch, Role};

pub(crate) struct Worker {
    process: Process,
    messages: Sender<ToWorker>,
    replies: Receiver<FromWorker>,
    /// The hashes of the policies that it holds.
    policies: HashSet<Arc<str>>,
    /// A new process may take a while to be scheduled and paged in.
    started: bool,
    pub(crate) heartbeat: Heartbeat,
}

impl Worker {
    pub(crate) fn spawn(launch: &Launch) -> io::Result<Self> {
        let (process, socket) = Process::spawn(Role::Worker, Path::new("/"), launch)?;
        let (messages, replies) = channel::open(socket, MAX_REPLY_BYTES)?;
        let (policies, heartbeat) = Default::default();
        Ok(Self { process, messages, replies, policies, started: false, heartbeat })
    }

    /// After an error the worker's state is unknown, and it must be killed.
    pub(crate) async fn tell(
        &mut self,
        message: &ToWorker,
        descriptors: &[BorrowedFd<'_>],
    ) -> io::Result<FromWorker> {
        let is_slow = !std::mem::replace(&mut self.started, true)
            || matches!(message, ToWorker::Policy(_) | ToWorker::Names(_));
        let exchange = async {
            // The answer to a probe must not pass for this message's.
            if self.heartbeat.owes_answer() {
                self.replies.recv().await?;
                self.heartbeat.answered();
            }
            self.messages.send(message, descriptors).await?;
            self.replies.recv().await
        };
        match timeout(if is_slow { SLOW_DEADLINE } else { DEADLINE }, exchange).await {
            Ok(Ok(Some((reply, _)))) => Ok(reply),
            Ok(Ok(None)) => Err(io::Error::other("it has exited")),
            Ok(Err(error)) => Err(io::Error::other(error)),
            Err(_) => Err(io::Error::other("it is late to acknowledge")),
        }
    }

    /// Asks for a sign of life without waiting for it, which would hold up a quarantine. After an
    /// error the worker must be killed.
    pub(crate) async fn probe(&mut self) -> io::Result<()> {
        if self.heartbeat.owes_answer()
            && let Some(reply) = self.replies.recv().now_or_never()
        {
            reply.map_err(io::Error::other)?.ok_or(io::Error::other("it has exited"))?;
            self.heartbeat.answered();
        }
        if self.heartbeat.probe() {
            let ping = self.messages.send(&ToWorker::Ping, &[]);
            timeout(DEADLINE, ping).await?.map_err(io::Error::other)?;
        }
        if self.heartbeat.is_lost() { Err(io::Error::other("it does not answer")) } else { Ok(()) }
    }

    /// Sends a policy, unless the worker has it.
    pub(crate) async fn teach(&mut self, policy: &Arc<Policy>) -> io::Result<()> {
        if self.policies.insert(Arc::clone(policy.hash())) {
            self.tell(&ToWorker::Policy(Arc::clone(policy)), &[]).await?;
        }
        Ok(())
    }

    /// Has the worker forget every policy that is not in `used`.
    pub(crate) async fn forget(&mut self, used: &HashSet<&Arc<str>>) -> io::Result<()> {
        let unused: Vec<_> = self.policies.extract_if(|hash| !used.contains(hash)).collect();
        if !unused.is_empty() {
            self.tell(&ToWorker::Forget(unused), &[]).await?;
        }
        Ok(())
    }

    pub(crate) fn id(&self) -> u32 {
        self.process.id
    }

    pub(crate) fn is_alive(&self) -> bool {
        self.process.is_alive()
    }

    pub(crate) async fn kill(self) {
        self.process.kill().await;
    }
}

/// A change takes milliseconds. Past this, killing the worker is the only way to put it in force.
const DEADLINE: Duration = Duration::from_secs(2);
/// For starting, and for indexing the largest policy or hosts file.
const SLOW_DEADLINE: Duration = Duration::from_secs(20);
/// Ample for its metrics, and for the usage of the most sandboxes.
const MAX_REPLY_BYTES: usize = 16 << 20;
