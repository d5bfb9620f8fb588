//! Why a destination cannot be used.

use std::io;
use std::path::PathBuf;

use crate::format::UnknownFormat;

/// Settings that cannot work. No message repeats a token, or a URL that might hold one.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A token, a certificate or a key cannot be read.
    #[error("cannot read {}", .0.display())]
    File(PathBuf, #[source] io::Error),
    /// The format is none of ours.
    #[error(transparent)]
    Format(#[from] UnknownFormat),
    /// The URL is not one of a destination.
    #[error("the destination's URL {0}")]
    Url(String),
    /// A setting would have no effect on this destination.
    #[error("{setting} works only with {needs}")]
    Unsuited {
        /// What was given.
        setting: &'static str,
        /// What it takes.
        needs: &'static str,
    },
    /// The token cannot go in a header.
    #[error("the token file {0}")]
    Token(&'static str),
    /// A certificate or key is unusable.
    #[error("cannot use the {what}: {cause}")]
    Tls {
        /// Which one.
        what: &'static str,
        /// What is wrong with it.
        cause: String,
    },
}
