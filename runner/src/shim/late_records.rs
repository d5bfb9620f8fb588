//! The records of commands that could not be written at the time, since no daemon ran.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use jiff::Timestamp;
use outgate_api::client::{self, Client};
use outgate_api::control::Command;
use tokio::sync::Notify;
use tokio::time::sleep;

#[derive(Default)]
pub(super) struct LateRecords {
    queue: Mutex<VecDeque<Command>>,
    added: Notify,
}

impl LateRecords {
    /// Records `command` now, or else when a daemon runs again. It fails if neither can be.
    pub(super) async fn report(
        &self,
        gateway: &Client,
        name: &str,
        command: &Command,
    ) -> Result<(), client::Error> {
        match gateway.report(name, command).await {
            Err(client::Error::NoDaemon(_)) if self.queue().len() < MAX_QUEUED => {
                let detail = Some(format!("at {:.3}, while no daemon ran", Timestamp::now()));
                self.queue().push_back(Command { detail, ..command.clone() });
                self.added.notify_one();
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// Delivers them in order, for as long as it is polled.
    pub(super) async fn deliver(&self, gateway: &Client, name: &str) -> Infallible {
        loop {
            let first = self.queue().front().cloned();
            let Some(first) = first else {
                self.added.notified().await;
                continue;
            };
            match gateway.report(name, &first).await {
                Ok(()) => drop(self.queue().pop_front()),
                Err(_) => sleep(RETRY).await,
            }
        }
    }

    fn queue(&self) -> MutexGuard<'_, VecDeque<Command>> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Two for each copy.
const MAX_QUEUED: usize = 4096;
const RETRY: Duration = Duration::from_millis(250);
