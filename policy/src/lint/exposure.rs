//! Allows that let out more than they seem to.

use std::net::IpAddr;

use ipnet::IpNet;

use super::cover::sample;
use super::hosts::{DOH_ADDRESSES, SHARED_DOMAINS};
use super::overlap::Overlaps;
use super::risk::{Risk, look_alike};
use super::{Lint, LintHit};
use crate::body::CallKind;
use crate::name::Hostname;
use crate::pattern::{Pattern, Reach, labels_before};
use crate::ports::Ports;
use crate::requests::{CallPattern, GitEntry, HttpEntry, PathPattern};
use crate::rule::{Rule, Target};
use crate::verdict::Protocol;

/// The known hosts, parsed once, and the denies that may take them back.
pub(super) struct Exposure<'a> {
    hosts: Vec<(Risk, Hostname)>,
    resolvers: Vec<IpAddr>,
    overlaps: &'a Overlaps<'a>,
}

impl<'a> Exposure<'a> {
    pub(super) fn new(overlaps: &'a Overlaps) -> Self {
        let named = |&(risk, ..): &(Risk, Lint, &str)| {
            let names = risk.hosts().iter().map(|host| host.trim_start_matches('.').parse());
            names.flatten().map(move |name| (risk, name))
        };
        Self {
            hosts: SERVICES.iter().flat_map(named).collect(),
            resolvers: DOH_ADDRESSES.iter().flat_map(|ip| ip.parse()).collect(),
            overlaps,
        }
    }

    pub(super) fn check(&self, rule: &Rule) -> Vec<LintHit> {
        let mut found = match &rule.target {
            Target::Cidr(net) => Vec::from_iter(self.resolver(rule, *net)),
            Target::Peer(_) => return Vec::new(),
            Target::Host(pattern) => {
                // A wildcard that strangers can enter is the finding; its known hosts add nothing.
                let mut found = open_wildcard(pattern)
                    .map_or_else(|| self.services(rule, pattern), |finding| vec![finding]);
                found.extend(disguise(pattern));
                found
            }
        };
        found.extend(tcp_on_web_port(rule));
        found
    }

    fn services(&self, rule: &Rule, pattern: &Pattern) -> Vec<LintHit> {
        let own = sample(pattern);
        let wild = fixed_part(pattern).is_some();
        let open = |name: &&Hostname| {
            labels_before(pattern, name.as_str()).is_some_and(|extra| rule.reaches(extra))
                && !self.overlaps.denies_name(name, &rule.ports)
        };
        let finding = |&(risk, lint, repair): &(Risk, Lint, &str)| {
            let what = risk.message();
            if own.iter().filter(|name| risk.lists(name.as_str())).any(|name| open(&name)) {
                return Some(lint.risk(format!("`{pattern}` {what}"), repair));
            }
            let known = self.hosts.iter().filter(|(known, _)| wild && *known == risk);
            let name = known.map(|(_, name)| name).find(open)?;
            let message = format!("`{pattern}` covers {name}, which {what}");
            Some(lint.risk(message, "list the names you need"))
        };
        SERVICES.iter().filter(|(risk, ..)| !is_fenced(rule, *risk)).filter_map(finding).collect()
    }

    fn resolver(&self, rule: &Rule, net: IpNet) -> Option<LintHit> {
        let ports = rule.ports.intersection(&Ports::of(RESOLVER_PORTS));
        let open = |ip: &&IpAddr| net.contains(*ip) && !self.overlaps.denies_address(**ip, &ports);
        let ip = self.resolvers.iter().find(open).filter(|_| !ports.is_empty())?;
        let message =
            format!("`{}` opens {ip}, a resolver that carries data past the policy", rule.target);
        Some(Lint::Doh.risk(message, &format!("leave {ip} out")))
    }
}

/// Whether the rule's lists of requests keep a known host from strangers' accounts: they name paths,
/// or, against uploads, only read.
fn is_fenced(rule: &Rule, risk: Risk) -> bool {
    let is_open = |entry: &HttpEntry| {
        let writes = ["POST", "PUT", "PATCH"].iter().any(|method| entry.has_method(method));
        entry.path == PathPattern::everything() && (writes || risk != Risk::Uploads)
    };
    let pushes_anywhere =
        |entry: &GitEntry| !entry.push.is_empty() && entry.repo.to_string().starts_with('*');
    let changes_anything = |it: &CallPattern| it.kind == CallKind::Mutation && it.name.is_any();
    rule.requests.is_some()
        && !rule.http().iter().any(is_open)
        && !rule.git().iter().any(pushes_anywhere)
        && !rule.calls().iter().flat_map(|it| &it.calls).any(changes_anything)
}

/// A wildcard whose names do not all have one owner.
fn open_wildcard(pattern: &Pattern) -> Option<LintHit> {
    let fixed = fixed_part(pattern)?;
    let below = format!("x.{fixed}");
    let holds_storage = |domain: &&str| {
        *domain == fixed
            || (pattern.reach != Reach::Itself && labels_before(pattern, domain).is_some())
    };
    // Asking about a name below finds `*.ck` in the list as well as `co.uk`.
    let suffix = psl::suffix(below.as_bytes())
        .is_some_and(|suffix| suffix.is_known() && suffix.as_bytes().len() >= fixed.len());
    let storage = fixed.contains('.')
        && (SHARED_DOMAINS.iter().any(holds_storage) || Risk::SharedStorage.lists(fixed));
    let (lint, what) = if fixed.is_empty() {
        (Lint::PublicSuffix, "covers names that anyone can register".to_owned())
    } else if storage {
        (Lint::SharedStorage, "covers shared storage, where a stranger can own a name".to_owned())
    } else if suffix {
        (Lint::PublicSuffix, format!("spans a public suffix: names below {fixed} have many owners"))
    } else {
        return None;
    };
    Some(lint.risk(format!("`{pattern}` {what}"), "list the names you need"))
}

/// The labels after the last wildcard, if there is a wildcard.
fn fixed_part(pattern: &Pattern) -> Option<&str> {
    match pattern.base.rsplit_once('*') {
        Some((_, rest)) => Some(rest.split_once('.').map_or("", |(_, fixed)| fixed)),
        None => (pattern.reach != Reach::Itself).then_some(&*pattern.base),
    }
}

fn disguise(pattern: &Pattern) -> Option<LintHit> {
    let unicode = look_alike(&pattern.base)?;
    let message = format!("`{unicode}` {}: it is {}", Risk::LookAlike.message(), pattern.base);
    Some(Lint::LookAlike.risk(message, "type the name again by hand"))
}

fn tcp_on_web_port(rule: &Rule) -> Option<LintHit> {
    let port = [443, 80].into_iter().find(|&port| rule.ports.contains(port))?;
    (rule.protocol == Some(Protocol::Tcp)).then(|| {
        let message =
            format!("`tcp` on port {port} lets any protocol through, with no name to judge");
        let repair = format!("drop `tcp` to expect {}", Protocol::usual_on(port));
        Lint::TcpOnWebPort.risk(message, &repair)
    })
}

/// Each kind of known host, with its lint and its repair.
const SERVICES: &[(Risk, Lint, &str)] = &[
    (Risk::SharedStorage, Lint::SharedStorage, "allow your own bucket's name"),
    (Risk::Uploads, Lint::Uploads, "use a read-only mirror"),
    (Risk::Doh, Lint::Doh, "remove it, since the gateway resolves names"),
];
/// Plain DNS, DNS over HTTPS, and DNS over TLS.
const RESOLVER_PORTS: &[u16] = &[53, 443, 853];
