//! Threads that serve a socket until they are dropped.

use std::io::{self, ErrorKind};
use std::net::{Shutdown, SocketAddr, TcpStream, UdpSocket};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};

use socket2::{Domain, Socket, Type};

use crate::error::{Result, Step};
use crate::namespace::Namespace;

/// A serving thread. Dropping it closes the socket and every connection that is still open.
pub(crate) struct Server {
    socket: Socket,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    /// Serves each connection on a thread of its own. `accept` runs first, in order of arrival.
    pub(crate) fn tcp<Serve: FnOnce() -> io::Result<()> + Send + 'static>(
        namespace: &Namespace,
        address: SocketAddr,
        accept: impl Fn(Arc<TcpStream>) -> Serve + Send + 'static,
    ) -> Result<Self> {
        Self::start(namespace, address, Type::STREAM, move |listener| {
            let mut open: Vec<Weak<TcpStream>> = Vec::new();
            loop {
                let stream = match listener.accept() {
                    Ok((stream, _)) => Arc::new(TcpStream::from(stream)),
                    Err(error) if is_passing(&error) => continue,
                    Err(_) => break,
                };
                if open.len() == open.capacity() {
                    open.retain(|stream| stream.strong_count() > 0);
                }
                open.push(Arc::downgrade(&stream));
                // Clients that go away are what many tests are about, so errors are not reported.
                thread::spawn(accept(stream));
            }
            for stream in open.iter().filter_map(Weak::upgrade) {
                let _ = stream.shutdown(Shutdown::Both);
            }
        })
    }

    /// Sends each datagram's sender what `answer` makes of it.
    pub(crate) fn udp(
        namespace: &Namespace,
        address: SocketAddr,
        answer: impl Fn(&[u8]) -> Option<Vec<u8>> + Send + 'static,
    ) -> Result<Self> {
        Self::start(namespace, address, Type::DGRAM, move |socket| {
            let mut datagram = vec![0; 1 << 16];
            let socket = UdpSocket::from(socket);
            loop {
                // After a shutdown the call returns no sender, on which `std` would fail.
                match rustix::net::recvfrom(&socket, &mut datagram, rustix::net::RecvFlags::empty())
                {
                    Ok((length, _, Some(sender))) => {
                        if let Some(reply) = answer(&datagram[..length]) {
                            let flags = rustix::net::SendFlags::empty();
                            let _ = rustix::net::sendto(&socket, &reply, flags, &sender);
                        }
                    }
                    Err(rustix::io::Errno::INTR) => {}
                    Ok((_, _, None)) | Err(_) => break,
                }
            }
        })
    }

    fn start(
        namespace: &Namespace,
        address: SocketAddr,
        kind: Type,
        serve: impl FnOnce(Socket) + Send + 'static,
    ) -> Result<Self> {
        // The thread starts inside too, so that no handler can ever dial the machine's network.
        let start = || {
            let socket = Socket::new(Domain::for_address(address), kind, None)?;
            socket.bind(&address.into())?;
            if kind == Type::STREAM {
                socket.set_tcp_nodelay(true)?;
                socket.listen(BACKLOG)?;
            }
            let served = socket.try_clone()?;
            Ok(Self { socket, thread: Some(thread::spawn(move || serve(served))) })
        };
        namespace.attempt(start).step(format!("listen on {address}"))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // This wakes the thread, even on a UDP socket, where it also reports "not connected".
        let _ = self.socket.shutdown(Shutdown::Both);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

fn is_passing(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::ConnectionAborted)
}

const BACKLOG: i32 = 4096;
