//! What a sandbox's shim and a daemon that restarts have for each other: secrets, and late records.
//!
//! Shims outlive upgrades, so none of this may change.

use serde::{Deserialize, Serialize};

use crate::record::Entry;
use crate::secret::Secret;

/// In the runtime folder, with a folder for each sandbox of `run` and `create`.
pub const FOLDER: &str = "lasting";
/// In a sandbox's folder.
pub const SOCKET: &str = "socket";
/// The byte that asks for [`Secrets`], which the shim sends as JSON before it closes.
pub const SECRETS_VERB: u8 = b'S';

/// In the state folder, or in the runtime folder if that disk is full. It has a file for each
/// [`LateRecord`], and their names sort by time.
pub const LATE_RECORDS: &str = "late-records";

/// A record that a shim made while no daemon ran. The next gateway puts it in the journal.
#[derive(Serialize, Deserialize)]
pub struct LateRecord {
    /// The format's version.
    pub version: u32,
    /// With the time in `occurred`.
    pub entry: Entry,
}

impl LateRecord {
    /// The latest version.
    pub const VERSION: u32 = 1;
}

/// The secrets that a sandbox was given by value, which only its shim and its gateway remember.
#[derive(Serialize, Deserialize)]
pub struct Secrets {
    /// The id of the sandbox that they are for.
    pub sandbox_id: String,
    /// Each with its host and its value.
    pub secrets: Vec<Secret>,
}
