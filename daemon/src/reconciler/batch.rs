//! The messages that take a worker from one snapshot to another.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use outgate_api::worker::{Alias, ToWorker};
use outgate_policy::Policy;

use crate::desired::{Desired, Global, Phase};
use crate::policies::ceiling::Ceiling;
use crate::sandbox::AttachedSandbox;

/// Messages with their descriptors, and how long the worker may take over them.
#[derive(Default)]
pub(super) struct Batch {
    pub(super) messages: Vec<(ToWorker, Vec<Arc<OwnedFd>>)>,
    /// Beyond what any batch is given.
    pub(super) extra_time: Duration,
}

/// What one worker has been sent.
#[derive(Default)]
pub(super) struct Sent {
    /// The last snapshot, unless the worker is new.
    desired: Option<Desired>,
    /// By the hash of each policy that the worker holds, how many use it.
    policies: HashMap<Arc<str>, usize>,
    /// For an old worker, the sandboxes that it has. It is told of no others.
    only: Option<HashSet<Alias>>,
    /// An earlier supervisor sent `desired`, and may have differed in any detail.
    is_inherited: bool,
}

impl Batch {
    pub(super) fn of(message: ToWorker, descriptors: impl IntoIterator<Item = OwnedFd>) -> Self {
        let mut batch = Self::default();
        batch.push_with(message, descriptors);
        batch
    }

    pub(super) fn push(&mut self, message: ToWorker) {
        self.messages.push((message, Vec::new()));
    }

    pub(super) fn append(&mut self, other: Self) {
        self.messages.extend(other.messages);
        self.extra_time += other.extra_time;
    }

    pub(super) fn push_with(
        &mut self,
        message: ToWorker,
        descriptors: impl IntoIterator<Item = OwnedFd>,
    ) {
        self.messages.push((message, descriptors.into_iter().map(Arc::new).collect()));
    }
}

impl Sent {
    /// For an old worker, which has these sandboxes of `desired` and their policies.
    pub(super) fn inherited(desired: &Desired, only: HashSet<Alias>) -> Self {
        let mut policies = HashMap::new();
        for sandbox in desired.sandboxes.values().filter(|it| only.contains(&it.alias())) {
            *policies.entry(Arc::clone(sandbox.effective.policy.hash())).or_default() += 1;
        }
        Self { desired: Some(desired.clone()), policies, only: Some(only), is_inherited: true }
    }

    /// The sandboxes that the worker has.
    pub(super) fn sandboxes(&self) -> impl Iterator<Item = &AttachedSandbox> {
        let all = self.desired.iter().flat_map(|desired| desired.sandboxes.values());
        all.filter(|sandbox| self.concerns(sandbox))
    }

    /// The global part of the last snapshot, if the worker is known to have it.
    pub(super) fn global(&self) -> Option<&Arc<Global>> {
        self.desired.as_ref().filter(|_| !self.is_inherited).map(|desired| &desired.global)
    }

    /// Ends every connection.
    pub(super) fn removal(&self) -> Batch {
        Batch::of(ToWorker::Remove(self.sandboxes().map(AttachedSandbox::alias).collect()), [])
    }

