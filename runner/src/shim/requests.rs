//! What a client may ask of a shim, beyond a plain command, a copy and a removal.
//!
//! A client sends one [`Request`] over a [channel](outgate_api::channel). A shim outlives upgrades,
//! so these messages may only grow. One that does not know a request hangs up.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use outgate_api::narrowing::NewNarrowing;
use outgate_api::roles::Access;
use outgate_guest::protocol::Size;
use serde::{Deserialize, Serialize};

use crate::exit::Exit;
use crate::spec::Publish;

/// What a client wants. Any may be answered with [`Reply::Refused`].
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// With a socket, on which the shim goes on as for a plain command.
    Exec(ExecOptions),
    /// Answered with [`Reply::Status`].
    Status,
    /// Its processes are to stand still.
    Pause,
    /// They are to go on.
    Resume,
    /// The sandbox is to end this long from now.
    Extend(Duration),
    /// With the tag.
    Snapshot(String),
    /// With a listening socket, which leads to this port until the client hangs up.
    Forward(u16),
    /// Answered with [`Reply::Jobs`].
    Jobs,
    /// Asks for a job's output, and for its end.
    Follow(u64),
    /// Sends a job this signal, or else kills it and all that it has started.
    Kill(u64, Option<u8>),
    /// Like `Extend`, but with a second time it is then paused, and ends that much later.
    Expire(Duration, Option<Duration>),
    /// Like `Pause`, but it then ends this long from now. When it resumes, its time limit starts again.
    PauseFor(Duration),
    /// Answered with [`Reply::Note`]. The shim hangs up when the sandbox ends.
    Note,
    /// Keeps this as the note.
    SetNote(String),
    /// Answered with [`Reply::Usage`].
    Usage,
    /// Replaces what its user has chosen of its network.
    Narrow(NewNarrowing),
    /// Starts a job, and goes on as [`Steering::Attach`] does.
    Start(ProcessSpec),
    /// Does something to such a job, or is answered with [`Reply::NoProcess`].
    Steer(Selector, Steering),
    /// Answered with [`Reply::Processes`].
    Processes,
    /// Answered with [`Reply::Done`] and a socket for stdin and stdout, and last [`Reply::Finished`].
    Tool(Tool),
    /// With one end of a TCP connection, which is to lead to this port through the gateway.
    Dial(u16),
}

/// A job that clients can attach to.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ProcessSpec {
    /// The program and its arguments.
    pub command: Vec<String>,
    /// Variables that add to or replace the sandbox's.
    pub env: BTreeMap<String, String>,
    /// Where it starts. A relative path starts at its user's home, as it does if a user is named.
    pub workdir: Option<String>,
    /// `USER[:GROUP]`, in place of the sandbox's.
    pub user: Option<String>,
    /// The size of its terminal, if it has one.
    pub terminal: Option<Size>,
    /// Its stdin stays open for [`Steering::Write`].
    pub stdin: bool,
    /// A name to find it by.
    pub tag: Option<String>,
    /// How long it may run.
    pub timeout: Option<Duration>,
}

/// Which such job is meant.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Selector {
    /// By its pid in the sandbox.
    Pid(u32),
    /// By its tag.
    Tag(String),
}

/// What to do to it.
#[derive(Serialize, Deserialize)]
pub enum Steering {
    /// Answered with [`Reply::Started`], the [`Reply::Data`] that no client has had yet, and last
    /// [`Reply::Ended`]. The job waits for a client that is slow.
    Attach,
    /// Writes these bytes, in Base64, to its stdin or its terminal.
    Write(String),
    /// It reads the end of its input.
    CloseStdin,
    /// Gives its terminal this size.
    Resize(Size),
    /// As [`Request::Kill`].
    Signal(Option<u8>),
}

/// A tool of the init.
#[derive(Serialize, Deserialize)]
pub enum Tool {
    /// An operation on a file, which speaks in [records](outgate_guest::records).
    Files {
        /// `stat`, `read`, `write`, `list`, `mkdir`, `move`, `remove` or `watch`.
        verb: String,
        /// Who owns what it makes, if not the sandbox's user.
        user: Option<String>,
        /// The file.
        path: String,
        /// The depth of a `list`, where to `move`, or `recursive` for a `watch`.
        argument: String,
    },
    /// Talks to the job with this tag, on the abstract Unix socket of that name. What the job is denied
    /// meanwhile is told as the tool's. If the client leaves in the middle of an answer, the job gets SIGINT.
    Call(String),
}

impl Request {
    /// What a caller who is not root needs for it, or `None` if it is root's alone.
    pub(crate) fn access(&self) -> Option<Access> {
        match self {
            Self::Status | Self::Usage => Some(Access::Look),
            Self::Pause | Self::PauseFor(_) | Self::Resume | Self::Extend(_) | Self::Expire(..) => {
                Some(Access::Manage)
            }
            Self::Exec(_)
            | Self::Forward(_)
            | Self::Jobs
            | Self::Follow(_)
            | Self::Kill(..)
            | Self::Note
            | Self::SetNote(_)
            | Self::Narrow(_)
            | Self::Start(_)
            | Self::Steer(..)
            | Self::Processes
            | Self::Tool(_)
            | Self::Dial(_) => Some(Access::Use),
            Self::Snapshot(_) => None,
        }
    }
}

/// How a command differs from a plain one.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ExecOptions {
    /// `USER[:GROUP]`, in place of the sandbox's.
    pub(crate) user: Option<String>,
    /// The command goes on without its client, as a job.
    pub(crate) detach: bool,
    /// How long a job may run. A client that stays times its command itself.
    pub(crate) timeout: Option<Duration>,
}

/// What a shim answers.
#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// It is done.
    Done,
    /// It is not, for this reason.
    Refused(String),
    /// See [`Status`].
    Status(Status),
    /// The running jobs, and the latest that have ended.
    Jobs(Vec<Job>),
    /// Bytes of a job's stdout or stderr, by the number of the stream.
    Output(u8, Vec<u8>),
    /// Some of a job's output was dropped before it could be sent.
    Skipped,
    /// How a job ended.
    Ended(Exit),
    /// What the sandbox's maker keeps with it.
    Note(String),
    /// See [`Usage`].
    Usage(Usage),
    /// The client is attached to a job.
    Started {
        /// Its pid in the sandbox.
        pid: u32,
        /// Whether it has a terminal.
        terminal: bool,
    },
    /// Like `Output`, in Base64.
    Data(u8, String),
    /// The running jobs of [`Request::Start`], each with its pid. Long arguments and variables are cut.
    Processes(Vec<(u32, ProcessSpec)>),
    /// There is no such job.
    NoProcess,
    /// How a tool ended, and its stderr.
    Finished(Exit, String),
}

impl Reply {
    pub(crate) fn refusal(error: &crate::Error) -> Self {
        Self::Refused(outgate_common::text::error_chain(error))
    }
}

/// What a sandbox uses of its host.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Usage {
    /// Processor time since it started.
    pub cpu: Duration,
    /// Bytes of memory, without `cache`.
    pub memory: u64,
    /// Bytes of files that are in memory.
    pub cache: u64,
    /// Bytes on its disk.
    pub disk: u64,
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
    /// It was `outgate pause` that stopped them.
    #[serde(default)]
    pub paused_by_command: bool,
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

/// Of a request from the one person who may use a sandbox: what the kernel takes as a command line.
pub const MAX_REQUEST_BYTES: usize = 2 << 20;
/// Above a list of jobs with the longest commands that it keeps.
pub(crate) const MAX_MESSAGE_BYTES: usize = 16 << 20;
