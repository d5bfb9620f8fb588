//! The server's end of its talk with the broker.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use outgate_api::channel::{self, Sender};
use outgate_runner::Call;
use outgate_runner::requests::Request;
use tokio::sync::Mutex;

use crate::e2b::keys::Key;
use crate::e2b::messages::{Answer, Done, KeyTask, MAX_MESSAGE_BYTES, Saved, Task};
use crate::e2b::problem::Problem;

#[derive(Clone)]
pub(super) struct BrokerClient(Arc<Mutex<Sender<()>>>);

impl BrokerClient {
    pub(super) fn new(sender: Sender<()>) -> Self {
        Self(Arc::new(sender.into()))
    }

    pub(super) async fn ask(&self, task: &Task) -> Result<(Done, Vec<OwnedFd>), Problem> {
        let (ours, theirs) = UnixStream::pair()?;
        self.0.lock().await.send(&(), &[theirs.as_fd()]).await.map_err(io::Error::other)?;
        drop(theirs);
        let (mut tasks, mut answers) = channel::open::<_, Answer>(ours.into(), MAX_MESSAGE_BYTES)?;
        tasks.send(task, &[]).await.map_err(io::Error::other)?;
        let answer = answers.recv().await.map_err(io::Error::other)?;
        let (answer, sockets) = answer.ok_or(io::Error::other("the broker did not answer"))?;
        Ok((answer?, sockets))
    }

    pub(super) async fn perform(&self, key: &Key, task: KeyTask) -> Result<Done, Problem> {
        Ok(self.ask(&Task::For(key.clone(), task)).await?.0)
    }

    pub(super) async fn snapshots(&self, key: &Key) -> Result<Vec<Saved>, Problem> {
        match self.perform(key, KeyTask::Snapshots).await? {
            Done::Snapshots(all) => Ok(all),
            _ => Ok(Vec::new()),
        }
    }

    /// Sends a request to the shim of the sandbox `id`.
    pub(super) async fn call(
        &self,
        key: &Key,
        id: &str,
        request: &Request,
        sockets: &[BorrowedFd<'_>],
    ) -> Result<Call, Problem> {
        let connect = KeyTask::Connect(id.into());
        let shim =
            self.ask(&Task::For(key.clone(), connect)).await?.1.pop().ok_or_else(Problem::gone)?;
        Call::send(id, shim, request, sockets).await.map_err(|_| Problem::gone())
    }
}
