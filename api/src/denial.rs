//! A denial in one line for people, with the flag or the command that would allow it.

use std::fmt;
use std::net::SocketAddr;

use outgate_common::text::escaped;
use outgate_policy::{Attempt, Body, Hostname, Judge, Protocol, Request, escape, one_line_rule};

use crate::record::{Direction, Entry, Event, Reason, Remedy, Verdict};

/// Displays an entry whose verdict is `deny` or `would-deny`. The text is printable ASCII, and a
/// shell takes the advice in it as it stands.
pub struct Denial<'a>(pub &'a Entry);

/// Notes in a denial which rule would cure it, by trying rules on the `judge` that denied it.
///
/// `how` is the way in which its sandbox is given a rule. `is_resolved` says that its address is one
/// that our resolver gave for its host.
pub fn advise(entry: &mut Entry, judge: &Judge, how: Remedy, is_resolved: bool) {
    if entry.remedy.is_some() || !entry.reason.is_some_and(is_for_want_of_a_rule) {
        return;
    }
    let found = Denial(entry).with_attempt(is_resolved, |attempt| match entry.peer {
        // A lookup does not tell which port the neighbour's rule would need.
        Some(_) => Some(judge.peer_remedy(attempt.name?, entry.port?)),
        None => Some(judge.remedy(attempt)),
    });
    (entry.remedy, entry.allow_with) = match found {
        Some(Ok(rule)) => (Some(how), Some(rule)),
        Some(Err(Some(Reason::Ceiling))) => (Some(Remedy::Ceiling), None),
        Some(Err(_)) | None => (Some(Remedy::None), None),
    };
}

/// Whether one more rule of the sandbox's can change a denial with this reason.
pub fn is_for_want_of_a_rule(reason: Reason) -> bool {
    matches!(
        reason,
        Reason::NoRule
            | Reason::WrongProtocol
            | Reason::UnlistedRequest
            | Reason::UnlistedCall
            | Reason::Restricted
            | Reason::PrivateAddress
            | Reason::MissingName
            | Reason::GitRef
            | Reason::Udp
    )
}

/// Whether a denial with this reason says little without its `detail`.
pub fn has_cause(reason: Reason) -> bool {
    matches!(
        reason,
        Reason::UnreadableBody
            | Reason::BodySize
            | Reason::BadSignature
            | Reason::SecretScope
            | Reason::CredentialCall
    )
}

impl fmt::Display for Denial<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entry = self.0;
        let verb = if entry.verdict == Some(Verdict::WouldDeny) { "would deny" } else { "denied" };
        write!(f, "{verb} {}: ", self.target())?;
        match (entry.reason.unwrap_or(Reason::NoRule), &entry.rule) {
            (reason @ Reason::ForeignCredential, _) => write!(
                f,
                "{}; --exclusive-secrets=false or `exclusive: false` lets it pass",
                reason.message()
            )?,
            (Reason::Rule, Some(rule)) => {
                write!(f, "the rule {} denies it", escape(rule.as_bytes()))?
            }
            (Reason::NoRule, _) if entry.peer.is_some() => {
                f.write_str("it is a neighbour, and no `peer` rule allows it")?
            }
            // The detail is there only if it is the neighbour that is cut off.
            (Reason::Quarantine, _) if entry.peer.is_some() && entry.detail.is_some() => {
                f.write_str("that neighbour is in quarantine")?
            }
            (reason @ Reason::Rejected, _) if let Some(why) = &entry.justification => {
                write!(f, "{}: {}", reason.message(), escaped(why))?
            }
            (Reason::UnlistedValue, _) if let Some(pointer) = &entry.pointer => {
                let pointer = escape(pointer.as_bytes());
                write!(f, "it fails the rule's condition on {pointer}")?
            }
            (reason, _) => f.write_str(reason.message())?,
        }
        if let Some(cause) = entry.detail.as_ref().filter(|_| entry.reason.is_some_and(has_cause)) {
            write!(f, ": {}", escaped(cause))?;
        }
        f.write_str(&self.advice())
    }
}

