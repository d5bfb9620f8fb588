//! One entry of `allow` or `deny`, as a word or as a map.

use std::sync::Arc;

use super::entry::ShortRule;
use super::fields::{MapEntries, RULE};
use super::{requests, values};
use crate::errors::{Flaw, Reporter};
use crate::pattern::Reach;
use crate::peer;
use crate::ports::Ports;
use crate::rule::{Effect, Origin, Rule, Target};
use crate::verdict::Protocol;
use crate::yaml::{Node, Value};

/// The rule, or `None` once something has been reported.
pub(super) fn read(
    node: &Node,
    effect: Effect,
    file: &Arc<str>,
    report: &mut Reporter,
) -> Option<Rule> {
    let (rule, reason) = if let Some(text) = node.as_text() {
        let entry = match peer::strip_prefix(text) {
            Some(rest) => ShortRule::parse_peer(rest),
            None => ShortRule::parse(text, effect),
        };
        let rule = entry.and_then(|entry| entry.into_rule(effect));
        (Rule { span: (node.span.start, node.span.end), ..report.check(&node.span, rule)? }, None)
    } else {
        report.check(&node.span, refuse_split_word(node))?;
        let fields = MapEntries::of(node, &RULE, report);
        let reason = fields.value("reason", report, values::reason);
        (from_map(node, &fields, effect, report)?, reason)
    };
    Some(Rule {
        origin: Some(Origin { file: file.clone(), line: node.line, reason, preset: None }),
        ..rule
    })
}

pub(super) fn ports(fields: &MapEntries, report: &mut Reporter) -> Option<Ports> {
    let parts = fields.values("ports", report, str::parse::<Ports>)?;
    Some(parts.iter().flat_map(Ports::ranges).collect())
}

fn from_map(
    node: &Node,
    fields: &MapEntries,
    effect: Effect,
    report: &mut Reporter,
) -> Option<Rule> {
    let host = fields.value("host", report, |text| ShortRule::parse(text, effect));
    let cidr = fields.value("cidr", report, |text| match ShortRule::parse(text, effect)? {
        ShortRule { target: Target::Host(_), .. } => {
            Err(Flaw::new(format!("`{text}` is not a range")).help("a name goes under `host`"))
        }
        entry => Ok(entry),
    });
    let peer = fields.value("peer", report, ShortRule::parse_peer);
    let ports = ports(fields, report);
    let protocol = fields.value("protocol", report, |text| {
        values::word("protocol", Protocol::ALL, Protocol::as_str, text)
    });
    let mut private = fields.values("private", report, values::private_range).unwrap_or_default();
    let depth = fields.value("depth", report, values::depth);
    let expires = fields.value("expires", report, values::expiry);
    let id = fields.value("id", report, values::id);
    let requests = requests::read(fields, report).map(Arc::new);

    let Some((_, target)) = ["peer", "host", "cidr"].iter().find_map(|key| fields.pair(key)) else {
        if !fields.flawed {
            let flaw = Flaw::new("a rule needs `host`, `cidr` or `peer`");
            report.add(node.span.clone(), flaw.help("if this continues a rule, remove its dash"));
        }
        return None;
    };
    let entry = peer.or(host).or(cidr)?;
    for (key, message) in conflicts(fields, &entry, protocol, effect) {
        if let Some((key, _)) = fields.pair(key) {
            report.add(key.span.clone(), Flaw::new(message));
        }
    }
    let protocol = protocol.or(entry.protocol);
    let only_tls = requests.is_some() && effect == Effect::Allow && protocol.is_none();
    let ports = ports.or(entry.ports).or_else(|| only_tls.then(|| Ports::of(&[443])));
    let entry = ShortRule { ports, protocol, ..entry };
    // A misspelt `ports` has been reported; that it is then missing is no news.
    if fields.flawed {
        return None;
    }
    let rule = report.check(&target.span, entry.into_rule(effect))?;
    private.sort_unstable();
    private.dedup();
    let span = (target.span.start, target.span.end);
    Some(Rule { depth, private, expires, id, requests, span, ..rule })
}

