//! `/dev/init connect PORT`: the sandbox's end of a connection to a published port.
//!
//! It relays between its stdio and the server. If it is killed, the server is reset.
//! `/dev/init call NAME GROUP` does the same for an abstract Unix socket.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, TcpStream, UdpSocket};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use rustix::net::sockopt::set_socket_linger;
use rustix::process::{Pid, Signal, kill_process_group};

use crate::protocol::CLOSED;

pub(crate) fn relay(port: u16) -> io::Result<()> {
    let server = dial(port)?;
    server.set_nodelay(true)?;
    set_socket_linger(&server, Some(Duration::ZERO))?;
    // Rust's own stdout would hold back a line that has no end.
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    rustix::stdio::dup2_stdout(io::stderr())?;

    let requests = server.try_clone()?;
    let upload = thread::Builder::new().spawn(move || {
        // A server may answer and close before it has read everything.
        let _ = copy(&mut io::stdin().lock(), &mut &requests);
        let _ = requests.shutdown(Shutdown::Write);
    })?;
    copy(&mut &server, &mut output)?;
    io::stderr().write_all(&[CLOSED])?;
    drop(output);
    upload.join().map_err(|_| io::ErrorKind::Other)?;
    Ok(set_socket_linger(&server, None)?)
}

/// Ends when either side does. If the client leaves once the server has begun to answer, the server's
/// process `group` gets SIGINT.
pub(crate) fn call(name: &[u8], group: Pid) -> io::Result<()> {
    static HAS_LEFT: AtomicBool = AtomicBool::new(false);
    let server = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
    let requests = server.try_clone()?;
    thread::Builder::new().spawn(move || {
        let _ = copy(&mut io::stdin().lock(), &mut &requests);
        HAS_LEFT.store(true, Ordering::SeqCst);
        let _ = requests.shutdown(Shutdown::Both);
    })?;
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let is_abandoned = match copy(&mut &server, &mut output) {
        Ok(answered) => answered > 0 && HAS_LEFT.load(Ordering::SeqCst),
        Err(error) => error.kind() == io::ErrorKind::BrokenPipe,
    };
    if is_abandoned {
        let _ = server.shutdown(Shutdown::Both);
        kill_process_group(group, Signal::INT)?;
    }
    Ok(())
}

/// Hiding the types keeps `io::copy` from `splice`, which would lock the pipe while it waits for the
/// socket, and so hold up init at the pipe's other end.
pub(crate) fn copy(from: &mut dyn Read, to: &mut dyn Write) -> io::Result<u64> {
    io::copy(from, to)
}

/// A server may listen on either loopback address, or only on the sandbox's own.
fn dial(port: u16) -> io::Result<TcpStream> {
    let own = || {
        // Connecting a UDP socket sends nothing, and tells which address would send.
        let probe = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
        probe.connect((Ipv4Addr::new(192, 0, 2, 1), port))?;
        TcpStream::connect((probe.local_addr()?.ip(), port))
    };
    TcpStream::connect((Ipv4Addr::LOCALHOST, port))
        .or_else(|_| TcpStream::connect((Ipv6Addr::LOCALHOST, port)))
        .or_else(|_| own())
}
