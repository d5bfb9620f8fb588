//! The key file and the certificate, which are read again as they change.

use std::cell::RefCell;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use outgate_api::tls::{certificates, server_config};
use outgate_common::file::{if_present, open_regular, read_all};
use outgate_common::text::decode;
use tracing::{info, warn};

use crate::e2b::keys::{self, Key};
use crate::e2b::messages::{Credentials, Pems};

pub(super) struct Files {
    key_file: PathBuf,
    tls: Option<(PathBuf, PathBuf)>,
    current: RefCell<Credentials>,
    /// What was last logged as wrong with them.
    complaints: RefCell<Vec<String>>,
}

impl Files {
    pub(super) fn open(key_file: PathBuf, tls: Option<(PathBuf, PathBuf)>) -> anyhow::Result<Self> {
        let path = key_file.display();
        let mode =
            key_file.metadata().with_context(|| format!("cannot read the key file {path}"))?.mode();
        let keys = read_keys(&key_file)?;
        ensure!(
            !keys.is_empty(),
            "{path} has no key; add one with: echo e2b_$(openssl rand -hex 20) NAME"
        );
        if mode & 0o004 != 0 {
            warn!(%path, "anyone on this host can read the key file");
        }
        let pems = tls.as_ref().map(|paths| read_tls(paths, None)).transpose()?;
        let current = Credentials { keys, tls: pems }.into();
        Ok(Self { key_file, tls, current, complaints: RefCell::default() })
    }

    pub(super) fn current(&self) -> Credentials {
        self.current.borrow().clone()
    }

    /// A file with a mistake leaves in force what it last held. A key file that is gone has no keys.
    pub(super) fn read_again(&self) -> Credentials {
        let (before, mut complaints) = (self.current(), Vec::new());
        let mut complain = |error: anyhow::Error| complaints.push(format!("{error:#}"));
        let keys = read_keys(&self.key_file)
            .map_err(&mut complain)
            .unwrap_or_else(|()| before.keys.clone());
        let tls = self
            .tls
            .as_ref()
            .map(|paths| read_tls(paths, before.tls.as_ref()))
            .transpose()
            .map_err(&mut complain)
            .unwrap_or(before.tls);
        if keys != before.keys {
            info!(keys = keys.len(), "the key file has changed");
        }
        if complaints != self.complaints.replace(complaints.clone()) {
            complaints
                .iter()
                .for_each(|error| warn!(error, "what the file last held stays in force"));
        }
        self.current.replace(Credentials { keys, tls });
        self.current()
    }
}

fn read_keys(path: &Path) -> anyhow::Result<Vec<Key>> {
    let read = || keys::parse(&decode(&if_present(read(path))?.unwrap_or_default()));
    read().with_context(|| format!("cannot use the key file {}", path.display()))
}

/// What is the same as `checked` is not parsed again.
fn read_tls((cert, key): &(PathBuf, PathBuf), checked: Option<&Pems>) -> anyhow::Result<Pems> {
    let about = |path: &Path| format!("cannot use {}", path.display());
    let pems = (read(cert).with_context(|| about(cert))?, read(key).with_context(|| about(key))?);
    if checked == Some(&pems) {
        return Ok(pems);
    }
    let chain = certificates(&pems.0).map_err(|why| anyhow!(why).context(about(cert)))?;
    server_config(chain, &pems.1).map_err(|why| anyhow!(why).context(about(key)))?;
    Ok(pems)
}

fn read(path: &Path) -> std::io::Result<Vec<u8>> {
    read_all(open_regular(path)?, MAX_FILE_BYTES)
}

/// Some thousands of keys.
const MAX_FILE_BYTES: usize = 512 << 10;
