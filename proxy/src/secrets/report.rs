//! The `secret` records of one request. They name secrets and never quote one.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use outgate_api::record::{Action, Entry, Event};

/// Records the first echo of a secret in each place at once, and a count of the others when dropped.
pub(super) struct SecretRecorder {
    /// The fields that identify the request, which every record repeats.
    template: Entry,
    record: Box<dyn Fn(&Entry)>,
    repeats: RefCell<BTreeMap<(Arc<str>, EchoPlace), u64>>,
}

/// Where an echo was.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum EchoPlace {
    Head,
    Body,
    Trailers,
    WebSocket,
}

/// Something about a request that its sender should hear of.
pub(super) struct Notice {
    pub(super) action: Action,
    pub(super) secret: Option<Arc<str>>,
    pub(super) detail: String,
}

/// Why a response, or the rest of it, is not passed on.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum Withheld {
    #[error("its {0} is \"{1}\", which cannot be searched for secrets")]
    Unknown(&'static str, String),
    #[error("it is not valid {0}, and so cannot be searched for secrets")]
    Malformed(&'static str),
    #[error("it echoes a secret in compressed data that cannot be rewritten")]
    Echo,
}

impl SecretRecorder {
    /// `request` is the request's own record.
    pub(super) fn new(request: &Entry, record: impl Fn(&Entry) + 'static) -> Self {
        // With a verdict, a parser might count the request twice.
        let (verdict, reason, rule) = (None, None, None);
        let template = Entry { event: Event::Secret, verdict, reason, rule, ..request.clone() };
        let template = Entry { secret: None, ref_updates: None, ..template };
        Self { template, record: Box::new(record), repeats: RefCell::default() }
    }

    pub(super) fn echo(&self, secret: &Arc<str>, place: EchoPlace) {
        let mut repeats = self.repeats.borrow_mut();
        let count = repeats.entry((Arc::clone(secret), place)).and_modify(|it| *it += 1);
        if *count.or_default() == 0 {
            self.write(Notice::echo(secret, place), None);
        }
    }

    pub(super) fn withheld(&self, why: &Withheld) {
        let detail = format!("the response was withheld: {why}");
        self.note(Notice { action: Action::Withhold, secret: None, detail });
    }

    pub(super) fn note(&self, notice: Notice) {
        self.write(notice, None);
    }

    fn write(&self, Notice { action, secret, detail }: Notice, count: Option<u64>) {
        (self.record)(&Entry {
            action: Some(action),
            secret: secret.as_deref().map(str::to_owned),
            detail: Some(detail),
            count,
            ..self.template.clone()
        });
    }
}

impl Drop for SecretRecorder {
    fn drop(&mut self) {
        for ((secret, place), count) in self.repeats.take().into_iter().filter(|it| it.1 > 0) {
            self.write(Notice::echo(&secret, place), Some(count));
        }
    }
}

impl Notice {
    pub(super) fn unfilled(secret: &Arc<str>, why: &str) -> Self {
        let detail = format!("the placeholder of {secret} left unfilled: {why}");
        Self { action: Action::Unfilled, secret: Some(Arc::clone(secret)), detail }
    }

    fn echo(secret: &Arc<str>, place: EchoPlace) -> Self {
        let place = match place {
            EchoPlace::Head => "the response's head",
            EchoPlace::Body => "the response's body",
            EchoPlace::Trailers => "the response's trailers",
            EchoPlace::WebSocket => "a WebSocket message",
        };
        let detail = format!("an echo of {secret} in {place} was kept from the sandbox");
        Self { action: Action::Echo, secret: Some(Arc::clone(secret)), detail }
    }
}
