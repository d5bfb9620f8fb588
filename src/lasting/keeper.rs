//! The keeper's loop: it serves clients until the sandbox is removed or its time is up.

use std::future::pending;
use std::os::unix::net;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use outgate_api::client::Client;
use outgate_runner::Lasting;
use tokio::io::{AsyncReadExt, copy_bidirectional};
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::home::Verb;
use super::step::Steps;

pub(super) struct Keeper {
    steps: Arc<Steps>,
    listener: UnixListener,
    stop_signals: [Signal; 2],
}

pub(super) struct Lifetime {
    pub(super) ttl: Option<Duration>,
    pub(super) idle: Option<Duration>,
}

impl Keeper {
    pub(super) fn new(
        lasting: Lasting,
        gateway: Client,
        name: &str,
        listener: net::UnixListener,
    ) -> std::io::Result<Self> {
        let ending = watch::Sender::new(false);
        Ok(Self {
            steps: Arc::new(Steps { lasting, gateway, name: name.to_owned(), ending }),
            listener: UnixListener::from_std(listener)?,
            stop_signals: [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?],
        })
    }

    /// Returns when the sandbox has stopped. `removers` gains the client that asked for that.
    pub(super) async fn serve(
        self,
        lifetime: Lifetime,
        removers: &mut Vec<net::UnixStream>,
    ) -> anyhow::Result<()> {
        let Self { steps, listener, stop_signals: [mut terminate, mut interrupt] } = self;
        let (mut callers, mut running, mut count) = (JoinSet::new(), JoinSet::new(), 0);
        let mut ttl = Box::pin(elapse(lifetime.ttl));
        let mut idle = Box::pin(elapse(lifetime.idle));
        loop {
            tokio::select! {
                accepted = listener.accept() => match accepted {
                    Ok((stream, _)) => drop(callers.spawn(hear(stream))),
                    Err(_) => sleep(ACCEPT_PAUSE).await,
                },
                Some(heard) = callers.join_next() => match heard.ok().flatten() {
                    Some((Verb::Api, stream)) => drop(tokio::spawn(bridge(stream, steps.gateway.clone()))),
                    Some((verb @ (Verb::Exec | Verb::Copy), stream)) => {
                        count += 1;
                        running.spawn(steps.clone().serve(stream, verb, count));
                    }
                    Some((Verb::Remove, stream)) => {
                        removers.extend(stream.into_std());
                        break;
                    }
                    None => {}
                },
                Some(_) = running.join_next() => idle.set(elapse(lifetime.idle)),
                () = &mut idle, if running.is_empty() => break,
                () = &mut ttl => break,
                () = steps.lasting.ended() => break,
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
            }
        }
        drop(listener);
        steps.ending.send_replace(true);
        let _ = timeout(LAST_CALL, async { while running.join_next().await.is_some() {} }).await;
        running.shutdown().await;
        Ok(Arc::into_inner(steps).context("a command outlived its task")?.lasting.stop().await?)
    }
}

/// What a client wants. The folder's mode keeps others out, and this holds even if that is changed.
async fn hear(mut stream: UnixStream) -> Option<(Verb, UnixStream)> {
    stream.peer_cred().ok().filter(|peer| peer.uid() == 0)?;
    Some((Verb::decode(stream.read_u8().await.ok()?)?, stream))
}

async fn bridge(mut stream: UnixStream, gateway: Client) -> anyhow::Result<()> {
    let api = gateway.connect()?;
    api.set_nonblocking(true)?;
    Ok(copy_bidirectional(&mut stream, &mut UnixStream::from_std(api)?).await.map(drop)?)
}

async fn elapse(limit: Option<Duration>) {
    match limit {
        Some(limit) => sleep(limit).await,
        None => pending().await,
    }
}

/// Accepting fails while we are out of descriptors, and would at once again.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// For killed commands to be recorded, and for their clients to hear of it.
const LAST_CALL: Duration = Duration::from_secs(5);
