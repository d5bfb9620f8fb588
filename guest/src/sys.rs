//! The system calls that `std` lacks.

use std::ffi::{OsString, c_int, c_short};
use std::fs::{self, File};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::Duration;
use std::{io, ptr};

use libc::{POLLIN, POLLOUT};
use rustix::process::{
    self, DumpableBehavior, Gid, Resource, Rlimit, Uid, WaitOptions, getrlimit, setrlimit,
};
use rustix::termios::{Winsize, tcsetwinsize};
use rustix::thread::{self, CapabilitySet};

use crate::accounts::Account;
use crate::protocol::{MODES_SIZE, Size};

/// The size of one message from [`watch_children`].
pub(crate) const SIGNAL_INFO_SIZE: usize = 128;

/// Added to the error number of a start that failed on entering the working directory.
pub(crate) const IN_WORKDIR: c_int = 1 << 16;
/// The error number of a start as a user or group that the sandbox cannot have.
pub(crate) const NO_SUCH_ID: c_int = IN_WORKDIR - 1;
pub(crate) const SIGKILL: u8 = 9;
pub(crate) const SIGSTOP: u8 = 19;
pub(crate) const SIGTERM: u8 = 15;

/// Enough for build tools and servers, and few enough for programs that close every descriptor.
pub const OPEN_FILES: u64 = 16_384;

/// Allows no core dump, and [`OPEN_FILES`] or as many as we were allowed.
pub(crate) fn lower_limits() -> io::Result<()> {
    let files = getrlimit(Resource::Nofile).maximum.unwrap_or(OPEN_FILES).min(OPEN_FILES);
    set_limit(Resource::Nofile, files).and_then(|()| set_limit(Resource::Core, 0))
}

pub(crate) fn set_limit(resource: Resource, most: u64) -> io::Result<()> {
    Ok(setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) })?)
}

/// Takes an inherited descriptor, and keeps it from commands.
pub(crate) fn inherit(fd: RawFd) -> io::Result<File> {
    // SAFETY: F_SETFD takes an integer.
    check(unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) })?;
    // SAFETY: fcntl found it open, and this runs once, before anything else is opened.
    Ok(unsafe { File::from_raw_fd(fd) })
}

/// Leaves later commands only the capabilities in `mask`. We keep ours, and so they cannot trace us.
pub(crate) fn bound_capabilities(mask: u64) -> io::Result<()> {
    for capability in (0..u64::BITS).map(|number| 1 << number).filter(|bit| mask & bit == 0) {
        match thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(
            capability,
        )) {
            // The kernel has no more.
            Err(rustix::io::Errno::INVAL) => break,
            removed => removed?,
        }
    }
    if mask == 0 {
        thread::set_no_new_privs(true)?;
    }
    Ok(())
}

/// Has a mounted disk discard its free blocks, if it can, so that a copy need not read them.
pub fn trim(disk: &File) {
    const FITRIM: libc::Ioctl = 0xc018_5879;
    let mut range = [0, u64::MAX, 0];
    // SAFETY: FITRIM reads and writes a start, a length and a least extent.
    unsafe { libc::ioctl(disk.as_raw_fd(), FITRIM, range.as_mut_ptr()) };
}

/// Writes a mounted disk out and holds back every change to it, or ends that.
pub(crate) fn set_frozen(disk: &File, frozen: bool) -> io::Result<()> {
    const FIFREEZE: libc::Ioctl = 0xc004_5877;
    const FITHAW: libc::Ioctl = 0xc004_5878;
    // SAFETY: neither request reads its argument.
    check(unsafe { libc::ioctl(disk.as_raw_fd(), if frozen { FIFREEZE } else { FITHAW }, 0) })
        .map(drop)
}

/// Lets a pipe hold `size` bytes. If it is no pipe or the user has too many, it stays as it is.
pub(crate) fn widen(pipe: &File, size: usize) {
    let _ = rustix::pipe::fcntl_setpipe_size(pipe, size);
}

pub(crate) fn never_block(file: &File) -> io::Result<()> {
    Ok(rustix::io::ioctl_fionbio(file, true)?)
}

/// Sets whether processes of the same user may trace this one and look into its `/proc` folder.
pub(crate) fn set_traceable(traceable: bool) -> io::Result<()> {
    let behavior =
        if traceable { DumpableBehavior::Dumpable } else { DumpableBehavior::NotDumpable };
    Ok(process::set_dumpable_behavior(behavior)?)
}

/// Installs a seccomp program, given as the bytes of its instructions.
pub(crate) fn install_filter(bytes: &[u8]) -> io::Result<()> {
    let len = u16::try_from(bytes.len() / 8).map_err(io::Error::other)?;
    let program = libc::sock_fprog { len, filter: bytes.as_ptr().cast_mut().cast() };
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the instructions outlive the call, which only copies them.
    check(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) }).map(drop)
}

/// A file that becomes readable when a child has died.
pub(crate) fn watch_children() -> io::Result<File> {
    let mut set = SignalSet::default();
    set[0] = 1 << (libc::SIGCHLD - 1);
    set_blocked(&set)?;
    // SAFETY: `set` is as large as a sigset_t, and the new descriptor has no other owner.
    unsafe {
        check(libc::signalfd(-1, set.as_ptr().cast(), libc::SFD_CLOEXEC))
            .map(|fd| File::from_raw_fd(fd))
    }
}

