//! A destination in one word: `[scheme://]target[:ports]`.

use std::net::Ipv6Addr;

use super::values;
use crate::errors::Flaw;
use crate::guard;
use crate::name::NOT_NAMES;
use crate::pattern::Reach;
use crate::peer;
use crate::ports::Ports;
use crate::rule::{Effect, Rule, Target};
use crate::verdict::{Protocol, SCHEMES};

/// What was written, before defaults are applied.
pub(super) struct ShortRule {
    pub(super) target: Target,
    pub(super) ports: Option<Ports>,
    pub(super) protocol: Option<Protocol>,
}

impl ShortRule {
    pub(super) fn parse(text: &str, effect: Effect) -> Result<Self, Flaw> {
        refuse_typos(text)?;
        let Some((scheme, rest)) = text.split_once("://") else {
            let (target, ports) = authority(text, text)?;
            return Ok(Self { target, ports, protocol: None });
        };
        let (_, protocol, port) = values::word("scheme", SCHEMES, |(name, ..)| name, scheme)?;
        let (target, ports) = authority(rest.strip_suffix('/').unwrap_or(rest), text)?;
        if matches!(target, Target::Cidr(_)) && rest.contains('/') && !rest.ends_with('/') {
            refuse_path_as_prefix(rest, &target)?;
        }
        Ok(match effect {
            Effect::Allow => {
                let ports = ports.or_else(|| port.map(|port| Ports::of(&[port])));
                Self { target, ports, protocol: Some(protocol) }
            }
            // Whoever denies a URL means the site, not one of its ports.
            Effect::Deny => Self { target, ports: None, protocol: None },
        })
    }

    /// Reads `name[:ports]`, the value of a `peer` key.
    pub(super) fn parse_peer(text: &str) -> Result<Self, Flaw> {
        let (name, ports) = split_ports(text);
        let target = Target::Peer(name.trim().parse()?);
        Ok(Self { target, ports: ports.map(str::parse).transpose()?, protocol: None })
    }

    /// Fills in the default ports, and refuses an allow that could never take effect.
    pub(super) fn into_rule(self, effect: Effect) -> Result<Rule, Flaw> {
        let Self { target, ports, protocol } = self;
        if effect == Effect::Deny {
            return Ok(Rule::new(target, ports.unwrap_or_else(Ports::all), None));
        }
        match &target {
            Target::Cidr(net) => values::openable(*net).map(drop)?,
            Target::Peer(_) => {}
            Target::Host(pattern) => {
                let name = pattern.exact().filter(|_| pattern.reach == Reach::Itself);
                if let Some(reason) = name.as_ref().and_then(guard::closed_name) {
                    let why = reason.message();
                    return Err(Flaw::new(format!("a policy can never open {pattern}: {why}")));
                }
            }
        }
        let needs_ports = |what| {
            Flaw::new(format!("{what} needs ports"))
                .help("add `ports: [8080]`, or `:8080` on one line")
        };
        let ports = match (ports, &target, protocol) {
            (Some(ports), _, _) => ports,
            (None, Target::Cidr(_), _) => return Err(needs_ports("a rule by address")),
            (None, Target::Peer(_), _) => return Err(needs_ports("a `peer` rule")),
            (None, _, Some(Protocol::Udp)) => return Err(needs_ports("a `udp` rule")),
            (None, _, Some(Protocol::Tls)) => Ports::of(&[443]),
            (None, _, Some(Protocol::Http)) => Ports::of(&[80]),
            (None, _, Some(Protocol::Tcp) | None) => Ports::web(),
        };
        Ok(Rule::new(target, ports, protocol))
    }
}

