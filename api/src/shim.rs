//! Where a sandbox's shim listens, and the one thing that a daemon asks of it.
//!
//! Shims outlive upgrades, so none of this may change.

use serde::{Deserialize, Serialize};

use crate::secret::Secret;

/// In the runtime folder, with a folder for each sandbox of `run` and `create`.
pub const FOLDER: &str = "lasting";
/// In a sandbox's folder.
pub const SOCKET: &str = "socket";
/// The byte that asks for [`Secrets`], which the shim sends as JSON before it closes.
pub const SECRETS_VERB: u8 = b'S';

/// The secrets that a sandbox was given by value, which only its shim and its gateway remember.
#[derive(Serialize, Deserialize)]
pub struct Secrets {
    /// The id of the sandbox that they are for.
    pub sandbox_id: String,
    /// Each with its host and its value.
    pub secrets: Vec<Secret>,
}
