//! A shim's loop: it serves clients until the sandbox is removed or its time is up.

use std::pin::pin;

use futures_util::FutureExt;
use futures_util::stream::{FuturesUnordered, StreamExt};
use outgate_api::actor::Claim;
use outgate_api::http::accepted;
use outgate_api::shim::Secrets;
use outgate_guest::protocol::Report;
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixStream};

use super::calls::{Call, Heard, MAX_CALLS, Unheard, hear};
use super::command::Commands;
use super::requests::{ExecOptions, Request};
use crate::mux::Connection;
use crate::process::{deadline, reach};
use crate::registry::Verb;

/// The clients that a shim still owes something when its sandbox has ended.
#[derive(Default)]
pub(super) struct Clients {
    /// They wait to hear that it is gone.
    pub(super) removers: Vec<UnixStream>,
    /// Who asked for that.
    pub(super) remover: Option<Claim>,
    /// Their commands have ended, and they may still be reading the output.
    pub(super) readers: Vec<Connection>,
}

impl Clients {
    /// How many are still reading.
    fn readers(&self) -> usize {
        self.readers.iter().filter(|reader| !reader.is_closed()).count()
    }
}

/// Why the loop has ended.
pub(super) enum Stop<T> {
    /// The sandbox was removed, its time is up, or it has died.
    Ended,
    Interrupted(T),
    /// The runtime has died, and can boot again. New clients wait on this listener.
    BootAgain(UnixListener),
}

/// Returns with every command killed and recorded.
pub(super) async fn serve<T>(
    listener: UnixListener,
    commands: Commands<'_>,
    sandbox_id: &str,
    clients: &mut Clients,
    interrupted: impl Future<Output = T>,
) -> Stop<T> {
    let Commands { instance, init, gateway, session, .. } = commands;
    let unheard = Unheard::default();
    let (spec, mut callers) = (&instance.spec, FuturesUnordered::new());
    // Only what is `running` keeps the sandbox from being idle.
    let (mut running, mut jobs, mut others) =
        (FuturesUnordered::new(), FuturesUnordered::new(), FuturesUnordered::new());
    let mut ports = FuturesUnordered::from_iter(
        session.listeners.iter().map(|it| it.serve(init, gateway, &spec.name)),
    );
    let (mut idle, mut interrupted, mut expired) =
        (deadline(spec.idle), pin!(interrupted), pin!(commands.expire()));
    let run = async |claim, verb, options, stream| {
        let gateway = &gateway.clone().acting_for(claim);
        (verb, Commands { gateway, ..commands }.serve(stream, verb, options).await)
    };
    let answer = async |claim, caller| {
        let gateway = &gateway.clone().acting_for(claim);
        Commands { gateway, ..commands }.answer(caller).await;
    };
    let owner = spec.unprivileged.as_ref().map(|owner| owner.uid).or(spec.delegate);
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
            Some(heard) = callers.next() => match heard {
                None => {}
                Some(Heard { is_limited: true, call, .. })
                    if running.len() + jobs.len() + others.len() + clients.readers() >= MAX_CALLS =>
                {
                    tokio::spawn(call.turn_away());
                }
                Some(Heard { claim, call: Call::Command(verb, options @ ExecOptions { detach: true, .. }, stream), .. }) => {
                    jobs.push(run(claim, verb, options, stream).boxed_local());
                    idle = deadline(spec.idle);
                }
                Some(Heard { claim, call: Call::Command(verb, options, stream), .. }) => {
                    running.push(run(claim, verb, options, stream).boxed_local());
                }
                Some(Heard { claim, call: Call::Other(caller), .. }) => match caller.request {
                    Request::Pause | Request::PauseFor(_) | Request::Resume | Request::Extend(_)
                    | Request::Expire(..) | Request::Snapshot(_) | Request::Narrow(_) | Request::Tool(_) => {
                        running.push(answer(claim, *caller).map(|()| (Verb::Request, None)).boxed_local());
                    }
                    Request::Start(_) => {
                        jobs.push(answer(claim, *caller).map(|()| (Verb::Request, None)).boxed_local());
                        idle = deadline(spec.idle);
                    }
                    _ => others.push(answer(claim, *caller)),
                },
                Some(Heard { call: Call::Secrets(mut stream), .. }) => {
                    let (sandbox_id, secrets) = (sandbox_id.into(), session.secrets.borrow().clone());
                    let answer = serde_json::to_vec(&Secrets { sandbox_id, secrets }).unwrap_or_default();
                    tokio::spawn(async move { stream.write_all(&answer).await });
                }
                Some(Heard { claim, call: Call::Remove(stream), .. }) => {
                    clients.remover = Some(claim);
                    clients.removers.push(stream);
                    break None;
                }
            },
            connection = listener.accept() => {
                callers.extend(accepted(connection).await.map(|(stream, _)| hear(stream, owner, &unheard)));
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

/// A `forward` never ends by itself, so this is short.
const LAST_REPLIES: std::time::Duration = std::time::Duration::from_millis(100);
