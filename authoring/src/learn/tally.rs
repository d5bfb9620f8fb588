//! Counts what sandboxes used, looked up and were denied.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use jiff::Timestamp;
use outgate_api::record::{Action, Direction, Entry, Event, Record};
use outgate_policy::{
    Guard, Hostname, Judge, Mode, Place, Policy, Protocol, Reason, Source, Verdict,
};

use super::requests::SeenRequests;
use crate::history::{PastFlow, PastPolicies, RecordTarget, is_for_the_gateway, past_peer};

#[derive(Default)]
pub(super) struct Observations {
    pub(super) used: Bounded<Use>,
    pub(super) looked_up: Bounded<Hostname>,
    /// The names that were asked for more than an address, as for SRV or TXT, and that exist.
    pub(super) queried: Bounded<Hostname>,
    /// Each destination with its reason, as text.
    pub(super) denied: Bounded<String>,
    /// What passed but gets no rule, as text.
    pub(super) left_out: Bounded<String>,
    /// The names in `used` that led to a private address.
    pub(super) private: BTreeSet<Hostname>,
    pub(super) requests: SeenRequests,
    /// Whether the records start with a sandbox's first.
    pub(super) saw_attach: bool,
    /// The gaps that may hide something that was used.
    pub(super) gaps: u64,
}

/// Ordered so that the protocols of one port stand together.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Use {
    pub(super) place: Place,
    pub(super) port: u16,
    pub(super) protocol: Protocol,
}

/// Counts by key, for as many keys as [`MAX_KEYS`].
pub(super) struct Bounded<K> {
    pub(super) counts: BTreeMap<K, u64>,
    /// The sum for all later keys.
    pub(super) overflow: u64,
}

impl Observations {
    pub(super) fn add(
        &mut self,
        record: &Record,
        address_check: &AddressCheck,
        past: &mut PastPolicies,
    ) {
        let entry = &record.entry;
        let count = entry.count.unwrap_or(1);
        self.saw_attach |= entry.action == Some(Action::Attach);
        match (entry.event, entry.verdict) {
            _ if is_for_the_gateway(entry) => {}
            (Event::Gap, Some(_)) => self.denied.add(note("(not recorded singly)", entry), count),
            (Event::Gap, None) => self.gaps += 1,
            (Event::Dns | Event::Connect | Event::Request | Event::Packet, Some(Verdict::Deny)) => {
                self.denied.add(note(RecordTarget(entry), entry), count);
            }
            (Event::Dns, Some(_)) => {
                let name = entry.host.as_ref().map(|host| Hostname::from_wire(host.as_bytes()));
                let Some(Ok(name)) = name else { return };
                if fetched_records(entry)
                    && entry.peer.is_none()
                    && address_check.on_name(&name).is_none()
                {
                    self.queried.add(name.clone(), count);
                }
                self.looked_up.add(name, count);
            }
            (Event::Connect, Some(_)) => {
                if let Err(why) = self.add_use(record, address_check, past) {
                    self.left_out.add(format!("{}: {why}", RecordTarget(entry)), count);
                }
            }
            (Event::Request, Some(_)) => self.requests.add(entry),
            _ => {}
        }
    }

    fn add_use(
        &mut self,
        record: &Record,
        address_check: &AddressCheck,
        past: &mut PastPolicies,
    ) -> Result<(), &'static str> {
        let entry = &record.entry;
        if entry.direction == Some(Direction::In)
            || matches!(entry.reason, Some(Reason::Passthrough | Reason::Published))
        {
            return Err("inbound and passed-through flows are not learned");
        }
        if entry.peer.is_some() {
            let (name, port) = past_peer(entry).ok_or("the record lacks a valid destination")?;
            let used = Use { place: Place::Peer(name), port, protocol: Protocol::Tcp };
            self.used.add(used, entry.count.unwrap_or(1));
            return Ok(());
        }
        let attempt = PastFlow::of(entry).filter(|it| it.address.port() != 0);
        let attempt = attempt.ok_or("the record lacks a valid destination")?;
        let refusal = address_check.on_address(attempt.address);
        let place = match attempt.name.clone().filter(|_| !past.went_by_address(record, &attempt)) {
            Some(name) => {
                address_check.on_name(&name).map_or(Ok(()), |reason| Err(reason.message()))?;
                let is_private = refusal == Some(Reason::PrivateAddress)
                    && !attempt.is_service
                    && !past.passed_as_public(record, &attempt);
                if is_private && self.private.len() < MAX_KEYS {
                    self.private.insert(name.clone());
                }
                Place::Name(name)
            }
            None => {
                refusal.map_or(Ok(Place::Address(attempt.address.ip())), |it| Err(it.message()))?
            }
        };
        let used = Use { place, port: attempt.address.port(), protocol: attempt.protocol };
        self.used.add(used, entry.count.unwrap_or(1));
        Ok(())
    }
}

/// Asks the guard alone: under a policy with no rules, in audit mode, nothing else refuses.
pub(super) struct AddressCheck {
    open: Policy,
    guard: Guard,
}

impl AddressCheck {
    pub(super) fn new(guard: Guard) -> anyhow::Result<Self> {
        Ok(Self { open: Policy::compile(&[Source::mode(Mode::Audit)])?, guard })
    }

    fn on_name(&self, name: &Hostname) -> Option<Reason> {
        self.judge().lookup(name).err().map(|decision| decision.reason)
    }

    fn on_address(&self, address: SocketAddr) -> Option<Reason> {
        self.judge().address(address, Protocol::Tcp, None).err().map(|decision| decision.reason)
    }

    fn judge(&self) -> Judge<'_> {
        Judge { policy: &self.open, ceiling: None, guard: &self.guard, now: Timestamp::UNIX_EPOCH }
    }
}

impl<K: Ord> Bounded<K> {
    fn add(&mut self, key: K, count: u64) {
        let has_room = self.counts.len() < MAX_KEYS || self.counts.contains_key(&key);
        let sum = if has_room { self.counts.entry(key).or_default() } else { &mut self.overflow };
        *sum = sum.saturating_add(count);
    }
}

impl<K> Default for Bounded<K> {
    fn default() -> Self {
        Self { counts: BTreeMap::new(), overflow: 0 }
    }
}

/// Whether the lookup was of use by itself. One for an address is a step towards a connection.
fn fetched_records(entry: &Entry) -> bool {
    let is_for_address =
        matches!(entry.query_type.as_deref(), None | Some("A" | "AAAA" | "HTTPS" | "SVCB"));
    !is_for_address && entry.rcode.as_deref() == Some("NOERROR")
}

fn note(what: impl std::fmt::Display, entry: &Entry) -> String {
    let why = match entry.reason {
        Some(Reason::Rule) => "a deny rule names it",
        reason => reason.map_or("no reason is recorded", Reason::message),
    };
    format!("{what}: {why}")
}

/// A sandbox can make up names without end, and nobody reviews more rules than this.
pub(super) const MAX_KEYS: usize = 10_000;
