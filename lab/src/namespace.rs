//! Network namespaces, held by descriptor only.

use std::fs::{self, File};
use std::io;
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

use crate::error::{Error, Result, Step};
use crate::wait::PATIENCE;

/// A network namespace. It lasts as long as a clone of this, a socket or a process is in it.
#[derive(Clone)]
pub struct Namespace(Arc<File>);

impl Namespace {
    /// Makes a namespace with nothing in it but a working loopback.
    pub fn new() -> Result<Self> {
        let home = ReturnOnDrop::from_here()?;
        #[expect(unsafe_code, reason = "the lab's one unsafe line")]
        // SAFETY: only unsharing the descriptor table can invalidate what other threads hold.
        let unshared = unsafe { unshare_unsafe(UnshareFlags::NEWNET) };
        unshared.step("make a network namespace (the lab needs root)")?;
        let namespace = Self::open(THIS_THREAD)?;
        drop(home);

        // A new namespace copies the machine's IPv4 settings; the lab must not depend on them.
        namespace.sysctl("ipv4/ip_forward", "0")?;
        for scope in ["all", "default"] {
            namespace.sysctl(&format!("ipv4/conf/{scope}/rp_filter"), "0")?;
            // Duplicate address detection would leave each new link unusable for a second.
            namespace.sysctl(&format!("ipv6/conf/{scope}/accept_dad"), "0")?;
        }
        namespace.set_up("lo", true)?;
        Ok(namespace)
    }

    /// Holds an existing namespace, such as `/proc/PID/ns/net`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Ok(Self(Arc::new(File::open(path).step(format!("open {}", path.display()))?)))
    }

    /// A path by which other processes can name this namespace.
    pub fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd()).into()
    }

    /// Runs `work` inside. The sockets, threads and processes that it makes stay there.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        let _home = ReturnOnDrop::from_here()?;
        self.move_in().step("enter a network namespace")?;
        Ok(work())
    }

    /// Like [`Self::enter`], for work that can fail.
    pub(crate) fn attempt<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        self.enter(work).map_err(io::Error::other)?
    }

    /// Sets `/proc/sys/net/KEY`.
    pub fn sysctl(&self, key: &str, value: &str) -> Result<()> {
        self.attempt(|| fs::write(format!("/proc/sys/net/{key}"), value)).step(format!("set {key}"))
    }

    /// Connects from inside. The stream sends each write at once, and waits at most [`PATIENCE`].
    pub fn connect(&self, to: impl Into<SocketAddr>) -> io::Result<TcpStream> {
        let stream = self.attempt(|| TcpStream::connect_timeout(&to.into(), PATIENCE))?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        Ok(stream)
    }

    /// A UDP socket inside, connected so that it hears ICMP errors. It waits at most [`PATIENCE`].
    pub fn udp(&self, to: impl Into<SocketAddr>) -> io::Result<UdpSocket> {
        let to = to.into();
        let any = if to.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" };
        let socket = self.attempt(|| UdpSocket::bind(any))?;
        socket.connect(to)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        Ok(socket)
    }

    fn move_in(&self) -> rustix::io::Result<()> {
        move_into_link_name_space(self.as_fd(), Some(LinkNameSpaceType::Network))
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Takes the thread back to where it was, even through a panic.
struct ReturnOnDrop(Namespace);

impl ReturnOnDrop {
    fn from_here() -> Result<Self> {
        if !rustix::process::geteuid().is_root() {
            return Err(Error::new("use network namespaces", "the lab needs root; use sudo"));
        }
        Namespace::open(THIS_THREAD).map(Self)
    }
}

impl Drop for ReturnOnDrop {
    fn drop(&mut self) {
        // A thread left behind would send its later packets into the wrong network.
        self.0.move_in().expect("a thread can return to the namespace that it came from");
    }
}

const THIS_THREAD: &str = "/proc/thread-self/ns/net";
