//! Something that a sandbox tried, and the rules that could be written for it.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use super::Judge;
use crate::body::{Body, needs_no_rule};
use crate::decision::Decision;
use crate::name::Hostname;
use crate::requests::{self, CallEntry, CallPattern, GitService, PathPattern, Request};
use crate::verdict::{Protocol, Reason};

/// A lookup, a connection or a request.
#[derive(Clone, Copy, Default)]
pub struct Attempt<'a> {
    /// The name, if the client gave one.
    pub name: Option<&'a Hostname>,
    /// The name's addresses, as far as they are known. Without a name, the one that was aimed at.
    pub addresses: &'a [IpAddr],
    /// The port and the protocol, unless it is a lookup.
    pub connection: Option<(u16, Protocol)>,
    /// The request, if one was read.
    pub request: Option<&'a Request<'a>>,
    /// The refs, if the request is a push.
    pub refs: &'a [String],
}

/// The rules are on one line. A sandbox can get nothing into them but a valid name, addresses, a
/// port, and words that mean nothing to a shell or to YAML and hold no wildcard.
impl Attempt<'_> {
    /// The shortest rule for its destination.
    pub fn destination_rule(&self) -> Option<String> {
        let place = self.place()?;
        let Some((port, spoken)) = self.connection else { return Some(place) };
        Some(match (spoken, Protocol::usual_on(port)) {
            (Protocol::Tls, Protocol::Tls) | (Protocol::Http, Protocol::Http)
                if self.name.is_some() =>
            {
                place
            }
            (Protocol::Tls | Protocol::Http, Protocol::Tcp) => format!("{place}:{port}"),
            (spoken, usual) if spoken == usual => format!("{place}:{port}"),
            _ => self.protocol_rule()?,
        })
    }

    /// The rule that lists its one request or, if that is git's, its repository and its refs. If
    /// its body makes calls, the rule lists those.
    pub fn request_rule(&self) -> Option<String> {
        let host = match self.connection? {
            (443, Protocol::Tls) => self.name?.in_rule(),
            _ => self.name.and(self.protocol_rule()).map(|it| format!("\"{it}\""))?,
        };
        let Request { method, path, query, body, .. } = *self.request?;
        let list = match GitService::of(method, path.as_bytes(), query) {
            Some((repo, service)) => {
                let repo = quoted(str::from_utf8(repo).ok()?)?;
                format!("git: [{{repo: {repo}{}}}]", self.push(service)?)
            }
            None if let Some(body) = body.filter(|it| it.calls().next().is_some()) => {
                calls(&self.request?.path_in_rule()?, body)?
            }
            None if method.bytes().all(|byte| byte.is_ascii_uppercase()) => {
                format!("http: [{{methods: [{method}], path: {}}}]", quoted(&encoded(path))?)
            }
            None => return None,
        };
        Some(format!("{{host: {host}, {list}}}"))
    }

    /// `rule`, which is one word, with leave for the name to have its addresses.
    pub fn private_rule(&self, rule: &str) -> Option<String> {
        self.name.and(self.addresses.first())?;
        let ranges = self.addresses.iter().map(|&it| format!("\"{}\"", IpNet::from(it)));
        let quote = if rule.contains([':', ',']) { "\"" } else { "" };
        let ranges = Vec::from_iter(ranges).join(", ");
        Some(format!("{{host: {quote}{rule}{quote}, private: [{ranges}]}}"))
    }

    /// The rule that spells out the protocol and the port.
    pub(crate) fn protocol_rule(&self) -> Option<String> {
        let (port, spoken) = self.connection?;
        Some(format!("{spoken}://{}:{port}", self.place()?))
    }

    /// Goes through the steps of the gateway. One address that passes is enough.
    pub(crate) fn put_to(&self, judge: &Judge) -> Result<(), Decision> {
        let any_address = |check: &dyn Fn(IpAddr) -> Result<(), Decision>| {
            self.addresses.iter().map(|&ip| check(ip)).reduce(Result::or).unwrap_or(Ok(()))
        };
        match (self.name, self.connection) {
            (None, None) => Err(Reason::NoRule.into()),
            (None, Some((port, spoken))) => {
                let ip = self.addresses.first().ok_or(Reason::NoRule)?;
                judge.address(SocketAddr::new(*ip, port), spoken, None).map(drop)
            }
            (Some(name), None) => {
                judge.lookup(name)?;
                any_address(&|ip| judge.answer(name, ip))
            }
            (Some(name), Some((port, spoken))) => {
                let decision = judge.name(name, port, spoken)?;
                any_address(&|ip| judge.permit(&decision, ip).map(drop))?;
                let Some(request) = self.request else { return Ok(()) };
                let Some(refs) = judge.request(name, port, spoken, request)?.push else {
                    return Ok(());
                };
                self.refs.iter().find_map(|it| refs.objection(it)).cloned().map_or(Ok(()), Err)
            }
        }
    }

    fn place(&self) -> Option<String> {
        Some(match (self.name, self.addresses.first()) {
            (Some(name), _) => name.in_rule(),
            (None, Some(IpAddr::V6(address))) => format!("[{address}]"),
            (None, address) => address?.to_string(),
        })
    }

    /// What follows the repository in an entry of `git`.
    fn push(&self, service: GitService) -> Option<String> {
        let refs = match service {
            GitService::Fetch => return Some(String::new()),
            // git names no ref until the server has let it begin.
            GitService::Prepare => vec!["\"refs/heads/**\"".into()],
            GitService::Push => self.refs.iter().map(|it| quoted(it)).collect::<Option<_>>()?,
        };
        (!refs.is_empty()).then(|| format!(", push: [{}]", refs.join(", ")))
    }
}

impl Request<'_> {
    /// Its path as a pattern for that path alone, if an entry of `http` can list the request.
    pub fn path_in_rule(&self) -> Option<String> {
        let path = encoded(self.path);
        let is_listable = requests::method(self.method).is_ok_and(|method| method == self.method)
            && PathPattern::try_from(path.clone()).is_ok();
        quoted(&path).filter(|_| is_listable).map(|_| path)
    }
}

/// The `mcp` or `graphql` key that lists the calls of `body` on this path.
fn calls(path: &str, body: &Body) -> Option<String> {
    let (path, format) = (path.to_owned().try_into().ok()?, body.calls().next()?.kind.format());
    let calls = body.calls().filter(|it| it.kind.format() == format && !needs_no_rule(it));
    let entry =
        CallEntry::new(format, path, calls.map(CallPattern::exactly).collect::<Option<_>>()?);
    Some(format!("{}: [{}]", format.key(), entry.spelling()))
}

fn quoted(text: &str) -> Option<String> {
    text.chars().all(|c| is_plain(c) || c == '#').then(|| format!("\"{text}\""))
}

/// An escape in a pattern also matches what it decodes to.
fn encoded(path: &str) -> String {
    let encode = |c: char| match c {
        // The first has no escape in a pattern, and the second begins one in a record.
        '*' | '\\' => c.to_string(),
        _ if is_plain(c) || !c.is_ascii() => c.to_string(),
        _ => format!("%{:02X}", u32::from(c)),
    };
    path.chars().map(encode).collect()
}

fn is_plain(c: char) -> bool {
    c.is_ascii_alphanumeric() || "/-._~@%+=:,".contains(c)
}
