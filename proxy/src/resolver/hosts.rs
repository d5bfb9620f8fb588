//! The host's `/etc/hosts`.
//!
//! An invalid line or name is skipped, as the C library does.

use std::collections::HashMap;
use std::net::IpAddr;

use outgate_policy::Hostname;

use super::cache::MAX_RECORDS;

#[derive(Default)]
pub(super) struct HostsFile(HashMap<Hostname, Vec<IpAddr>>);

impl HostsFile {
    pub(super) fn parse(text: &str) -> Self {
        let mut hosts = HashMap::<_, Vec<_>>::new();
        for line in text.lines() {
            let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
            let Some(Ok(address)) = words.next().map(str::parse::<IpAddr>) else { continue };
            let address = address.to_canonical();
            for name in words.filter_map(|word| word.parse::<Hostname>().ok()) {
                let addresses = hosts.entry(name).or_insert_with(|| Vec::with_capacity(1));
                if addresses.len() < MAX_RECORDS && !addresses.contains(&address) {
                    addresses.push(address);
                }
            }
        }
        Self(hosts)
    }

    /// Returns the addresses of both families, if the file has the name.
    pub(super) fn addresses(&self, name: &Hostname) -> Option<&[IpAddr]> {
        self.0.get(name).map(Vec::as_slice)
    }
}
