//! Content addresses.

use std::fmt;
use std::io::{self, Read};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use super::error::{Error, Result, invalid};

/// `sha256:` and 64 lowercase hex digits, so it is safe in a path and in a URL.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "String")]
pub(super) struct Digest(String);

impl Digest {
    pub(super) fn of(bytes: &[u8]) -> Self {
        Self::finish(Sha256::new_with_prefix(bytes))
    }

    pub(super) fn from_hex(hex: &str) -> Option<Self> {
        format!("{PREFIX}{hex}").try_into().ok()
    }

    pub(super) fn hex(&self) -> &str {
        self.0.trim_start_matches(PREFIX)
    }

    /// Requires that `what`, which should have this digest, was `found` to have it.
    pub(super) fn check(&self, found: &Self, what: impl fmt::Display) -> Result<()> {
        if self == found {
            return Ok(());
        }
        Err(invalid(format_args!(
            "{what} is damaged or was altered: its digest is {found}, not {self}"
        )))
    }

    fn finish(hash: Sha256) -> Self {
        Self(format!("{PREFIX}{}", hex::encode(hash.finalize())))
    }
}

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let is_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
        match text.strip_prefix(PREFIX) {
            Some(hex) if hex.len() == 64 && hex.bytes().all(is_digit) => Ok(Self(text)),
            _ => Err(invalid(format_args!("{text:?} is not `{PREFIX}` and 64 hex digits"))),
        }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A reader that hashes what passes.
pub(super) struct Hashing<R> {
    inner: R,
    hash: Sha256,
}

impl<R> Hashing<R> {
    pub(super) fn new(inner: R) -> Self {
        Self { inner, hash: Sha256::new() }
    }

    pub(super) fn finish(self) -> Digest {
        Digest::finish(self.hash)
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.hash.update(&buffer[..count]);
        Ok(count)
    }
}

const PREFIX: &str = "sha256:";
