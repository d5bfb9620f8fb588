//! Which failures of a request are worth another attempt, and when.

use std::thread;
use std::time::Duration;

use outgate_api::backoff;

use super::error::{Error, Result, invalid};

/// Why one attempt failed.
pub(super) enum AttemptError {
    /// Another attempt would fail in the same way.
    Permanent(Error),
    /// Another may succeed, after the wait that the server asked for, if any.
    Transient(Error, Option<Duration>),
}

pub(super) type Retryable<T> = std::result::Result<T, AttemptError>;

impl From<Error> for AttemptError {
    fn from(error: Error) -> Self {
        Self::Permanent(error)
    }
}

/// Counts the failures of one request or download.
#[derive(Clone, Copy)]
pub(super) struct Retries {
    failures: u32,
    announce: fn(&Error, Duration),
}

impl Retries {
    pub(super) fn new(announce: fn(&Error, Duration)) -> Self {
        Self { failures: 0, announce }
    }

    pub(super) fn run<T>(&mut self, mut attempt: impl FnMut() -> Retryable<T>) -> Result<T> {
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(failure) => self.wait(failure)?,
            }
        }
    }

    /// Returns when the next attempt is due, or with the error if there is to be none.
    pub(super) fn wait(&mut self, failure: AttemptError) -> Result<()> {
        let (error, asked) = match failure {
            AttemptError::Permanent(error) => return Err(error),
            AttemptError::Transient(error, asked) => (error, asked),
        };
        if let Some(seconds) = asked.filter(|it| *it > LONGEST_WAIT).map(|it| it.as_secs()) {
            return Err(invalid(format_args!("{error}; it asks for a wait of {seconds} s")));
        }
        self.failures += 1;
        if self.failures == MAX_ATTEMPTS {
            return Err(invalid(format_args!("{error}; gave up after {MAX_ATTEMPTS} attempts")));
        }
        let pause = backoff::pause(self.failures, asked);
        (self.announce)(&error, pause);
        thread::sleep(pause);
        Ok(())
    }
}

/// One more than Docker makes. The pauses between them add up to about five seconds.
const MAX_ATTEMPTS: u32 = 6;
/// Somebody is waiting for the sandbox, and a spent quota can take hours to return.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