    /// Moves on to `new`, in which only the sandboxes named in `changed` differ.
    pub(super) fn advance(&mut self, new: &Desired, changed: &BTreeSet<String>) -> Batch {
        if new.global.phase == Phase::Stopped {
            return self.removal();
        }
        let (was, is_inherited) = (self.global().cloned(), std::mem::take(&mut self.is_inherited));
        let (old, was, mut batch) =
            (self.desired.replace(new.clone()), was.as_deref(), Batch::default());
        let pairs = changed.iter().map(|name| {
            (old.as_ref().and_then(|it| it.sandboxes.get(name)), new.sandboxes.get(name))
        });
        let pairs = Vec::from_iter(
            pairs.filter(|&(old, new)| is_inherited || version(old) != version(new)),
        );

        if was.is_none_or(|was| was.network != new.global.network) {
            batch.push(ToWorker::Host(new.worker_host()));
        } else {
            batch.messages.extend(addresses(&pairs).map(|message| (message, Vec::new())));
        }
        if was.is_none_or(|was| !Arc::ptr_eq(&was.host_names, &new.global.host_names)) {
            batch.extra_time += times(TIME_PER_HOSTS_BYTE, new.global.host_names.hosts.len());
            batch.push(ToWorker::Names((*new.global.host_names).clone()));
        }
        if new.global.phase == Phase::Closing && was.is_none_or(|was| was.phase != Phase::Closing) {
            batch.push(ToWorker::Drain);
        }

        let mut released = Vec::new();
        let was_ceiling = was.and_then(|was| was.ceiling.as_ref());
        let ceiling = new.global.ceiling.as_ref();
        if is_inherited || was_ceiling.map(ceiling_version) != ceiling.map(ceiling_version) {
            ceiling.iter().for_each(|ceiling| self.retain(&ceiling.compiled.policy, &mut batch));
            batch.push(ToWorker::Ceiling(ceiling.map(|it| Arc::clone(it.compiled.policy.hash()))));
            released.extend(was_ceiling.map(|was| was.compiled.policy.hash()));
        }
        let mut gone = Vec::new();
        for &(old, new) in &pairs {
            let (old, new) =
                (old.filter(|it| self.concerns(it)), new.filter(|it| self.concerns(it)));
            let is_same = old.map(AttachedSandbox::alias) == new.map(AttachedSandbox::alias);
            gone.extend(old.filter(|_| !is_same).map(AttachedSandbox::alias));
            released.extend(old.map(|old| old.effective.policy.hash()));
            if let Some(new) = new {
                self.retain(&new.effective.policy, &mut batch);
                let files = if is_same { Vec::new() } else { new.files.to_vec() };
                batch.messages.push((ToWorker::Sandbox(new.update()), files));
            }
        }
        batch.extra_time += times(TIME_PER_SANDBOX, pairs.len());
        if !gone.is_empty() {
            batch.push(ToWorker::Remove(gone));
        }
        let unused = Vec::from_iter(released.into_iter().filter(|it| self.release(it)).cloned());
        if !unused.is_empty() {
            batch.push(ToWorker::Forget(unused));
        }
        batch
    }

    fn concerns(&self, sandbox: &AttachedSandbox) -> bool {
        self.only.as_ref().is_none_or(|only| only.contains(&sandbox.alias()))
    }

    /// Counts a use of `policy`, and sends it with its first.
    fn retain(&mut self, policy: &Arc<Policy>, batch: &mut Batch) {
        let uses = self.policies.entry(Arc::clone(policy.hash())).or_default();
        *uses += 1;
        if *uses == 1 {
            let (allows, denies) = policy.rule_counts();
            batch.extra_time += times(TIME_PER_RULE, allows + denies);
            batch.push(ToWorker::Policy(Arc::clone(policy)));
        }
    }

    /// Undoes one [`Self::retain`], and says whether that was the last use.
    fn release(&mut self, hash: &str) -> bool {
        let Some(uses) = self.policies.get_mut(hash) else { return false };
        *uses -= 1;
        *uses == 0 && self.policies.remove(hash).is_some()
    }
}

/// A sandbox before and after a change.
type Pair<'a> = (Option<&'a AttachedSandbox>, Option<&'a AttachedSandbox>);

fn version(sandbox: Option<&AttachedSandbox>) -> Option<(&str, u64)> {
    sandbox.map(|sandbox| (sandbox.state.id.as_str(), sandbox.revision))
}

fn ceiling_version(ceiling: &Ceiling) -> (&str, u64) {
    (ceiling.compiled.policy.hash(), ceiling.revision)
}

fn addresses(pairs: &[Pair]) -> Option<ToWorker> {
    let of = |sandbox: Option<&AttachedSandbox>| {
        sandbox.map(|it| it.state.addresses.clone()).unwrap_or_default()
    };
    let (removed, added): (Vec<_>, Vec<_>) =
        pairs.iter().map(|&(old, new)| (of(old), of(new))).unzip();
    (added != removed)
        .then(|| ToWorker::Addresses { added: added.concat(), removed: removed.concat() })
}

fn times(each: Duration, count: usize) -> Duration {
    each.saturating_mul(count.try_into().unwrap_or(u32::MAX))
}

// Each is some fifty times what the worker needs on an idle machine.
const TIME_PER_RULE: Duration = Duration::from_micros(200);
const TIME_PER_HOSTS_BYTE: Duration = Duration::from_micros(1);
const TIME_PER_SANDBOX: Duration = Duration::from_millis(2);
