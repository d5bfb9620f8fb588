//! Long work on a sandbox's bytes, done where other connections do not wait for it.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::SandboxState;
use crate::message::whole::HoldError;

impl SandboxState {
    /// Runs `work` on a thread of its own. A sandbox has one such thread at a time, even if it gives up
    /// its requests.
    pub(crate) async fn in_background<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, HoldError> {
        let turn = Arc::clone(&self.background).lock_owned().await;
        let (done, outcome) = oneshot::channel();
        let run = move || {
            let _turn = turn;
            let _ = done.send(work());
        };
        std::thread::Builder::new()
            .name("body".into())
            .spawn(run)
            .map_err(|_| HoldError::NoMemory)?;
        outcome.await.map_err(|_| HoldError::NoMemory)
    }
}
