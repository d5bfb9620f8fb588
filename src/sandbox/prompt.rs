//! Puts a sandbox's questions to the person at the terminal.
//!
//! The sandbox writes to the same terminal, so it can draw a prompt of its own, and can make the
//! terminal type. So an answer takes a code that is made after its output has been stopped, and that it
//! never sees. What is typed at a prompt of its own approves nothing.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use outgate_api::actor::Claim;
use outgate_api::approval::{Answer, PROLONGATION, Question, Status};
use outgate_api::client::Client;
use outgate_common::random;
use outgate_common::text::escaped;
use outgate_runner::{Console, NoLine, interject};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::questions;

/// Dropping it ends the prompt that is open.
pub(super) struct Prompter {
    /// Its sandbox's limit on pending questions bounds it.
    queue: mpsc::UnboundedSender<String>,
    pending: PendingIds,
    /// The open questions that the command has met. Each gets one prompt.
    met: HashSet<String>,
}

/// The questions that still want a prompt.
#[derive(Clone, Default)]
struct PendingIds(Arc<Mutex<HashSet<String>>>);

enum Typed {
    /// With the person's reason.
    Answer(Answer, Option<String>),
    Later,
    Nothing(NoLine),
}

impl Prompter {
    pub(super) fn start(client: Client) -> Self {
        let ((queue, mut ids), pending) = (mpsc::unbounded_channel(), PendingIds::default());
        let wanted = pending.clone();
        tokio::spawn(async move {
            while let Some(id) = ids.recv().await {
                put(&client, id, &wanted).await;
            }
        });
        Self { queue, pending, met: HashSet::new() }
    }

    /// Returns whether the question is new to the command.
    pub(super) fn ask(&mut self, id: &str) -> bool {
        let is_new = self.met.insert(id.into());
        if is_new && Console::is_possible() {
            self.pending.lock().insert(id.into());
            let _ = self.queue.send(id.into());
        }
        is_new
    }

    /// The question has been answered, or withdrawn. Returns whether the command had met it.
    pub(super) fn close(&mut self, id: &str) -> bool {
        self.pending.lock().remove(id);
        self.met.remove(id)
    }
}

impl Drop for Prompter {
    fn drop(&mut self) {
        self.pending.lock().clear();
    }
}

impl PendingIds {
    fn lock(&self) -> MutexGuard<'_, HashSet<String>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn put(client: &Client, id: String, pending: &PendingIds) {
    let Ok(question) = client.question(&id).await else { return };
    if question.status != Status::Pending || !pending.lock().contains(&id) {
        return;
    }
    // This is refused to someone who may not answer.
    if client.prolong_hold(&id).await.is_err() {
        return;
    }
    let wanted = pending.clone();
    let typed =
        spawn_blocking(move || converse(&question, || wanted.lock().contains(&question.id)));
    let keep_holding = async {
        loop {
            sleep(PROLONGATION / 4).await;
            let _ = client.prolong_hold(&id).await;
        }
    };
    let typed = tokio::select! { typed = typed => typed, never = keep_holding => never };
    match typed {
        Ok(Typed::Answer(answer, reason)) => {
            let client = client.clone().acting_for(Claim::of_this_process(reason));
            if let Err(error) = client.answer(&id, answer).await {
                let line = format!("outgate: {}", escaped(&error.to_string()));
                drop(spawn_blocking(move || interject(&line)));
            }
        }
        // Each prompt stops the command's output, so those that wait are not put to an empty chair.
        Ok(Typed::Nothing(NoLine::Unattended)) => pending.lock().clear(),
        Ok(Typed::Later | Typed::Nothing(NoLine::Unwanted)) | Err(_) => {}
    }
}

fn converse(question: &Question, is_pending: impl Fn() -> bool) -> Typed {
    let console = Console::take();
    console.write(&questions::describe(question, jiff::Timestamp::now()));
    for _ in 0..TRIES {
        let code = format!("{:04}", random::number() % 10_000);
        console.write(&format!(
            "Type {code} to approve it, n{code} to reject it, or only Enter to leave it. A reason may follow.\n> "
        ));
        let line = match console.read_line(PATIENCE, &is_pending) {
            Ok(line) => line,
            Err(why) => return Typed::Nothing(why),
        };
        let (word, reason) = line.trim().split_once(' ').unwrap_or((line.trim(), ""));
        let reason = Some(reason.trim().to_owned()).filter(|it| !it.is_empty());
        match word.to_ascii_lowercase().as_str() {
            "" => break,
            word if word.strip_prefix('n') == Some(&code) => {
                return Typed::Answer(Answer::Reject, reason);
            }
            word if word == code => return Typed::Answer(Answer::Approve(None), reason),
            _ => {}
        }
    }
    Typed::Later
}

/// A run that nobody watches goes on after so long without a key.
const PATIENCE: Duration = Duration::from_secs(60);
/// Each has a new code.
const TRIES: usize = 3;
