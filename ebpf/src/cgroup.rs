//! The worker's cgroup, of version 2, right below the supervisor's own.
//!
//! It has no controller of its own, so the worker is accounted and limited as before, and whatever
//! removes the supervisor's cgroup removes it too.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::resume_unwind;
use std::thread::{self, JoinHandle};

use outgate_common::descriptors::{Descriptors, Index};
use rustix::fs::{AtFlags, Dir, FlockOperation, Mode, OFlags, flock, mkdirat, openat, unlinkat};
use rustix::io::Errno;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Step};

/// A cgroup in the making. Moving a process waits for every core to pass a quiet point, which the
/// caller can spend on other work.
pub struct PendingCgroup(io::Result<JoinHandle<Result<WorkerCgroup, Error>>>);

impl PendingCgroup {
    /// Starts to make a cgroup, and to move the process `pid` into it.
    pub fn begin(pid: Option<u32>) -> Self {
        Self(thread::Builder::new().spawn(move || {
            let cgroup = WorkerCgroup::create()?;
            pid.map_or(Ok(()), |pid| cgroup.admit(pid)).map(|()| cgroup)
        }))
    }

    pub(crate) fn finish(self) -> Result<WorkerCgroup, Error> {
        self.0.step("start a thread")?.join().unwrap_or_else(|panic| resume_unwind(panic))
    }
}

/// Shortens the wait of a child, `pid`, that is about to move a process to a cgroup.
///
/// The first move after a pause waits for every core to pass a quiet point, and those right after it
/// do not. So this moves the child to the cgroup that it is in, on a thread of its own.
pub fn prepare_cgroup_move(pid: u32) {
    let stay = move || write(&mount_own()?, "cgroup.procs", &pid.to_string());
    // If any of this fails, only time is lost.
    let _ = thread::Builder::new().spawn(stay);
}

/// Dropping it removes the cgroup if that is empty. Otherwise the next one sweeps it up.
pub(crate) struct WorkerCgroup {
    parent: OwnedFd,
    name: String,
    /// Its lock says that the owner lives.
    folder: OwnedFd,
}

/// A worker's cgroup, on its way to another process.
#[derive(Serialize, Deserialize)]
pub(crate) struct CgroupState {
    parent: Index,
    name: String,
    folder: Index,
}

impl WorkerCgroup {
    /// Leaves the calling thread in another cgroup namespace.
    fn create() -> Result<Self, Error> {
        let parent = mount_own().step("mount our cgroup, of version 2")?;
        sweep(&parent).step("list our cgroup")?;
        let (name, folder) = claim(&parent).step("make a cgroup below our own")?;
        let cgroup = Self { parent, name, folder };
        cgroup.check_type().step("use a cgroup below our own").map(|()| cgroup)
    }

    /// The worker in it keeps it from being removed.
    pub(crate) fn hand_over(self, descriptors: &mut Descriptors) -> io::Result<CgroupState> {
        let (parent, folder) = (descriptors.copy(&self.parent)?, descriptors.copy(&self.folder)?);
        Ok(CgroupState { parent, name: self.name.clone(), folder })
    }

    pub(crate) fn take_over(state: CgroupState, descriptors: &mut Descriptors) -> io::Result<Self> {
        let (parent, folder) = (descriptors.take(state.parent)?, descriptors.take(state.folder)?);
        Ok(Self { parent, name: state.name, folder })
    }

    /// Sockets that the process has already stay outside.
    pub(crate) fn admit(&self, pid: u32) -> Result<(), Error> {
        write(&self.folder, "cgroup.procs", &pid.to_string()).step("move the worker to its cgroup")
    }

    fn check_type(&self) -> io::Result<()> {
        let mut kind = String::new();
        File::from(open(&self.folder, "cgroup.type", OFlags::RDONLY)?).read_to_string(&mut kind)?;
        match kind.trim() {
            "domain" => Ok(()),
            other => Err(io::Error::other(format!("its type is {other:?}"))),
        }
    }
}

impl AsFd for WorkerCgroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }
}

impl Drop for WorkerCgroup {
    fn drop(&mut self) {
        let _ = unlinkat(&self.parent, &self.name, AtFlags::REMOVEDIR);
    }
}

/// Opens our own cgroup through a mount that is attached nowhere, so that it does not matter where
/// the host has mounted the hierarchy, or whether it is read-only there.
pub(crate) fn mount_own() -> io::Result<OwnedFd> {
    // The namespace makes our cgroup the mount's root. From the host's own, mounting would also
    // reset the options of the whole hierarchy, such as `nsdelegate`.
    #[allow(unsafe_code)]
    // SAFETY: only the descriptor table is unsafe to unshare, and we leave it shared.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWCGROUP) }?;
    let context = fsopen("cgroup2", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&context)?;
    let mount = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
    Ok(open(&mount, ".", OFlags::DIRECTORY)?)
}

/// Removes what killed supervisors left. A worker that has outlived its own is ended, and its
/// cgroup left for the next sweep.
fn sweep(parent: &OwnedFd) -> io::Result<()> {
    for entry in Dir::read_from(parent)? {
        let entry = entry?;
        if let Ok(name) = entry.file_name().to_str()
            && name.starts_with(PREFIX)
            && let Ok(folder) = lock(parent, name)
            && unlinkat(parent, name, AtFlags::REMOVEDIR) == Err(Errno::BUSY)
        {
            let _ = write(&folder, "cgroup.kill", "1");
        }
    }
    Ok(())
}

fn claim(parent: &OwnedFd) -> io::Result<(String, OwnedFd)> {
    for _ in 0..CLAIM_ATTEMPTS {
        let name = format!("{PREFIX}{}", outgate_common::random::id::<8>());
        // Nobody else may open it, and so hold its lock.
        mkdirat(parent, &name, Mode::from_raw_mode(0o711))?;
        let exists = || rustix::fs::statat(parent, &name, AtFlags::empty());
        match lock(parent, &name).and_then(|folder| exists().map(|_| folder)) {
            Ok(folder) => return Ok((name, folder)),
            // Another supervisor's sweep came before our lock.
            Err(Errno::NOENT | Errno::NODEV | Errno::WOULDBLOCK) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Err(io::Error::other("something keeps removing it"))
}

fn lock(parent: &OwnedFd, name: &str) -> rustix::io::Result<OwnedFd> {
    let folder = open(parent, name, OFlags::DIRECTORY)?;
    flock(&folder, FlockOperation::NonBlockingLockExclusive).map(|()| folder)
}

fn write(folder: &OwnedFd, name: &str, text: &str) -> io::Result<()> {
    File::from(open(folder, name, OFlags::WRONLY)?).write_all(text.as_bytes())
}

fn open(folder: &OwnedFd, name: &str, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    openat(folder, name, flags | OFlags::CLOEXEC, Mode::empty())
}

const PREFIX: &str = "outgate-worker-";
/// Each is lost only to a sweep within the same few microseconds.
const CLAIM_ATTEMPTS: u32 = 64;
