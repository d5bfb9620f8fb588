//! The networks, and the sandboxes that are on each.

use std::net::IpAddr;
use std::sync::Arc;

use arc_swap::ArcSwap;
use outgate_api::worker::{Alias, Membership};
use outgate_policy::Hostname;
use rpds::HashTrieMapSync;

/// Only the main thread changes it, and readers take no lock.
#[derive(Default)]
pub(crate) struct Networks(ArcSwap<HashTrieMapSync<Arc<str>, Members>>);

/// The sandboxes of one network, in the order of their names.
#[derive(Clone, Default)]
pub(crate) struct Members(Arc<[Arc<Member>]>);

/// A sandbox, as its neighbours' connections are judged by it.
#[derive(PartialEq)]
pub(crate) struct Member {
    pub(crate) alias: Alias,
    pub(crate) sandbox: Arc<str>,
    pub(crate) is_quarantined: bool,
    pub(crate) membership: Membership,
}

impl Networks {
    /// The sandboxes on the network of `member`, which is among them. Without one there are none.
    pub(crate) fn around(&self, member: Option<&Member>) -> Members {
        let network = member.map(|it| &it.membership.network);
        network.and_then(|name| self.0.load().get(name).cloned()).unwrap_or_default()
    }

    /// Takes `old` off its network and puts `new` on its own, in one step.
    pub(crate) fn replace(&self, old: Option<&Arc<Member>>, new: Option<&Arc<Member>>) {
        let mut networks = HashTrieMapSync::clone(&self.0.load());
        for (member, joins) in old.map(|it| (it, false)).into_iter().chain(new.map(|it| (it, true)))
        {
            let name = &member.membership.network;
            let others = networks.get(name).into_iter().flat_map(Members::iter);
            let mut all = Vec::from_iter(others.filter(|it| it.alias != member.alias).cloned());
            if joins {
                all.insert(
                    all.partition_point(|it| it.sandbox < member.sandbox),
                    Arc::clone(member),
                );
            }
            if all.is_empty() {
                networks.remove_mut(name);
            } else {
                networks.insert_mut(Arc::clone(name), Members(all.into()));
            }
        }
        self.0.store(Arc::new(networks));
    }
}

impl Members {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Arc<Member>> {
        self.0.iter()
    }

    /// The sandbox that answers to `name`. Its own name beats another's alias, and among those that
    /// share an alias it is the first that is not in quarantine.
    pub(crate) fn named(&self, name: &Hostname) -> Option<Arc<Member>> {
        let rank = |it: &&Arc<Member>| {
            (!it.sandbox.eq_ignore_ascii_case(name.as_str()), it.is_quarantined)
        };
        self.iter().filter(|it| it.membership.names.contains(name)).min_by_key(rank).cloned()
    }

    /// The sandbox that has `address`, unless several have it.
    pub(crate) fn at(&self, address: IpAddr) -> Option<Arc<Member>> {
        let mut owners = self.iter().filter(|it| it.membership.addresses.contains(&address));
        owners.next().filter(|_| owners.next().is_none()).cloned()
    }
}
