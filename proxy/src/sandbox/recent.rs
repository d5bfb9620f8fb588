//! A sandbox's latest denials, which it may read at `outgate.internal`.

use std::collections::VecDeque;
use std::sync::Mutex;

use jiff::Timestamp;
use outgate_api::denial::has_cause;
use outgate_api::record::{Direction, Entry};
use outgate_policy::{Reason, Verdict};

use super::neighbours::is_stand_in;
use crate::lock;

/// The latest comes first. Equal ones share an entry, which has their `count` and the last `occurred`.
#[derive(Default)]
pub(crate) struct RecentDenials(Mutex<VecDeque<Box<Entry>>>);

impl RecentDenials {
    /// Keeps `entry` if it is a denial of something that the sandbox tried.
    pub(crate) fn note(&self, entry: &Entry) {
        if entry.verdict != Some(Verdict::Deny) || entry.direction == Some(Direction::In) {
            return;
        }
        // A neighbour that was tried by its address looks like any other private address.
        let is_hidden = entry.peer.is_some() && entry.address.is_some_and(|it| !is_stand_in(it));
        let host = entry.host.as_ref().filter(|_| !is_hidden);
        let reason = if is_hidden {
            Some(Reason::PrivateAddress)
        } else {
            entry.reason.map(Reason::for_sandbox)
        };
        let is_equal = |it: &Entry| {
            (it.reason, it.port, it.address) == (reason, entry.port, entry.address)
                && (it.host.as_ref(), &it.method, &it.path) == (host, &entry.method, &entry.path)
                && (&it.calls, &it.pointer) == (&entry.calls, &entry.pointer)
        };
        let mut recent = lock(&self.0);
        let earlier = recent.iter().position(|it| is_equal(it)).and_then(|at| recent.remove(at));
        // What these fields say of neighbours, or of the addresses that the guard hides, is not its own.
        let new = || {
            let (host, rule) = (host.cloned(), entry.rule.clone().filter(|_| !is_hidden));
            let detail = entry.detail.clone().filter(|_| reason.is_some_and(has_cause));
            Entry { reason, host, rule, peer: None, detail, withheld: None, ..entry.clone() }
        };
        let mut kept = earlier.unwrap_or_else(|| Entry { count: None, ..new() }.into());
        kept.count = Some(kept.count.unwrap_or(0) + 1);
        kept.occurred = Some(Timestamp::now());
        recent.truncate(MAX_KEPT - 1);
        recent.push_front(kept);
    }

    pub(crate) fn all(&self) -> Vec<Entry> {
        lock(&self.0).iter().map(|it| Entry::clone(it)).collect()
    }
}

/// More than an agent's last few steps cause.
const MAX_KEPT: usize = 32;
