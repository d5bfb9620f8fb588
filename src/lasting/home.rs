//! Where a keeper is found: a socket in a folder of the sandbox's name, locked while it lives.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use outgate_api::client::{self, Client};

/// What a client wants: the first byte that it sends.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verb {
    /// The control API of the gateway that guards the sandbox.
    Api = b'A' as isize,
    /// The keeper answers with the step's number, and then the runner speaks.
    Exec = b'X' as isize,
    /// As `Exec`, but recorded as `cp`.
    Copy = b'C' as isize,
    /// The keeper answers with [`REMOVED`] or a complaint, and exits.
    Remove = b'R' as isize,
}

pub(super) const REMOVED: &str = "removed";

impl Verb {
    pub(super) fn decode(byte: u8) -> Option<Self> {
        [Self::Api, Self::Exec, Self::Copy, Self::Remove].into_iter().find(|it| *it as u8 == byte)
    }
}

/// A keeper's claim on a name. Dropping it removes the folder.
pub(super) struct Home {
    path: PathBuf,
    folder: File,
}

impl Home {
    pub(super) fn claim(runtime_dir: &Path, name: &str) -> anyhow::Result<Self> {
        let path = place(runtime_dir, name)?;
        let claim = || {
            fs::create_dir_all(runtime_dir)?;
            DirBuilder::new().recursive(true).mode(0o700).create(runtime_dir.join(FOLDER))?;
            let _turn = sweep(runtime_dir)?;
            DirBuilder::new().mode(0o700).create(&path)?;
            let folder = File::open(&path)?;
            folder.lock()?;
            io::Result::Ok(Self { path: std::path::absolute(&path)?, folder })
        };
        match claim() {
            Err(error) if error.kind() == ErrorKind::AlreadyExists && path.exists() => {
                bail!("there is already a sandbox named {name}; `outgate rm {name}` ends it")
            }
            claimed => {
                claimed.with_context(|| format!("cannot make {}; is this root?", path.display()))
            }
        }
    }

    /// Opens the socket. `is_private` says that no daemon knows of the sandbox.
    pub(super) fn listen(&self, is_private: bool) -> io::Result<UnixListener> {
        if is_private {
            File::create(self.path.join(PRIVATE))?;
        }
        let listener = UnixListener::bind(socket(&self.folder))?;
        fs::set_permissions(socket(&self.folder), Permissions::from_mode(0o600))?;
        listener.set_nonblocking(true).map(|()| listener)
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        // If this fails, the next sweep tries again.
        let _turn = self.path.parent().map(take_turn);
        let _ = fs::remove_dir_all(&self.path);
    }
}

/// Removes the folders of dead keepers. No one else claims or sweeps until the result is dropped.
pub(super) fn sweep(runtime_dir: &Path) -> io::Result<File> {
    let parent = runtime_dir.join(FOLDER);
    let turn = take_turn(&parent)?;
    for entry in fs::read_dir(parent)? {
        let path = entry?.path();
        if File::open(&path)?.try_lock().is_ok() {
            fs::remove_dir_all(path)?;
        }
    }
    Ok(turn)
}

/// Connects to the keeper of `name`.
pub(super) fn call(runtime_dir: &Path, name: &str, verb: Verb) -> anyhow::Result<UnixStream> {
    match connect(&place(runtime_dir, name)?, verb) {
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) =>
        {
            bail!("there is no lasting sandbox named {name}; its --ttl or --idle may have run out")
        }
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            bail!("lasting sandboxes are for root alone; run this with sudo")
        }
        stream => stream.with_context(|| format!("cannot reach the keeper of {name}")),
    }
}

/// The gateway that guards `name`, if that is a lasting sandbox.
pub(crate) fn gateway_of(runtime_dir: &Path, name: &str) -> Option<Client> {
    let path = place(runtime_dir, name).ok()?;
    connect(&path, Verb::Api).ok()?;
    Some(Client::with(move || {
        connect(&path, Verb::Api).map_err(|e| client::Error::Broken(e.into()))
    }))
}

/// The gateways of the lasting sandboxes that no daemon guards.
pub(crate) fn private_gateways(runtime_dir: &Path) -> Vec<Client> {
    let entries = fs::read_dir(runtime_dir.join(FOLDER)).into_iter().flatten().flatten();
    let private = entries.filter(|entry| entry.path().join(PRIVATE).exists());
    private.filter_map(|entry| gateway_of(runtime_dir, entry.file_name().to_str()?)).collect()
}

fn connect(home: &Path, verb: Verb) -> io::Result<UnixStream> {
    let folder = File::open(home)?;
    let mut stream = UnixStream::connect(socket(&folder))?;
    stream.write_all(&[verb as u8]).map(|()| stream)
}

fn take_turn(parent: &Path) -> io::Result<File> {
    File::open(parent).and_then(|folder| folder.lock().map(|()| folder))
}

fn place(runtime_dir: &Path, name: &str) -> anyhow::Result<PathBuf> {
    ensure!(
        is_name(name),
        "the name {name:?} is not letters, digits, `.`, `_` and `-`, starting with a letter or digit"
    );
    Ok(runtime_dir.join(FOLDER).join(name))
}

pub(super) fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

/// By descriptor, because a socket's address holds only 107 bytes.
fn socket(folder: &File) -> String {
    format!("/proc/self/fd/{}/socket", folder.as_raw_fd())
}

const FOLDER: &str = "lasting";
const PRIVATE: &str = "private";
