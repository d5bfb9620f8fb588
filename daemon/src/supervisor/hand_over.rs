//! A supervisor's side of a take-over by another.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use outgate_common::descriptors::{Descriptors, Index};
use outgate_ebpf::SharedDatapath;
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedMutexGuard;
use tokio::time::{sleep, timeout};

use super::{DaemonOptions, Supervisor};
use crate::config::ConfigInForce;
use crate::desired::{Desired, Phase};
use crate::reconciler::{MAX_OLD_WORKERS, WorkerState};
use crate::spools::SpoolsState;
use crate::state::{Inventory, State, StateHandover};

/// What a successor prepares with, while we go on.
#[derive(Serialize, Deserialize)]
pub(crate) struct Offer {
    pub(crate) config: ConfigInForce,
    /// The hash of the ceiling.
    pub(super) ceiling: Option<Arc<str>>,
    pub(super) datapath: SharedDatapath,
    /// The sockets of each of the worker's threads.
    pub(super) listeners: Vec<Vec<Index>>,
    pub(super) inventory: Inventory,
}

/// What we give up once it is ready.
#[derive(Serialize, Deserialize)]
pub(crate) struct Handover {
    pub(super) state: StateHandover,
    pub(super) spools: SpoolsState,
    pub(super) workers: Vec<WorkerState>,
}

/// No reload runs while this is held.
pub(crate) struct FrozenConfig(OwnedMutexGuard<Option<DaemonOptions>>);

impl FrozenConfig {
    pub(crate) fn digest(&self) -> Option<&str> {
        self.0.as_ref()?.options.digest.as_deref()
    }
}

impl Supervisor {
    /// Also returns the snapshot that is on offer.
    pub(crate) async fn offer(&self) -> io::Result<(Offer, Descriptors, Desired)> {
        let config = self.options.lock().await.as_ref().map(|it| ConfigInForce::of(&it.options));
        let config = config.ok_or(io::ErrorKind::Unsupported)?;
        let share = |state: &mut State| {
            let mut descriptors = Descriptors::default();
            state.share_datapath(&mut descriptors).map(|datapath| (datapath, descriptors))
        };
        let (datapath, mut descriptors) =
            self.state.run(share).await.map_err(io::Error::other)?.0?;
        let copy = |sockets: &Vec<_>| sockets.iter().map(|it| descriptors.copy(it)).collect();
        let listeners = self.workers.listeners.iter().map(copy).collect::<io::Result<_>>()?;
        let desired = self.snapshot();
        let ceiling = desired.ceiling().map(|it| Arc::clone(it.hash()));
        let inventory = Inventory::of(&desired, None);
        Ok((Offer { config, ceiling, datapath, listeners, inventory }, descriptors, desired))
    }

    /// Returns `None` while a reload is under way.
    pub(crate) fn freeze_config(&self) -> Option<FrozenConfig> {
        Arc::clone(&self.options).try_lock_owned().ok().map(FrozenConfig)
    }

    /// If a take-over would make one old worker too many, gives the others a while to finish.
    pub(crate) async fn await_room_for_old_worker(&self) {
        let room = async {
            while self.workers.count_old() >= MAX_OLD_WORKERS {
                sleep(ROOM_POLL).await;
            }
        };
        let _ = timeout(ROOM_PATIENCE, room).await;
    }

    /// Returns once the state's thread is idle and its changes are in force, so that
    /// [`Self::hand_over`] has little to wait for.
    pub(crate) async fn settle(&self) {
        if let Ok(((), generation)) = self.state.run(|_| ()).await {
            self.workers.reach(generation).await;
        }
    }

    /// Stops supervising, and leaves the workers running. There is no way back from this.
    pub(crate) async fn hand_over(&self, offered: &Desired) -> io::Result<(Handover, Descriptors)> {
        let mut descriptors = Descriptors::default();
        self.recovery.abort();
        self.enter(Phase::HandingOver).await;
        let workers = self.workers.hand_over(&mut descriptors).await?;
        let state = self.state.end().await?.hand_over(offered, &mut descriptors)?;
        self.recorder.release_spools().await;
        let spools = self.recorder.spools.hand_over(&mut descriptors)?;
        Ok((Handover { state, spools, workers }, descriptors))
    }

    /// Does what a take-over leaves until the API answers, and waits for the new worker.
    pub(crate) async fn finish_take_over(self: &Arc<Self>) -> io::Result<()> {
        let (_, generation) =
            self.state.run(State::finish_take_over).await.map_err(io::Error::other)?;
        self.workers.started().await?;
        self.workers.reach(generation).await;
        Ok(())
    }

    /// Ends the children that a successor does not take over.
    pub(crate) async fn leave(&self) {
        // A worker may have asked for a certificate just before its new supervisor gave it a socket.
        let signed = timeout(SIGNING_PATIENCE, self.authority.unused());
        let _ = tokio::join!(signed, self.exporters.stop(), self.recorder.stopped());
    }
}

const ROOM_PATIENCE: Duration = Duration::from_secs(5);
const ROOM_POLL: Duration = Duration::from_millis(20);
/// As long as a worker waits for a signature.
const SIGNING_PATIENCE: Duration = Duration::from_secs(10);
