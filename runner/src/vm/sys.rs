//! The calls that starting a VMM needs and that have no safe wrapper.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{io, mem};

use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::{Gid, Resource, Rlimit, Uid, setrlimit, setsid};
use rustix::thread::{
    LinkNameSpaceType, UnshareFlags, move_into_link_name_space, set_no_new_privs,
    set_thread_groups, set_thread_res_gid, set_thread_res_uid, unshare_unsafe,
};

use crate::thread::on_new_thread;

/// Where a child goes before it executes.
pub(super) struct ChildSetup {
    /// The `cgroup.procs` of each cgroup to join.
    pub(super) cgroups: Vec<File>,
    /// Its network namespace, or else it gets an empty one.
    pub(super) network: Option<File>,
    /// The user and group to become.
    pub(super) user: Option<u32>,
    /// That user's one further group.
    pub(super) group: Option<u32>,
}

/// Makes `command` start in `setup` and in a session of its own, with `files` numbered from `first`.
pub(super) fn start_confined(
    command: &mut Command,
    setup: ChildSetup,
    files: &[BorrowedFd],
    first: RawFd,
) -> io::Result<()> {
    // Copies above the wanted numbers cannot be overwritten before their turn.
    let above = files.iter().fold(first, |number, _| number + 1);
    let copies = files.iter().map(|fd| fcntl_dupfd_cloexec(fd, above));
    let copies = copies.collect::<Result<Vec<_>, _>>()?;
    let prepare = move || {
        setsid()?;
        setup.cgroups.iter().try_for_each(|procs| rustix::io::write(procs, b"0").map(drop))?;
        match &setup.network {
            Some(namespace) => join_network(namespace)?,
            // SAFETY: the hazard of unshare is a private descriptor table, which is not asked for.
            None => unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?,
        }
        setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
        if let Some(id) = setup.user {
            let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
            set_thread_groups(setup.group.map(Gid::from_raw).as_slice())?;
            set_thread_res_gid(gid, gid, gid)?;
            set_thread_res_uid(uid, uid, uid)?;
            set_no_new_privs(true)?;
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

/// Opens the tap `name` in `namespace`, for frames that carry virtio's header.
pub(super) fn open_tap(namespace: &Path, name: &str) -> io::Result<File> {
    let open = || {
        join_network(&File::open(namespace)?)?;
        let tap = File::options().read(true).write(true).open("/dev/net/tun")?;
        // SAFETY: all zeroes is a valid ifreq.
        let mut request: libc::ifreq = unsafe { mem::zeroed() };
        request
            .ifr_name
            .iter_mut()
            .zip(name.bytes())
            .for_each(|(to, from)| *to = libc::c_char::from_ne_bytes([from]));
        let flags = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR;
        request.ifr_ifru.ifru_flags = flags.try_into().map_err(io::Error::other)?;
        // SAFETY: TUNSETIFF reads and writes an ifreq.
        check(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })?;
        Ok(tap)
    };
    // A thread that has left the host's network is of no other use, so it is a new one.
    on_new_thread(open)?
}

/// The rate of the processor's cycle counter, measured over a few milliseconds.
#[cfg(target_arch = "x86_64")]
pub(super) fn cycles_per_millisecond() -> u128 {
    use std::time::{Duration, Instant};

    // SAFETY: every x86-64 processor has the instruction.
    let cycles = || unsafe { std::arch::x86_64::_rdtsc() };
    // Of several readings, the quickest is one that nothing interrupted.
    let reading = || {
        let tries = [(); 16].map(|()| (cycles(), Instant::now(), cycles()));
        let quickest =
            tries.into_iter().min_by_key(|(before, _, after)| after.wrapping_sub(*before));
        quickest.map_or((0, Instant::now()), |(before, time, _)| (before, time))
    };
    let (first, start) = reading();
    std::thread::sleep(Duration::from_millis(10));
    let (last, end) = reading();
    u128::from(last.wrapping_sub(first)) * 1_000_000 / (end - start).as_nanos()
}

/// No guest starts on such a host.
#[cfg(not(target_arch = "x86_64"))]
pub(super) fn cycles_per_millisecond() -> u128 {
    0
}

fn join_network(namespace: &File) -> io::Result<()> {
    Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
}

fn check(result: i32) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
