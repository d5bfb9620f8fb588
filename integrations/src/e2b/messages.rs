//! What the broker and the server say to each other.
//!
//! The broker opens with a [`Setup`] and the listener. For each [`Task`] the server then sends it one
//! end of a new socket, on which it gets one [`Answer`].

use std::collections::BTreeMap;
use std::str::FromStr;

use jiff::Timestamp;
use outgate_api::narrowing::NewNarrowing;
use outgate_policy::Hostname;
use serde::{Deserialize, Serialize};

use super::keys::Key;
use super::problem::Problem;
use super::snapshot_name::SnapshotName;

#[derive(Serialize, Deserialize)]
pub(super) struct Setup {
    pub(super) domain: Option<Domain>,
    pub(super) port: u16,
    pub(super) templates: Vec<String>,
    pub(super) limits: Limits,
    pub(super) credentials: Credentials,
}

/// The name below which sandboxes are reached, with the port that clients dial if that is not ours.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Domain {
    pub(super) name: Hostname,
    pub(super) port: Option<u16>,
}

/// What one sandbox has.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resources {
    /// In bytes.
    pub memory: u64,
    /// In cores.
    pub cpus: u32,
    /// In bytes.
    pub disk: u64,
}

/// What callers may have.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Limits {
    /// A sandbox has this unless its caller asks.
    pub usual: Resources,
    /// A caller may ask for this.
    pub most: Resources,
    /// The sandboxes of one key.
    pub key_sandboxes: u64,
    /// Their memory, added up.
    pub key_memory: u64,
    /// Their disks and the key's snapshots, added up.
    pub key_disk: u64,
}

/// What the operator's files now hold.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Credentials {
    pub(super) keys: Vec<Key>,
    pub(super) tls: Option<Pems>,
}

/// The PEM of the certificates, and that of their key.
pub(super) type Pems = (Vec<u8>, Vec<u8>);

#[derive(Serialize, Deserialize)]
pub(super) enum Task {
    Credentials,
    /// The sandboxes that some server has made.
    Ids,
    /// Answered with both ends of a TCP connection.
    SocketPair,
    /// Done for the holder of a key, whom the records name.
    For(Key, KeyTask),
}

#[derive(Serialize, Deserialize)]
pub(super) enum KeyTask {
    Create(Box<SandboxOrder>),
    /// Answered with a connection to the sandbox's shim.
    Connect(String),
    Remove(String),
    /// Replaces any snapshot of that name.
    Snapshot(String, SnapshotName),
    Snapshots,
    RemoveSnapshot(SnapshotName),
}

/// All that the server chooses of a sandbox. It has no word on the policy but to narrow it, and can name
/// no file of the host.
#[derive(Serialize, Deserialize)]
pub(super) struct SandboxOrder {
    pub(super) id: String,
    /// One of the operator's, or else a snapshot of the key's.
    pub(super) template: String,
    pub(super) resources: Resources,
    pub(super) seconds: u64,
    pub(super) env: BTreeMap<String, String>,
    pub(super) network: NewNarrowing,
    pub(super) note: String,
}

pub(super) type Answer = Result<Done, Problem>;

#[derive(Serialize, Deserialize)]
pub(super) enum Done {
    Nothing,
    Credentials(Credentials),
    Ids(Vec<String>),
    /// The newest first.
    Snapshots(Vec<Saved>),
}

/// One of a key's snapshots.
#[derive(Serialize, Deserialize)]
pub(super) struct Saved {
    pub(super) name: SnapshotName,
    pub(super) sandbox: String,
    pub(super) created: Timestamp,
    pub(super) size: u64,
}

impl FromStr for Domain {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, port) =
            text.split_once(':').map_or((text, None), |(name, port)| (name, Some(port)));
        let parse = || {
            Some(Self { name: name.parse().ok()?, port: port.map(str::parse).transpose().ok()? })
        };
        parse().ok_or("expected NAME or NAME:PORT, such as sandboxes.example.com".into())
    }
}

/// Whether a sandbox's name is that of one of ours. It is part of a DNS label.
pub(super) fn is_id(name: &str) -> bool {
    let digits = name.strip_prefix(ID_PREFIX).filter(|digits| digits.len() == 2 * ID_BYTES);
    digits.is_some_and(|it| it.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')))
}

pub(super) fn new_id() -> String {
    format!("{ID_PREFIX}{}", outgate_common::random::id::<ID_BYTES>())
}

const ID_PREFIX: &str = "e2b";
/// Whoever knows an id can open its public ports.
const ID_BYTES: usize = 10;
/// Above an order with the largest request in it twice, and the list of a key's snapshots.
pub(super) const MAX_MESSAGE_BYTES: usize = 8 << 20;
