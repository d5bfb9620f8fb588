//! Gathers the gains by the rule behind them, and has the judge confirm an example of each.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use ipnet::IpNet;
use jiff::Timestamp;

use super::requests::Probe;
use super::{Access, Change, Example, Route};
use crate::decision::Decision;
use crate::guard::{self, Class, Guard};
use crate::judge::Judge;
use crate::name::Hostname;
use crate::pattern::Reach;
use crate::policy::Policy;
use crate::ports::Ports;
use crate::requests::Request;
use crate::rule::{Effect, Rule, Target};
use crate::verdict::{Mode, Protocol, Verdict};

/// A destination that stands for its class. A name may be one that no client could use.
#[derive(Clone, Copy)]
pub(super) enum Witness<'a> {
    Name(&'a str),
    Address(IpAddr),
}

/// A stretch of ports on which the rules for one place differ.
pub(super) struct Gain<'a, 'p> {
    pub(super) rule: &'a Rule,
    pub(super) effect: Effect,
    pub(super) route: Route,
    pub(super) place: Witness<'p>,
    /// The private address that the name resolves to.
    pub(super) address: Option<IpAddr>,
    pub(super) ports: RangeInclusive<u16>,
    pub(super) protocol: Protocol,
    pub(super) time: Timestamp,
}

pub(super) struct Gains<'a> {
    strict: Judge<'a>,
    loose: Judge<'a>,
    denied_ranges: Vec<IpNet>,
    /// The looser policy's live allows, one for each way of reaching an address.
    carriers: Vec<&'a Rule>,
    groups: BTreeMap<Key<'a>, GainGroup>,
}

/// The rule, whether it is a deny, the route, and the time from which the policies differ.
type Key<'a> = (&'a Rule, bool, Route, Timestamp);

#[derive(Default)]
struct GainGroup {
    ports: BTreeMap<Protocol, Vec<RangeInclusive<u16>>>,
    example: Option<Example>,
    request: Option<String>,
}

