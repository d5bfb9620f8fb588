//! How a command ended.

use std::io;
use std::path::Path;

use outgate_guest::protocol::Report;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::error::During;

/// The exit status when Outgate fails, as `timeout` and `docker run` have it.
pub const OWN_FAILURE: u8 = 125;

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    /// It exited with this status. 126 and 127 also mean that it could not be started, and its
    /// stderr has then been told why.
    Code(u8),
    /// This signal ended it.
    Signal(u8),
    /// It ran past [`SandboxSpec::timeout`](crate::SandboxSpec::timeout).
    TimedOut,
    /// The kernel killed it at [`SandboxSpec::memory`](crate::SandboxSpec::memory).
    OutOfMemory,
    /// It was killed with its sandbox, at [`SandboxSpec::ttl`](crate::SandboxSpec::ttl).
    TtlExpired,
    /// It was killed because its sandbox was removed, or had been idle.
    Removed,
}

impl Exit {
    /// What a shell reports for a command that SIGKILL ended.
    pub(crate) const KILLED: u8 = 128 + 9;

    /// What the init's report on a command in `workdir` means.
    pub(crate) fn of(report: Report, workdir: &Path) -> Result<Self, Error> {
        let failure = |errno: u8| Err(io::Error::from_raw_os_error(errno.into()));
        match report {
            Report::Exited(code) => Ok(Self::Code(code)),
            Report::Killed(signal) => Ok(Self::Signal(signal)),
            Report::Starved => Ok(Self::OutOfMemory),
            Report::Expired => Ok(Self::TimedOut),
            Report::Outlived => Ok(Self::TtlExpired),
            Report::Removed => Ok(Self::Removed),
            Report::NoUser => Err(Error::Invalid(
                "--user: the sandbox has no such user or group; a name must be in its /etc/passwd or \
                 /etc/group, and a container's ids end at 65534"
                    .into(),
            )),
            Report::NoWorkdir(errno) => {
                failure(errno).during(format_args!("enter {} in the sandbox", workdir.display()))
            }
            Report::NoStdio(errno) => failure(errno).during("make the command's pipes or terminal"),
        }
    }

    /// The status that a shell and `timeout` would give.
    pub fn status(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => signal.saturating_add(128),
            Self::TimedOut => 124,
            Self::OutOfMemory | Self::TtlExpired | Self::Removed => Self::KILLED,
        }
    }

    /// The limit that ended the command, as its flag is spelled.
    pub fn limit(self) -> Option<&'static str> {
        match self {
            Self::Code(_) | Self::Signal(_) | Self::Removed => None,
            Self::TimedOut => Some("timeout"),
            Self::OutOfMemory => Some("memory"),
            Self::TtlExpired => Some("ttl"),
        }
    }
}
