//! Why an image cannot be used. Whatever a registry or an image wrote is made printable on the way in.

use std::fmt::Display;

use outgate_common::text::escaped;

/// A failure to fetch, check or store an image.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The image, its name or its registry is at fault.
    #[error("{0}")]
    Invalid(String),
    /// The system or the network refused a step.
    #[error("cannot {step}: {cause}")]
    Step {
        /// The step and its object.
        step: String,
        /// The answer.
        cause: String,
    },
    /// We are not root.
    #[error(
        "the image cache needs root; run it with sudo, or have a daemon give you the role `user`"
    )]
    Unprivileged,
}

pub(super) type Result<T> = std::result::Result<T, Error>;

pub(super) fn invalid(complaint: impl Display) -> Error {
    Error::Invalid(printable(complaint))
}

/// Names the step that an error belongs to.
pub(super) trait During<T> {
    /// `step` completes the sentence "cannot …".
    fn during(self, step: impl Display) -> Result<T>;
}

impl<T, E: Display> During<T> for std::result::Result<T, E> {
    fn during(self, step: impl Display) -> Result<T> {
        self.map_err(|cause| Error::Step { step: printable(step), cause: printable(cause) })
    }
}

fn printable(text: impl Display) -> String {
    escaped(&String::from_iter(text.to_string().chars().take(MAX_MESSAGE)))
}

/// A few lines of a terminal.
const MAX_MESSAGE: usize = 1000;
