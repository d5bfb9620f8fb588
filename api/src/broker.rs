//! The daemon's broker, which connects people who are not root to what only root can reach.
//!
//! A client sends one [`Request`]. If its roles allow it, the daemon connects to a shim or starts a
//! process, tells that who is calling, and passes the connection to the client. What the daemon wrote
//! comes first on that connection, so it is the only part that is believed.

use std::io::{self, ErrorKind, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use outgate_common::socket;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::actor::Claim;
use crate::channel;
use crate::roles::{Access, Credentials, UserLimits};

/// In the runtime folder.
pub const SOCKET: &str = "broker.sock";
/// The first argument of a launcher: a process of root's that serves one task of one person.
pub const LAUNCHER: &str = "__launcher";
/// Names the socket on which a launcher finds the daemon, unless that is its standard input.
pub const LAUNCHER_SOCKET: &str = "OUTGATE_LAUNCHER_SOCKET";
/// Of a request, and of its answer.
pub const MAX_MESSAGE_BYTES: usize = 16 << 10;
/// Of what the daemon tells a process. A caller can have 65,536 groups.
pub const MAX_INTRODUCTION_BYTES: usize = 1 << 20;

/// What a client wants to be connected to.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// A new launcher.
    Launcher {
        /// The text of `--reason`.
        reason: Option<String>,
    },
    /// A sandbox's shim.
    Shim {
        /// The sandbox.
        name: String,
        /// What the client will ask of it.
        access: Access,
        /// The text of `--reason`.
        reason: Option<String>,
    },
    /// A new reader of the journal.
    Journal {
        /// Where the client expects the journal.
        folder: PathBuf,
        /// What to read.
        reading: Reading,
    },
}

/// What a reader of the journal does.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Reading {
    /// It sends the records from this time on.
    Records(Option<Timestamp>),
    /// It checks the hash chains.
    Verification,
}

/// Why the daemon did not connect a client.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    /// There is no such sandbox, or it is somebody else's.
    #[error("there is no such sandbox")]
    NoSandbox,
    /// Any other cause.
    #[error("{0}")]
    Other(String),
}

/// What the daemon tells a launcher, which answers with a `Result<(), String>`.
#[derive(Serialize, Deserialize)]
pub struct Admission {
    /// Whose rights count.
    pub credentials: Credentials,
    /// Whom the records name.
    pub claim: Claim,
    /// What they may hold.
    pub limits: UserLimits,
    /// The daemon's.
    pub state_dir: PathBuf,
    /// The daemon's.
    pub runtime_dir: PathBuf,
    /// The daemon's.
    pub policy_dir: PathBuf,
    /// The daemon's.
    pub preset_dir: PathBuf,
}

/// What the daemon tells a reader of the journal.
#[derive(Serialize, Deserialize)]
pub struct ReadingPermit {
    /// What it is to do.
    pub reading: Reading,
    /// It shows every record.
    pub all: bool,
    /// It shows those of this person's sandboxes.
    pub owner: Option<u32>,
    /// It shows the `approval` records.
    pub approvals: bool,
}

/// Why a client got no connection.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// No daemon runs, or its socket is closed to us.
    #[error("no daemon gives this user a role")]
    Unavailable,
    /// The daemon said no.
    #[error(transparent)]
    Refused(Refusal),
    /// The conversation broke down.
    #[error("cannot talk to the daemon")]
    Broken(#[source] io::Error),
}

impl Request {
    /// Asks the daemon of `runtime_dir`. It blocks.
    pub fn send(&self, runtime_dir: &Path) -> Result<UnixStream, Error> {
        let mut tries = 1;
        loop {
            let daemon = match socket::connect(runtime_dir, SOCKET) {
                Err(it) if socket::is_absent(&it) || it.kind() == ErrorKind::PermissionDenied => {
                    return Err(Error::Unavailable);
                }
                daemon => daemon.map_err(Error::Broken)?,
            };
            // A refusal may come before the request has been read.
            let _ = write(&daemon, self);
            match receive_answer(&daemon) {
                Ok(answer) => return answer.map_err(Error::Refused),
                // A daemon that was taken over has left the request to its successor.
                Err(_) if tries < MAX_TRIES => tries += 1,
                Err(error) => return Err(Error::Broken(error)),
            }
        }
    }
}

/// Writes a message as a [channel] does. It blocks.
pub fn write(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    to.write_all(&channel::encode(message, 0).map_err(io::Error::other)?)
}

/// Reads a message of up to `limit` bytes, and nothing after it. It blocks.
pub fn read<T: DeserializeOwned>(mut from: impl Read, limit: usize) -> io::Result<T> {
    let mut header = [0; channel::HEADER_BYTES];
    from.read_exact(&mut header)?;
    let [length @ .., _descriptors] = header;
    let bytes = u32::from_le_bytes(length) as usize;
    if bytes > limit {
        return Err(io::Error::other(channel::Error::TooLong { bytes, limit }));
    }
    let mut body = vec![0; bytes];
    from.read_exact(&mut body)?;
    Ok(serde_json::from_slice(&body)?)
}

fn receive_answer(daemon: &UnixStream) -> io::Result<Result<UnixStream, Refusal>> {
    let (mut first, mut space) = ([0], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let received = rustix::io::retry_on_intr(|| {
        recvmsg(daemon, &mut [IoSliceMut::new(&mut first)], &mut ancillary, RecvFlags::CMSG_CLOEXEC)
    })?;
    let passed: Option<OwnedFd> = ancillary.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut rights) => rights.next(),
        _ => None,
    });
    match read(first[..received.bytes].chain(daemon), MAX_MESSAGE_BYTES)? {
        Ok(()) => {
            let stream = UnixStream::from(passed.ok_or(io::Error::other("it sent no socket"))?);
            stream.set_nonblocking(false).map(|()| Ok(stream))
        }
        Err(refusal) => Ok(Err(refusal)),
    }
}

const MAX_TRIES: usize = 3;
