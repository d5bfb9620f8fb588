//! Network namespaces, held by descriptor so that none outlives its users.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, openat};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use crate::error::{Error, Step};

#[derive(Debug)]
pub(crate) struct Namespace {
    file: File,
    /// Its inode, unique among the namespaces that exist.
    pub(crate) id: u64,
}

impl Namespace {
    /// A new namespace with nothing in it.
    pub(crate) fn new() -> Result<Self, Error> {
        let _home = NamespaceGuard::leave()?;
        #[allow(unsafe_code)]
        // SAFETY: only the descriptor table is unsafe to unshare, and we leave it shared.
        let unshared = unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) };
        unshared.step("create a network namespace")?;
        Self::current()
    }

    /// The calling thread's.
    pub(crate) fn current() -> Result<Self, Error> {
        Self::from_path(Path::new(THREAD_NAMESPACE)).step("open our own network namespace")
    }

    /// The one that `path` names, which anyone may have typed.
    pub(crate) fn open(path: &Path) -> Result<Self, Error> {
        let _home = NamespaceGuard::leave()?;
        let open = || {
            let namespace = Self::from_path(path)?;
            join(&namespace.file)?;
            Ok(namespace)
        };
        open().map_err(|source| Error::NoNamespace { path: path.display().to_string(), source })
    }

    fn from_path(path: &Path) -> io::Result<Self> {
        // Without the flag, a FIFO given by mistake would hang us.
        Self::from_file(File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?)
    }

    pub(crate) fn from_file(file: File) -> io::Result<Self> {
        Ok(Self { id: file.metadata()?.ino(), file })
    }

    /// Runs `work` with this thread inside.
    pub(crate) fn enter<T>(&self, work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        let _home = NamespaceGuard::leave()?;
        join(&self.file).step("enter a network namespace")?;
        work()
    }

    /// A path by which other privileged processes can open it while we hold it.
    pub(crate) fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.file.as_raw_fd()).into()
    }

    /// Sets sysctls under `net`, in a namespace of our own making. Those of IPv6 may be absent.
    pub(crate) fn tune(&self, sysctls: &[(&str, &str)]) -> Result<(), Error> {
        self.enter(|| {
            let present = |(name, _): &&(&str, &str)| !name.starts_with("ipv6") || has_ipv6();
            sysctls.iter().filter(present).try_for_each(|(name, value)| {
                write_sysctl(name, value).step(&format!("set net/{name}"))
            })
        })
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// False on a kernel built or booted without IPv6.
pub(crate) fn has_ipv6() -> bool {
    Path::new("/proc/sys/net/ipv6/conf").exists()
}

/// A container's `/proc/sys` is read-only even for the namespaces that it makes itself. There we use
/// a procfs that is mounted nowhere, and so need not be a privileged container.
fn write_sysctl(name: &str, value: &str) -> io::Result<()> {
    match fs::write(format!("/proc/sys/net/{name}"), value) {
        Err(error) if error.kind() == io::ErrorKind::ReadOnlyFilesystem => {}
        outcome => return outcome,
    }
    let context = fsopen("proc", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&context)?;
    let proc = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
    let flags = OFlags::WRONLY | OFlags::CLOEXEC;
    File::from(openat(&proc, format!("sys/net/{name}"), flags, Mode::empty())?)
        .write_all(value.as_bytes())
}

/// Brings the thread back to the namespace that it was in.
struct NamespaceGuard(File);

impl NamespaceGuard {
    fn leave() -> Result<Self, Error> {
        File::open(THREAD_NAMESPACE).map(Self).step("open our own network namespace")
    }
}

impl Drop for NamespaceGuard {
    fn drop(&mut self) {
        // A thread left in another namespace would go on to act on the wrong interfaces.
        let here = |home: &File| {
            let inodes = (home.metadata(), fs::metadata(THREAD_NAMESPACE));
            matches!(inodes, (Ok(home), Ok(here)) if home.ino() == here.ino())
        };
        if join(&self.0).is_err() && !here(&self.0) {
            std::process::abort();
        }
    }
}

fn join(namespace: &File) -> io::Result<()> {
    Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
}

const THREAD_NAMESPACE: &str = "/proc/thread-self/ns/net";
