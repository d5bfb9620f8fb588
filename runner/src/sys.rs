//! The calls that have no safe wrapper.

use std::ffi::{c_int, c_void};
use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{io, mem, ptr};

use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

/// Keeps the descriptors that our caller left open from the processes that we start.
pub(crate) fn close_inherited_on_exec() {
    // SAFETY: close_range takes three integers, and with this flag it closes nothing.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
}

/// Gives the calling thread a mount namespace, working directory and umask of its own.
pub(crate) fn unshare_mounts() -> io::Result<()> {
    // SAFETY: the hazard of unshare is a private descriptor table, which is not asked for.
    Ok(unsafe { unshare_unsafe(UnshareFlags::FS | UnshareFlags::NEWNS) }?)
}

/// Sets `MOUNT_ATTR_*` flags on a mount and cuts it off from mounts that the host makes later.
pub(crate) fn restrict_mount(mount: impl AsFd, flags: u64, recursive: bool) -> io::Result<()> {
    let attributes = libc::mount_attr {
        attr_set: flags,
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: 0,
    };
    mount_setattr(mount.as_fd(), &attributes, recursive)
}

/// Translates the owners in a tree of mounts that is not attached yet through a user namespace.
pub(crate) fn map_owners(tree: impl AsFd, namespace: &File) -> io::Result<()> {
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_IDMAP,
        attr_clr: 0,
        propagation: 0,
        userns_fd: namespace.as_raw_fd().cast_unsigned().into(),
    };
    mount_setattr(tree.as_fd(), &attributes, true)
}

fn mount_setattr(
    mount: BorrowedFd,
    attributes: &libc::mount_attr,
    recursive: bool,
) -> io::Result<()> {
    let flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    let (fd, size) = (mount.as_raw_fd(), size_of_val(attributes));
    // SAFETY: the path is a C string, and the pointer and the size describe `attributes`.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            fd,
            c"".as_ptr(),
            flags,
            ptr::from_ref(attributes),
            size,
        )
    };
    check(result).map(drop)
}

/// Takes the lock on one byte of `file` until that is closed, and tells whether it was free.
pub(crate) fn try_lock_byte(file: &File, offset: u32) -> io::Result<bool> {
    // SAFETY: all zeroes is a valid flock, whose start counts from the beginning of the file.
    let mut lock: libc::flock = unsafe { mem::zeroed() };
    (lock.l_type, lock.l_start, lock.l_len) = (1, offset.into(), 1);
    const _: () = assert!(libc::F_WRLCK == 1);
    // SAFETY: F_OFD_SETLK reads one flock.
    match check(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &raw const lock) }) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
        locked => locked.map(|_| true),
    }
}

/// The number of a loop device that was free a moment ago.
pub(crate) fn free_loop_device(control: &File) -> io::Result<c_int> {
    const LOOP_CTL_GET_FREE: libc::Ioctl = 0x4c82;
    // SAFETY: the request takes no argument.
    check(unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE) })
}

/// Puts `image` behind a loop device, for as long as the device is open or mounted. The device is
/// read-only if the image was opened so.
pub(crate) fn attach_loop_device(device: &File, image: &File, block: u32) -> io::Result<()> {
    const LOOP_CONFIGURE: libc::Ioctl = 0x4c0a;
    const AUTOCLEAR_AND_DIRECT_IO: u32 = 4 | 16;
    // struct loop_config, as words: the descriptor, the block size, and the flags of its loop_info64.
    let mut config = [0_u32; 76];
    (config[0], config[1]) = (image.as_raw_fd().cast_unsigned(), block);
    config[15] = AUTOCLEAR_AND_DIRECT_IO;
    // SAFETY: the request reads 304 bytes.
    check(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE, config.as_ptr()) }).map(drop)
}

