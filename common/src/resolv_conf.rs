//! The parts of a `resolv.conf` that Outgate follows.

use std::io;
use std::net::IpAddr;
use std::path::Path;

use crate::file;

/// The host's own.
pub const RESOLV_CONF: &str = "/etc/resolv.conf";

/// What the file says. Lines that are not understood are skipped, as the C library skips them.
#[derive(Default)]
pub struct ResolvConf {
    /// The name servers.
    pub servers: Vec<IpAddr>,
    /// The search domains.
    pub search: Vec<String>,
}

impl ResolvConf {
    /// Reads the file at `path`.
    pub fn read(path: &Path) -> io::Result<Self> {
        let (config, _) = resolv_conf::Config::parse_with_errors(&file::read(path, MAX_BYTES)?);
        Ok(Self {
            search: config.get_last_search_or_domain().cloned().collect(),
            servers: config.nameservers.into_iter().map(IpAddr::from).collect(),
        })
    }
}

/// A container can write to its own.
const MAX_BYTES: usize = 1 << 20;
