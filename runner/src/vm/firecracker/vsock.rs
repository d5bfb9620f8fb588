//! The host's end of the guest's vsock connection.
//!
//! The guest dials the host, and Firecracker turns that into a connection to the Unix socket
//! `<uds_path>_<port>`, with no preamble. So the host must listen before the guest boots.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use outgate_guest::plan::VSOCK_PORT;
use tokio::net::UnixListener;

use super::config::VSOCK;
use crate::User;

/// A socket that takes one connection, from the VMM.
pub(super) struct Listener {
    socket: UnixListener,
    path: PathBuf,
    vmm: User,
}

impl Listener {
    /// Listens in the jail.
    pub(super) fn bind(folder: &Path, vmm: User) -> io::Result<Self> {
        let name = format!("{VSOCK}_{VSOCK_PORT}");
        // A socket's address holds 107 bytes, and a jail's path is often longer.
        let open = File::open(folder)?;
        let socket = UnixListener::bind(format!("/proc/self/fd/{}/{name}", open.as_raw_fd()))?;
        let path = folder.join(name);
        std::os::unix::fs::lchown(&path, Some(vmm.uid), Some(vmm.gid))?;
        Ok(Self { socket, path, vmm })
    }

    /// Waits for the init. Nothing listens afterwards, so no command in the guest can dial again.
    pub(super) async fn accept(self) -> io::Result<UnixStream> {
        loop {
            let (stream, _) = self.socket.accept().await?;
            if stream.peer_cred()?.uid() == self.vmm.uid {
                fs::remove_file(&self.path)?;
                let stream = stream.into_std()?;
                return stream.set_nonblocking(false).map(|()| stream);
            }
        }
    }
}
