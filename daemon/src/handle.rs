//! A running supervisor: the lock that makes its changes one at a time, and what wakes it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use outgate_ebpf::HostWatch;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::task::JoinHandle;
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};
use tracing::error;

use crate::config::Config;
use crate::error::{Error, Refusal, Step, chain};
use crate::store::Store;
use crate::supervisor::Supervisor;

#[derive(Clone)]
pub(crate) struct Handle {
    supervisor: Arc<Mutex<Supervisor>>,
    upkeep: Arc<JoinHandle<()>>,
}

pub(crate) type Locked = OwnedMutexGuard<Supervisor>;

impl Handle {
    pub(crate) async fn start(config: Config, store: Option<Store>) -> Result<Self, Error> {
        let host = HostWatch::new()?;
        let supervisor = Supervisor::start(config, host.read()?, store).await?;
        let gateway = &supervisor.gateway;
        let wakers =
            [watch(gateway.events_fd())?, watch(gateway.links_fd())?, watch(host.as_fd())?];
        let supervisor = Arc::new(Mutex::new(supervisor));
        let upkeep = Arc::new(tokio::spawn(upkeep(Arc::clone(&supervisor), host, wakers)));
        Ok(Self { supervisor, upkeep })
    }

    /// Runs `work` to its end even if the caller goes away, since half a change must not stand.
    pub(crate) async fn run<T, F>(&self, work: impl FnOnce(Locked) -> F) -> Result<T, Refusal>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Refusal>> + Send + 'static,
    {
        let task = tokio::spawn(work(Arc::clone(&self.supervisor).lock_owned().await));
        task.await.unwrap_or_else(|_| Err(Refusal::Unavailable("the gateway is stopping".into())))
    }

    /// Like [`Self::run`], and gives the change's record a moment to reach the journal. A journal
    /// that is down does not hold a change up.
    pub(crate) async fn change<T, F>(&self, work: impl FnOnce(Locked) -> F) -> Result<T, Refusal>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Refusal>> + Send + 'static,
    {
        let mut journal = None;
        let outcome = self
            .run(|supervisor| {
                journal = Some(supervisor.journal.clone());
                work(supervisor)
            })
            .await;
        if let Some(journal) = journal {
            let _ = timeout(RECORD_PATIENCE, journal.flush()).await;
        }
        outcome
    }

    pub(crate) async fn stop(&self) {
        let mut supervisor = self.supervisor.lock().await;
        self.upkeep.abort();
        supervisor.stop().await;
    }
}

async fn upkeep(
    supervisor: Arc<Mutex<Supervisor>>,
    host: HostWatch,
    wakers: [AsyncFd<OwnedFd>; 3],
) {
    let [events, links, addresses] = &wakers;
    let alarm = Arc::clone(&supervisor.lock().await.alarm);
    let [mut tick, mut patrol] = [TICK, PATROL].map(|period| {
        let mut timer = interval_at(Instant::now() + period, period);
        timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
        timer
    });
    let mut host_is_stale = false;
    loop {
        tokio::select! {
            Ok(mut ready) = events.readable() => {
                if !supervisor.lock().await.record_kernel_events() {
                    ready.clear_ready();
                }
            }
            Ok(mut ready) = links.readable() => {
                ready.clear_ready();
                supervisor.lock().await.follow_links().await;
            }
            Ok(mut ready) = addresses.readable() => {
                ready.clear_ready();
                host_is_stale = true;
            }
            () = alarm.notified() => supervisor.lock().await.tend_children().await,
            _ = tick.tick() => supervisor.lock().await.tick().await,
            _ = patrol.tick() => supervisor.lock().await.patrol().await,
        }
        if host_is_stale {
            match host.read() {
                Ok(host) => {
                    host_is_stale = false;
                    supervisor.lock().await.set_host(host).await;
                }
                Err(error) => error!(error = chain(&error), "cannot follow the host's addresses"),
            }
        }
    }
}

#[allow(unsafe_code)]
fn watch(fd: BorrowedFd) -> Result<AsyncFd<OwnedFd>, Error> {
    let fd = fd.try_clone_to_owned().step("watch the kernel")?;
    // SAFETY: an `OwnedFd` keeps one descriptor open for as long as it lives.
    unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }.step("watch the kernel")
}

const TICK: Duration = Duration::from_millis(250);
const PATROL: Duration = Duration::from_secs(1);
const RECORD_PATIENCE: Duration = Duration::from_millis(500);
