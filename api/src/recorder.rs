//! What the recorder is told and what it answers.
//!
//! The supervisor speaks [`ToRecorder`] over a [channel](crate::channel). A writer's
//! [`Journal`](crate::journal::Journal) sends one JSON entry a line and reads [`Receipt`]s.

use serde::{Deserialize, Serialize};

/// The longest line that a writer may send, with its newline. It holds the longest HTTP path or
/// DNS answer, escaped.
pub const MAX_ENTRY_BYTES: usize = 256 << 10;

/// The mode of the journal's files: readable by the folder's group, for shippers and `outgate log`.
pub const FILE_MODE: u32 = 0o640;

/// From the supervisor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ToRecorder {
    /// The first message; answered by [`FromRecorder::Ready`].
    Start {
        /// The machine's name in every record.
        node: String,
        /// The size limit of the whole folder.
        max_bytes: u64,
    },
    /// With one descriptor: the other end of a `Journal`'s socket.
    Writer,
    /// With one descriptor, a socket or a pipe, which gets a copy of each matching line from now on.
    /// Answered by [`FromRecorder::Following`]. A follower that lags too far is closed.
    Follower {
        /// Only this sandbox's records; the descriptor is closed after its `detach` record.
        sandbox_id: Option<String>,
        /// Only `deny` and `would-deny` verdicts, and `gap` and `sandbox` records.
        denied_only: bool,
    },
    /// Asks for a [`FromRecorder::Status`].
    Status,
}

/// To the supervisor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FromRecorder {
    /// The first file is open.
    Ready,
    /// The follower is registered.
    Following,
    /// Sent on request, and whenever `writable` changes.
    Status {
        /// Whether the last write succeeded.
        writable: bool,
        /// Why it did not.
        error: Option<String>,
        /// How many records this recorder has written.
        records: u64,
        /// About how much the whole folder takes on disk.
        bytes: u64,
    },
}

/// The recorder's answer to a writer.
///
/// One follows every read, even of half a line, so a writer whose socket is full need only wait for
/// the next. One is also sent whenever `writable` changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    /// How many lines from this socket are in the journal.
    pub lines: u64,
    /// Whether the journal can be written.
    pub writable: bool,
}

impl Receipt {
    /// The length on the wire.
    pub const BYTES: usize = 8;

    /// The form on the wire.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        (self.lines << 1 | u64::from(self.writable)).to_le_bytes()
    }

    /// The inverse of [`Self::to_bytes`].
    pub fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        let word = u64::from_le_bytes(bytes);
        Self { lines: word >> 1, writable: word & 1 == 1 }
    }
}
