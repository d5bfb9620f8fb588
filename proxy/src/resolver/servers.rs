//! Fails over between the upstream servers.
//!
//! They are always asked in the order given, since a later one may have another view of private
//! zones. A server that is known to be down keeps its place, but the next is asked almost at once.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::{BoxFuture, FutureExt, select_all};
use hickory_proto::op::{Message, Query};
use tokio::time::{Instant, timeout, timeout_at};
use tracing::info;

use super::query::{ServerError, ServerQuery};

#[derive(Default)]
pub(super) struct DnsServers(Vec<Arc<DnsServer>>);

struct DnsServer {
    /// The server's place in the order, from 0.
    rank: usize,
    address: SocketAddr,
    is_down: AtomicBool,
    /// A task is waiting for it to answer a query that another server has answered.
    is_watched: AtomicBool,
}

/// The answer of a server, with NOERROR or NXDOMAIN.
pub(super) struct ServerResponse {
    pub(super) message: Message,
    /// The answer is not from the first server.
    pub(super) is_fallback: bool,
}

/// A query to one server that is under way.
struct QueryAttempt<'a> {
    server: &'a Arc<DnsServer>,
    began: Instant,
    outcome: BoxFuture<'static, Result<Message, ServerError>>,
}

impl DnsServers {
    pub(super) fn new(addresses: &[SocketAddr]) -> Self {
        let server = |(rank, &address)| {
            Arc::new(DnsServer { rank, address, is_down: false.into(), is_watched: false.into() })
        };
        Self(addresses.iter().enumerate().map(server).collect())
    }

    /// Asks each server in turn, and keeps listening to the earlier ones. One that fails is asked
    /// once more after the others. The error says what each did.
    pub(super) async fn ask(
        &self,
        question: &Query,
        deadline: Instant,
    ) -> Result<ServerResponse, String> {
        let caller = Arc::new(());
        let mut queue: VecDeque<_> = self.0.iter().collect();
        let mut attempts = Vec::<QueryAttempt>::new();
        let mut errors = HashMap::new();
        // The servers that failed in a way that says more about the server than about the name.
        let mut suspects = Vec::new();
        let mut next_turn = Instant::now();
        while !(queue.is_empty() && attempts.is_empty()) && Instant::now() < deadline {
            let now = Instant::now();
            if let Some(server) = queue.pop_front_if(|_| now >= next_turn || attempts.is_empty()) {
                let exchange = ServerQuery {
                    server: server.address,
                    question: question.clone(),
                    caller: Arc::downgrade(&caller),
                };
                attempts.push(QueryAttempt { server, began: now, outcome: exchange.run().boxed() });
                next_turn = now + server.turn();
            }
            let wake = if queue.is_empty() { deadline } else { deadline.min(next_turn) };
            let first = select_all(attempts.iter_mut().map(|it| &mut it.outcome));
            let Ok((outcome, position, _)) = timeout_at(wake, first).await else { continue };
            let QueryAttempt { server, began, .. } = attempts.remove(position);
            match outcome {
                Ok(message) => {
                    conclude(server, suspects, attempts);
                    return Ok(ServerResponse { message, is_fallback: server.rank > 0 });
                }
                Err(error) => {
                    if matches!(error, ServerError::Unreachable(_))
                        || began.elapsed() > SLOW_FAILURE
                    {
                        suspects.push(server);
                    }
                    queue.extend(errors.insert(server.rank, error).is_none().then_some(server));
                    // This server was the latest to be asked, so the next need not wait for its turn.
                    if position == attempts.len() {
                        next_turn = Instant::now();
                    }
                }
            }
        }
        Err(self.explain(&errors, &attempts))
    }

    fn explain(&self, errors: &HashMap<usize, ServerError>, unanswered: &[QueryAttempt]) -> String {
        let causes = self.0.iter().filter_map(|server| {
            let is_silent = unanswered.iter().any(|attempt| attempt.server.rank == server.rank);
            let error = errors.get(&server.rank).map(ServerError::to_string);
            let cause = error.or(is_silent.then(|| "timed out".into()))?;
            Some(format!("{} {cause}", server.address))
        });
        causes
            .reduce(|all, cause| all + "; " + &cause)
            .unwrap_or_else(|| "no server was asked".into())
    }
}

/// Marks the server that answered as up, and those that delayed the answer as down. A lookup that
/// fails everywhere says nothing about the servers, since the name may be at fault.
fn conclude<'a>(
    winner: &DnsServer,
    suspects: Vec<&'a Arc<DnsServer>>,
    unanswered: Vec<QueryAttempt<'a>>,
) {
    let mut down = suspects;
    for attempt in unanswered.into_iter().filter(|attempt| attempt.server.rank < winner.rank) {
        if attempt.began.elapsed() >= LATER_TURN {
            down.push(attempt.server);
        } else {
            attempt.server.watch(attempt.outcome);
        }
    }
    for server in down.into_iter().filter(|server| server.rank != winner.rank) {
        server.set_down(true);
    }
    winner.set_down(false);
}

impl DnsServer {
    /// Returns how long this server has to answer before the next is asked too.
    fn turn(&self) -> Duration {
        match (self.is_down.load(Ordering::Relaxed), self.rank) {
            (true, _) => TURN_WHILE_DOWN,
            (false, 0) => FIRST_TURN,
            (false, _) => LATER_TURN,
        }
    }

    fn set_down(&self, is_down: bool) {
        if self.is_down.swap(is_down, Ordering::Relaxed) != is_down {
            info!(server = %self.address, is_down, "an upstream DNS server changed its state");
        }
    }

    /// Waits for one late answer, since a server that is back may need more than its short turn.
    fn watch(self: &Arc<Self>, outcome: BoxFuture<'static, Result<Message, ServerError>>) {
        if self.is_down.load(Ordering::Relaxed) && !self.is_watched.swap(true, Ordering::Relaxed) {
            let server = Arc::clone(self);
            tokio::spawn(async move {
                if matches!(timeout(LATER_TURN, outcome).await, Ok(Ok(_))) {
                    server.set_down(false);
                }
                server.is_watched.store(false, Ordering::Relaxed);
            });
        }
    }
}

/// This is nearly the C library's five seconds, but in time for a client that waits only that long.
const FIRST_TURN: Duration = Duration::from_secs(4);
const LATER_TURN: Duration = Duration::from_secs(2);
/// This is enough for a nearby server to answer first as soon as it is back.
const TURN_WHILE_DOWN: Duration = Duration::from_millis(50);
/// A server that takes this long to say that it failed holds lookups up as a silent one does.
const SLOW_FAILURE: Duration = Duration::from_secs(1);
