//! Counts the host's ephemeral ports that each sandbox holds, open or in TIME_WAIT.
//!
//! The side that closes a TCP connection first keeps its port in TIME_WAIT for a minute. Linux lets
//! a new connection to the same peer take that port over, if it binds the port and the old connection
//! had timestamps. So when a peer's ports get scarce, a sandbox is given the ones that it closed.
//!
//! A port that `connect` chooses is taken for one peer only. A bound one is taken for all peers, and
//! from the host's other programs too, so those have a limit of their own.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::lock;

/// The host's `ip_local_port_range`.
#[derive(Clone, Copy)]
pub struct PortRange {
    first: u16,
    last: u16,
}

/// The ports of all sandboxes, including those that have been removed within the last minute.
#[derive(Default)]
pub(crate) struct HostPorts(Arc<Mutex<PortTable>>);

/// Stands for one sandbox. Each new value is unique.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct PortOwner(u64);

/// The sockets that compete for the same ports.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum PortPool {
    /// TCP connections to this address and port.
    Tcp(SocketAddr),
    Udp,
}

/// The right to use one port, which is given back when dropped.
pub(crate) struct PortLease {
    table: Arc<Mutex<PortTable>>,
    key: Key,
    pub(crate) choice: PortChoice,
    time_wait: Option<TimeWait>,
}

/// How a socket is to get its port.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum PortChoice {
    /// The kernel chooses.
    Any,
    /// The kernel chooses, from this port up. It searches every other port first, and slows down
    /// badly when those are taken. Varying the lower bound spreads the sockets over odd and even.
    AtLeast(u16),
    /// The socket binds this port, which the same sandbox has left in TIME_WAIT with the same peer.
    Reuse(u16),
}

/// What a closed socket has left behind.
#[derive(Clone, Copy)]
pub(crate) enum TimeWait {
    Reusable(u16),
    NotReusable,
}

impl PortRange {
    /// Reads the range of this network namespace. If `/proc` does not show it, Linux's default is
    /// assumed.
    pub fn of_host() -> Self {
        let text = std::fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range");
        let parse = |text: String| {
            let (first, last) = text.trim().split_once(char::is_whitespace)?;
            Some(Self { first: first.parse().ok()?, last: last.parse().ok()? })
        };
        text.ok().and_then(parse).unwrap_or_default()
    }

    fn len(self) -> usize {
        (self.first..=self.last).len()
    }
}

impl Default for PortRange {
    fn default() -> Self {
        Self { first: 32768, last: 60999 }
    }
}

impl Default for PortOwner {
    fn default() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

impl HostPorts {
    pub(crate) fn set_range(&self, range: PortRange) {
        lock(&self.0).range = range;
    }

    /// Returns `None` if the sandbox has all the ports that it may have.
    pub(crate) fn lease(&self, owner: PortOwner, pool: PortPool) -> Option<PortLease> {
        let key = (owner, pool);
        let choice = lock(&self.0).take(key, Instant::now())?;
        Some(PortLease { table: Arc::clone(&self.0), key, choice, time_wait: None })
    }
}

impl PortLease {
    /// Keeps the port counted after the lease is dropped, for as long as TIME_WAIT lasts.
    pub(crate) fn leave_in(&mut self, time_wait: TimeWait) {
        self.time_wait = Some(time_wait);
    }
}

impl Drop for PortLease {
    fn drop(&mut self) {
        lock(&self.table).give_back(self.key, self.choice, self.time_wait, Instant::now());
    }
}

type Key = (PortOwner, PortPool);

#[derive(Default)]
struct PortTable {
    range: PortRange,
    counts: Counts,
    closed: HashMap<Key, ClosedPorts>,
    last_sweep: Option<Instant>,
    prefers_odd: bool,
}

/// One sandbox's ports in TIME_WAIT with one peer. Each queue has its oldest first.
#[derive(Default)]
struct ClosedPorts {
    bound: VecDeque<ClosedPort>,
    unbound: VecDeque<ClosedPort>,
    not_reusable: VecDeque<ClosedPort>,
}

#[derive(Clone, Copy)]
struct ClosedPort {
    number: u16,
    is_bound: bool,
    since: Instant,
}

impl PortTable {
    fn take(&mut self, key @ (owner, pool): Key, now: Instant) -> Option<PortChoice> {
        self.sweep(now);
        let (ports, counts) = (self.range.len(), &self.counts);
        let (own, of_owner, of_pool) =
            (counts.by_key.get(key), counts.by_owner.get(owner), counts.by_pool.get(pool));
        let taken = match pool {
            PortPool::Tcp(_) => of_pool.all + counts.bound - of_pool.bound,
            PortPool::Udp => of_pool.all,
        };
        let is_scarce = taken >= ports / SCARCE_DIVISOR || of_owner.closed >= MAX_TIME_WAIT / 2;
        let may_bind = of_owner.bound + counts.bound < ports / BOUND_DIVISOR;
        if is_scarce && let Some(port) = self.take_closed(key, may_bind, now) {
            self.counts.remove(key, Count::closed(port.is_bound));
            self.counts.add(key, Count::open(true));
            return Some(PortChoice::Reuse(port.number));
        }
        let has_share = own.all * FREE_PORTS_PER_HELD < ports.saturating_sub(taken);
        if !has_share || of_owner.closed >= MAX_TIME_WAIT {
            return None;
        }
        self.counts.add(key, Count::open(false));
        self.prefers_odd ^= is_scarce;
        let lowest = self.range.first.saturating_add(self.prefers_odd.into());
        Some(if is_scarce { PortChoice::AtLeast(lowest) } else { PortChoice::Any })
    }