impl Denial<'_> {
    /// What was refused, in printable ASCII.
    pub fn target(&self) -> String {
        let entry = self.0;
        // The proxy has escaped a malformed name already, but it is not trusted to.
        let printable = |c: char| if c.is_ascii_graphic() { c } else { '?' };
        let host = entry.host.as_ref().map(|host| host.chars().map(printable).collect::<String>());
        let place = match (host, entry.address, entry.port) {
            (Some(host), _, Some(port)) => format!("{host}:{port}"),
            (Some(host), _, None) => host,
            (None, Some(address), Some(port)) => SocketAddr::new(address, port).to_string(),
            (None, Some(address), None) => address.to_string(),
            (None, None, _) if entry.event == Event::Dns => return "a DNS query".into(),
            (None, None, _) => return "traffic".into(),
        };
        let shown = |text: &str| String::from_iter(text.chars().take(MAX_SHOWN).map(printable));
        match (entry.reason, &entry.method, entry.sent_path()) {
            (_, _, Some(path)) if let Some(calls @ [_, ..]) = entry.calls.as_deref() => {
                let named = calls.iter().take(MAX_CALLS).map(|call| shown(&call.to_string()));
                let more = if calls.len() > MAX_CALLS { " and more" } else { "" };
                return format!(
                    "{}{more} at {place}{}",
                    Vec::from_iter(named).join(", "),
                    shown(path)
                );
            }
            (
                Some(
                    Reason::UnlistedRequest
                    | Reason::UnlistedValue
                    | Reason::UnreadableBody
                    | Reason::Unanswered
                    | Reason::Rejected,
                ),
                Some(method),
                Some(path),
            ) => {
                return format!("{} {place}{}", shown(method), shown(path));
            }
            (Some(Reason::GitRef), _, Some(path)) => {
                let repo = path.strip_suffix("/git-receive-pack").or(path.strip_suffix(GIT_REFS));
                let refs: Vec<_> = entry.refs.iter().flatten().map(|name| shown(name)).collect();
                let of = if refs.is_empty() { "" } else { " of " };
                let repo = shown(repo.unwrap_or(path));
                return format!("a push{of}{} to {place}{repo}", refs.join(", "));
            }
            _ => {}
        }
        match (entry.direction, entry.protocol.as_deref()) {
            (Some(Direction::In), _) => format!("inbound traffic from {place}"),
            (_, Some("udp")) => format!("UDP to {place}"),
            (_, Some("icmp")) => format!("ICMP to {place}"),
            _ => place,
        }
    }

    /// How the line ends: what would allow it, or that the ceiling is in the way. It may be empty.
    pub fn advice(&self) -> String {
        if self.0.remedy == Some(Remedy::Ceiling) {
            return "; the operator's ceiling would refuse it too".into();
        }
        if let (Some(Remedy::Approve), Some(id)) = (self.0.remedy, &self.0.question) {
            return format!("; try again after outgate approve {}", escape(id.as_bytes()));
        }
        let flag = || Some(format!("--allow {}", shell_word(self.rule()?)));
        self.grant().or_else(flag).map(|it| format!("; allow it with {it}")).unwrap_or_default()
    }

    /// The command that would allow it, if its sandbox takes grants and a rule can.
    pub fn grant(&self) -> Option<String> {
        let name = self.0.sandbox.as_deref().filter(|_| self.0.remedy == Some(Remedy::Grant))?;
        let is_name = name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        let rule = shell_word(self.rule().filter(|_| is_name)?);
        Some(format!("outgate grant {name} {rule} --for {GRANT_FOR}"))
    }

    /// The one-line rule that would allow it, if a rule can.
    pub fn rule(&self) -> Option<String> {
        let rule = match self.0.remedy {
            Some(Remedy::Approve | Remedy::Ceiling | Remedy::None) => None,
            Some(Remedy::Flag | Remedy::Grant) | None => {
                self.0.allow_with.clone().or_else(|| self.untried_rule())
            }
        };
        // The worker is not trusted to have kept a terminal's and a shell's characters out.
        let is_safe = |c: char| (c == ' ' || c.is_ascii_graphic()) && !"'\\".contains(c);
        rule.filter(|rule| rule.chars().all(is_safe) && one_line_rule(rule).is_ok())
    }

    /// For an entry without [advice](advise), as in audit mode: the rule that its reason suggests.
    fn untried_rule(&self) -> Option<String> {
        let is_named = self.0.host.is_some();
        self.with_attempt(false, |attempt| match self.0.reason? {
            _ if self.0.peer.is_some() => None,
            Reason::UnlistedRequest | Reason::UnlistedCall | Reason::GitRef => {
                attempt.request_rule()
            }
            Reason::PrivateAddress if is_named => attempt.private_rule(&attempt.name?.in_rule()),
            Reason::NoRule | Reason::MissingName | Reason::PrivateAddress | Reason::Udp => {
                attempt.destination_rule()
            }
            _ => None,
        })
    }

    /// Shows what the sandbox tried, if the entry tells enough.
    fn with_attempt<T>(
        &self,
        is_resolved: bool,
        show: impl FnOnce(&Attempt) -> Option<T>,
    ) -> Option<T> {
        let entry = self.0;
        let name = entry.host.as_ref().map(|host| Hostname::from_wire(host.as_bytes()));
        let mut name = name.transpose().ok()?;
        // The rule for a host covers the lookup of its services, and the connection that follows.
        if entry.query_type.as_deref().is_some_and(|kind| !["A", "AAAA"].contains(&kind)) {
            name = name.map(|name| name.service_host().unwrap_or(name));
        }
        let aimed = entry.address.filter(|_| name.is_none() || is_resolved);
        let withheld = entry.withheld.iter().flatten().copied().take(MAX_ADDRESSES);
        let addresses: Vec<_> = aimed.into_iter().chain(withheld).collect();
        let connection = match entry.protocol.as_deref()? {
            "dns" => None,
            spoken => Some((entry.port?, *Protocol::ALL.iter().find(|it| it.as_str() == spoken)?)),
        };
        let body = entry.calls.as_ref().map(|calls| Body::supposed(calls, true));
        let request = entry.method.as_deref().zip(entry.sent_path()).map(|(method, path)| {
            // A record has no query, but git's follows from the reason.
            let query =
                (method == "GET" && path.ends_with(GIT_REFS)).then_some(match entry.reason {
                    Some(Reason::GitRef) => "service=git-receive-pack",
                    _ => "service=git-upload-pack",
                });
            Request { method, path, query, overrides: &[], body: body.as_ref() }
        });
        let (name, request) = (name.as_ref(), request.as_ref());
        let refs = entry.refs.as_deref().unwrap_or_default();
        show(&Attempt { name, addresses: &addresses, connection, request, refs })
    }
}

