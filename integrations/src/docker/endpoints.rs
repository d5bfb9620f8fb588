//! The addresses of endpoints. Docker gives them in one request and we need them in the next, which
//! another daemon may serve. Each has a file in the runtime folder, with an address on each line.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use outgate_common::file;

use super::container::Id;

pub(super) struct Endpoints(PathBuf);

impl Endpoints {
    pub(super) fn new(runtime_dir: &Path) -> Self {
        Self(runtime_dir.join("docker-endpoints"))
    }

    pub(super) fn save(&self, id: &Id, addresses: impl Iterator<Item = IpAddr>) -> Result<()> {
        let text: String = addresses.map(|address| format!("{address}\n")).collect();
        let write = |()| file::replace(&self.0.join(id.as_str()), text.as_bytes(), 0o600);
        fs::create_dir_all(&self.0).and_then(write).map(drop).context("cannot save the endpoint")
    }

    pub(super) fn addresses(&self, id: &Id) -> Result<Vec<IpAddr>> {
        let text = file::if_present(fs::read_to_string(self.0.join(id.as_str())));
        let text = text.context("cannot read the endpoint")?.unwrap_or_default();
        Ok(text.lines().map(str::parse).collect::<Result<_, _>>()?)
    }

    pub(super) fn remove(&self, id: &Id) {
        let _ = fs::remove_file(self.0.join(id.as_str()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_daemon_finds_the_addresses() {
        let (folder, id) = (tempfile::tempdir().unwrap(), Id::try_from("a".repeat(64)).unwrap());
        let addresses: [IpAddr; 2] = ["192.0.2.7", "fd00::7"].map(|it| it.parse().unwrap());
        Endpoints::new(folder.path()).save(&id, addresses.into_iter()).unwrap();
        assert_eq!(Endpoints::new(folder.path()).addresses(&id).unwrap(), addresses);
    }
}
