//! The webhook: it tells another system of each question and of its end, and takes that system's
//! answers. `docs/webhook.md` has the messages.
//!
//! It only reads snapshots, and answers through the control API as any client does. So nothing waits
//! for it, and an answer that arrives during a take-over reaches whichever daemon is in charge.

mod answer;
mod files;
mod listener;
mod metrics;
mod notifier;
mod outbox;
mod sender;
mod signature;
mod tls;

use std::io;
use std::net::TcpListener;

use outgate_api::server::Server;
use prometheus::Registry;
use tokio::sync::watch;
use tracing::error;

use self::metrics::Metrics;
use self::sender::Sender;
use self::signature::Keys;
use crate::config::{AnswerListener, Config};
use crate::desired::Desired;
use crate::error::{Error, Step};

/// Fails if the files of the config's webhook cannot be used.
pub(crate) fn check(config: &Config) -> Result<(), Error> {
    let Some(webhook) = &config.approvals.webhook else { return Ok(()) };
    Keys::read(&webhook.secret_file)
        .and_then(|_| Sender::new(webhook))
        .map(drop)
        .step("use the webhook")
}

/// The same for its listener.
pub(crate) fn check_listener(listener: &AnswerListener) -> Result<(), Error> {
    let files = listener.tls.as_ref();
    files
        .map_or(Ok(()), |(cert, key)| tls::acceptor(cert, key).map(drop))
        .step("take the webhook's answers")
}

/// Takes answers on `listener` from now on, and sends messages whenever the config has a webhook.
pub(crate) fn start(
    mut in_force: watch::Receiver<Desired>,
    registry: Registry,
    listener: Option<(TcpListener, AnswerListener)>,
    server: &Server,
) -> io::Result<()> {
    let metrics = Metrics::new().map_err(io::Error::other)?;
    let answer_url = listener.as_ref().map(|(_, config)| config.url.clone());
    if let Some((socket, config)) = listener {
        let (in_force, metrics, server) = (in_force.clone(), metrics.clone(), server.clone());
        on_own_thread("answers", || listener::serve(socket, config, server, in_force, metrics))?;
    }
    tokio::spawn(async move {
        let has_webhook = |desired: &Desired| desired.global.config.approvals.webhook.is_some();
        if in_force.wait_for(has_webhook).await.is_err() {
            return;
        }
        let started = (metrics.register(&registry).map_err(io::Error::other)).and_then(|()| {
            on_own_thread("webhook", || notifier::run(answer_url, in_force, metrics))
        });
        if let Err(error) = started {
            error!(%error, "cannot start the webhook");
        }
    });
    Ok(())
}

/// Files and handshakes may be slow, and must not delay the daemon's other work.
fn on_own_thread<F: Future<Output = io::Result<()>>>(
    name: &'static str,
    work: impl FnOnce() -> F + Send + 'static,
) -> io::Result<()> {
    let run = move || {
        if let Err(error) = outgate_common::runtime::block_on(work()) {
            error!(thread = name, %error, "a part of the webhook has stopped");
        }
    };
    std::thread::Builder::new().name(name.into()).spawn(run).map(drop)
}
