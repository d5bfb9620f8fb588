//! Dials upstream. Each address needs a permit, and is recorded before any packet is sent to it.

mod chain;
pub(crate) mod inward;
mod open;
pub(crate) mod spare;

use std::cell::Cell;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::{TryFutureExt, join, ready};
use futures_util::stream::{self, FuturesUnordered, Stream, StreamExt};
use outgate_api::chain::UpstreamProxy;
use outgate_api::record::Ending;
use outgate_policy::{Decision, Permit, Reason};
use tokio::net::UdpSocket;
use tokio::time::{Instant, sleep_until, timeout};

use crate::flow::Flow;
use crate::flow::sockets::UpstreamSocket;
use crate::host::{PortLease, PortPool};
use crate::route::{Destination, Route};
use crate::{decide, lookup};

/// Why there is no upstream connection.
pub(crate) enum DialError {
    /// The connection is denied, and the caller must record that.
    Denied(Decision),
    /// The origin cannot be reached, and that has been recorded.
    Unreachable(String),
}

impl<T: Into<Decision>> From<T> for DialError {
    fn from(denial: T) -> Self {
        Self::Denied(denial.into())
    }
}

/// Dials the route's addresses, starting the next whenever one fails or is slow.
pub(crate) async fn connect(flow: &Flow, route: &Route) -> Result<Rc<UpstreamSocket>, DialError> {
    flow.check_journal_and_budget()?;
    let outcome = timeout(DIAL_DEADLINE, race(flow, route)).await;
    let outcome = outcome.unwrap_or_else(|_| Err(DialError::Unreachable("timed out".into())));
    record_failure(flow, route, outcome)
}

/// Opens a UDP socket to the address that the sandbox sent to, if the route permits it. The lease
/// must be kept for as long as the socket. An `inherited` socket is used if it leads there.
pub(crate) async fn associate(
    flow: &Flow,
    route: &Route,
    inherited: Option<OwnedFd>,
) -> Result<(UdpSocket, PortLease), DialError> {
    flow.check_journal_and_budget()?;
    let open = async {
        let permit = match route {
            Route::Name { .. } if needs_lookup(flow) => Box::pin(first_permit(flow, route)).await?,
            _ => flow.permit(Destination { route: route.clone(), address: flow.destination })?,
        };
        let port = open::lease(flow, PortPool::Udp)?;
        flow.commit(&permit).await?;
        let remote = permit.address();
        let inherited = inherited.and_then(|socket| UdpSocket::from_std(socket.into()).ok());
        let socket = match inherited.filter(|it| it.peer_addr().is_ok_and(|peer| peer == remote)) {
            Some(socket) => socket,
            None => open::udp(flow, remote).await.map_err(DialError::Unreachable)?,
        };
        check_connected(flow, route, (socket.local_addr().map_err(unreachable)?, remote), remote)?;
        Ok((socket, port))
    };
    record_failure(flow, route, open.await)
}

/// The permit for the first address of the route that has one.
async fn first_permit(flow: &Flow, route: &Route) -> Result<Permit, DialError> {
    let (mut candidates, mut failure) = (pin!(candidates(flow, route)), None);
    while let Some(ip) = candidates.next().await {
        let address = SocketAddr::new(ip?, flow.destination.port());
        match flow.permit(Destination { route: route.clone(), address }) {
            Ok(permit) => return Ok(permit),
            Err(denial) => failure = failure.or(Some(denial.into())),
        }
    }
    Err(failure.unwrap_or(DialError::Unreachable(NO_ADDRESS.into())))
}

fn record_failure<T>(
    flow: &Flow,
    route: &Route,
    outcome: Result<T, DialError>,
) -> Result<T, DialError> {
    match &outcome {
        Ok(_) => {}
        Err(DialError::Denied(_)) => flow.finish(Ending::Aborted, None),
        Err(DialError::Unreachable(cause)) => {
            if !flow.has_upstream() {
                flow.begin_undialled(route.decision());
            }
            flow.finish(Ending::Unreachable, Some(cause.clone()));
        }
    }
    outcome
}

async fn race(flow: &Flow, route: &Route) -> Result<Rc<UpstreamSocket>, DialError> {
    let destination = |ip| Destination {
        route: route.clone(),
        address: SocketAddr::new(ip, flow.destination.port()),
    };
    let mut candidates = pin!(candidates(flow, route).fuse());
    let host = flow.shared().host.load_full();
    let mut attempts = FuturesUnordered::new();
    let (mut started, mut next_start, mut exhausted) = (0, None, false);
    let mut failure = None;
    loop {
        let next_candidate = async {
            if let Some(time) = next_start {
                sleep_until(time).await;
            }
            candidates.next().await
        };
        tokio::select! {
            biased;
            Some((ip, attempt)) = attempts.next() => match attempt {
                Ok(Dialled { stream, peer, remote }) => {
                    // The flow has stored the latest attempt's address, which may not be this one.
                    if started > 1 {
                        drop(flow.permit(destination(ip))?);
                    }
                    check_connected(flow, route, (stream.local, peer), remote)?;
                    return Ok(flow.sockets.set_upstream(stream));
                }
                // Ports are counted by address, so another may still succeed.
                Err(DialError::Denied(decision)) if decision.reason == Reason::PortLimit => {
                    (failure, next_start) = (failure.or(Some(decision.into())), None);
                }
                Err(denied @ DialError::Denied(_)) => return Err(denied),
                Err(failed) => (failure, next_start) = (Some(failed), None),
            },
            candidate = next_candidate, if !exhausted && started < MAX_ATTEMPTS => {
                match candidate.map(|ip| ip.and_then(|ip| Ok((ip, flow.permit(destination(ip))?)))) {
                    Some(Ok((ip, permit))) => {
                        let proxy = host.upstream_proxy.as_ref().filter(|it| chain::applies_to(it, route, ip));
                        // A proxy that is asked for the name tries the name's addresses by itself.
                        exhausted = proxy.is_some_and(|proxy| proxy.by_name);
                        attempts.push(async move { (ip, attempt(flow, route, permit, proxy).await) });
                        (started, next_start) = (started + 1, Some(Instant::now() + STAGGER));
                    }
                    Some(Err(refused)) => failure = failure.or(Some(refused)),
                    None => exhausted = true,
                }
            }
            else => return Err(failure.unwrap_or(DialError::Unreachable(NO_ADDRESS.into()))),
        }
    }
}

