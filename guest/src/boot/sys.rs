//! The system calls that booting needs and `std` lacks.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::mount::MountFlags;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::system::{self, RebootCommand};
use rustix::time::{ClockId, clock_settime};

pub(super) fn mount(
    from: &str,
    to: &str,
    kind: &str,
    flags: MountFlags,
    data: &str,
) -> io::Result<()> {
    Ok(rustix::mount::mount(from, to, kind, flags, &*CString::new(data)?)?)
}

pub(super) fn load_module(module: &File) -> io::Result<()> {
    Ok(system::finit_module(module, c"", 0)?)
}

pub(super) fn set_hostname(name: &str) -> io::Result<()> {
    Ok(system::sethostname(name.as_bytes())?)
}

pub(super) fn set_time(since_1970: Duration) -> io::Result<()> {
    Ok(clock_settime(ClockId::Realtime, since_1970.try_into().map_err(io::Error::other)?)?)
}

pub(super) fn route_netlink() -> io::Result<File> {
    Ok(socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?.into())
}

pub(super) fn dial_host(port: u32) -> io::Result<File> {
    let socket = socket_with(AddressFamily::VSOCK, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    // A little-endian sockaddr_vm.
    let address = [libc::AF_VSOCK.cast_unsigned(), port, libc::VMADDR_CID_HOST, 0];
    // SAFETY: the pointer and the length describe `address`.
    crate::sys::check(unsafe { libc::connect(socket.as_raw_fd(), address.as_ptr().cast(), 16) })?;
    Ok(socket.into())
}

pub(super) fn is_writable(file: &File) -> bool {
    let mut polls = [PollFd::new(file, PollFlags::OUT)];
    poll(&mut polls, Some(&Timespec::default())).is_ok() && polls[0].revents() == PollFlags::OUT
}

/// Resets the machine, which makes the VMM exit.
pub(super) fn halt() -> ! {
    let _ = rustix::termios::tcdrain(io::stderr());
    let _ = system::reboot(RebootCommand::Restart);
    // The kernel panics, and resets the machine too.
    std::process::exit(1)
}
