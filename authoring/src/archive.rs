//! Reads the policies that gateways have archived beside the journal.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use outgate_api::archive::{FOLDER, file_name, hash_in};
use outgate_policy::Policy;

/// The folder of archived policies.
pub struct Archive(PathBuf);

impl Archive {
    /// The archive of this journal.
    pub fn beside(journal: &std::path::Path) -> Self {
        Self(journal.join(FOLDER))
    }

    /// The one hash that starts so, with or without `sha256:`.
    pub fn complete(&self, prefix: &str) -> anyhow::Result<String> {
        let digits = prefix.strip_prefix("sha256:").unwrap_or(prefix).to_ascii_lowercase();
        ensure!(
            !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
            "{prefix:?} is not the start of a hash; copy the `policy` field of a record"
        );
        let (start, folder) = (format!("sha256:{digits}"), self.0.display());
        let entries = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                bail!("no policy is archived in {folder}; --state-dir names another place")
            }
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                bail!(
                    "cannot read {folder}: permission denied; use sudo, or join the journal's group"
                )
            }
            entries => entries.with_context(|| format!("cannot read {folder}"))?,
        };
        let hashes = entries.flatten().filter_map(|entry| hash_in(entry.file_name().to_str()?));
        let mut hashes: Vec<_> = hashes.filter(|hash| hash.starts_with(&start)).collect();
        hashes.sort();
        match &hashes[..] {
            [] => bail!("no policy in {folder} starts with {start}"),
            [hash] => Ok(hash.clone()),
            [a, b, ..] => {
                bail!("{} policies start with {start}, such as {a} and {b}", hashes.len())
            }
        }
    }

    /// The policy with this hash, which is checked.
    pub fn load(&self, hash: &str) -> anyhow::Result<Policy> {
        let path = self.0.join(file_name(hash).context("not the hash of a policy")?);
        let read = || -> anyhow::Result<Policy> {
            let json = outgate_common::file::read(&path, MAX_BYTES)?;
            let policy: Policy = serde_json::from_slice(&json)?;
            ensure!(**policy.hash() == *hash, "it was altered: its rules have another hash");
            Ok(policy)
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }
}

/// All that the archive holds.
const MAX_BYTES: usize = 256 << 20;
