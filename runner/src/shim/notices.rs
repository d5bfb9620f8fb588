//! Follows a sandbox's records for the commands whose stderr the shim writes. They share one stream.

use std::time::Duration;

use outgate_api::client::{Client, Error, Events};
use outgate_api::notices::Notices;
use outgate_api::record::Entry;
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{Mutex, broadcast};
use tokio::time::{sleep, timeout};

/// The stream, for as long as some command reads it.
#[derive(Default)]
pub(super) struct Records(Mutex<Option<broadcast::WeakSender<Entry>>>);

/// The records from some moment on.
pub(super) struct Subscription(broadcast::Receiver<Entry>);

impl Records {
    pub(super) async fn subscribe(&self, gateway: &Client, name: &str) -> Subscription {
        let mut shared = self.0.lock().await;
        if let Some(sender) = shared.as_ref().and_then(broadcast::WeakSender::upgrade) {
            return Subscription(sender.subscribe());
        }
        let (events, (sender, receiver)) =
            (gateway.events(name).await, broadcast::channel(BACKLOG));
        *shared = Some(sender.downgrade());
        let (gateway, name) = (gateway.clone(), name.to_owned());
        tokio::spawn(async move {
            tokio::select! { () = sender.closed() => {}, () = relay(events, &gateway, &name, &sender) => {} }
        });
        Subscription(receiver)
    }
}

impl Subscription {
    /// Runs `command`, which has the records of `step`, and has `say` tell of what it is denied. The
    /// denials of the step `also` count as its own.
    pub(super) async fn during<T>(
        mut self,
        (step, also): (u64, Option<u64>),
        mut say: impl FnMut(String),
        command: impl Future<Output = Result<T, crate::Error>>,
    ) -> Result<T, crate::Error> {
        let mut notices = Notices::of(Some(step));
        let mut tell = std::pin::pin!(async {
            loop {
                match self.0.recv().await {
                    Ok(entry) if notices.is_last(&entry) => break,
                    Ok(entry)
                        if notices.is_anothers(&entry)
                            && (also.is_none() || entry.step != also) => {}
                    Ok(mut entry) => notices.line(&mut entry).into_iter().for_each(&mut say),
                    Err(RecvError::Lagged(_)) => {}
                    Err(RecvError::Closed) => break,
                }
            }
        });
        let mut command = std::pin::pin!(command);
        tokio::select! {
            () = &mut tell => command.await,
            outcome = &mut command => {
                // Its denials come before the record of its end.
                if outcome.is_ok() {
                    let _ = timeout(LAST_CALL, tell).await;
                }
                outcome
            }
        }
    }
}

/// The stream breaks at a restart or a take-over, and is then taken up again.
async fn relay(
    mut stream: Result<Events, Error>,
    gateway: &Client,
    name: &str,
    to: &broadcast::Sender<Entry>,
) {
    loop {
        while let Ok(events) = &mut stream
            && let Some(record) = events.next().await
        {
            if Notices::may_concern(&record.entry) {
                let _ = to.send(record.entry);
            }
        }
        sleep(RETRY).await;
        stream = gateway.events(name).await;
    }
}

/// Above the lines that one command is told.
const BACKLOG: usize = 256;
const RETRY: Duration = Duration::from_millis(100);
const LAST_CALL: Duration = Duration::from_secs(2);