/// Waits until at least one of them is ready, or `limit` has passed.
pub(crate) fn wait(polls: &mut [Poll], limit: Option<Duration>) -> io::Result<()> {
    let limit = limit.and_then(|it| c_int::try_from(it.as_millis() + 1).ok()).unwrap_or(-1);
    // SAFETY: the pointer and the count describe `polls`.
    match check(unsafe {
        libc::poll(polls.as_mut_ptr().cast(), polls.len() as libc::nfds_t, limit)
    }) {
        Err(error) if error.kind() != io::ErrorKind::Interrupted => Err(error),
        _ => Ok(()),
    }
}

/// Collects one dead child, if there is one.
pub(crate) fn reap() -> Option<(i32, ExitStatus)> {
    let (pid, status) = process::wait(WaitOptions::NOHANG).ok()??;
    Some((pid.as_raw_pid(), ExitStatus::from_raw(status.as_raw())))
}

/// Signals a process, or a group if `target` is negative. One that has just died is no error.
pub(crate) fn send_signal(target: i32, signal: u8) {
    // SAFETY: kill takes two integers.
    unsafe { libc::kill(target, signal.into()) };
}

/// The master and the device of a new terminal, which is not ours: it is to control a command.
pub(crate) fn open_terminal(modes: &[u8]) -> io::Result<(File, File)> {
    let open =
        |path: &str| File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open(path);
    let master = open("/dev/ptmx")?;
    rustix::pty::unlockpt(&master)?;
    let device = open(&rustix::pty::ptsname(&master, [])?.to_string_lossy())?;
    if modes.len() == MODES_SIZE {
        // SAFETY: TCSETS reads that many bytes.
        check(unsafe { libc::ioctl(device.as_raw_fd(), libc::TCSETS, modes.as_ptr()) })?;
    }
    Ok((master, device))
}

/// The kernel signals the job in the foreground. A wrong size is no reason to end a command.
pub(crate) fn resize(terminal: &File, [rows, columns]: Size) {
    let _ = tcsetwinsize(
        terminal,
        Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 },
    );
}

/// Makes `command` start as `user`, in `workdir` and a session of its own, with every signal in its
/// default state.
pub(crate) fn start_afresh(
    command: &mut Command,
    user: Account,
    on_terminal: bool,
    workdir: OsString,
    step_limit: Option<u64>,
) {
    let prepare = move || {
        for number in 1..=SIGNALS {
            // SAFETY: the default action is no function of ours. Signals that cannot be reset fail.
            unsafe { libc::signal(number, libc::SIG_DFL) };
        }
        set_blocked(&SignalSet::default())?;
        process::setsid()?;
        if let Some(limit) = step_limit {
            // If the host has lowered this limit, the command runs and its records have no step.
            let _ = set_limit(Resource::Locks, limit);
        }
        if on_terminal {
            process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        become_user(&user).ok_or_else(|| io::Error::from_raw_os_error(NO_SUCH_ID))?;
        // Here, and not in `Command`, so that its failure can be told from the program's.
        std::env::set_current_dir(&workdir).map_err(|error| {
            io::Error::from_raw_os_error(IN_WORKDIR + error.raw_os_error().unwrap_or_default())
        })?;
        // When memory runs out the kernel must pick the command, and leave us to report it.
        set_traceable(true)?;
        fs::write("/proc/self/oom_score_adj", "1000")
    };
    // SAFETY: the init has one thread, so the child inherits no lock that is held.
    unsafe { command.pre_exec(prepare) };
}

fn become_user(Account { uid, gid, groups, .. }: &Account) -> Option<()> {
    // To the kernel this number means "no change".
    let valid = |id: &u32| Some(*id).filter(|id| *id != u32::MAX);
    let (uid, gid) = (Uid::from_raw(valid(uid)?), Gid::from_raw(valid(gid)?));
    let groups = Vec::from_iter(groups.iter().filter_map(valid).map(Gid::from_raw));
    // A group may lie beyond the sandbox's ids, and then owns no file there.
    thread::set_thread_groups(&groups).or_else(|_| thread::set_thread_groups(&[])).ok()?;
    thread::set_thread_res_gid(gid, gid, gid)
        .and_then(|()| thread::set_thread_res_uid(uid, uid, uid))
        .ok()
}

fn set_blocked(set: &SignalSet) -> io::Result<()> {
    // SAFETY: `set` is as large as a sigset_t, and the old set may be null.
    check(unsafe { libc::sigprocmask(libc::SIG_SETMASK, set.as_ptr().cast(), ptr::null_mut()) })
        .map(drop)
}

pub(crate) fn check(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

type SignalSet = [u64; 16];

/// A `pollfd`: a descriptor and what to wait for. Its closing at the other end always counts.
#[repr(C)]
pub(crate) struct Poll {
    fd: c_int,
    wanted: c_short,
    found: c_short,
}

impl Poll {
    pub(crate) const NOTHING: Self = Self { fd: -1, wanted: 0, found: 0 };

    pub(crate) fn closed(file: &File) -> Self {
        Self { fd: file.as_raw_fd(), ..Self::NOTHING }
    }

    pub(crate) fn read(file: &File) -> Self {
        Self { wanted: POLLIN, ..Self::closed(file) }
    }

    pub(crate) fn write(file: &File) -> Self {
        Self { wanted: POLLOUT, ..Self::closed(file) }
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.found != 0
    }
}

/// Linux has this many signals.
const SIGNALS: c_int = 64;
