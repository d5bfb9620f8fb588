//! A shim's loop: it serves clients until the sandbox is removed or its time is up.

use std::pin::pin;

use futures_util::FutureExt;
use futures_util::stream::{FuturesUnordered, StreamExt};
use outgate_api::channel;
use outgate_api::http::accepted;
use outgate_api::shim::Secrets;
use outgate_guest::protocol::Report;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use super::command::Commands;
use super::control::Caller;
use super::requests::{ExecOptions, MAX_MESSAGE_BYTES, Request};
use crate::mux::Connection;
use crate::process::{deadline, reach};
use crate::registry::Verb;

/// The clients that a shim still owes something when its sandbox has ended.
#[derive(Default)]
pub(super) struct Clients {
    /// They wait to hear that it is gone.
    pub(super) removers: Vec<UnixStream>,
    /// Their commands have ended, and they may still be reading the output.
    pub(super) readers: Vec<Connection>,
}

/// Why the loop has ended.
pub(super) enum Stop<T> {
    /// The sandbox was removed, its time is up, or it has died.
    Ended,
    Interrupted(T),
    /// The runtime has died, and can boot again. New clients wait on this listener.
    BootAgain(UnixListener),
}

/// What a client wants.
enum Call {
    Command(Verb, ExecOptions, UnixStream),
    Secrets(UnixStream),
    Remove(UnixStream),
    Other(Box<Caller>),
}

/// Returns with every command killed and recorded.
pub(super) async fn serve<T>(
    listener: UnixListener,
    commands: Commands<'_>,
    secrets: &Secrets,
    clients: &mut Clients,
    interrupted: impl Future<Output = T>,
) -> Stop<T> {
    let Commands { instance, init, gateway, session, .. } = commands;
    let (spec, mut callers) = (&instance.spec, FuturesUnordered::new());
    // Only what is `running` keeps the sandbox from being idle.
    let (mut running, mut jobs, mut others) =
        (FuturesUnordered::new(), FuturesUnordered::new(), FuturesUnordered::new());
    let mut ports = FuturesUnordered::from_iter(
        session.listeners.iter().map(|it| it.serve(init, gateway, &spec.name)),
    );
    let (mut idle, mut interrupted, mut expired) =
        (deadline(spec.idle), pin!(interrupted), pin!(session.expired()));
    let run = async |verb, options, stream| (verb, commands.serve(stream, verb, options).await);
    let mut last_report = Report::Removed;
    let interruption = loop {
        tokio::select! {
            biased;
            interruption = &mut interrupted => break Some(interruption),
            Some((verb, reader)) = running.next() => {
                clients.readers.retain(|reader| !reader.is_closed());
                clients.readers.extend(reader);
                idle = deadline(spec.idle);
                if verb == Verb::Run {
                    break None;
                }
            }
            Some(_) = jobs.next() => {}
            Some(_) = others.next() => {}
            Some(()) = ports.next() => {}
            () = init.gone() => {
                last_report = Report::Killed(9);
                break None;
            }
            () = &mut expired => {
                last_report = Report::Outlived;
                break None;
            }
            Some(call) = callers.next() => match call {
                None => {}
                Some(Call::Command(verb, options @ ExecOptions { detach: true, .. }, stream)) => {
                    jobs.push(run(verb, options, stream));
                    idle = deadline(spec.idle);
                }
                Some(Call::Command(verb, options, stream)) => running.push(run(verb, options, stream).boxed_local()),
                Some(Call::Other(caller)) => match caller.request {
                    Request::Pause | Request::Resume | Request::Extend(_) | Request::Snapshot(_) => {
                        running.push(commands.answer(*caller).map(|()| (Verb::Request, None)).boxed_local());
                    }
                    _ => others.push(commands.answer(*caller)),
                },
                Some(Call::Secrets(mut stream)) => {
                    let answer = serde_json::to_vec(secrets).unwrap_or_default();
                    tokio::spawn(async move { stream.write_all(&answer).await });
                }
                Some(Call::Remove(stream)) => {
                    clients.removers.push(stream);
                    break None;
                }
            },
            connection = listener.accept() => {
                callers.extend(accepted(connection).await.map(|(stream, _)| hear(stream)));
            }
            () = reach(idle), if running.is_empty() && !instance.is_paused() => break None,
        }
    };
    let is_over =
        interruption.is_some() || spec.attachment.one_command || !clients.removers.is_empty();
    let boots_again =
        !is_over && last_report != Report::Outlived && init.is_gone() && instance.can_boot_again();
    let listener = boots_again.then_some(listener);
    drop((callers, ports));
    commands.ending.send_replace(Some(last_report));
    let finish = async {
        instance.thaw().await;
        let mut commands = futures_util::stream::select(running, jobs);
        while let Some((_, reader)) = commands.next().await {
            clients.readers.extend(reader);
        }
        // Those who follow a job hear of its end.
        let _ = tokio::time::timeout(LAST_REPLIES, others.count()).await;
    };
    let _ = tokio::time::timeout(super::LAST_CALL, finish).await;
    interruption.map(Stop::Interrupted).or(listener.map(Stop::BootAgain)).unwrap_or(Stop::Ended)
}

/// What a client wants. The folder's mode keeps others out, and this holds even if that is changed.
async fn hear(mut stream: UnixStream) -> Option<Call> {
    stream.peer_cred().ok().filter(|peer| peer.uid() == 0)?;
    match Verb::decode(stream.read_u8().await.ok()?)? {
        verb @ (Verb::Run | Verb::Exec | Verb::Copy) => {
            Some(Call::Command(verb, ExecOptions::default(), stream))
        }
        Verb::Secrets => Some(Call::Secrets(stream)),
        Verb::Remove => Some(Call::Remove(stream)),
        Verb::Request => {
            let (replies, mut presence) =
                channel::open(stream.into_std().ok()?.into(), MAX_MESSAGE_BYTES).ok()?;
            let (request, mut sockets) = presence.recv().await.ok()??;
            let socket = sockets.pop();
            let Request::Exec(options) = request else {
                return Some(Call::Other(Caller { request, socket, replies, presence }.into()));
            };
            let stream = std::os::unix::net::UnixStream::from(socket?);
            stream.set_nonblocking(true).ok()?;
            Some(Call::Command(Verb::Exec, options, UnixStream::from_std(stream).ok()?))
        }
    }
}

/// A `forward` never ends by itself, so this is short.
const LAST_REPLIES: std::time::Duration = std::time::Duration::from_millis(100);
