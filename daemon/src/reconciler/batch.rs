//! The messages that take a worker from one snapshot to another.

use std::collections::{BTreeSet, HashMap};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use outgate_api::worker::ToWorker;
use outgate_policy::Policy;

use crate::config::Config;
use crate::desired::{Desired, Phase};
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
    pub(super) desired: Option<Desired>,
    /// By the hash of each policy that the worker holds, how many use it.
    policies: HashMap<Arc<str>, usize>,
}

impl Batch {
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
    /// Moves on to `new`, in which only the sandboxes named in `changed` differ.
    pub(super) fn advance(
        &mut self,
        new: &Desired,
        changed: &BTreeSet<String>,
        config: &Config,
    ) -> Batch {
        let (old, mut batch) = (self.desired.replace(new.clone()), Batch::default());
        let was = old.as_ref().map(|old| &*old.global);
        if new.global.phase == Phase::Stopped {
            let all = old.iter().flat_map(|old| old.sandboxes.values());
            batch.push(ToWorker::Remove(all.map(AttachedSandbox::alias).collect()));
            return batch;
        }
        let pairs = changed.iter().map(|name| {
            (old.as_ref().and_then(|it| it.sandboxes.get(name)), new.sandboxes.get(name))
        });
        let pairs = Vec::from_iter(pairs.filter(|&(old, new)| version(old) != version(new)));

        if was.is_none_or(|was| was.network != new.global.network) {
            batch.push(ToWorker::Host(new.worker_host(config)));
        } else {
            batch.messages.extend(addresses(&pairs).map(|message| (message, Vec::new())));
        }
        if was.is_none_or(|was| !Arc::ptr_eq(&was.host_names, &new.global.host_names)) {
            batch.extra_time += times(TIME_PER_HOSTS_BYTE, new.global.host_names.hosts.len());
            batch.push(ToWorker::Names((*new.global.host_names).clone()));
        }
        if new.global.phase == Phase::Draining && was.is_none_or(|was| was.phase == Phase::Running)
        {
            batch.push(ToWorker::Drain);
        }

        let mut released = Vec::new();
        let was_ceiling = was.and_then(|was| was.ceiling.as_ref());
        if let Some(ceiling) = &new.global.ceiling
            && was_ceiling.is_none_or(|was| was.revision != ceiling.revision)
        {
            self.retain(&ceiling.compiled.policy, &mut batch);
            batch.push(ToWorker::Ceiling(Some(Arc::clone(ceiling.compiled.policy.hash()))));
            released.extend(was_ceiling.map(|was| was.compiled.policy.hash()));
        }
        let mut gone = Vec::new();
        for &(old, new) in &pairs {
            let is_same = old.map(AttachedSandbox::alias) == new.map(AttachedSandbox::alias);
            gone.extend(old.filter(|_| !is_same).map(AttachedSandbox::alias));
            released.extend(old.map(|old| old.effective.policy.hash()));
            if let Some(new) = new {
                self.retain(&new.effective.policy, &mut batch);
                let state_file = (!is_same).then(|| Arc::clone(&new.state_file));
                batch.messages.push((ToWorker::Sandbox(new.update()), Vec::from_iter(state_file)));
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