    /// Ports that are bound already go first, so that as few as possible become bound.
    fn take_closed(&mut self, key: Key, may_bind: bool, now: Instant) -> Option<ClosedPort> {
        let closed = self.closed.get_mut(&key)?;
        let oldest = |queue: &mut VecDeque<ClosedPort>| {
            queue.front().filter(|port| now - port.since >= REUSE_DELAY)?;
            queue.pop_front()
        };
        oldest(&mut closed.bound).or_else(|| may_bind.then(|| oldest(&mut closed.unbound))?)
    }

    fn give_back(&mut self, key: Key, choice: PortChoice, left: Option<TimeWait>, now: Instant) {
        let is_bound = matches!(choice, PortChoice::Reuse(_));
        self.counts.remove(key, Count::open(is_bound));
        // Older kernels skip a port that was once bound until its last socket has gone, to any peer.
        let Some(left) = left.or(is_bound.then_some(TimeWait::NotReusable)) else { return };
        self.counts.add(key, Count::closed(is_bound));
        let closed = self.closed.entry(key).or_default();
        let (queue, number) = match left {
            TimeWait::Reusable(number) if is_bound => (&mut closed.bound, number),
            TimeWait::Reusable(number) => (&mut closed.unbound, number),
            TimeWait::NotReusable => (&mut closed.not_reusable, 0),
        };
        queue.push_back(ClosedPort { number, is_bound, since: now });
    }

    /// Forgets the ports whose TIME_WAIT has ended.
    fn sweep(&mut self, now: Instant) {
        if self.last_sweep.is_some_and(|last| now - last < SWEEP_INTERVAL) {
            return;
        }
        self.last_sweep = Some(now);
        self.closed.retain(|&key, closed| {
            let mut remaining = 0;
            for queue in [&mut closed.bound, &mut closed.unbound, &mut closed.not_reusable] {
                let ended = queue.partition_point(|port| now - port.since >= TIME_WAIT);
                for port in queue.drain(..ended) {
                    self.counts.remove(key, Count::closed(port.is_bound));
                }
                remaining += queue.len();
            }
            remaining > 0
        });
    }
}

#[derive(Default)]
struct Counts {
    by_key: CountMap<Key>,
    by_owner: CountMap<PortOwner>,
    by_pool: CountMap<PortPool>,
    bound: usize,
}

/// A number of ports, and how many of those are bound, and how many are in TIME_WAIT.
#[derive(Clone, Copy, Default)]
struct Count {
    all: usize,
    bound: usize,
    closed: usize,
}

/// It has no entry for a key without ports.
struct CountMap<K>(HashMap<K, Count>);

impl Counts {
    fn add(&mut self, key: Key, ports: Count) {
        self.update(key, ports, usize::saturating_add);
    }

    fn remove(&mut self, key: Key, ports: Count) {
        self.update(key, ports, usize::saturating_sub);
    }

    fn update(&mut self, key @ (owner, pool): Key, ports: Count, apply: fn(usize, usize) -> usize) {
        self.by_key.update(key, ports, apply);
        self.by_owner.update(owner, ports, apply);
        self.by_pool.update(pool, ports, apply);
        self.bound = apply(self.bound, ports.bound);
    }
}

impl Count {
    fn open(is_bound: bool) -> Self {
        Self { all: 1, bound: is_bound.into(), closed: 0 }
    }

    fn closed(is_bound: bool) -> Self {
        Self { closed: 1, ..Self::open(is_bound) }
    }
}

impl<K: Copy + Eq + Hash> CountMap<K> {
    fn get(&self, key: K) -> Count {
        self.0.get(&key).copied().unwrap_or_default()
    }

