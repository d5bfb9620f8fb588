//! The load generator: a thread in each guest, with any number of connections on it.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use hickory_proto::op::{Message, Query};
use hickory_proto::rr::{Name, RecordType};
use outgate_lab::{Lab, Namespace, PATIENCE};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpSocket;
use tokio::task::JoinSet;

use crate::origin::Origin;
use crate::usage::cores;
use crate::wire::{self, Order};

/// A number of equal connections.
#[derive(Clone, Copy)]
pub(crate) struct Load {
    pub(crate) order: Order,
    pub(crate) connections: usize,
    /// How many are at work at once, over all guests.
    pub(crate) streams: usize,
}

impl Load {
    /// Makes the connections from these guests, and returns those that the order holds open.
    pub(crate) fn run(
        self,
        guests: &[Namespace],
        to: SocketAddr,
        origin: &Origin,
    ) -> Result<Vec<Held>> {
        Job::new(self, to, origin, Vec::new()).share_out(guests)
    }

    /// Makes each connection from the next of any number of guests, on a thread for each core.
    pub(crate) fn roam(self, guests: &[Namespace], origin: &Origin) -> Result<()> {
        let homes: Vec<_> = guests.iter().cycle().take(cores()).cloned().collect();
        Job::new(self, origin.address, origin, guests.into()).share_out(&homes).map(drop)
    }
}

/// An open connection. It blocks, and no event loop watches it.
pub(crate) type Held = std::net::TcpStream;

/// Looks the origin up from `guest`, as a client does before it connects.
pub(crate) fn look_up(guest: &Namespace, origin: IpAddr) -> Result<()> {
    let mut query = Message::query();
    query.add_query(Query::query(Name::from_ascii(Origin::NAME)?, RecordType::A));
    let (socket, mut reply) = (guest.udp((Lab::RESOLVER, 53))?, [0; 512]);
    socket.send(&query.to_vec()?)?;
    let length = socket.recv(&mut reply).context("no answer to a lookup")?;
    let answers = Message::from_vec(&reply[..length])?.answers;
    let found = answers.iter().any(|answer| answer.data.ip_addr() == Some(origin));
    ensure!(found, "a lookup of the origin gave {answers:?}");
    Ok(())
}

struct Job {
    load: Load,
    to: SocketAddr,
    opening: Vec<u8>,
    begun: AtomicUsize,
    /// Where its sockets are made, in turn, unless that is each thread's own guest.
    itinerary: Vec<Namespace>,
}

impl Job {
    fn new(load: Load, to: SocketAddr, origin: &Origin, itinerary: Vec<Namespace>) -> Arc<Self> {
        let opening = [&origin.hello[..], &load.order.encode()].concat();
        Arc::new(Self { load, to, opening, begun: 0.into(), itinerary })
    }

    fn share_out(self: Arc<Self>, guests: &[Namespace]) -> Result<Vec<Held>> {
        let streams = self.load.streams;
        thread::scope(|scope| {
            let start = |(index, guest): (usize, &Namespace)| {
                let streams = (index..streams).step_by(guests.len()).count();
                let (job, guest) = (self.clone(), guest.clone());
                scope.spawn(move || guest.enter(|| job.drive(streams))?)
            };
            let threads: Vec<_> = guests.iter().take(streams).enumerate().map(start).collect();
            let mut held = Vec::new();
            for thread in threads {
                held.extend(thread.join().map_err(|_| anyhow!("the load generator panicked"))??);
            }
            Ok(held)
        })
    }

    fn drive(self: Arc<Self>, streams: usize) -> Result<Vec<Held>> {
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let tasks: JoinSet<_> = (0..streams).map(|_| self.clone().stream()).collect();
            let ends = tokio::time::timeout(PATIENCE, tasks.join_all()).await;
            let held: Result<Vec<_>> = ends.context("the load stalled")?.into_iter().collect();
            Ok(held?.into_iter().flatten().collect())
        })
    }

    /// One connection after another, until the job has had its number.
    async fn stream(self: Arc<Self>) -> Result<Vec<Held>> {
        let (order, mut held) = (self.load.order, Vec::new());
        while let number = self.begun.fetch_add(1, Relaxed)
            && number < self.load.connections
        {
            let socket = match number.checked_rem(self.itinerary.len()) {
                Some(stop) => self.itinerary[stop].enter(TcpSocket::new_v4)??,
                None => TcpSocket::new_v4()?,
            };
            let mut stream = socket.connect(self.to).await.context("cannot connect")?;
            stream.set_nodelay(true)?;
            stream.write_all(&self.opening).await.context("cannot send the hello")?;
            wire::receive(&stream, order.go_ahead()).await.context("no go-ahead")?;
            wire::send(&mut stream, order.up).await.context("cannot upload")?;
            wire::receive(&stream, order.down).await.context("cannot download")?;
            if order.hold {
                stream.write_all(&wire::FINISHED).await.context("cannot end the handshake")?;
                let stream = stream.into_std()?;
                stream.set_nonblocking(false)?;
                stream.set_read_timeout(Some(PATIENCE))?;
                held.push(stream);
            } else {
                // The origin closes first, which keeps TIME_WAIT from using up the client's ports.
                ensure!(stream.read(&mut [0]).await? == 0, "the download is too long");
            }
        }
        Ok(held)
    }
}
