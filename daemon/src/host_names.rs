//! Follows what the host's `/etc/hosts` and `resolv.conf` say about names, for the worker, which
//! can open no file.

use std::fs::{self, Metadata};
use std::io::{self};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use outgate_api::worker::HostNames;
use outgate_common::resolv_conf::{RESOLV_CONF, ResolvConf};
use outgate_common::{file, text};
use outgate_policy::Hostname;
use tracing::warn;

#[derive(Default)]
pub(crate) struct HostNamesWatch {
    pub(crate) names: Arc<HostNames>,
    /// Of `/etc/hosts` when it was last read. Blocklists make it too large to read each second.
    version: Option<Version>,
}

/// A file's inode, size and time of change.
type Version = (u64, u64, i64, i64);

impl HostNamesWatch {
    pub(crate) fn new() -> Self {
        let mut watch = Self::default();
        watch.refresh();
        watch
    }

    /// Says whether the names have changed.
    pub(crate) fn refresh(&mut self) -> bool {
        let mut names =
            HostNames { hosts: Arc::clone(&self.names.hosts), search: search_domains() };
        let metadata = fs::metadata(HOSTS).ok().filter(Metadata::is_file);
        let version = metadata.map(|it| (it.ino(), it.size(), it.ctime(), it.ctime_nsec()));
        if std::mem::replace(&mut self.version, version) != version {
            match version.map(|_| read_hosts()).transpose() {
                Ok(text) => names.hosts = text.unwrap_or_default().into(),
                Err(error) => warn!(%error, "cannot read {HOSTS}; its names stay as they were"),
            }
        }
        let has_changed = names != *self.names;
        if has_changed {
            self.names = Arc::new(names);
        }
        has_changed
    }
}

fn read_hosts() -> io::Result<String> {
    Ok(text::decode(&file::read(HOSTS.as_ref(), MAX_HOSTS_BYTES)?).into_owned())
}

fn search_domains() -> Vec<Hostname> {
    let search = ResolvConf::read(RESOLV_CONF.as_ref()).unwrap_or_default().search;
    search.iter().filter_map(|domain| domain.parse().ok()).collect()
}

const HOSTS: &str = "/etc/hosts";
/// Some two million names. The largest blocklists have about half as many.
const MAX_HOSTS_BYTES: usize = 64 << 20;
