//! Brings one worker, and its connect filter, from the snapshot that it has to the latest.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use jiff::Timestamp;
use outgate_api::journal::Journal;
use outgate_api::worker::ToWorker;
use outgate_common::text::error_chain;
use outgate_ebpf::{ConnectFilter, FilterRules};
use tokio::sync::mpsc;
use tokio::time::sleep;
use tracing::error;

use super::batch::{Batch, Sent};
use super::connect_filter;
use super::worker::Changes;
use crate::authority::Authority;
use crate::desired::{Desired, Update};
use crate::spools::recovery;

pub(super) struct Follower {
    pub(super) desired: Desired,
    pub(super) sent: Sent,
    /// Absent on a host that cannot have one.
    pub(super) filter: Option<ConnectFilter>,
    /// The worker is at a batch, which has a deadline of its own.
    pub(super) is_busy: Arc<AtomicBool>,
    updates: mpsc::UnboundedReceiver<Update>,
    /// The sandboxes that differ between `desired` and what was sent.
    changed: BTreeSet<String>,
    /// The kernel did not take the connect filter's latest rules.
    filter_is_stale: bool,
    authority: Arc<Authority>,
}

impl Follower {
    /// Also returns where its updates are to be sent.
    pub(super) fn new(
        desired: Desired,
        filter: Option<ConnectFilter>,
        authority: Arc<Authority>,
    ) -> (Self, mpsc::UnboundedSender<Update>) {
        let (sender, updates) = mpsc::unbounded_channel();
        let (sent, is_busy, changed, filter_is_stale) = Default::default();
        (
            Self { desired, sent, filter, is_busy, updates, changed, filter_is_stale, authority },
            sender,
        )
    }

    /// Starts again with a worker that has been sent this much.
    pub(super) fn reset(&mut self, sent: Sent) {
        (self.sent, self.changed) = (sent, self.desired.sandboxes.keys().cloned().collect());
    }

    /// Whether the snapshot is the last that a worker will be sent.
    pub(super) fn has_ended(&self) -> bool {
        !self.desired.global.phase.is_live()
    }

    /// Waits until there is something to reconcile. Cancel-safe.
    pub(super) async fn changed(&mut self) {
        tokio::select! {
            Some((desired, changed)) = self.updates.recv() => {
                self.desired = desired;
                self.changed.extend(changed);
            }
            () = sleep(FILTER_RETRY), if self.filter_is_stale => {}
            else => std::future::pending().await,
        }
        self.catch_up();
    }

    /// Takes in the updates that are waiting, so that one batch covers them all.
    pub(super) fn catch_up(&mut self) {
        while let Ok((desired, changed)) = self.updates.try_recv() {
            self.desired = desired;
            self.changed.extend(changed);
        }
    }

    /// Sends the differences between `first` and `last`, and returns once all of that is in force.
    pub(super) async fn reconcile(
        &mut self,
        changes: &mut Changes,
        mut first: Batch,
        last: Batch,
    ) -> io::Result<()> {
        let sent_network = self.sent.global().map(|sent| &sent.network);
        let moves_filter =
            self.filter_is_stale || sent_network != Some(&self.desired.global.network);
        first.append(self.differences()?);
        first.append(last);

        // The filter opens before the worker is told and closes after, so that it never refuses what
        // the worker rightly dials.
        let widened = moves_filter.then(|| self.set_filter(ConnectFilter::widen));
        self.commit(changes, first).await?;
        if let Some(widened) = widened {
            let set = widened.and(self.set_filter(ConnectFilter::set));
            if let Some(error) = set.as_ref().err().filter(|_| !self.filter_is_stale) {
                error!(error = error_chain(error), "the worker's connect filter is out of date");
            }
            self.filter_is_stale = set.is_err();
        }
        Ok(())
    }

    pub(super) async fn commit(&self, changes: &mut Changes, batch: Batch) -> io::Result<()> {
        self.is_busy.store(true, Ordering::Relaxed);
        let committed = changes.commit(batch).await;
        self.is_busy.store(false, Ordering::Relaxed);
        committed
    }

    /// The recorder closes a dead worker's connections. This marks what it cannot know.
    pub(super) fn record_gaps(&self, journal: &Journal, silence: Duration) {
        let detail = "the worker died; its connections were reset, and denials from this time may \
            have no record";
        for sandbox in self.sent.sandboxes() {
            journal.append(&recovery::gap(
                Some(&sandbox.state.identity()),
                Timestamp::now() - silence,
                detail,
            ));
        }
    }

    pub(super) fn set_filter(
        &mut self,
        change: fn(&mut ConnectFilter, &FilterRules) -> Result<(), outgate_ebpf::Error>,
    ) -> Result<(), outgate_ebpf::Error> {
        let rules = connect_filter::rules(&self.desired.worker_host());
        self.filter.as_mut().map_or(Ok(()), |filter| change(filter, &rules))
    }

    fn differences(&mut self) -> io::Result<Batch> {
        let sent_revision = self.sent.global().map(|sent| sent.authority_revision);
        let mut batch = self.sent.advance(&self.desired, &std::mem::take(&mut self.changed));
        // A new socket to the authority makes the worker forget the leaves and roots of the old one.
        if sent_revision != Some(self.desired.global.authority_revision) {
            batch.push_with(ToWorker::Authority, [self.authority.listen()?]);
        }
        Ok(batch)
    }
}

const FILTER_RETRY: Duration = Duration::from_secs(1);