/// Reads `target[:ports]`, which is part or all of `whole`.
fn authority(text: &str, whole: &str) -> Result<(Target, Option<Ports>), Flaw> {
    let (head, tail) = text.split_at(text.find(['/', '?', '#']).unwrap_or(text.len()));
    let numeric = |c: char| c.is_ascii_digit() || c == '.';
    let ported = |ports: Option<&str>| ports.map(str::parse).transpose();
    if let Some((_, host)) = head.rsplit_once('@') {
        let scheme =
            whole.strip_suffix('/').unwrap_or(whole).strip_suffix(text).unwrap_or_default();
        return Err(Flaw::new("a rule cannot hold a user name or a password")
            .help(format!("write {scheme}{}", host.split(':').next().unwrap_or_default())));
    }
    if let Some((inside, after)) = text.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        let ports = match after.strip_prefix(':') {
            None if !after.is_empty() => return Err(has_path(&format!("[{inside}]"), after)),
            ports => ported(ports)?,
        };
        return Ok((Target::Cidr(values::range(inside)?), ports));
    }
    if head.parse::<Ipv6Addr>().is_ok() {
        let (range, ports) = split_ports(tail);
        return Ok((Target::Cidr(values::range(&format!("{head}{range}"))?), ported(ports)?));
    }
    if head.contains(char::is_numeric) && head.chars().all(numeric) {
        let (range, ports) = split_ports(text);
        return Ok((Target::Cidr(values::range(range)?), ported(ports)?));
    }
    let (host, ports) = split_ports(head);
    if !matches!(tail, "" | "/") {
        return Err(has_path(host, tail));
    }
    let target = if host.contains(char::is_numeric) && host.chars().all(numeric) {
        Target::Cidr(values::range(host)?)
    } else {
        Target::Host(host.parse()?)
    };
    Ok((target, ported(ports)?))
}

fn split_ports(text: &str) -> (&str, Option<&str>) {
    text.split_once(':').map_or((text, None), |(target, ports)| (target, Some(ports)))
}

/// In `http://8.0.0.0/8` the `/8` is a path to a browser; only ports after it make it a prefix.
fn refuse_path_as_prefix(rest: &str, target: &Target) -> Result<(), Flaw> {
    match rest.split_once('/') {
        Some((_, tail)) if !tail.contains(':') => {
            Err(Flaw::new("in a URL this could be a range or a path")
                .help(format!("write `cidr: {target}` with its ports")))
        }
        _ => Ok(()),
    }
}

fn has_path(host: &str, path: &str) -> Flaw {
    let path = path.split(['?', '#']).next().unwrap_or_default().trim_end_matches('/');
    Flaw::new("a path needs an `http` rule").help(format!(
        "write {host} for the whole host, or \
         {{host: {host}, http: [{{path: {path}/**}}]}}"
    ))
}

/// Names the typos that would otherwise read as a bad name, or as a good one.
fn refuse_typos(text: &str) -> Result<(), Flaw> {
    const CURLY: [char; 8] = ['“', '”', '„', '‘', '’', '‚', '«', '»'];
    let flaw = if text.contains(CURLY) {
        Flaw::new("these are typographic quotes")
            .help(format!("use straight ones: \"{}\"", text.replace(CURLY, "")))
    } else if text.starts_with("preset:") {
        Flaw::new("a preset is not a host").help("make it an entry of its own")
    } else if let Some(name) = peer::strip_prefix(text) {
        Flaw::new("a peer is not a host").help(format!("write `peer: {}`", name.trim()))
    } else if let Some(name) = text.strip_prefix('-')
        && !split_ports(name).0.ends_with('.')
    {
        Flaw::new("a name cannot start with a dash").help(format!("write `- {}`", name.trim()))
    } else if let Some((first, rest)) = text.split_once([' ', '\t', '\n', ',', ';'])
        && !(first.contains(':') && rest.trim_start().starts_with(|c: char| c.is_ascii_digit()))
    {
        Flaw::new("there are two names in one entry")
            .help(format!("a dash is missing: give what follows `{first}` an entry of its own"))
    } else if NOT_NAMES.iter().any(|word| word.eq_ignore_ascii_case(text)) {
        Flaw::new(format!("`{text}` would be read as the name of a host"))
            .help("write \"*\" for every name, or [] for none")
    } else {
        return Ok(());
    };
    Err(flaw)
}
