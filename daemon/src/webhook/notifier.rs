//! Sends the outbox's messages. Each question has its own attempts and its own pauses, so one that the
//! receiver is slow about, or refuses, holds up no other.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use outgate_api::approval::{Question, Status};
use outgate_api::backoff;
use outgate_common::text::escaped;
use serde::Serialize;
use serde_json::json;
use tokio::sync::watch;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, sleep_until};
use tracing::warn;

use super::answer::{self, NotTaken};
use super::metrics::Metrics;
use super::outbox::{Kind, Message, Outbox};
use super::sender::{Failure, Reply, Sender};
use super::signature;
use crate::config::Config;
use crate::desired::Desired;

struct Notifier {
    outbox: Outbox,
    config: Arc<Config>,
    answer_url: Option<String>,
    metrics: Metrics,
    /// And when it was made.
    sender: Option<(Sender, Instant)>,
    /// By id, the questions that have a message to send.
    schedule: HashMap<String, Turn>,
    /// The ids of the questions in `attempts`. Each has one at a time, so its messages keep their order.
    under_way: HashSet<String>,
    attempts: JoinSet<Attempt>,
    last_warning: Option<Instant>,
}

#[derive(Clone, Copy)]
struct Turn {
    due: Instant,
    /// The attempts at this message so far, and those of them that failed in a row.
    attempts: u32,
    failures: u32,
}

struct Attempt {
    id: String,
    kind: Kind,
    /// If the receiver took the message, when it would like it again.
    outcome: Result<Option<Duration>, Failure>,
}

/// A message's `data`.
#[derive(Serialize)]
struct Data<'a> {
    #[serde(flatten)]
    question: &'a Question,
    node: &'a str,
    answer_url: Option<&'a str>,
    longest_seconds: u64,
}

/// Returns when the daemon stops or hands over. What is undelivered waits for the next one.
pub(super) async fn run(
    answer_url: Option<String>,
    mut in_force: watch::Receiver<Desired>,
    metrics: Metrics,
) -> io::Result<()> {
    let config = Arc::clone(&in_force.borrow().global.config);
    let outbox = Outbox::open(config.state_dir.join("webhook"));
    let mut notifier = Notifier {
        schedule: outbox.waiting().map(|id| (id.clone(), Turn::first())).collect(),
        outbox,
        config,
        answer_url,
        metrics,
        sender: None,
        under_way: HashSet::new(),
        attempts: JoinSet::new(),
        last_warning: None,
    };
    in_force.mark_changed();
    let (mut next, mut swept) = (Instant::now() + SWEEP_PERIOD, Instant::now());
    loop {
        let is_news = tokio::select! {
            biased;
            changed = in_force.changed() => match changed {
                Ok(()) => true,
                Err(_) => return Ok(()),
            },
            Some(attempt) = notifier.attempts.join_next() => {
                notifier.finish(attempt?);
                false
            }
            () = sleep_until(next) => false,
        };
        while let Some(attempt) = notifier.attempts.try_join_next() {
            notifier.finish(attempt?);
        }
        if is_news || swept.elapsed() >= SWEEP_PERIOD {
            let desired = in_force.borrow_and_update().clone();
            if !desired.global.phase.is_live() {
                return Ok(());
            }
            notifier.observe(&desired);
            swept = Instant::now();
        }
        next = notifier.begin_due().into_iter().fold(swept + SWEEP_PERIOD, Instant::min);
    }
}

impl Notifier {
    fn observe(&mut self, desired: &Desired) {
        self.config = Arc::clone(&desired.global.config);
        if self.config.approvals.webhook.is_none() {
            return;
        }
        let (now, mut present) = (Timestamp::now(), HashSet::new());
        for sandbox in desired.sandboxes.values() {
            for question in &sandbox.state.questions {
                present.insert(question.id.as_str());
                if self.outbox.observe(question, || sandbox.show(question), now) {
                    self.schedule.insert(question.id.clone(), Turn::first());
                }
            }
        }
        let (withdrawn, dropped) = self.outbox.sweep(&present, now);
        self.schedule.extend(withdrawn.into_iter().map(|id| (id, Turn::first())));
        if dropped > 0 {
            self.schedule.retain(|id, _| self.outbox.messages(id).is_some());
            self.metrics.dropped.inc_by(dropped);
            self.warn("the ends of some questions were given up on");
        }
    }

    /// Begins the attempts that are due, as far as there is room. Returns when the next one is.
    fn begin_due(&mut self) -> Option<Instant> {
        self.metrics.waiting.set(self.schedule.len().try_into().unwrap_or(i64::MAX));
        self.config.approvals.webhook.as_ref()?;
        let now = Instant::now();
        let idle = self.schedule.iter().filter(|(id, _)| !self.under_way.contains(*id));
        let (mut due, later): (Vec<_>, Vec<_>) = idle.partition(|(_, turn)| turn.due <= now);
        let next = later.into_iter().map(|(_, turn)| turn.due).min();
        due.sort_unstable_by_key(|(_, turn)| (turn.attempts > 0, turn.due));
        let has_room = |&(busy, (_, turn)): &(usize, (_, &Turn))| {
            busy < if turn.attempts == 0 { MAX_ATTEMPTS } else { MAX_RETRIES }
        };
        let chosen = (self.under_way.len()..).zip(due).take_while(has_room);
        for id in Vec::from_iter(chosen.map(|(_, (id, _))| id.clone())) {
            self.begin(id);
        }
        next
    }

