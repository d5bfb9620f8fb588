//! A journal's task, which hears the recorder and writes what time has made due.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::Shared;
use super::state::State;

/// The task ends with the socket, which the journal's last handle shuts down.
pub(super) fn spawn(shared: &Arc<Shared>, replies: UnixStream) {
    let (has_work, shared) = (Arc::clone(&shared.has_work), Arc::downgrade(shared));
    tokio::spawn(async move {
        tokio::select! {
            _ = listen(&shared, replies) => {}
            _ = keep_time(&shared, &has_work) => {}
        }
    });
}

async fn listen(shared: &Weak<Shared>, mut replies: UnixStream) -> Option<()> {
    while replies.read(&mut [0; 256]).await.ok()? > 0 {
        shared.upgrade()?.heard.notify_waiters();
    }
    None
}

/// It does not run while nothing is open.
async fn keep_time(shared: &Weak<Shared>, has_work: &Notify) -> Option<()> {
    loop {
        has_work.notified().await;
        sleep(TICK).await;
        while shared.upgrade()?.write(State::tick) {
            sleep(TICK).await;
        }
    }
}

const TICK: Duration = Duration::from_millis(250);
