//! What a sandbox's shim and the daemon have for each other: secrets, late records, and callers.
//!
//! Shims outlive upgrades, so none of this may change.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use outgate_common::socket;
use serde::{Deserialize, Serialize};

use crate::actor::Claim;
use crate::broker;
use crate::record::Entry;
use crate::roles::Access;
use crate::secret::Secret;

/// In the runtime folder, with a folder for each sandbox of `run` and `create`.
pub const FOLDER: &str = "lasting";
/// In a sandbox's folder.
pub const SOCKET: &str = "socket";
/// The byte that asks for [`Secrets`], which the shim sends as JSON before it closes.
pub const SECRETS_VERB: u8 = b'S';

/// The byte before an [`Introduction`]. Another verb follows that.
pub const INTRODUCTION_VERB: u8 = b'I';
/// An empty file in the folder of a sandbox whose shim knows that verb.
pub const TAKES_INTRODUCTIONS: &str = "takes-introductions";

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

/// Who is calling a shim. Only root can connect, so only root can say this.
#[derive(Serialize, Deserialize)]
pub struct Introduction {
    /// Whom the records name.
    pub claim: Claim,
    /// Present if the daemon passes the connection on to someone who is not root.
    pub permit: Option<Permit>,
}

/// What the daemon lets a caller ask of a shim.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Permit {
    /// The caller.
    pub uid: u32,
    /// How far they may go.
    pub access: Access,
}

/// Connects to the shim in `folder`, and says who is calling. It blocks.
pub fn connect(folder: &Path, introduction: &Introduction) -> io::Result<UnixStream> {
    let mut stream = socket::connect(folder, SOCKET)?;
    if folder.join(TAKES_INTRODUCTIONS).exists() {
        stream.write_all(&[INTRODUCTION_VERB])?;
        broker::write(&stream, introduction)?;
    } else if introduction.permit.is_some() {
        return Err(io::Error::other("an earlier Outgate made it, so it needs sudo"));
    }
    Ok(stream)
}