/// Yields the address that the sandbox chose, if the route covers it. The name is looked up for
/// further addresses only when the caller asks for more.
fn candidates<'a>(
    flow: &'a Flow,
    route: &'a Route,
) -> impl Stream<Item = Result<IpAddr, DialError>> + 'a {
    let chosen = flow.destination.ip();
    let (first, name) = match route {
        Route::Name { name, .. } => {
            let is_real = decide::is_pinned(flow, name) && !needs_lookup(flow);
            (is_real.then_some(chosen), Some(name))
        }
        Route::Service { .. } | Route::Address { .. } => (Some(chosen), None),
    };
    let resolve = move |name| {
        Box::pin(async move {
            let lookup =
                async |v6| lookup::addresses(flow, name, v6).await?.map_err(DialError::Unreachable);
            let v6 = async {
                if flow.shared().host.load().ipv6 { lookup(true).await } else { Ok(Vec::new()) }
            };
            let found = match join(lookup(false), v6).await {
                (Err(failure), v6) if v6.as_ref().is_ok_and(Vec::is_empty) || v6.is_err() => {
                    vec![Err(failure)]
                }
                (v4, v6) => {
                    interleave(v4.unwrap_or_default(), v6.unwrap_or_default()).map(Ok).collect()
                }
            };
            stream::iter(found)
        })
    };
    let others = stream::iter(name).then(resolve).flatten();
    let untried = move |found: &Result<IpAddr, DialError>| {
        ready(found.as_ref().ok() != first.as_ref() || found.is_err())
    };
    stream::iter(first.map(Ok)).chain(others.filter(untried))
}

/// Whether the address that the sandbox chose only stands for its host.
fn needs_lookup(flow: &Flow) -> bool {
    flow.sandbox.is_for_asked_host(flow.shared(), flow.destination.ip())
}

/// Alternates the families, so that a broken one costs a single delay.
fn interleave(v4: Vec<IpAddr>, v6: Vec<IpAddr>) -> impl Iterator<Item = IpAddr> {
    let rounds = v4.len().max(v6.len());
    let (mut v4, mut v6) = (v4.into_iter(), v6.into_iter());
    (0..rounds).flat_map(move |_| [v4.next(), v6.next()]).flatten()
}

struct Dialled {
    stream: UpstreamSocket,
    /// The socket's far end, which is `remote` or the upstream proxy.
    peer: SocketAddr,
    remote: SocketAddr,
}

async fn attempt(
    flow: &Flow,
    route: &Route,
    permit: Permit,
    proxy: Option<&UpstreamProxy>,
) -> Result<Dialled, DialError> {
    let remote = permit.address();
    let Some(proxy) = proxy else {
        let port = open::lease(flow, PortPool::Tcp(remote))?;
        let dial = open::tcp(flow, remote, port).map_err(DialError::Unreachable);
        let stream = record_and_dial(flow, &permit, dial).await?;
        return Ok(Dialled { stream, peer: remote, remote });
    };
    // This is boxed, so that direct connections do not carry its size.
    let stream = Box::pin(async {
        let addresses = chain::prepare(flow, proxy).await?;
        record_and_dial(flow, &permit, chain::tunnel(flow, proxy, addresses, route, remote)).await
    });
    let stream = stream.await?;
    Ok(Dialled { peer: stream.peer_addr().map_err(unreachable)?, stream, remote })
}

async fn record_and_dial(
    flow: &Flow,
    permit: &Permit,
    dial: impl Future<Output = Result<UpstreamSocket, DialError>>,
) -> Result<UpstreamSocket, DialError> {
    flow.commit(permit).await?;
    let _timer = flow.shared().metrics.dial_seconds.start_timer();
    dial.await
}

fn check_connected(
    flow: &Flow,
    route: &Route,
    (local, peer): (SocketAddr, SocketAddr),
    remote: SocketAddr,
) -> Result<(), DialError> {
    // The guard learns of a new host address a moment late, and never learns of a local route.
    if local.ip() == remote.ip() && !matches!(route, Route::Service { .. }) {
        return Err(Reason::HostAddress.into());
    }
    flow.connected((local, peer), remote);
    Ok(())
}

/// Whether a message that this thread last logged at `latest` may be logged again, which it then notes.
fn is_log_due(latest: &Cell<Option<Instant>>) -> bool {
    let is_due = latest.get().is_none_or(|latest| latest.elapsed() > LOG_INTERVAL);
    if is_due {
        latest.set(Some(Instant::now()));
    }
    is_due
}

fn unreachable(error: io::Error) -> DialError {
    DialError::Unreachable(open::cause(error))
}

const NO_ADDRESS: &str = "the name has no address";
/// How long an address has before the next is tried beside it, as RFC 8305 advises.
const STAGGER: Duration = Duration::from_millis(250);
/// Each attempt holds a descriptor.
const MAX_ATTEMPTS: usize = 8;
const DIAL_DEADLINE: Duration = Duration::from_secs(30);
/// A sandbox can fail without end, so the log is limited. The journal has every failure.
const LOG_INTERVAL: Duration = Duration::from_secs(10);
