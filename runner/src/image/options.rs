//! The options of a pull.

use std::path::PathBuf;
use std::time::Duration;

use outgate_api::chain::UpstreamProxy;

use super::error::Error;

/// How to fetch an image.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pull {
    /// Ask the registry even if the reference is cached.
    pub refresh: bool,
    /// Speak HTTP to the registry, not HTTPS.
    pub plain_http: bool,
    /// PEM files with authorities to trust besides the system's.
    pub authorities: Vec<PathBuf>,
    /// The most bytes in all layers together, both before and after they are decompressed.
    pub max_size: u64,
    /// The proxy to go through, in place of one that the environment names.
    pub proxy: Option<UpstreamProxy>,
    /// Told why an attempt failed, and how long it is until the next.
    pub on_retry: fn(&Error, Duration),
}

impl Default for Pull {
    fn default() -> Self {
        Self {
            refresh: false,
            plain_http: false,
            authorities: Vec::new(),
            max_size: MAX_SIZE,
            proxy: None,
            on_retry: |_, _| {},
        }
    }
}

/// Room for the large images of machine learning, and less than most disks.
const MAX_SIZE: u64 = 32 << 30;