    fn update(&mut self, key: K, ports: Count, apply: fn(usize, usize) -> usize) {
        let count = self.0.entry(key).or_default();
        *count = Count {
            all: apply(count.all, ports.all),
            bound: apply(count.bound, ports.bound),
            closed: apply(count.closed, ports.closed),
        };
        if count.all == 0 {
            self.0.remove(&key);
        }
    }
}

impl<K> Default for CountMap<K> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

/// A sandbox gets another port of a pool only while this many are free for each that it holds. Alone
/// it can have a third of the range, and any number of sandboxes leave some for one more.
const FREE_PORTS_PER_HELD: usize = 2;
/// The most ports that a sandbox may have in TIME_WAIT with all peers together. This bounds the table.
const MAX_TIME_WAIT: usize = 65_536;
/// Ports are reused once an eighth of a pool is taken, so ordinary work never meets reuse.
const SCARCE_DIVISOR: usize = 8;
/// All sandboxes together may bind less than half of the range, and one alone a quarter.
const BOUND_DIVISOR: usize = 2;
/// A peer's timestamps tick at least once a second (RFC 7323), and must tell the two connections
/// apart. Linux waits as long under `tcp_tw_reuse`.
const REUSE_DELAY: Duration = Duration::from_secs(1);
/// The kernel's minute, and the few seconds by which its timer may be late.
const TIME_WAIT: Duration = Duration::from_secs(65);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

#[cfg(test)]
mod tests {
    use super::*;

    fn peer(number: u16) -> PortPool {
        PortPool::Tcp(([203, 0, 113, 1], number).into())
    }

    /// Opens a connection and closes it first, as port 40000 unless it reuses one.
    fn churn(table: &mut PortTable, key: Key, now: Instant) -> Option<PortChoice> {
        let choice = table.take(key, now)?;
        table.give_back(key, choice, Some(TimeWait::Reusable(40000)), now);
        Some(choice)
    }

    #[test]
    fn a_sandbox_gets_a_third_of_a_pool_and_many_leave_some_for_the_next() {
        let (mut table, now) = (PortTable::default(), Instant::now());
        let mut fill = |pool| {
            let key = (PortOwner::default(), pool);
            (0..30_000).take_while(|_| table.take(key, now).is_some()).count()
        };
        assert_eq!([fill(peer(1)), fill(peer(2)), fill(PortPool::Udp)], [9411; 3]);
        let shares: Vec<_> = (0..10).map(|_| fill(peer(1))).collect();
        assert!(shares.iter().all(|&share| share > 100), "{shares:?}");
    }

    #[test]
    fn a_steady_rate_is_never_refused_and_binds_a_second_of_ports() {
        let (mut table, start) = (PortTable::default(), Instant::now());
        let key = (PortOwner::default(), peer(1));
        for number in 0..300_000 {
            let choice = churn(&mut table, key, start + Duration::from_micros(500) * number);
            assert!(choice.is_some() && (number > 3500 || choice == Some(PortChoice::Any)));
            assert!(table.counts.bound <= 2001);
        }
    }

    #[test]
    fn time_wait_counts_until_it_ends_and_then_nothing_is_left() {
        let (mut table, start) = (PortTable::default(), Instant::now());
        let key = (PortOwner::default(), peer(1));
        for _ in 0..9411 {
            let choice = table.take(key, start).unwrap();
            table.give_back(key, choice, Some(TimeWait::NotReusable), start);
        }
        assert_eq!(table.take(key, start + Duration::from_secs(60)), None);
        assert_eq!(table.take(key, start + TIME_WAIT), Some(PortChoice::Any));
        table.give_back(key, PortChoice::Any, None, start + TIME_WAIT);
        let Counts { by_key, by_owner, by_pool, bound } = table.counts;
        assert_eq!(table.closed.len() + by_key.0.len() + by_owner.0.len() + by_pool.0.len(), bound);
        assert_eq!(bound, 0);
    }

    #[test]
    fn many_peers_neither_grow_the_table_nor_bind_the_range() {
        let (mut table, start) = (PortTable::default(), Instant::now());
        let (owner, later) = (PortOwner::default(), start + REUSE_DELAY);
        let mut admitted = |now| {
            let peers = (0..100_000).zip((1..=1000).cycle());
            peers.filter_map(|(_, to)| churn(&mut table, (owner, peer(to)), now)).count()
        };
        assert_eq!([admitted(start), admitted(later)], [MAX_TIME_WAIT, 28_232 / 4]);
        assert!(table.take((PortOwner::default(), peer(1)), later).is_some());
    }
}
