//! What an exporter is told, what it reports, and where it keeps its place.

use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::tls::Fingerprint;

/// The folder, inside the journal's, that has a folder for each exporter.
pub const FOLDER: &str = ".export";

/// While `NAME` with this ending is in [`FOLDER`], recorders keep what that exporter lacks.
pub const LEASE_ENDING: &str = ".hold";

/// One exporter. Secrets are named by their files and never travel.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spec {
    /// Names its folder, and labels its metrics.
    pub name: String,
    /// The destination's URL, or `-`.
    pub to: String,
    /// The format, unless it is the destination's own.
    pub format: Option<String>,
    /// Holds the receiver's token.
    pub token_file: Option<PathBuf>,
    /// Holds the authorities to trust.
    pub ca: Option<PathBuf>,
    /// The receiver's certificate must be one of these, if there are any.
    pub fingerprints: Vec<Fingerprint>,
    /// Holds our certificate.
    pub cert: Option<PathBuf>,
    /// Holds its key.
    pub key: Option<PathBuf>,
    /// Waits for Splunk's indexer acknowledgement.
    pub ack: bool,
    /// Sends bodies uncompressed.
    pub no_gzip: bool,
}

/// What an exporter has done since it started. The daemon's send it as lines of JSON.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// Records that the receiver took.
    pub delivered: u64,
    /// Dead letters: lines that could not be delivered.
    pub refused: u64,
    /// Records that were not in the journal when their turn came.
    pub missing: u64,
    /// Attempts that failed, whole or in part.
    pub failures: u64,
    /// How much of the journal is undelivered.
    pub lag_bytes: u64,
    /// The time of the next record to be delivered.
    pub oldest: Option<Timestamp>,
}