/// The keys that this rule must not have, each with the reason.
fn conflicts(
    fields: &MapEntries,
    entry: &ShortRule,
    protocol: Option<Protocol>,
    effect: Effect,
) -> Vec<(&'static str, &'static str)> {
    let deny = effect == Effect::Deny;
    if matches!(entry.target, Target::Peer(_)) {
        return peer_conflicts(entry, protocol, deny);
    }
    let by_address = matches!(entry.target, Target::Cidr(_));
    let starred = matches!(&entry.target, Target::Host(host) if host.reach == Reach::Below);
    let is_json = |(key, _): &(Node, Node)| key.as_text() == Some("json");
    let has_json = fields
        .list("http")
        .any(|it| matches!(&it.value, Value::Map(pairs) if pairs.iter().any(is_json)));
    let other_scheme = entry.protocol.is_some_and(|scheme| Some(scheme) != protocol);
    let opaque = matches!(protocol.or(entry.protocol), Some(Protocol::Tcp | Protocol::Udp));
    [
        (fields.pair("host").is_some(), "cidr", "a rule has `host` or `cidr`, not both"),
        (entry.ports.is_some(), "ports", "the port is already given with the host"),
        (other_scheme, "protocol", "the URL's scheme gives another protocol"),
        (!starred, "depth", "`depth` limits a leading `*.`, and this rule has none"),
        (deny, "expires", DENY_CANNOT_EXPIRE),
        (deny, "protocol", "a deny covers every protocol"),
        (deny, "private", "`private` opens addresses, so it belongs in `allow`"),
        (by_address, "private", "`private` is for names; a private `cidr` opens itself"),
        (by_address, "http", "`http` needs a `host`: a range has no name to inspect"),
        (by_address, "git", "`git` needs a `host`: a range has no name to inspect"),
        (by_address, "mcp", "`mcp` needs a `host`: a range has no name to inspect"),
        (by_address, "graphql", "`graphql` needs a `host`: a range has no name to inspect"),
        (opaque, "http", "`http` needs the protocol `tls` or `http`"),
        (opaque, "git", "`git` needs the protocol `tls` or `http`"),
        (opaque, "mcp", "`mcp` needs the protocol `tls` or `http`"),
        (opaque, "graphql", "`graphql` needs the protocol `tls` or `http`"),
        (deny, "mcp", "`mcp` belongs in `allow`, where it lists the only calls that pass"),
        (deny, "graphql", "`graphql` belongs in `allow`, where it lists the only fields that pass"),
        (deny && has_json, "http", "`json` belongs in `allow`; refuse values there with `not`"),
        (deny, "git", "`git` belongs in `allow`; deny a repository's path with `http`"),
    ]
    .into_iter()
    .filter_map(|(applies, key, message)| applies.then_some((key, message)))
    .collect()
}

/// The same for a `peer` rule.
fn peer_conflicts(
    entry: &ShortRule,
    protocol: Option<Protocol>,
    deny: bool,
) -> Vec<(&'static str, &'static str)> {
    let only_tcp = match protocol {
        Some(Protocol::Udp) => "a `peer` rule is for TCP; UDP does not pass between sandboxes",
        Some(_) | None => "a `peer` rule covers any TCP stream, so it takes no `protocol`",
    };
    [
        (true, "host", "a rule has `host` or `peer`, not both"),
        (true, "cidr", "a rule has `cidr` or `peer`, not both"),
        (entry.ports.is_some(), "ports", "the port is already given with the peer"),
        (true, "protocol", only_tcp),
        (true, "private", "`private` needs a `host`: a peer is opened by its name alone"),
        (true, "depth", "`depth` needs a `host`: in a peer's name, `*` matches anything"),
        (true, "http", "`http` needs a `host`: connections to a peer are not inspected"),
        (true, "git", "`git` needs a `host`: connections to a peer are not inspected"),
        (true, "mcp", "`mcp` needs a `host`: connections to a peer are not inspected"),
        (true, "graphql", "`graphql` needs a `host`: connections to a peer are not inspected"),
        (deny, "expires", DENY_CANNOT_EXPIRE),
    ]
    .into_iter()
    .filter_map(|(applies, key, message)| applies.then_some((key, message)))
    .collect()
}

/// YAML reads `example.com: 22`, and `example.com:` too, as a map.
fn refuse_split_word(node: &Node) -> Result<(), Flaw> {
    let Value::Map(pairs) = &node.value else {
        return Err(Flaw::new("expected a rule, but this is a list")
            .help("remove the extra dash or brackets; an IPv6 address needs quotes"));
    };
    let [(key, value)] = &pairs[..] else { return Ok(()) };
    match (key.as_text().filter(|host| host.contains('.')), value.as_text()) {
        (Some(host), Some(port)) => Err(Flaw::new("a space after the colon makes this a key")
            .help(format!("write {host}:{port}"))),
        (Some(host), None) => Err(Flaw::new("a name cannot be a key")
            .help(format!("write `host: {host}`, with the other keys below it"))),
        (None, _) => Ok(()),
    }
}

pub(super) const DENY_CANNOT_EXPIRE: &str =
    "a deny cannot expire, since that would open access unattended";
