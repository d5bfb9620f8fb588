//! What a client may ask of a shim, beyond a plain command, a copy and a removal.
//!
//! A client sends one [`Request`] over a [channel](outgate_api::channel). A shim outlives upgrades,
//! so these messages may only grow. One that does not know a request hangs up.

use std::time::Duration;

use jiff::Timestamp;
use outgate_api::roles::Access;
use serde::{Deserialize, Serialize};

use crate::exit::Exit;
use crate::spec::Publish;

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// With a socket, on which the shim goes on as for a plain command.
    Exec(ExecOptions),
    Status,
    Pause,
    Resume,
    /// The sandbox is to end this long from now.
    Extend(Duration),
    /// With the tag.
    Snapshot(String),
    /// With a listening socket, which leads to this port until the client hangs up.
    Forward(u16),
    Jobs,
    /// Asks for a job's output, and for its end.
    Follow(u64),
    /// Sends a job this signal, or else kills it and all that it has started.
    Kill(u64, Option<u8>),
}

impl Request {
    /// What a caller who is not root needs for it, or `None` if it is root's alone.
    pub(crate) fn access(&self) -> Option<Access> {
        match self {
            Self::Status => Some(Access::Look),
            Self::Pause | Self::Resume | Self::Extend(_) => Some(Access::Manage),
            Self::Exec(_) | Self::Forward(_) | Self::Jobs | Self::Follow(_) | Self::Kill(..) => {
                Some(Access::Use)
            }
            Self::Snapshot(_) => None,
        }
    }
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ExecOptions {
    /// `USER[:GROUP]`, in place of the sandbox's.
    pub(crate) user: Option<String>,
    /// The command goes on without its client, as a job.
    pub(crate) detach: bool,
    /// How long a job may run. A client that stays times its command itself.
    pub(crate) timeout: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Reply {
    Done,
    Refused(String),
    Status(Status),
    Jobs(Vec<Job>),
    /// Bytes of a job's stdout or stderr, by the number of the stream.
    Output(u8, Vec<u8>),
    /// Some of a job's output was dropped before it could be sent.
    Skipped,
    Ended(Exit),
}

/// What a shim knows of its sandbox.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// As `--runtime` spells it.
    pub runtime: String,
    /// What `--image` named.
    pub image: Option<String>,
    /// When its time limit ends it.
    pub expires: Option<Timestamp>,
    /// Its processes stand still.
    pub paused: bool,
    /// The ports of `--publish`.
    pub published: Vec<Publish>,
}

/// A command that was started with `--detach`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    /// The `step` of its records.
    pub id: u64,
    /// The program and its arguments.
    pub command: Vec<String>,
    /// When it started.
    pub started: Timestamp,
    /// Present once it has ended.
    pub exit_status: Option<u8>,
}

/// Above a list of jobs with the longest commands that it keeps.
pub(crate) const MAX_MESSAGE_BYTES: usize = 16 << 20;
