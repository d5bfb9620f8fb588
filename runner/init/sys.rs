//! The system calls that `std` lacks. The init is built without cargo, so without the libc crate;
//! the numbers here are the same on x86-64 and AArch64.

use std::ffi::{OsString, c_int, c_short, c_ulong};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::ptr;

use crate::protocol::{MODES_SIZE, Size};

/// The size of one message from [`watch_children`].
pub(crate) const SIGNAL_INFO_SIZE: usize = 128;

/// Added to the error number of a start that failed on entering the working directory.
pub(crate) const IN_WORKDIR: c_int = 1 << 16;
pub(crate) const SIGTERM: u8 = 15;

/// Takes an inherited descriptor, and keeps it from commands.
pub(crate) fn inherit(fd: RawFd) -> io::Result<File> {
    // SAFETY: F_SETFD takes an integer.
    check(unsafe { fcntl(fd, F_SETFD, FD_CLOEXEC) })?;
    // SAFETY: fcntl found it open, and this runs once, before anything else is opened.
    Ok(unsafe { File::from_raw_fd(fd) })
}

pub(crate) fn is_root() -> bool {
    geteuid() == 0
}

/// Lets a pipe hold `size` bytes. If it is no pipe or the user has too many, it stays as it is.
pub(crate) fn widen(pipe: &File, size: usize) {
    // SAFETY: F_SETPIPE_SZ takes an integer.
    unsafe { fcntl(pipe.as_raw_fd(), F_SETPIPE_SZ, size) };
}

pub(crate) fn never_block(file: &File) -> io::Result<()> {
    // SAFETY: F_SETFL takes an integer.
    check(unsafe { fcntl(file.as_raw_fd(), F_SETFL, O_NONBLOCK) }).map(drop)
}

/// Sets whether processes of the same user may trace this one and look into its `/proc` folder.
pub(crate) fn set_traceable(traceable: bool) -> io::Result<()> {
    // SAFETY: PR_SET_DUMPABLE takes an integer.
    check(unsafe { prctl(PR_SET_DUMPABLE, c_ulong::from(traceable)) }).map(drop)
}

/// Installs a seccomp program, given as the bytes of its instructions.
pub(crate) fn install_filter(bytes: &[u8]) -> io::Result<()> {
    #[repr(C)]
    struct Program(u16, *const u8);

    let length = u16::try_from(bytes.len() / 8).map_err(io::Error::other)?;
    let program = Program(length, bytes.as_ptr());
    // SAFETY: `program` is a sock_fprog whose instructions outlive the call, which copies them.
    check(unsafe { prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &raw const program) }).map(drop)
}

/// A file that becomes readable when a child has died.
pub(crate) fn watch_children() -> io::Result<File> {
    let mut set = SignalSet::default();
    set[0] = 1 << (SIGCHLD - 1);
    set_blocked(&set)?;
    // SAFETY: `set` is as large as a sigset_t, and the new descriptor has no other owner.
    unsafe { check(signalfd(-1, &set, O_CLOEXEC)).map(|fd| File::from_raw_fd(fd)) }
}

/// Waits until at least one of them is ready.
pub(crate) fn wait(polls: &mut [Poll]) -> io::Result<()> {
    // SAFETY: the pointer and the count describe `polls`.
    match check(unsafe { poll(polls.as_mut_ptr(), polls.len(), -1) }) {
        Err(error) if error.kind() != io::ErrorKind::Interrupted => Err(error),
        _ => Ok(()),
    }
}

/// Collects one dead child, if there is one.
pub(crate) fn reap() -> Option<(i32, ExitStatus)> {
    let mut status = 0;
    // SAFETY: `status` is writable.
    let pid = unsafe { waitpid(-1, &mut status, WNOHANG) };
    (pid > 0).then(|| (pid, ExitStatus::from_raw(status)))
}

/// Signals a process, or a group if `target` is negative. One that has just died is no error.
pub(crate) fn send_signal(target: i32, signal: u8) {
    kill(target, signal.into());
}

/// The master and the device of a new terminal, which is not ours: it is to control a command.
pub(crate) fn open_terminal(modes: &[u8]) -> io::Result<(File, File)> {
    let open =
        |path: &str| File::options().read(true).write(true).custom_flags(O_NOCTTY).open(path);
    let (master, mut number) = (open("/dev/ptmx")?, 0 as c_int);
    // SAFETY: TIOCSPTLCK reads an integer, here 0 to unlock.
    check(unsafe { ioctl(master.as_raw_fd(), TIOCSPTLCK, &raw const number) })?;
    // SAFETY: TIOCGPTN writes an integer.
    check(unsafe { ioctl(master.as_raw_fd(), TIOCGPTN, &raw mut number) })?;
    let device = open(&format!("/dev/pts/{number}"))?;
    if modes.len() == MODES_SIZE {
        // SAFETY: TCSETS reads that many bytes.
        check(unsafe { ioctl(device.as_raw_fd(), TCSETS, modes.as_ptr()) })?;
    }
    Ok((master, device))
}

