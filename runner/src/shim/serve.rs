//! A shim's loop: it serves clients until the sandbox is removed or its time is up.

use std::pin::pin;

use futures_util::stream::{FuturesUnordered, StreamExt};
use outgate_api::http::accepted;
use outgate_api::shim::Secrets;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use super::command::Commands;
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

/// Returns when the sandbox should end, with every command killed and recorded. If that is because
/// `interrupted` completed, it returns its value.
pub(super) async fn serve<T>(
    listener: UnixListener,
    commands: Commands<'_>,
    secrets: &Secrets,
    clients: &mut Clients,
    interrupted: impl Future<Output = T>,
) -> Option<T> {
    let spec = &commands.instance.spec;
    let (mut callers, mut running, mut steps) =
        (FuturesUnordered::new(), FuturesUnordered::new(), 0);
    let (ttl, mut idle, mut interrupted) =
        (deadline(spec.ttl), deadline(spec.idle), pin!(interrupted));
    let run = async |stream, verb, step| (verb, commands.serve(stream, verb, step).await);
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
            () = commands.init.gone() => break None,
            () = reach(ttl) => break None,
            Some(caller) = callers.next() => match caller {
                None => {}
                Some((verb @ Verb::Run, stream)) => running.push(run(stream, verb, None)),
                Some((verb @ (Verb::Exec | Verb::Copy), stream)) => {
                    steps += 1;
                    running.push(run(stream, verb, Some(steps)));
                }
                Some((Verb::Secrets, mut stream)) => {
                    let answer = serde_json::to_vec(secrets).unwrap_or_default();
                    tokio::spawn(async move { stream.write_all(&answer).await });
                }
                Some((Verb::Remove, stream)) => {
                    clients.removers.push(stream);
                    break None;
                }
            },
            connection = listener.accept() => {
                callers.extend(accepted(connection).await.map(|(stream, _)| hear(stream)));
            }
            () = reach(idle), if running.is_empty() => break None,
        }
    };
    drop((listener, callers));
    commands.ending.send_replace(true);
    let finish = async {
        while let Some((_, reader)) = running.next().await {
            clients.readers.extend(reader);
        }
    };
    let _ = tokio::time::timeout(super::LAST_CALL, finish).await;
    interruption
}

/// What a client wants. The folder's mode keeps others out, and this holds even if that is changed.
async fn hear(mut stream: UnixStream) -> Option<(Verb, UnixStream)> {
    stream.peer_cred().ok().filter(|peer| peer.uid() == 0)?;
    Some((Verb::decode(stream.read_u8().await.ok()?)?, stream))
}
