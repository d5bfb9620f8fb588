//! How a shim finds, starts and keeps an on-demand gateway.
//!
//! Such a gateway has a folder of its own, which it keeps locked. Each shim that uses it holds a
//! *lease*: a [channel](crate::channel) to the gateway, which sends one [`Lease`] and then waits for
//! the shim's end of it to close. When the last lease has closed, the gateway exits.
//!
//! The first lease is the gateway's standard input, and begins with a [`Start`]. Later ones are
//! connections to [`LEASE_SOCKET`]. The folder is also its second argument, for people to see.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The first argument that makes the binary an on-demand gateway.
pub const ROLE: &str = "__gateway";
/// In the runtime folder, with a folder for each gateway.
pub const FOLDER: &str = "gateways";
/// In a gateway's folder, beside its [control socket](crate::control::SOCKET).
pub const LEASE_SOCKET: &str = "lease.sock";
/// Ample for a config.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// What a new gateway is told.
#[derive(Serialize, Deserialize)]
pub struct Start<C> {
    /// Its folder.
    pub folder: PathBuf,
    /// Its options.
    pub config: C,
}

/// A gateway's answer to a shim.
#[derive(Serialize, Deserialize)]
pub enum Lease {
    /// The gateway is ready, and stays for as long as the lease does.
    Granted,
    /// Another gateway has the folder, and is either starting or leaving.
    Busy,
    /// The gateway takes no more sandboxes, so the shim tries the next folder.
    Full,
    /// The gateway could not start, for this reason.
    Failed(String),
}
