//! Keeping the worker and the recorder alive, and the worker told.
//!
//! Telling the worker never fails. If it does not acknowledge it is killed, which ends all its
//! connections, and its successor is told everything; either way the change is in force.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use outgate_api::record::{Entry, Event};
use outgate_api::worker::{self, FromWorker, ToWorker};
use outgate_policy::Guard;
use tokio::sync::Notify;
use tracing::{error, info, warn};

use super::{Supervisor, fence};
use crate::children::{Launch, Recorder, Worker};
use crate::config::Config;
use crate::error::{Error, Step, chain};
use crate::sandbox::Sandbox;

impl Supervisor {
    /// Replaces a child that has died, and follows the state of the journal.
    pub(crate) async fn tend_children(&mut self) {
        if self.stopping {
            return;
        }
        if !self.recorder.as_ref().is_some_and(Recorder::is_alive) {
            self.metrics.restarts.with_label_values(&["recorder"]).inc();
            let restart =
                async { self.adopt_recorder(spawn_recorder(&self.config, &self.alarm)?).await };
            report(restart.await);
        }
        if !self.worker.as_ref().is_some_and(Worker::is_alive) {
            self.replace_worker().await;
        }
        let problem = self.journal_problem();
        if std::mem::replace(&mut self.recording, problem.is_none()) != problem.is_none() {
            match problem {
                Some(problem) => {
                    error!(problem, "new connections are refused until the journal can be written")
                }
                None => info!("the journal can be written again"),
            }
            self.open_all();
        }
    }

    /// Asks both children for a sign of life, and ends one that has long given none.
    pub(super) async fn probe_children(&mut self) {
        if let Some(recorder) = &mut self.recorder {
            recorder.probe().await;
        }
        // Nothing is lost with it: writers send what it did not acknowledge to its successor.
        if self.recorder.take_if(|recorder| recorder.heartbeat.is_lost()).is_some() {
            warn!("replacing the recorder, which does not answer");
            self.alarm.notify_one();
        }
        let Some(worker) = &mut self.worker else { return };
        let probed = worker.probe().await;
        self.settle(probed).await;
    }

    /// Why the journal cannot be written, if it cannot.
    pub(super) fn journal_problem(&self) -> Option<String> {
        let Some(recorder) = &self.recorder else {
            return Some("the recorder is not running".into());
        };
        if recorder.heartbeat.is_faint() {
            return Some("the recorder does not answer".into());
        }
        let behind =
            || (!self.journal.is_available()).then(|| "the recorder has fallen behind".into());
        recorder.status().error.or_else(behind)
    }

    pub(super) async fn adopt_recorder(&mut self, mut recorder: Recorder) -> Result<(), Error> {
        self.recorder = None;
        let connect = async {
            recorder.start(&self.config).await?;
            self.journal.connect(recorder.writer().await?);
            let mut sockets = Vec::new();
            for _ in self.worker.iter().flat_map(|_| 0..self.listeners.len()) {
                sockets.push(recorder.writer().await?);
            }
            io::Result::Ok(sockets)
        };
        let sockets = connect.await.step("start the recorder")?;
        self.recorder = Some(recorder);
        self.tell_with(&ToWorker::Recorder, &sockets.iter().map(AsFd::as_fd).collect::<Vec<_>>())
            .await;
        Ok(())
    }

    /// Tells a new worker everything. Its threads come last, so that the connections which have
    /// queued meanwhile find their sandboxes.
    pub(super) async fn adopt_worker(&mut self, mut worker: Worker) -> Result<(), Error> {
        let (host, ceiling) = (self.host_facts(), self.ceiling().cloned());
        self.fence.as_mut().map_or(Ok(()), |it| it.set(&fence::bounds(&host)))?;
        let introduce = async {
            worker.tell(&ToWorker::Host(host), &[]).await?;
            worker.tell(&ToWorker::Names(self.host_names.names.clone()), &[]).await?;
            worker.tell(&ToWorker::Authority, &[self.authority.listen()?.as_fd()]).await?;
            send_ceiling(&mut worker, ceiling.as_ref()).await?;
            for sandbox in self.sandboxes.values() {
                send_sandbox(&mut worker, sandbox, &[sandbox.state_file.as_fd()]).await?;
            }
            let recorder =
                self.recorder.as_mut().ok_or(io::Error::other("there is no recorder"))?;
            for families in &self.listeners {
                let journal = recorder.writer().await?;
                let sockets =
                    families.iter().flat_map(|set| [&set.tcp, &set.dns, &set.udp, &set.raw]);
                let sockets: Vec<_> =
                    [&journal].into_iter().chain(sockets).map(AsFd::as_fd).collect();
                worker.tell(&ToWorker::Thread, &sockets).await?;
            }
            io::Result::Ok(())
        };
        introduce.await.step("start the worker")?;
        self.worker = Some(worker);
        Ok(())
    }

    pub(super) async fn tell(&mut self, message: &ToWorker) -> Option<FromWorker> {
        self.tell_with(message, &[]).await
    }

    /// Tells the worker of a new sandbox.
    pub(super) async fn introduce(&mut self, name: &str) {
        let (Some(worker), Some(sandbox)) = (&mut self.worker, self.sandboxes.get(name)) else {
            return;
        };
        let told = send_sandbox(worker, sandbox, &[sandbox.state_file.as_fd()]).await;
        self.settle(told).await;
    }