    fn begin(&mut self, id: String) {
        let sender = self.sender();
        let Some((question, &[Message { kind, time }, ..])) = self.outbox.messages(&id) else {
            self.schedule.remove(&id);
            return;
        };
        let (config, metrics) = (Arc::clone(&self.config), self.metrics.clone());
        let data = Data {
            question,
            node: &config.node,
            answer_url: self.answer_url.as_deref(),
            longest_seconds: config.approvals.longest.as_secs(),
        };
        let body =
            json!({"type": format!("question.{}", kind.as_str()), "timestamp": time, "data": data});
        let message_id = format!("msg_{id}_{}", kind.as_str());
        let is_pending = question.status == Status::Pending;
        self.under_way.insert(id.clone());
        self.attempts.spawn(async move {
            let outcome = match send(sender, message_id, body.to_string()).await {
                Ok(reply) if is_pending => take_reply(reply, &config, &metrics).await,
                outcome => outcome.map(|_| None),
            };
            Attempt { id, kind, outcome }
        });
    }

    fn finish(&mut self, Attempt { id, kind, outcome }: Attempt) {
        self.under_way.remove(&id);
        let waiting = self.outbox.messages(&id).map_or(&[][..], |(_, waiting)| waiting);
        let is_current = waiting.first().is_some_and(|first| first.kind == kind);
        let is_last = is_current && waiting.len() == 1;
        let Turn { attempts, failures, .. } =
            self.schedule.get(&id).copied().unwrap_or_else(Turn::first);
        let (pause, failures) = match outcome {
            // A receiver that cannot reach us is asked again, until it replies with the answer.
            Ok(Some(pause)) if is_last => (pause.clamp(SHORTEST_POLL, LONGEST_POLL), 0),
            Ok(_) => {
                self.metrics.delivered.inc();
                self.outbox.mark_delivered(&id, kind);
                if is_last {
                    self.schedule.remove(&id);
                } else if let Some(turn) = self.schedule.get_mut(&id) {
                    *turn = Turn::first();
                }
                return;
            }
            Err(Failure { cause, retry_after }) => {
                self.metrics.failures.inc();
                self.warn(&cause);
                // The cause may be an authority's file that has been renewed since.
                self.sender.take_if(|(_, made)| made.elapsed() > WARNING_PERIOD);
                (backoff::pause(failures, retry_after), failures.saturating_add(1))
            }
        };
        if is_current {
            let (due, attempts) = (Instant::now() + pause, attempts.saturating_add(1));
            self.schedule.insert(id, Turn { due, attempts, failures });
        }
    }

    fn sender(&mut self) -> io::Result<Sender> {
        let webhook = self.config.approvals.webhook.as_ref().ok_or(io::ErrorKind::NotFound)?;
        match self.sender.as_ref().filter(|(sender, _)| sender.webhook == *webhook) {
            Some((sender, _)) => Ok(sender.clone()),
            None => Ok(self.sender.insert((Sender::new(webhook)?, Instant::now())).0.clone()),
        }
    }

    fn warn(&mut self, cause: &str) {
        if self.last_warning.is_none_or(|last| last.elapsed() > WARNING_PERIOD) {
            self.last_warning = Some(Instant::now());
            warn!(cause, waiting = self.schedule.len(), "cannot deliver to the webhook yet");
        }
    }
}

impl Turn {
    fn first() -> Self {
        Self { due: Instant::now(), attempts: 0, failures: 0 }
    }
}

async fn send(sender: io::Result<Sender>, id: String, body: String) -> Result<Reply, Failure> {
    let sender = sender?;
    spawn_blocking(move || sender.send(&id, body.as_bytes())).await.map_err(io::Error::other)?
}

/// Takes the answer in a reply. Without one, returns when the receiver would like to be asked again.
async fn take_reply(
    reply: Reply,
    config: &Config,
    metrics: &Metrics,
) -> Result<Option<Duration>, Failure> {
    if !signature::is_signed(&reply.headers) {
        return Ok(reply.retry_after);
    }
    match answer::take(config, metrics, &reply.headers, &reply.body).await {
        Ok(_) => Ok(None),
        // A receiver that can only reply has no other way to learn of it, or to put it right.
        Err(NotTaken(_, problem)) => {
            let cause = format!("the answer in its reply was refused: {}", escaped(&problem.error));
            Err(Failure { cause, retry_after: None })
        }
    }
}

/// At once, each on a thread. It is more than one sandbox's questions.
const MAX_ATTEMPTS: usize = 128;
/// The rest is kept for first attempts.
const MAX_RETRIES: usize = 64;
const SHORTEST_POLL: Duration = Duration::from_secs(1);
const LONGEST_POLL: Duration = Duration::from_secs(900);
/// A receiver that is down fails every message, and one line says so.
const WARNING_PERIOD: Duration = Duration::from_secs(10);
/// On a quiet host, old messages are given up on this often.
const SWEEP_PERIOD: Duration = Duration::from_secs(600);
