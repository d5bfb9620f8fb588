//! What the recorder is told and what it answers.
//!
//! The supervisor speaks [`ToRecorder`] over a [channel](crate::channel). The entries come
//! through a [spool](crate::spool) for each writer.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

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
    /// With two descriptors: a spool, and the other end of its writer's socket. Answered by
    /// [`FromRecorder::Drained`], if the socket ends and the journal takes every entry.
    Spool {
        /// Names it in the answer.
        id: u64,
        /// What becomes of the slots that its writer leaves open.
        open_slots: OpenSlots,
    },
    /// With one descriptor, a socket or a pipe, which gets a copy of each matching line from now on.
    /// Answered by [`FromRecorder::Following`]. A follower that lags too far is closed.
    Follower {
        /// Only this sandbox's records; the descriptor is closed after its `detach` record.
        sandbox_id: Option<String>,
        /// Only these records.
        topics: Topics,
    },
    /// Stops reading the spools, for another recorder to go on. Answered by [`FromRecorder::Released`].
    Release,
    /// Asks for a [`FromRecorder::Status`].
    Status,
}

/// What the recorder does with the slots of a spool whose writer has gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OpenSlots {
    /// It closes them.
    Close,
    /// It closes them as of this time, at which the writer died.
    CloseAt(Timestamp),
    /// It leaves them to the next supervisor, which can read their last counts from the kernel.
    Keep,
}

/// To the supervisor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FromRecorder {
    /// The first file is open.
    Ready,
    /// The follower is registered.
    Following,
    /// The spool with this id has nothing more for the journal.
    Drained(u64),
    /// It no longer touches any spool.
    Released,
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

/// The records that a follower wants. With neither, it gets all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topics {
    /// `deny` and `would-deny` verdicts, and `gap` and `sandbox` records.
    pub denials: bool,
    /// `approval` records.
    pub approvals: bool,
}
