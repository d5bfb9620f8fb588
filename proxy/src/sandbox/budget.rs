//! What a sandbox has used: bytes in each direction, and names under wildcards.

use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use outgate_policy::{Hostname, Limits, Reason};
use sha2::{Digest, Sha256};
use tokio::time::Instant;

use super::state_file::StateFile;
use crate::lock;
use crate::rate::TokenBucket;

/// A direction, as the sandbox sees it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum DataDirection {
    Out,
    In,
}

impl DataDirection {
    /// Picks this direction's item from a pair of out and in.
    pub(crate) fn pick<T>(self, [out, into]: [T; 2]) -> T {
        match self {
            Self::Out => out,
            Self::In => into,
        }
    }
}

pub(crate) struct UsageBudget {
    state_file: Arc<StateFile>,
    spent: [AtomicU64; 2],
    /// The sum of both directions, as it was last written to the state file.
    saved: AtomicU64,
    /// Both directions share this. Its lock also keeps an older total from overwriting a newer one.
    bandwidth: Mutex<TokenBucket>,
    names: Mutex<HashSet<u64>>,
}

impl UsageBudget {
    pub(super) fn new(state_file: Arc<StateFile>, spent: [u64; 2], names: HashSet<u64>) -> Self {
        Self {
            state_file,
            spent: spent.map(AtomicU64::new),
            saved: total(spent).into(),
            bandwidth: Mutex::default(),
            names: Mutex::new(names),
        }
    }

    pub(crate) fn spent(&self) -> [u64; 2] {
        self.spent.each_ref().map(|spent| spent.load(Ordering::Relaxed))
    }

    /// Fails if either direction has nothing left, so that a new connection would be of no use.
    pub(crate) fn check(&self, limits: &Limits) -> Result<(), Reason> {
        let spent = |&direction: &DataDirection| self.remaining(direction, limits) == 0;
        [DataDirection::Out, DataDirection::In]
            .iter()
            .find(|direction| spent(direction))
            .map_or(Ok(()), |&direction| Err(limit_reason(direction)))
    }

    /// Returns the most to read at once: what is left, and a twentieth of a second of bandwidth. It
    /// is never zero, since only a read can tell the end of a stream from one byte too many.
    pub(crate) fn allowance(&self, direction: DataDirection, limits: &Limits) -> usize {
        let slice = limits.bandwidth.map_or(u64::MAX, |bandwidth| bandwidth / 20);
        self.remaining(direction, limits).min(slice).max(1).try_into().unwrap_or(usize::MAX)
    }

    /// Charges bytes before they are sent on. Under a bandwidth limit, returns when they may go.
    pub(crate) fn spend(
        &self,
        direction: DataDirection,
        bytes: u64,
        limits: &Limits,
    ) -> Result<Option<Instant>, Reason> {
        let limit = direction.pick([limits.upload, limits.download]);
        let add = |spent: u64| spent.checked_add(bytes).filter(|&sum| sum <= limit.unwrap_or(sum));
        let spent = direction.pick(self.spent.each_ref());
        spent
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, add)
            .map_err(|_| limit_reason(direction))?;
        if limit.is_some() {
            self.save();
        }
        Ok(limits.bandwidth.and_then(|rate| {
            let now = Instant::now();
            Some(lock(&self.bandwidth).reserve(bytes, rate, now)).filter(|&turn| turn > now)
        }))
    }

    /// Writes the totals to the state file. Under a limit, every charge does this.
    pub(super) fn save(&self) {
        let _in_order = lock(&self.bandwidth);
        let spent = self.spent();
        self.saved.store(total(spent), Ordering::Relaxed);
        self.state_file.write_spent(spent);
    }

    /// Saves at a flow's end, unless few bytes are unsaved. A write for each small flow is too slow.
    pub(crate) fn save_if_stale(&self) {
        if total(self.spent()).abs_diff(self.saved.load(Ordering::Relaxed)) >= UNSAVED_BYTES {
            self.save();
        }
    }

    /// Counts a name against the limit on wildcard names.
    pub(super) fn count_name(&self, name: &Hostname, limits: &Limits) -> Result<(), Reason> {
        let digest = Sha256::digest(name.as_str());
        let digest = u64::from_le_bytes(digest.first_chunk().copied().unwrap_or_default());
        let limit = limits.wildcard_names.unwrap_or(Limits::DEFAULT_NAMES).min(MAX_NAMES) as usize;
        let mut names = lock(&self.names);
        if names.contains(&digest) {
            return Ok(());
        }
        if names.len() >= limit {
            return Err(Reason::NameLimit);
        }
        self.state_file.write_name(names.len(), digest);
        names.insert(digest);
        Ok(())
    }

    fn remaining(&self, direction: DataDirection, limits: &Limits) -> u64 {
        let limit = direction.pick([limits.upload, limits.download]);
        limit.map_or(u64::MAX, |limit| limit.saturating_sub(direction.pick(self.spent())))
    }
}

fn total([out, into]: [u64; 2]) -> u64 {
    out.saturating_add(into)
}

fn limit_reason(direction: DataDirection) -> Reason {
    direction.pick([Reason::UploadLimit, Reason::DownloadLimit])
}

/// A crash may lose the count of this many bytes of ended flows, if the sandbox has no limit.
const UNSAVED_BYTES: u64 = 256 << 10;
/// Bounds the set's memory, whatever a policy says.
const MAX_NAMES: u32 = 1_000_000;
