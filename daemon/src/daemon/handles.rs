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
use socket2::{Domain, Socket, Type};

use crate::error::{Error, Step};

#[derive(Default)]
pub(super) struct Handles {
    /// By what they are for.
    inherited: HashMap<String, OwnedFd>,
    held: HashMap<String, OwnedFd>,
}

pub(super) type SharedHandles = HashMap<String, Index>;

impl Handles {
    pub(super) fn inherit(
        shared: SharedHandles,
        descriptors: &mut Descriptors,
    ) -> io::Result<Self> {
        let inherited =
            shared.into_iter().map(|(name, index)| Ok((name, descriptors.take(index)?)));
        Ok(Self { inherited: inherited.collect::<io::Result<_>>()?, held: HashMap::new() })
    }

    pub(super) fn share(&self, descriptors: &mut Descriptors) -> io::Result<SharedHandles> {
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

    /// A new socket is for root alone, and one that is inherited keeps its mode.
    pub(super) fn listen_at(&mut self, path: &Path) -> Result<UnixListener, Error> {
        let listen = || Ok(socket::listen(path, None)?.into_std()?.into());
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
        let name = format!("{PORT}{address}");
        let port = format!(":{}", address.port());
        let has_port = |it: &str| it.starts_with(PORT) && it.ends_with(&port);
        let former = self.inherited.iter().find(|(it, _)| has_port(it) && **it != name);
        let former = former.map(|(_, socket)| socket.try_clone());
        let listen = || {
            let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
            socket.set_reuse_address(true)?;
            // For this moment, so that 0.0.0.0 can follow 127.0.0.1 on one port, or the reverse.
            let former = former.transpose()?.map(Socket::from);
            let both = Vec::from_iter(former.iter().flat_map(|former| [former, &socket]));
            let share = |on| both.iter().try_for_each(|it| it.set_reuse_port(on));
            share(true)?;
            let bound = socket.bind(&address.into()).and_then(|()| socket.listen(BACKLOG));
            share(false).and(bound)?;
            socket.set_nonblocking(true).map(|()| socket.into())
        };
        self.open(name, listen).map(Into::into).step(format!("listen on {address}"))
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

const PORT: &str = "port ";
const BACKLOG: i32 = 128;
