//! The system calls that `std` lacks.

use std::ffi::{OsString, c_int, c_short};
use std::fs::{self, File};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::{io, ptr};

use libc::{POLLIN, POLLOUT};
use rustix::process::{self, DumpableBehavior, WaitOptions};
use rustix::termios::{Winsize, tcsetwinsize};

use crate::protocol::{MODES_SIZE, Size};

/// The size of one message from [`watch_children`].
pub(crate) const SIGNAL_INFO_SIZE: usize = 128;

/// Added to the error number of a start that failed on entering the working directory.
pub(crate) const IN_WORKDIR: c_int = 1 << 16;
pub(crate) const SIGTERM: u8 = 15;

/// Takes an inherited descriptor, and keeps it from commands.
pub(crate) fn inherit(fd: RawFd) -> io::Result<File> {
    // SAFETY: F_SETFD takes an integer.
    check(unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) })?;
    // SAFETY: fcntl found it open, and this runs once, before anything else is opened.
    Ok(unsafe { File::from_raw_fd(fd) })
}

pub(crate) fn is_root() -> bool {
    process::geteuid().is_root()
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

/// Waits until at least one of them is ready.
pub(crate) fn wait(polls: &mut [Poll]) -> io::Result<()> {
    // SAFETY: the pointer and the count describe `polls`.
    match check(unsafe { libc::poll(polls.as_mut_ptr().cast(), polls.len() as libc::nfds_t, -1) }) {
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

/// Makes `command` start in `workdir` and a session of its own, with every signal in its default
/// state and no way to gain privileges.
pub(crate) fn start_afresh(command: &mut Command, on_terminal: bool, workdir: OsString) {
    let prepare = move || {
        for number in 1..=SIGNALS {
            // SAFETY: the default action is no function of ours. Signals that cannot be reset fail.
            unsafe { libc::signal(number, libc::SIG_DFL) };
        }
        set_blocked(&SignalSet::default())?;
        process::setsid()?;
        if on_terminal {
            process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        // Here, and not in `Command`, so that its failure can be told from the program's.
        std::env::set_current_dir(&workdir).map_err(|error| {
            io::Error::from_raw_os_error(IN_WORKDIR + error.raw_os_error().unwrap_or_default())
        })?;
        rustix::thread::set_no_new_privs(true)?;
        // When memory runs out the kernel must pick the command, and leave us to report it.
        set_traceable(true)?;
        fs::write("/proc/self/oom_score_adj", "1000")
    };
    // SAFETY: the init has one thread, so the child inherits no lock that is held.
    unsafe { command.pre_exec(prepare) };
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