    /// Tells the worker of a sandbox's present terms.
    pub(super) async fn brief(&mut self, name: &str) {
        let (Some(worker), Some(sandbox)) = (&mut self.worker, self.sandboxes.get(name)) else {
            return;
        };
        let told = send_sandbox(worker, sandbox, &[]).await;
        self.settle(told).await;
    }

    pub(super) async fn announce_ceiling(&mut self) {
        let ceiling = self.ceiling().cloned();
        let Some(worker) = &mut self.worker else { return };
        let told = send_ceiling(worker, ceiling.as_ref()).await;
        self.settle(told).await;
    }

    /// The fence opens before the worker is told and closes after, so that it never refuses what the
    /// worker rightly dials.
    pub(super) async fn announce_host(&mut self) {
        let host = self.host_facts();
        let bounds = fence::bounds(&host);
        let widened = self.fence.as_mut().map_or(Ok(()), |it| it.widen(&bounds));
        self.tell(&ToWorker::Host(host)).await;
        let set = widened.and(self.fence.as_mut().map_or(Ok(()), |it| it.set(&bounds)));
        if let Some(error) = set.as_ref().err().filter(|_| !self.fence_lags) {
            error!(error = chain(error), "the worker's fence is out of date");
        }
        self.fence_lags = set.is_err();
    }

    pub(super) async fn forget_unused_policies(&mut self) {
        if let Some(store) = &self.store {
            store.remove_policies_but(self.sandboxes.values().map(|sandbox| &*sandbox.base));
        }
        let Some(worker) = &mut self.worker else { return };
        let ceiling = self.ceiling.iter().map(|ceiling| &ceiling.compiled);
        let used = self.sandboxes.values().map(|sandbox| &sandbox.effective).chain(ceiling);
        let used = used.map(|compiled| compiled.policy.hash()).collect();
        let told = worker.forget(&used).await;
        self.settle(told).await;
    }

    pub(super) async fn tell_with(
        &mut self,
        message: &ToWorker,
        descriptors: &[BorrowedFd<'_>],
    ) -> Option<FromWorker> {
        let told = self.worker.as_mut()?.tell(message, descriptors).await;
        self.settle(told).await
    }

    async fn settle<T>(&mut self, told: io::Result<T>) -> Option<T> {
        if let Err(error) = &told {
            warn!(error = chain(error), "replacing the worker");
            self.replace_worker().await;
        }
        told.ok()
    }

    async fn replace_worker(&mut self) {
        if let Some(worker) = self.worker.take() {
            worker.kill().await;
            let detail = "the worker died; the connections that were open are reset and have no close record";
            self.journal.append(&Entry { detail: Some(detail.into()), ..Entry::new(Event::Gap) });
        }
        if !self.stopping && self.recorder.is_some() {
            self.metrics.restarts.with_label_values(&["worker"]).inc();
            let restart = async {
                let worker = spawn_worker(&self.config, &self.alarm)?;
                self.fence.as_ref().map_or(Ok(()), |fence| fence.admit(worker.id()))?;
                self.adopt_worker(worker).await
            };
            report(restart.await);
        }
    }

    pub(super) fn host_facts(&self) -> worker::Host {
        let mut guard = Guard::new(self.config.public_ranges.clone());
        guard.set_host_addresses(self.host.addresses.iter().copied());
        guard.set_sandbox_addresses(
            self.sandboxes.values().flat_map(|s| s.facts.addresses.iter().copied()),
        );
        let (resolvers, services) = (self.resolvers.clone(), self.config.services.clone());
        worker::Host {
            upstream_proxy: self.upstream_proxy.clone(),
            guard,
            ipv6: self.host.ipv6,
            resolvers,
            services,
        }
    }
}

pub(super) fn spawn_worker(config: &Config, alarm: &Arc<Notify>) -> Result<Worker, Error> {
    Worker::spawn(&Launch { uid: config.worker_uid, json_logs: config.json_logs, alarm })
        .step("start the worker")
}

pub(super) fn spawn_recorder(config: &Config, alarm: &Arc<Notify>) -> Result<Recorder, Error> {
    let launch = Launch { uid: config.recorder_uid, json_logs: config.json_logs, alarm };
    Recorder::spawn(config, &launch)
        .step(format!("start the recorder in {}", config.state_dir.join("audit").display()))
}

async fn send_sandbox(
    worker: &mut Worker,
    sandbox: &Sandbox,
    state_file: &[BorrowedFd<'_>],
) -> io::Result<()> {
    worker.teach(&sandbox.effective.policy).await?;
    worker.tell(&ToWorker::Sandbox(sandbox.terms()), state_file).await.map(drop)
}

async fn send_ceiling(
    worker: &mut Worker,
    ceiling: Option<&Arc<outgate_policy::Policy>>,
) -> io::Result<()> {
    if let Some(ceiling) = ceiling {
        worker.teach(ceiling).await?;
    }
    worker
        .tell(&ToWorker::Ceiling(ceiling.map(|ceiling| Arc::clone(ceiling.hash()))), &[])
        .await
        .map(drop)
}

/// The next tick tries again.
fn report(restart: Result<(), Error>) {
    if let Err(error) = restart {
        error!(error = chain(&error), "sandboxes stay closed until a child can be restarted");
    }
}