impl<'a> Gains<'a> {
    pub(super) fn new(
        strict: &'a Policy,
        loose: &'a Policy,
        guard: &'a Guard,
        now: Timestamp,
    ) -> Self {
        let judge = |policy| Judge { policy, ceiling: None, guard, now };
        let live = loose.allow.all().iter().rev().filter(|rule| rule.is_live(now));
        let kind = |rule: &'a Rule| {
            let family = range(rule).map(|net| net.addr().is_ipv6());
            (family, &rule.private, rule.protocol, &rule.ports)
        };
        let carriers = BTreeMap::from_iter(live.map(|rule| (kind(rule), rule)));
        Self {
            strict: judge(strict),
            loose: judge(loose),
            denied_ranges: loose.deny.cidrs().iter().filter_map(range).collect(),
            carriers: carriers.into_values().collect(),
            groups: BTreeMap::new(),
        }
    }

    /// The ranges that the looser policy denies.
    pub(super) fn denied_ranges(&self) -> &[IpNet] {
        &self.denied_ranges
    }

    /// How many allows are looked at for each lifted deny.
    pub(super) fn carrier_count(&self) -> usize {
        self.carriers.len()
    }

    /// Records a finding, unless it is certain that no connection follows from it.
    pub(super) fn add(&mut self, finding: &Gain<'a, '_>) {
        let &Gain { rule, effect, route, place, protocol, time, .. } = finding;
        let (name, address) = match place {
            Witness::Name(name) => (Hostname::from_wire(name.as_bytes()).ok(), finding.address),
            Witness::Address(ip) => (None, Some(ip)),
        };
        let spelled_out = matches!(&rule.target, Target::Host(pattern)
            if pattern.reach == Reach::Itself && !pattern.base.contains('*'));
        if spelled_out && name.as_ref().and_then(guard::closed_name).is_some() {
            return;
        }
        let ports = Ports::from_iter([finding.ports.clone()]);
        let ways = match route {
            Route::Name | Route::Address | Route::Request | Route::Peer => {
                vec![(name, address, ports)]
            }
            Route::Private => vec![(name, address, ports.difference(&self.denied_at(address)))],
            Route::Claimed | Route::Resolved => self.ways_past_deny(finding, name, address, &ports),
        };
        for (name, address, ports) in ways.into_iter().filter(|(.., ports)| !ports.is_empty()) {
            let key = (rule, effect == Effect::Deny, route, time);
            let mut group = self.groups.remove(&key).unwrap_or_default();
            group.ports.entry(protocol).or_default().extend(ports.ranges());
            // The port that a reader is likeliest to know.
            let port = ports.contains(443).then_some(443);
            let port = port.or_else(|| ports.ranges().map(|range| *range.start()).next());
            let example = port.map(|port| Example { name, address, port, protocol });
            let improves = |new: &Example| {
                group.example.as_ref().is_none_or(|old| old.port != 443 && new.port == 443)
            };
            if let Some(example) = example.filter(|e| improves(e) && self.confirms(e, route, time))
            {
                group.example = Some(example);
            }
            self.groups.insert(key, group);
        }
    }

    /// Records a finding about requests, with the first of `probes` that the judge confirms.
    pub(super) fn add_requests(&mut self, finding: &Gain<'a, '_>, probes: &[Probe]) {
        let &Gain { rule, effect, route, place, protocol, time, .. } = finding;
        let Witness::Name(name) = place else { return };
        let (name, port) = (Hostname::from_wire(name.as_bytes()).ok(), *finding.ports.start());
        let leniency = |judge: Judge, Probe { method, path, push }: &Probe| {
            let request = Request { method, path, query: None, overrides: &[] };
            let request_decision =
                Judge { now: time, ..judge }.request(name.as_ref()?, port, protocol, &request);
            let decision = request_decision.ok()?.for_ref(push.as_deref().unwrap_or(UNLISTED_REF));
            (decision.verdict != Verdict::Deny).then_some(decision.verdict == Verdict::Allow)
        };
        let gained = probes.iter().find(|it| leniency(self.loose, it) > leniency(self.strict, it));
        let group = self.groups.entry((rule, effect == Effect::Deny, route, time)).or_default();
        group.ports.entry(protocol).or_default().push(finding.ports.clone());
        let improves = group.example.as_ref().is_none_or(|old| old.port != 443 && port == 443);
        if let Some(Probe { method, path, push }) = gained.filter(|_| improves) {
            let push = push.as_ref().map(|name| format!(" to {name}")).unwrap_or_default();
            group.request = Some(format!("{method} {path}{push}"));
            group.example = Some(Example { name, address: None, port, protocol });
        }
    }

    /// Records a changed rule whose effect is not known, unless something is known of it already.
    pub(super) fn undecided(&mut self, rule: &'a Rule, effect: Effect) {
        let route = if range(rule).is_some() { Route::Address } else { Route::Name };
        self.groups.entry((rule, effect == Effect::Deny, route, self.loose.now)).or_default();
    }

    pub(super) fn finish(self) -> Vec<Change> {
        let change = |((rule, deny, route, time), group): (Key, GainGroup)| {
            let ports =
                group.ports.into_iter().map(|(key, ranges)| (key, Ports::from_iter(ranges)));
            Change::Access(Box::new(Access {
                target: rule.target.to_string(),
                deny,
                origin: rule.origin.clone(),
                route,
                ports: ports.map(|(protocol, ports)| (protocol, ports.to_string())).collect(),
                from: (time > self.loose.now).then_some(time),
                example: group.example,
                request: group.request,
            }))
        };
        self.groups.into_iter().map(change).collect()
    }

    /// A deny of a name also stops connections by address that claim the name, and a deny of a
    /// range also stops names that resolve into it. These are the allows that it may have stopped.
    fn ways_past_deny(
        &self,
        finding: &Gain,
        name: Option<Hostname>,
        address: Option<IpAddr>,
        ports: &Ports,
    ) -> Vec<(Option<Hostname>, Option<IpAddr>, Ports)> {
        let guard = self.loose.guard;
        let private = address.filter(|&ip| guard.plain_class(ip) == Class::Private);
        let audit = self.loose.policy.mode() == Mode::Audit;
        let way = |rule: &&Rule| {
            let udp = rule.protocol == Some(Protocol::Udp);
            let ports = match finding.protocol {
                _ if udp != (finding.protocol == Protocol::Udp) => return None,
                _ if audit => ports.intersection(&rule.ports),
                spoken => ports.intersection(&rule.ports_with(spoken)),
            };
            match (&rule.target, address) {
                // Datagrams claim no name.
                (Target::Cidr(net), None) if !udp => {
                    let inside = guard.ranges().flat_map(guard::bounds);
                    let mut members = [net.network()].into_iter().chain(inside);
                    let wanted =
                        if guard::is_private(*net) { Class::Private } else { Class::Public };
                    let member = members.find(|ip| net.contains(ip) && guard.class(*ip) == wanted);
                    Some((name.clone(), member.or(Some(net.network())), ports))
                }
                // An IPv6 address can carry the IPv4 one.
                (Target::Cidr(IpNet::V6(_)), Some(IpAddr::V4(v4))) if private.is_none() => {
                    let nat64 = 0x0064_ff9b_u128 << 96 | u128::from(v4.to_bits());
                    Some((None, Some(std::net::Ipv6Addr::from_bits(nat64).into()), ports))
                }
                (Target::Host(pattern), Some(_))
                    if private.is_none_or(|ip| rule.opens_private(ip)) =>
                {
                    let name = pattern.to_string().replace('*', "x");
                    let name = Hostname::from_wire(name.trim_start_matches('.').as_bytes());
                    Some((name.ok(), address, ports))
                }
                (Target::Cidr(_) | Target::Host(_) | Target::Peer(_), _) => None,
            }
        };
        self.carriers.iter().filter_map(way).collect()
    }

    /// The ports on which the looser policy denies an address.
    fn denied_at(&self, address: Option<IpAddr>) -> Ports {
        let Judge { policy, now, .. } = self.loose;
        let denies = address.into_iter().flat_map(|ip| policy.deny.for_address(ip, now));
        denies.flat_map(|rule| rule.ports.ranges()).collect()
    }

    /// Whether the real judge is more lenient with the example under the looser policy.
    fn confirms(&self, example: &Example, route: Route, now: Timestamp) -> bool {
        let &Example { ref name, address, port, protocol } = example;
        let leniency = |judge: Judge| {
            let judge = Judge { now, ..judge };
            let verdict = |decision: &Decision| decision.verdict;
            let verdict = match (name, address) {
                (Some(name), None) => verdict(judge.name(name, port, protocol).ok()?.decision()),
                (Some(name), Some(ip)) if route != Route::Claimed => verdict(
                    judge.permit(&judge.name(name, port, protocol).ok()?, ip).ok()?.decision(),
                ),
                (claimed, ip) => {
                    let address = SocketAddr::new(ip?, port);
                    verdict(judge.address(address, protocol, claimed.as_ref()).ok()?.decision())
                }
            };
            Some(verdict == Verdict::Allow)
        };
        leniency(self.loose) > leniency(self.strict)
    }
}

fn range(rule: &Rule) -> Option<IpNet> {
    match rule.target {
        Target::Cidr(net) => Some(net),
        Target::Host(_) | Target::Peer(_) => None,
    }
}

/// No pattern matches it, so a push of it passes only where refs are not read.
const UNLISTED_REF: &str = "";
