//! A value that is kept fresh by a task of its own, so that nothing else waits on its source.

use std::time::Duration;

use outgate_api::secret::Value;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::warn;

use super::source::{self, Source};

/// Dropping it ends the task.
pub(super) struct Feed {
    /// Empty until the source has been tried.
    latest: watch::Receiver<Option<Reading>>,
    task: Option<JoinHandle<()>>,
}

struct Reading {
    value: Result<Value, String>,
    expires: Option<Instant>,
}

type Publisher = watch::Sender<Option<Reading>>;

impl Feed {
    pub(super) fn start(name: &str, source: Source) -> Self {
        let (publisher, latest) = watch::channel(None);
        let name = name.to_owned();
        let fix = |value| {
            publish(&publisher, &name, Reading { value, expires: None });
            None
        };
        let task = match source {
            Source::Given(value) => fix(Ok(value)),
            Source::Lost => fix(Err(LOST.into())),
            Source::Withdrawn => fix(Err("the config no longer has it".into())),
            Source::Variable(variable) => fix(source::read_variable(&variable)),
            Source::File(path) => Some(tokio::spawn(async move {
                loop {
                    let value = source::read_file(&path).await;
                    publish(&publisher, &name, Reading { value, expires: None });
                    sleep(FILE_PERIOD).await;
                }
            })),
            Source::Command { program, arguments, lifetime } => {
                Some(tokio::spawn(renew(publisher, name, program, arguments, lifetime)))
            }
        };
        Self { latest, task }
    }

    /// The value of this moment, or why there is none.
    pub(super) fn value(&self) -> Result<Value, String> {
        match &*self.latest.borrow() {
            None => Err("its source has yet to answer".into()),
            Some(reading) if reading.has_expired() => {
                Err("its lifetime is over, and the command has not renewed it".into())
            }
            Some(reading) => reading.value.clone(),
        }
    }

    pub(super) fn is_settled(&self) -> bool {
        self.latest.borrow().is_some()
    }

    pub(super) async fn settled(&self) {
        let _ = self.latest.clone().wait_for(Option::is_some).await;
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.task.iter().for_each(JoinHandle::abort);
    }
}

impl Reading {
    fn has_expired(&self) -> bool {
        self.expires.is_some_and(|expires| expires <= Instant::now())
    }
}

/// Runs the command again halfway through each lifetime, which leaves time for more tries.
async fn renew(
    publisher: Publisher,
    name: String,
    program: String,
    arguments: Vec<String>,
    lifetime: Duration,
) {
    loop {
        let started = Instant::now();
        let value = source::run(&program, &arguments).await;
        let Err(error) = &value else {
            publish(&publisher, &name, Reading { value, expires: Some(started + lifetime) });
            sleep_until(started + lifetime / 2).await;
            continue;
        };
        if publisher.borrow().as_ref().is_some_and(|old| old.value.is_ok() && !old.has_expired()) {
            warn!(secret = name, error, "cannot renew a secret; its value is still good");
        } else {
            publish(&publisher, &name, Reading { value, expires: None });
        }
        sleep(RETRY_PAUSE.min(lifetime / 4)).await;
    }
}

fn publish(publisher: &Publisher, name: &str, reading: Reading) {
    let is_news = publisher.borrow().as_ref().is_none_or(|old| old.value != reading.value);
    if is_news && let Err(error) = &reading.value {
        warn!(secret = name, error, "a secret has no value; requests that need it are refused");
    }
    publisher.send_replace(Some(reading));
}

const LOST: &str =
    "none was given to this daemon, and values are never saved; attach again with it";
const FILE_PERIOD: Duration = Duration::from_millis(500);
const RETRY_PAUSE: Duration = Duration::from_secs(5);
