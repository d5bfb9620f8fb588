//! A server that does as little as it can: no thread, buffer or record for a connection.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Result, ensure};
use outgate_lab::{Lab, wait_until};
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::Runtime;

use crate::wire::{self, Order};

/// Serves [`Order`]s in the lab's internet until it is dropped.
pub(crate) struct Origin {
    pub(crate) address: SocketAddr,
    /// What each client must open with.
    pub(crate) hello: Arc<[u8]>,
    counts: Arc<Counts>,
    _runtime: Runtime,
}

#[derive(Default)]
struct Counts {
    open: AtomicUsize,
    served: AtomicUsize,
}

impl Origin {
    pub(crate) const NAME: &str = "origin.example.test";

    pub(crate) fn start(lab: &Lab) -> Result<Self> {
        let address = SocketAddr::new(lab.name(Self::NAME), 443);
        lab.internet().add_address("lo", &format!("{}/32", address.ip()))?;
        let socket = lab.internet().enter(TcpSocket::new_v4)??;
        // Accepted sockets inherit it.
        socket.set_nodelay(true)?;
        socket.bind(address)?;

        let hello: Arc<[u8]> = wire::hello(lab, Self::NAME)?.into();
        let (runtime, counts) = (Runtime::new()?, Arc::<Counts>::default());
        let listener = runtime.block_on(async { socket.listen(BACKLOG) })?;
        runtime.spawn(accept(listener, hello.clone(), counts.clone()));
        Ok(Self { address, hello, counts, _runtime: runtime })
    }

    /// How many connections are open.
    pub(crate) fn open(&self) -> usize {
        self.counts.open.load(Relaxed)
    }

    /// Waits for every connection to end, and requires that this many orders were filled since the
    /// last call.
    pub(crate) fn confirm(&self, orders: usize) -> Result<()> {
        wait_until("the origin's connections end", || self.open() == 0)?;
        let served = self.counts.served.swap(0, Relaxed);
        ensure!(served == orders, "the origin filled {served} orders of {orders}");
        Ok(())
    }
}

async fn accept(listener: TcpListener, hello: Arc<[u8]>, counts: Arc<Counts>) {
    loop {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => return eprintln!("the origin cannot accept: {error}"),
        };
        let (hello, counts) = (hello.clone(), counts.clone());
        counts.open.fetch_add(1, Relaxed);
        tokio::spawn(async move {
            if let Err(error) = serve(stream, &hello, &counts).await {
                eprintln!("the origin cannot fill an order: {error}");
            }
            counts.open.fetch_sub(1, Relaxed);
        });
    }
}

async fn serve(mut stream: TcpStream, hello: &[u8], counts: &Counts) -> Result<()> {
    let mut opening = vec![0; hello.len() + Order::BYTES];
    stream.read_exact(&mut opening).await?;
    let (greeting, order) = opening.split_at(hello.len());
    ensure!(greeting == hello, "the hello changed on its way");
    let order = Order::decode(order.try_into()?);
    wire::send(&mut stream, order.go_ahead()).await?;
    wire::receive(&stream, order.up).await?;
    counts.served.fetch_add(1, Relaxed);
    wire::send(&mut stream, order.down).await?;
    if order.hold {
        // A close and a reset both end the wait.
        let _ = stream.read_exact(&mut [0; wire::FINISHED.len() + 1]).await;
    }
    Ok(())
}

/// More than any measure opens at once, so that no SYN waits a second to be sent again.
const BACKLOG: u32 = 4096;