/// Makes a user namespace with these maps and no process in it.
pub(crate) fn user_namespace(uid_map: &str, gid_map: &str) -> io::Result<File> {
    extern "C" fn leave(_: *mut c_void) -> c_int {
        0
    }

    // Only a new process can make one. It exits at once, and its namespace stays reachable until it
    // is reaped; it raises no SIGCHLD, so that nothing else reaps it.
    let mut stack = vec![0u128; 4096];
    let top = stack.as_mut_ptr_range().end.cast();
    let flags = libc::CLONE_NEWUSER | libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_FILES;
    // SAFETY: the child touches only its own aligned stack, which outlives it because CLONE_VFORK
    // holds this thread until it has exited.
    let pid = check(unsafe { libc::clone(leave, top, flags, ptr::null_mut()) })?;

    let namespace = fs::write(format!("/proc/{pid}/uid_map"), uid_map)
        .and_then(|()| fs::write(format!("/proc/{pid}/gid_map"), gid_map))
        .and_then(|()| File::open(format!("/proc/{pid}/ns/user")));
    // SAFETY: the status may be null.
    unsafe { libc::waitpid(pid, ptr::null_mut(), libc::__WALL) };
    namespace
}

/// Makes `command` start in the mount namespace `mounts`, with `inherited` numbered from `first`,
/// and in a session of its own, where no terminal's signal reaches it. It may join a `network` too.
pub(crate) fn start_apart(
    command: &mut Command,
    mounts: OwnedFd,
    network: Option<File>,
    inherited: &[OwnedFd],
    first: RawFd,
) -> io::Result<()> {
    // Copies above the wanted numbers cannot be overwritten before their turn.
    let above = inherited.iter().fold(first, |number, _| number + 1);
    let copies = inherited.iter().map(|fd| fcntl_dupfd_cloexec(fd, above));
    let copies = copies.collect::<Result<Vec<_>, _>>()?;
    let prepare = move || {
        rustix::process::setsid()?;
        move_into_link_name_space(mounts.as_fd(), Some(LinkNameSpaceType::Mount))?;
        if let Some(network) = &network {
            move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))?;
        }
        for (copy, number) in copies.iter().zip(first..) {
            // SAFETY: this is the child, which never again uses what had that number.
            check(unsafe { libc::dup2(copy.as_raw_fd(), number) })?;
        }
        Ok(())
    };
    // SAFETY: the closure makes system calls only; it neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
    Ok(())
}

/// Has the kernel kill `command` when the thread that starts it ends. A change of user undoes this,
/// so it must come after any.
pub(crate) fn die_with_thread(command: &mut Command) {
    let parent = getpid();
    let prepare = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid() == Some(parent) { Ok(()) } else { Err(rustix::io::Errno::SRCH.into()) }
    };
    // SAFETY: the closure makes system calls only; it neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
}

/// Makes `command` start as no descendant of ours, in a session of its own.
pub(crate) fn start_detached(command: &mut Command) {
    let detach = || {
        rustix::process::setsid()?;
        // SAFETY: this process has one thread. The new one goes on to the program, and this one ends
        // without running any handler.
        if check(unsafe { libc::fork() })? != 0 {
            // SAFETY: see above.
            unsafe { libc::_exit(0) }
        }
        Ok(())
    };
    // SAFETY: the closure makes system calls only.
    unsafe { command.pre_exec(detach) };
}

/// Makes this thread's reads of the terminal fail, not stop the process, while in the background.
pub(crate) fn refuse_background_stops() {
    // SAFETY: all zeroes is an empty sigset_t, and the old mask may be null.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigaddset(&mut set, libc::SIGTTIN);
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, ptr::null_mut());
    }
}

/// The kernel's `termios` of a terminal, as bytes.
pub(crate) fn terminal_modes(terminal: BorrowedFd) -> io::Result<Vec<u8>> {
    let mut modes = vec![0; outgate_guest::protocol::MODES_SIZE];
    // SAFETY: TCGETS writes that many bytes.
    check(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TCGETS, modes.as_mut_ptr()) })?;
    Ok(modes)
}

/// Whether this process ignores `signal`.
pub(crate) fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeroes is a valid sigaction, and a null new action changes nothing.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

pub(crate) fn check<T: Default + PartialOrd>(result: T) -> io::Result<T> {
    if result < T::default() { Err(io::Error::last_os_error()) } else { Ok(result) }
}