/// The kernel signals the job in the foreground. A wrong size is no reason to end a command.
pub(crate) fn resize(terminal: &File, [rows, columns]: Size) {
    // SAFETY: TIOCSWINSZ reads four 16-bit numbers.
    unsafe { ioctl(terminal.as_raw_fd(), TIOCSWINSZ, [rows, columns, 0, 0].as_ptr()) };
}

/// Makes `command` start in `workdir` and a session of its own, with every signal in its default
/// state and no way to gain privileges.
pub(crate) fn start_afresh(command: &mut Command, on_terminal: bool, workdir: OsString) {
    let prepare = move || {
        for number in 1..=SIGRTMAX {
            // SAFETY: the default action is no function of ours. Signals that cannot be reset fail.
            unsafe { signal(number, SIG_DFL) };
        }
        set_blocked(&SignalSet::default())?;
        check(setsid())?;
        if on_terminal {
            // SAFETY: TIOCSCTTY takes an integer.
            check(unsafe { ioctl(0, TIOCSCTTY, 0) })?;
        }
        // Here, and not in `Command`, so that its failure can be told from the program's.
        std::env::set_current_dir(&workdir).map_err(|error| {
            io::Error::from_raw_os_error(IN_WORKDIR + error.raw_os_error().unwrap_or_default())
        })?;
        let [on, unused]: [c_ulong; 2] = [1, 0];
        // SAFETY: PR_SET_NO_NEW_PRIVS takes four integers.
        check(unsafe { prctl(PR_SET_NO_NEW_PRIVS, on, unused, unused, unused) })?;
        // When memory runs out the kernel must pick the command, and leave us to report it.
        set_traceable(true)?;
        fs::write("/proc/self/oom_score_adj", "1000")
    };
    // SAFETY: the init has one thread, so the child inherits no lock that is held.
    unsafe { command.pre_exec(prepare) };
}

fn set_blocked(set: &SignalSet) -> io::Result<()> {
    // SAFETY: `set` is as large as a sigset_t, and the old set may be null.
    check(unsafe { sigprocmask(SIG_SETMASK, set, ptr::null_mut()) }).map(drop)
}

fn check(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

type SignalSet = [u64; 16];

/// A descriptor and what to wait for. Its closing at the other end always counts.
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

unsafe extern "C" {
    fn fcntl(fd: c_int, command: c_int, ...) -> c_int;
    safe fn geteuid() -> u32;
    fn ioctl(fd: c_int, request: c_ulong, ...) -> c_int;
    safe fn kill(pid: c_int, signal: c_int) -> c_int;
    fn poll(polls: *mut Poll, count: usize, timeout: c_int) -> c_int;
    fn prctl(option: c_int, ...) -> c_int;
    safe fn setsid() -> c_int;
    fn signal(number: c_int, action: usize) -> usize;
    fn signalfd(fd: c_int, set: *const SignalSet, flags: c_int) -> c_int;
    fn sigprocmask(how: c_int, set: *const SignalSet, old: *mut SignalSet) -> c_int;
    fn waitpid(pid: c_int, status: *mut c_int, options: c_int) -> c_int;
}

const F_SETFD: c_int = 2;
const F_SETFL: c_int = 4;
const F_SETPIPE_SZ: c_int = 1031;
const FD_CLOEXEC: c_int = 1;
const O_CLOEXEC: c_int = 0o2_000_000;
const O_NOCTTY: c_int = 0o400;
const O_NONBLOCK: c_int = 0o4000;
const POLLIN: c_short = 1;
const POLLOUT: c_short = 4;
const PR_SET_DUMPABLE: c_int = 4;
const PR_SET_NO_NEW_PRIVS: c_int = 38;
const PR_SET_SECCOMP: c_int = 22;
const SECCOMP_MODE_FILTER: c_ulong = 2;
const SIG_DFL: usize = 0;
const SIG_SETMASK: c_int = 2;
const SIGCHLD: c_int = 17;
const SIGRTMAX: c_int = 64;
const TCSETS: c_ulong = 0x5402;
const TIOCGPTN: c_ulong = 0x8004_5430;
const TIOCSCTTY: c_ulong = 0x540e;
const TIOCSPTLCK: c_ulong = 0x4004_5431;
const TIOCSWINSZ: c_ulong = 0x5414;
const WNOHANG: c_int = 1;
