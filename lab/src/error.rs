//! The lab's one error: the step that failed, and why.

/// A step of the lab failed.
#[derive(Debug, thiserror::Error)]
#[error("cannot {step}")]
pub struct Error {
    step: String,
    source: Cause,
}

/// The outcome of a step.
pub type Result<T> = std::result::Result<T, Error>;

pub(crate) type Cause = Box<dyn std::error::Error + Send + Sync>;

impl Error {
    pub(crate) fn new(step: impl Into<String>, cause: impl Into<Cause>) -> Self {
        Self { step: step.into(), source: cause.into() }
    }
}

/// Names the step that a failure belongs to.
pub(crate) trait Step<T> {
    /// `step` completes the sentence "cannot …".
    fn step(self, step: impl Into<String>) -> Result<T>;
}

impl<T, E: Into<Cause>> Step<T> for std::result::Result<T, E> {
    fn step(self, step: impl Into<String>) -> Result<T> {
        self.map_err(|cause| Error::new(step, cause))
    }
}
