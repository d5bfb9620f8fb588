//! A running VMM. The guest may take it over, so it has a user, a network namespace and a cgroup of
//! its own, and it dies with us.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::console::Console;
use super::{jail, sys};
use crate::Error;
use crate::error::During;
use crate::slot::Slot;

/// What a VMM may have.
pub(super) struct Confinement<'a> {
    pub(super) slot: &'a Slot,
    /// The guest's memory.
    pub(super) memory_mib: u64,
    /// The network namespace to run in, in place of an empty one.
    pub(super) network: Option<&'a Path>,
    /// What it inherits; see [`number`] and [`path`].
    pub(super) files: &'a [BorrowedFd<'a>],
    /// Whether it starts as root, because it is a launcher that gives that up itself.
    pub(super) privileged: bool,
}

/// A VMM's process. Dropping this kills it.
pub(super) struct Vmm {
    process: std::os::fd::OwnedFd,
    console: Console,
    /// Set once it has exited and the console is complete.
    status: Arc<OnceLock<Option<ExitStatus>>>,
}

/// The user and group of this process's VMM. No two have the same, so none can trace another.
pub(super) fn user() -> u32 {
    FIRST_USER + std::process::id()
}

/// The descriptor that the VMM has for [`Confinement::files`] at `index`.
pub(super) fn number(index: i32) -> i32 {
    FIRST_FILE + index
}

/// A path by which the VMM can open [`Confinement::files`] at `index`.
pub(super) fn path(index: i32) -> String {
    format!("/proc/self/fd/{}", number(index))
}

impl Vmm {
    /// Starts `command`, whose stdout and stderr are the console.
    pub(super) fn start(command: Command, confinement: Confinement) -> Result<Self, Error> {
        Self::start_in(None, command, confinement)
    }

    /// Like [`Self::start`], for a VMM that needs no file of the host's but the ones it is handed.
    pub(super) fn start_jailed(command: Command, confinement: Confinement) -> Result<Self, Error> {
        Self::start_in(Some(confinement.slot.path().into()), command, confinement)
    }

    fn start_in(
        jail: Option<PathBuf>,
        command: Command,
        confinement: Confinement,
    ) -> Result<Self, Error> {
        let step = format!("start {}", command.get_program().display());
        let Confinement { slot, memory_mib, network, files, privileged } = confinement;
        let memory = (memory_mib << 20) + OWN_MEMORY;
        let setup = sys::ChildSetup {
            cgroups: slot.cgroup().create(memory, THREADS).during("make the VMM's cgroup")?,
            network: network.map(File::open).transpose().during("open the guest's network")?,
            user: (!privileged).then(user),
            // For a VMM outside a jail, which opens the host's own node. Never root's group.
            group: fs::metadata("/dev/kvm").ok().map(|kvm| kvm.gid()).filter(|gid| *gid != 0),
        };
        Self::spawn(command, jail, setup, files).during(step)
    }

    fn spawn(
        mut command: Command,
        jail: Option<PathBuf>,
        setup: sys::ChildSetup,
        files: &[BorrowedFd],
    ) -> io::Result<Self> {
        let (output, input) = io::pipe()?;
        command.env_clear().current_dir("/");
        command.stdin(Stdio::null()).stdout(input.try_clone()?).stderr(input);
        sys::start_confined(&mut command, setup, files, FIRST_FILE)?;
        crate::sys::die_with_thread(&mut command);

        let (console, status) = (Console::default(), Arc::new(OnceLock::new()));
        let (tell, started) = mpsc::channel();
        let (follower, ended) = (console.clone(), Arc::clone(&status));
        // The kernel kills the VMM when the thread that started it ends, so that one outlives it.
        thread::Builder::new().name("vmm".to_owned()).spawn(move || {
            let program = Path::new(command.get_program());
            let jailed = jail.map_or(Ok(()), |at| jail::enter(&at, program, user()));
            let spawned = jailed.and_then(|()| command.spawn());
            // With it go our copies of the VMM's descriptors, which would hide its end.
            drop(command);
            let mut child = match spawned {
                Ok(child) => child,
                Err(error) => return drop(tell.send(Err(error))),
            };
            let process = pidfd_open(Pid::from_child(&child), PidfdFlags::empty());
            if process.is_err() {
                let _ = child.kill();
            }
            let _ = tell.send(process.map_err(io::Error::from));
            follower.follow(output);
            let _ = ended.set(child.wait().ok());
        })?;
        Ok(Self { process: started.recv().map_err(io::Error::other)??, console, status })
    }

    /// The end of the console, escaped.
    pub(super) fn console(&self) -> String {
        // One that is exiting may have last words on their way.
        self.exits_within(LAST_WORDS);
        self.console.end()
    }

    /// Waits for it to exit, and tells whether it did. It blocks.
    pub(super) fn exits_within(&self, limit: Duration) -> bool {
        let deadline = Instant::now() + limit;
        while self.status.get().is_none() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(2));
        }
        self.status.get().is_some()
    }

    /// Kills it, and tells whether SIGKILL had ended it before.
    pub(super) fn stop(&self) -> bool {
        // A dying process closes the init's stream a moment before its status can be had.
        self.exits_within(DYING);
        let status = self.status.get().copied().flatten();
        self.kill();
        status.is_some_and(|status| status.signal() == Some(libc::SIGKILL))
    }

    fn kill(&self) {
        // It may have exited.
        let _ = pidfd_send_signal(self.process.as_fd(), Signal::KILL);
    }
}

impl Drop for Vmm {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Above the ranges that distributions give to people, services and containers.
const FIRST_USER: u32 = 0x7000_0000;
const FIRST_FILE: i32 = 3;
/// For the VMM's own code and buffers, and the instructions that an emulator has translated.
const OWN_MEMORY: u64 = 512 << 20;
/// One for each processor, and QEMU's pool for disk requests.
const THREADS: u32 = 256;
const DYING: Duration = Duration::from_millis(20);
const LAST_WORDS: Duration = Duration::from_millis(200);
