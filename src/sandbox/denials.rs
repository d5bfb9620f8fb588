//! One line on stderr for each distinct denial, each distinct notice about a secret, and each question.

use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use outgate_api::client::{self, Client, Events};
use outgate_api::notices::Notices;
use outgate_api::record::{Action, Entry, Event};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{sleep, timeout};

use super::prompt::Prompter;

pub(crate) struct Denials(JoinHandle<()>);

/// One line, and the record that it is about.
pub(crate) type Notice = (String, Entry);

impl Denials {
    /// Prints the denials of `step` from when this returns, until its end or the sandbox's. Without
    /// a step, they are those of the command of `run`. A denial of no known process is printed too.
    pub(crate) async fn follow(client: Client, name: &str, step: Option<u64>) -> Self {
        let print = |(line, _): Notice| outgate_runner::interject(&format!("outgate: {line}"));
        Self::start(client.clone(), name, step, print, Some(Prompter::start(client))).await
    }

    /// Like [`Self::follow`], but only those that are known to be the job's.
    pub(crate) async fn of_job(client: Client, name: &str, job: u64) -> Self {
        let print = move |(line, entry): Notice| {
            if entry.step == Some(job) {
                outgate_runner::interject(&format!("outgate: {line}"));
            }
        };
        Self::pass_to(client, name, Some(job), print).await
    }

    /// Like [`Self::follow`], but each goes to `take`, and nobody is asked.
    pub(crate) async fn pass_to(
        client: Client,
        name: &str,
        step: Option<u64>,
        take: impl FnMut(Notice) + Send + 'static,
    ) -> Self {
        Self::start(client, name, step, take, None).await
    }

    async fn start(
        client: Client,
        name: &str,
        step: Option<u64>,
        take: impl FnMut(Notice) + Send + 'static,
        prompter: Option<Prompter>,
    ) -> Self {
        let (events, name) = (subscribe(&client, name, step).await, name.to_owned());
        // A reader of stderr that stalls must not hold up signals or the timeout.
        let (lines, queue) = mpsc::channel();
        let writer = spawn_blocking(move || queue.into_iter().for_each(take));
        Self(tokio::spawn(async move {
            Printer { notices: Notices::of(step), lines, step, prompter }
                .follow(&client, &name, events)
                .await;
            let _ = writer.await;
        }))
    }

    /// Waits for the last of them, once the sandbox is detached or the step has ended.
    pub(crate) async fn finish(self) {
        let _ = timeout(LAST_CALL, self.0).await;
    }
}

struct Printer {
    notices: Notices,
    lines: Sender<Notice>,
    step: Option<u64>,
    prompter: Option<Prompter>,
}

impl Printer {
    /// A stream breaks at a restart or a take-over, and is then taken up again.
    async fn follow(
        mut self,
        client: &Client,
        name: &str,
        mut stream: Result<Events, client::Error>,
    ) {
        loop {
            let since = Instant::now();
            while let Ok(events) = &mut stream
                && let Some(record) = events.next().await
            {
                if record.entry.event == Event::Approval {
                    self.follow_question(record.entry);
                } else if self.notices.is_last(&record.entry) {
                    return;
                } else if !self.notices.is_anothers(&record.entry) {
                    self.say(record.entry);
                }
            }
            if stream.is_err() || since.elapsed() < RETRY {
                sleep(RETRY).await;
            }
            stream = subscribe(client, name, self.step).await;
        }
    }

    fn follow_question(&mut self, entry: Entry) {
        let is_anothers = self.notices.is_anothers(&entry);
        let (Some(prompter), Some(id)) = (&mut self.prompter, &entry.question) else { return };
        let is_news = match entry.action {
            Some(Action::Ask | Action::Wait) => !is_anothers && prompter.ask(id),
            Some(Action::Update) => false,
            Some(_) | None => prompter.close(id),
        };
        if is_news {
            self.say(entry);
        }
    }

    fn say(&mut self, mut entry: Entry) {
        if let Some(line) = self.notices.line(&mut entry) {
            let _ = self.lines.send((line, entry));
        }
    }
}

/// A step's denials end at its own record, which the stream of denials leaves out.
async fn subscribe(
    client: &Client,
    name: &str,
    step: Option<u64>,
) -> Result<Events, client::Error> {
    if step.is_some() { client.events(name).await } else { client.denials(name).await }
}

const RETRY: Duration = Duration::from_millis(100);
const LAST_CALL: Duration = Duration::from_secs(2);