/// Quotes a rule, which holds no quote itself, unless a shell would leave it alone.
fn shell_word(rule: String) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-:/,".contains(c);
    if rule.chars().all(is_plain) { rule } else { format!("'{rule}'") }
}

/// Where git asks a repository for its refs.
const GIT_REFS: &str = "/info/refs";
/// Long enough for the task at hand.
const GRANT_FOR: &str = "1h";
/// Of a method, a path or a ref, enough to know it by.
const MAX_SHOWN: usize = 200;
const MAX_CALLS: usize = 4;
/// Of a name's private addresses, those that its rule lists. One is enough to reach it.
const MAX_ADDRESSES: usize = 8;

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use outgate_policy::{Guard, Policy, Source};
    use serde_json::{Value, json};

    use super::*;

    fn entry(mut fields: Value) -> Entry {
        fields["event"] = "connect".into();
        serde_json::from_value(fields).unwrap()
    }

    /// The rule for a denial under a policy and a ceiling.
    fn advised(fields: Value, policy: &str, ceiling: Option<&str>) -> Option<String> {
        let compile = |yaml: &str| Policy::compile(&[Source::file("p", yaml.as_bytes()).unwrap()]);
        let (policy, ceiling) = (compile(policy).unwrap(), ceiling.map(|it| compile(it).unwrap()));
        let (guard, now) = (Guard::default(), Timestamp::now());
        let judge = Judge { policy: &policy, ceiling: ceiling.as_ref(), guard: &guard, now };
        let mut entry = entry(fields);
        advise(&mut entry, &judge, Remedy::Flag, false);
        Denial(&entry).rule()
    }

    #[test]
    fn the_rule_is_the_shortest_that_works() {
        for (protocol, host, address, port, rule) in [
            ("dns", Some("a.test"), None, None, "a.test"),
            ("tls", Some("a.test"), Some("203.0.113.1"), Some(443), "a.test"),
            ("http", Some("a.test"), Some("203.0.113.1"), Some(8080), "a.test:8080"),
            ("tcp", Some("a.test"), Some("203.0.113.1"), Some(22), "a.test:22"),
            ("tcp", Some("a.test"), Some("203.0.113.1"), Some(443), "tcp://a.test:443"),
            ("http", Some("a.test"), Some("203.0.113.1"), Some(443), "http://a.test:443"),
            ("dns", Some("all"), None, None, "all."),
            ("tcp", Some("preset"), Some("203.0.113.1"), Some(22), "preset.:22"),
            ("http", None, Some("10.0.0.1"), Some(80), "10.0.0.1:80"),
            ("udp", None, Some("fd00::1"), Some(123), "udp://[fd00::1]:123"),
        ] {
            let fields = json!({"reason": "no-rule", "protocol": protocol, "host": host, "address": address, "port": port});
            assert_eq!(advised(fields.clone(), "allow: []", None).as_deref(), Some(rule));
            assert_eq!(Denial(&entry(fields)).rule().as_deref(), Some(rule), "untried");
        }
    }

    #[test]
    fn the_lookup_of_a_service_is_offered_its_host() {
        let fields = json!({"reason": "no-rule", "protocol": "dns", "host": "_http._tcp.a.test", "query_type": "SRV"});
        assert_eq!(advised(fields, "allow: []", Some("allow: [a.test]")).unwrap(), "a.test");
    }

    #[test]
    fn a_private_answer_is_offered_its_range_on_the_ports_that_the_name_has() {
        let fields = json!({"reason": "private-address", "protocol": "dns", "host": "a.test", "withheld": ["fd00::1"]});
        for (allow, host) in [
            ("a.test", "a.test"),
            ("'*.test:5432', a.test:22", "\"a.test:22,5432\""),
            ("udp://a.test:123", "\"udp://a.test:123\""),
        ] {
            let rule = format!("{{host: {host}, private: [\"fd00::1/128\"]}}");
            assert_eq!(advised(fields.clone(), &format!("allow: [{allow}]"), None), Some(rule));
        }
    }

    #[test]
    fn an_unlisted_request_is_offered_a_rule_for_itself_alone() {
        for (method, path, list) in [
            ("PUT", "/a/b", Some(r#"http: [{methods: [PUT], path: "/a/b"}]"#)),
            ("GET", "/it's", Some(r#"http: [{methods: [GET], path: "/it%27s"}]"#)),
            ("GET", "/acme/app.git/info/refs", Some(r#"git: [{repo: "acme/app"}]"#)),
            ("POST", "/acme/app.git/git-receive-pack", None),
            ("GET", "/**", None),
            ("GET", "/a/../b", None),
            ("BREW", "/a", None),
        ] {
            let fields = json!({"reason": "unlisted-request", "protocol": "tls", "host": "a.test", "port": 443, "method": method, "path": path});
            let rule = list.map(|list| format!("{{host: a.test, {list}}}"));
            assert_eq!(advised(fields, "allow: [{host: a.test, http: [{path: /x}]}]", None), rule);
        }
    }

    #[test]
    fn no_rule_is_offered_that_something_would_override() {
        let lookup = json!({"reason": "no-rule", "protocol": "dns", "host": "a.test"});
        assert_eq!(advised(lookup.clone(), "allow: []", Some("allow: [b.test]")), None);
        let rule = advised(lookup, "allow: []", Some("allow: ['*.test:22']"));
        assert_eq!(rule.as_deref(), Some("a.test:22"));
        let opaque =
            json!({"reason": "wrong-protocol", "protocol": "tcp", "host": "a.test", "port": 443});
        assert_eq!(advised(opaque, "allow: [a.test]", None), None);
        let denied = json!({"reason": "private-address", "protocol": "tcp", "address": "10.0.0.1", "port": 22});
        assert_eq!(advised(denied, "deny: [10.0.0.0/8]", None), None);
    }

    #[test]
    fn hostile_text_stays_text_and_gets_no_advice() {
        let fields = json!({"reason": "no-rule", "protocol": "dns", "host": "\u{1b}[2J;rm x"});
        assert_eq!(Denial(&entry(fields)).to_string(), "denied ?[2J;rm?x: no rule allows it");
        let rule = "{host: a.test, reason: \"'; rm x; '\"}";
        let fields = json!({"reason": "no-rule", "remedy": "flag", "allow_with": rule});
        assert_eq!(Denial(&entry(fields)).advice(), "");
    }
}
