//! One thread of the worker. The kernel spreads connections over the threads, and each stays on
//! the one that accepted it.

use std::cell::Cell;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;

use outgate_api::journal::Journal;
use outgate_api::record::Entry;
use rustix::rand::{GetRandomFlags, getrandom};
use tokio::net::TcpListener;
use tokio::runtime::LocalOptions;
use tokio::sync::oneshot;
use tokio::task::spawn_local;

use crate::control::Error;
use crate::datagrams::Datagrams;
use crate::metrics::Verdicts;
use crate::relay::BufferPool;
use crate::sandbox::Sandbox;
use crate::shared::SharedState;
use crate::{dns, tcp, udp};

pub(crate) struct Shard {
    pub(crate) shared: Arc<SharedState>,
    pub(crate) journal: Journal,
    pub(crate) buffers: BufferPool,
    verdicts: Verdicts,
    /// Starts at random, so that flows of different threads and runs do not share ids.
    next_flow: Cell<u64>,
}

/// Starts a thread on the descriptors of `ToWorker::Thread`, and returns its journal.
pub(crate) async fn spawn(
    shared: Arc<SharedState>,
    descriptors: Vec<OwnedFd>,
) -> Result<Journal, Error> {
    let (report, started) = oneshot::channel();
    let work = move || {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_all().build_local(LocalOptions::default())?.block_on(async {
            let _ = report.send(Shard::start(shared, descriptors));
            std::future::pending::<io::Result<()>>().await
        })
    };
    let failed = |error| Error::Start("start a thread", error);
    std::thread::Builder::new().name("shard".into()).spawn(work).map_err(failed)?;
    started.await.unwrap_or_else(|_| Err(io::Error::other("it has no runtime"))).map_err(failed)
}

impl Shard {
    fn start(shared: Arc<SharedState>, descriptors: Vec<OwnedFd>) -> io::Result<Journal> {
        let mut descriptors = descriptors.into_iter();
        let mut next = || descriptors.next();
        let journal = Journal::new();
        journal.connect(next().ok_or(io::ErrorKind::InvalidInput)?);
        let shard = Rc::new(Self::new(shared, journal.clone())?);
        while let (Some(tcp), Some(dns), Some(udp), Some(raw)) = (next(), next(), next(), next()) {
            let raw = Rc::new(raw);
            spawn_local(tcp::listen(Rc::clone(&shard), TcpListener::from_std(tcp.into())?));
            spawn_local(dns::listen(Rc::clone(&shard), Datagrams::new(dns, Rc::clone(&raw))?));
            spawn_local(udp::listen(Rc::clone(&shard), Datagrams::new(udp, raw)?));
        }
        Ok(journal)
    }

    pub(crate) fn new(shared: Arc<SharedState>, journal: Journal) -> io::Result<Self> {
        let mut seed = [0; 8];
        getrandom(&mut seed, GetRandomFlags::empty())?;
        let next_flow = Cell::new(u64::from_ne_bytes(seed));
        Ok(Self {
            shared,
            journal,
            buffers: BufferPool::default(),
            verdicts: Verdicts::default(),
            next_flow,
        })
    }

    pub(crate) fn flow_id(&self) -> u64 {
        self.next_flow.replace(self.next_flow.get().wrapping_add(1))
    }

    /// Counts an entry's verdict in the metrics.
    pub(crate) fn count(&self, entry: &Entry) {
        self.verdicts.count(&self.shared.metrics, entry);
    }

    /// Records something that was let through, without waiting.
    pub(crate) fn record(&self, entry: &Entry) {
        self.count(entry);
        self.journal.append(entry);
    }

    /// Records a denial, singly or in a count.
    pub(crate) fn record_denial(&self, sandbox: &Arc<Sandbox>, entry: Entry) {
        self.count(&entry);
        sandbox.denials.record(sandbox, &self.shared, &self.journal, entry);
    }
}
