//! The daemon's locks and listening sockets. A successor is given them, and keeps those that its own
//! config asks for, so that no caller is ever refused.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::Path;

use outgate_common::descriptors::{Descriptors, Index};
use outgate_common::{lock, socket};

use crate::error::{Error, Step};

#[derive(Default)]
pub(super) struct Resources {
    /// By what they are for.
    inherited: HashMap<String, OwnedFd>,
    held: HashMap<String, OwnedFd>,
}

pub(super) type SharedResources = HashMap<String, Index>;

impl Resources {
    pub(super) fn inherit(
        shared: SharedResources,
        descriptors: &mut Descriptors,
    ) -> io::Result<Self> {
        let inherited =
            shared.into_iter().map(|(name, index)| Ok((name, descriptors.take(index)?)));
        Ok(Self { inherited: inherited.collect::<io::Result<_>>()?, held: HashMap::new() })
    }

    pub(super) fn share(&self, descriptors: &mut Descriptors) -> io::Result<SharedResources> {
        self.held.iter().map(|(name, held)| Ok((name.clone(), descriptors.copy(held)?))).collect()
    }

    /// Closes what was inherited and is not wanted.
    pub(super) fn drop_unused(&mut self) {
        self.inherited.clear();
    }

    /// Keeps a second daemon out of `folder`, which is made if it is missing.
    pub(super) fn lock(&mut self, folder: &Path) -> Result<(), Error> {
        let folder = fs::create_dir_all(folder)
            .and_then(|()| fs::canonicalize(folder))
            .step(format!("create {}", folder.display()))?;
        let lock = || lock::try_lock_for_daemon(&folder).map(OwnedFd::from);
        self.open(format!("lock {}", folder.display()), lock).map(drop).map_err(Error::Lock)
    }

    /// A socket that is inherited keeps its group.
    pub(super) fn listen_at(
        &mut self,
        path: &Path,
        group: Option<u32>,
    ) -> Result<UnixListener, Error> {
        let listen = || Ok(socket::listen(path, group)?.into_std()?.into());
        let name = || {
            let folder = fs::canonicalize(path.parent().unwrap_or(path))?;
            io::Result::Ok(format!(
                "socket {}",
                folder.join(path.file_name().unwrap_or_default()).display()
            ))
        };
        let listener = name().and_then(|name| self.open(name, listen));
        listener.map(Into::into).step(format!("listen on {}", path.display()))
    }

    pub(super) fn listen_on(&mut self, address: SocketAddr) -> Result<TcpListener, Error> {
        let listen = || {
            let listener = TcpListener::bind(address)?;
            listener.set_nonblocking(true).map(|()| listener.into())
        };
        self.open(format!("port {address}"), listen)
            .map(Into::into)
            .step(format!("listen on {address}"))
    }

    fn open(
        &mut self,
        name: String,
        open: impl FnOnce() -> io::Result<OwnedFd>,
    ) -> io::Result<OwnedFd> {
        let descriptor = self.inherited.remove(&name).map_or_else(open, Ok)?;
        self.held.insert(name, descriptor.try_clone()?);
        Ok(descriptor)
    }
}
