//! The system calls that booting needs and `std` lacks.

use std::ffi::{CString, c_char, c_int, c_long, c_ulong};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::time::Duration;

pub(super) const READ_ONLY: u64 = 1;
pub(super) const NO_SETUID: u64 = 2;
pub(super) const NO_DEVICES: u64 = 4;
pub(super) const MOVE: u64 = 0x2000;

pub(super) fn mount(from: &str, to: &str, kind: &str, flags: u64, data: &str) -> io::Result<()> {
    let [from, to, kind, data] = [from, to, kind, data].map(CString::new);
    let (from, to, kind, data) = (from?, to?, kind?, data?);
    // SAFETY: all four are C strings that outlive the call.
    check(unsafe { c::mount(from.as_ptr(), to.as_ptr(), kind.as_ptr(), flags, data.as_ptr()) })
}

pub(super) fn load_module(module: &File) -> io::Result<()> {
    // SAFETY: finit_module takes a descriptor, a C string and flags.
    check(unsafe { c::syscall(SYS_FINIT_MODULE, module.as_raw_fd(), c"".as_ptr(), 0) })
}

pub(super) fn set_hostname(name: &str) -> io::Result<()> {
    // SAFETY: the pointer and the length describe `name`.
    check(unsafe { c::sethostname(name.as_ptr(), name.len()) })
}

pub(super) fn set_time(since_1970: Duration) -> io::Result<()> {
    check(c::clock_settime(0, &[since_1970.as_secs(), since_1970.subsec_nanos().into()]))
}

pub(super) fn limit_open_files(limit: u64) -> io::Result<()> {
    check(c::setrlimit(RLIMIT_NOFILE, &[limit, limit]))
}

pub(super) fn route_netlink() -> io::Result<File> {
    socket(AF_NETLINK, SOCK_RAW)
}

pub(super) fn dial_host(port: u32) -> io::Result<File> {
    let socket = socket(AF_VSOCK, SOCK_STREAM)?;
    // A little-endian sockaddr_vm.
    let address = [AF_VSOCK.cast_unsigned(), port, HOST_CID, 0];
    // SAFETY: the pointer and the length describe `address`.
    check(unsafe { c::connect(socket.as_raw_fd(), address.as_ptr(), 16) })?;
    Ok(socket)
}

pub(super) fn is_writable(file: &File) -> bool {
    // A little-endian pollfd: the events that were found are the high half of the second number.
    let mut poll = [file.as_raw_fd(), POLLOUT];
    let no_wait = [0_u64; 2];
    // SAFETY: there is one pollfd, the timeout is a timespec, and the signal mask may be null.
    unsafe { c::ppoll(&mut poll, 1, &no_wait, std::ptr::null()) };
    poll[1] >> 16 == POLLOUT
}

/// Resets the machine, which makes the VMM exit.
pub(super) fn halt() -> ! {
    c::tcdrain(2);
    c::reboot(RESTART);
    // The kernel panics, and resets the machine too.
    std::process::exit(1)
}

fn socket(family: c_int, kind: c_int) -> io::Result<File> {
    let fd = c::socket(family, kind | SOCK_CLOEXEC, 0);
    // SAFETY: the descriptor is new, and has no other owner.
    check(fd).map(|()| unsafe { File::from_raw_fd(fd) })
}

fn check(result: impl Into<c_long>) -> io::Result<()> {
    if result.into() < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

mod c {
    use super::{c_char, c_int, c_long, c_ulong};

    type Text = *const c_char;

    unsafe extern "C" {
        pub(super) safe fn clock_settime(clock: c_int, time: &[u64; 2]) -> c_int;
        pub(super) fn connect(fd: c_int, address: *const u32, length: u32) -> c_int;
        pub(super) fn mount(from: Text, to: Text, kind: Text, flags: c_ulong, data: Text) -> c_int;
        pub(super) fn ppoll(
            poll: &mut [c_int; 2],
            count: c_ulong,
            timeout: &[u64; 2],
            mask: *const u8,
        ) -> c_int;
        pub(super) safe fn reboot(command: c_int) -> c_int;
        pub(super) fn sethostname(name: *const u8, length: usize) -> c_int;
        pub(super) safe fn setrlimit(resource: c_int, limits: &[u64; 2]) -> c_int;
        pub(super) safe fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int;
        pub(super) fn syscall(number: c_long, ...) -> c_long;
        pub(super) safe fn tcdrain(fd: c_int) -> c_int;
    }
}

const AF_NETLINK: c_int = 16;
const AF_VSOCK: c_int = 40;
const HOST_CID: u32 = 2;
const POLLOUT: c_int = 4;
const RESTART: c_int = 0x0123_4567;
const RLIMIT_NOFILE: c_int = 7;
const SOCK_CLOEXEC: c_int = 0o2_000_000;
const SOCK_RAW: c_int = 3;
const SOCK_STREAM: c_int = 1;
const SYS_FINIT_MODULE: c_long = if cfg!(target_arch = "x86_64") { 313 } else { 273 };
