//! A denial in one line for people, with the flag that would allow it.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use outgate_policy::{Hostname, Protocol, escape, one_line_rule};

use crate::record::{Direction, Entry, Event, Reason, Verdict};

/// Displays an entry whose verdict is `deny` or `would-deny`. The text is printable ASCII, and no
/// sandbox can get anything into the flag but a valid name, an address, a port, and a method and a
/// path that mean nothing to a shell and hold no wildcard.
pub struct Denial<'a>(pub &'a Entry);

impl fmt::Display for Denial<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entry = self.0;
        let verb = if entry.verdict == Some(Verdict::WouldDeny) { "would deny" } else { "denied" };
        write!(f, "{verb} {}: ", self.target())?;
        match (entry.reason.unwrap_or(Reason::NoRule), &entry.rule) {
            (Reason::Rule, Some(rule)) => {
                write!(f, "the rule {} denies it", escape(rule.as_bytes()))?
            }
            (reason, _) => f.write_str(reason.message())?,
        }
        match self.remedy() {
            Some(rule) if rule.contains([' ', '[']) => {
                write!(f, "; allow it with --allow '{rule}'")
            }
            Some(rule) => write!(f, "; allow it with --allow {rule}"),
            None => Ok(()),
        }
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
        if let (Some(Reason::UnlistedRequest), Some(method), Some(path)) =
            (entry.reason, &entry.method, &entry.path)
        {
            let shown = |text: &str| String::from_iter(text.chars().take(MAX_SHOWN).map(printable));
            return format!("{} {place}{}", shown(method), shown(path));
        }
        match (entry.direction, entry.protocol.as_deref()) {
            (Some(Direction::In), _) => format!("inbound traffic from {place}"),
            (_, Some("udp")) => format!("UDP to {place}"),
            (_, Some("icmp")) => format!("ICMP to {place}"),
            _ => place,
        }
    }

    /// The one-line rule that would allow it, if a rule can.
    pub fn remedy(&self) -> Option<String> {
        let entry = self.0;
        let name = entry
            .host
            .as_ref()
            .map(|host| Hostname::from_wire(host.as_bytes()))
            .transpose()
            .ok()?;
        let place = match (&name, entry.address) {
            (Some(name), _) => name.in_rule(),
            (None, Some(IpAddr::V6(address))) => format!("[{address}]"),
            (None, address) => address?.to_string(),
        };
        let port = entry.port;
        match (entry.reason?, entry.protocol.as_deref()?) {
            (Reason::UnlistedRequest, spoken) => self.listing(&name?, spoken),
            (Reason::PrivateAddress, _) if name.is_some() => {
                let address = *entry.withheld.as_ref()?.first()?;
                Some(format!("{{host: {place}, private: [\"{}\"]}}", ipnet::IpNet::from(address)))
            }
            (
                Reason::NoRule
                | Reason::WrongProtocol
                | Reason::MissingName
                | Reason::PrivateAddress
                | Reason::Udp,
                spoken,
            ) => {
                let Some(port) = port else { return Some(place) };
                let usual = Protocol::usual_on(port);
                Some(match (spoken, usual) {
                    _ if spoken == usual.as_str() && usual != Protocol::Tcp && name.is_some() => {
                        place
                    }
                    ("tls" | "http", Protocol::Tcp)
                        if entry.reason != Some(Reason::WrongProtocol) =>
                    {
                        format!("{place}:{port}")
                    }
                    _ if spoken == usual.as_str() => format!("{place}:{port}"),
                    ("http", _) => format!("http://{place}:{port}"),
                    ("tls" | "tcp" | "udp", _) => format!("{spoken}://{place}:{port}"),
                    _ => return None,
                })
            }
            _ => None,
        }
    }

    /// The rule that lists this one request or, if it is git's, lets its repository be fetched.
    fn listing(&self, name: &Hostname, spoken: &str) -> Option<String> {
        let (method, path) = self.0.method.as_ref().zip(self.0.path.as_ref())?;
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "/-._~@%+=:,".contains(c);
        // Which refs may be pushed is for the policy's author to say.
        if !method.chars().all(|c| c.is_ascii_uppercase())
            || !path.chars().all(is_plain)
            || path.ends_with("/git-receive-pack")
        {
            return None;
        }
        let host = match (spoken, self.0.port?) {
            ("tls", 443) => name.in_rule(),
            ("tls" | "http", port) => format!("\"{spoken}://{name}:{port}\""),
            _ => return None,
        };
        let repo = path.strip_suffix("/info/refs").or(path.strip_suffix("/git-upload-pack"));
        let list = match repo.map(|repo| repo.trim_start_matches('/')) {
            Some(repo) => format!("git: [{{repo: \"{repo}\"}}]"),
            None => format!("http: [{{methods: [{method}], path: \"{path}\"}}]"),
        };
        Some(format!("{{host: {host}, {list}}}")).filter(|rule| one_line_rule(rule).is_ok())
    }
}

/// Of a method or a path, enough to know it by.
const MAX_SHOWN: usize = 200;

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn entry(mut fields: Value) -> Entry {
        fields["event"] = "connect".into();
        serde_json::from_value(fields).unwrap()
    }

    #[test]
    fn the_remedy_is_the_shortest_rule_that_parses() {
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
            assert_eq!(Denial(&entry(fields)).remedy().as_deref(), Some(rule));
            one_line_rule(rule).unwrap();
        }
    }

    #[test]
    fn a_private_answer_is_offered_its_private_range() {
        let fields = json!({"reason": "private-address", "protocol": "dns", "host": "a.test", "withheld": ["fd00::1"]});
        let rule = Denial(&entry(fields)).remedy().unwrap();
        assert_eq!(rule, r#"{host: a.test, private: ["fd00::1/128"]}"#);
        one_line_rule(&rule).unwrap();
    }

    #[test]
    fn an_unlisted_request_is_offered_a_rule_for_itself_alone() {
        for (method, path, list) in [
            ("PUT", "/a/b", Some(r#"http: [{methods: [PUT], path: "/a/b"}]"#)),
            ("GET", "/acme/app.git/info/refs", Some(r#"git: [{repo: "acme/app.git"}]"#)),
            ("POST", "/acme/app.git/git-receive-pack", None),
            ("GET", "/**", None),
            ("GET", "/a/../b", None),
            ("GET", "/it's", None),
        ] {
            let fields = json!({"reason": "unlisted-request", "protocol": "tls", "host": "a.test", "port": 443, "method": method, "path": path});
            let rule = list.map(|list| format!("{{host: a.test, {list}}}"));
            assert_eq!(Denial(&entry(fields)).remedy(), rule);
        }
    }

    #[test]
    fn hostile_text_stays_text_and_gets_no_flag() {
        let fields = json!({"reason": "no-rule", "protocol": "dns", "host": "\u{1b}[2J;rm x"});
        assert_eq!(Denial(&entry(fields)).to_string(), "denied ?[2J;rm?x: no rule allows it");
    }
}
