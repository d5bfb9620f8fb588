//! The request rules for a host on which MCP or GraphQL calls were recorded.
//!
//! Such a rule shuts out whatever else the host was used for, so its other requests are listed too.

use std::collections::{BTreeMap, BTreeSet};

use outgate_api::record::{Call, Entry};
use outgate_policy::{Format, Hostname, Protocol, Request, needs_no_rule};
use serde_json::{Map, Value, json};

use crate::history::PastFlow;

/// The requests that passed, by the name, port and protocol of their connection.
#[derive(Default)]
pub(super) struct SeenRequests {
    hosts: BTreeMap<(Hostname, u16, Protocol), HostRequests>,
    size: usize,
    /// The requests that no rule lists, since there are too many or a rule cannot spell them.
    left_out: u64,
}

#[derive(Default)]
struct HostRequests {
    /// The calls at each path.
    endpoints: BTreeMap<(Format, String), BTreeSet<Call>>,
    /// The methods at each other path.
    others: BTreeMap<String, BTreeSet<String>>,
    left_out: u64,
}

impl SeenRequests {
    pub(super) fn add(&mut self, entry: &Entry) {
        let Some(PastFlow { name: Some(name), address, protocol, .. }) = PastFlow::of(entry) else {
            return;
        };
        let Some((method, path)) = entry.method.as_deref().zip(entry.sent_path()) else { return };
        let (key, calls) =
            ((name, address.port(), protocol), entry.calls.as_deref().unwrap_or_default());
        if self.size >= MAX_ITEMS {
            self.left_out += u64::from(!calls.is_empty());
            self.hosts.entry(key).and_modify(|host| host.left_out += 1);
            return;
        }
        let host = self.hosts.entry(key).or_default();
        let path = Request { method, path, ..Request::default() }.path_in_rule();
        let spelled = calls.iter().filter(|call| call.is_spelled_in_rules());
        let is_whole = entry.truncated.is_none() && spelled.clone().count() == calls.len();
        host.left_out += u64::from(path.is_none() || !is_whole);
        let Some(path) = path else { return };
        if calls.is_empty() {
            self.size += usize::from(host.others.entry(path).or_default().insert(method.into()));
            return;
        }
        for call in spelled {
            let endpoint = host.endpoints.entry((call.kind.format(), path.clone())).or_default();
            self.size += usize::from(endpoint.insert(call.clone()));
        }
    }

    /// The lists of a rule for this connection, if calls were made on it.
    pub(super) fn lists(
        &self,
        name: &Hostname,
        port: u16,
        protocol: Protocol,
    ) -> Option<Map<String, Value>> {
        let host = self.hosts.get(&(name.clone(), port, protocol))?;
        host.endpoints.first_key_value()?;
        let mut lists = BTreeMap::<_, Vec<Value>>::new();
        for ((format, path), calls) in &host.endpoints {
            let mut entry = BTreeMap::<_, Vec<_>>::new();
            for call in calls.iter().filter(|call| !needs_no_rule(call)) {
                entry.entry(call.kind.key()).or_default().push(&call.name);
            }
            let mut entry = json!(entry);
            entry["path"] = match host.event_stream().filter(|_| *format == Format::Mcp) {
                Some(stream) => json!([stream, path]),
                None => json!(path),
            };
            lists.entry(format.key()).or_default().push(entry);
        }
        let is_endpoint = |path: &str| host.is_endpoint(path) || host.event_stream() == Some(path);
        let others = host.others.iter().filter(|(path, _)| !is_endpoint(path));
        for (path, methods) in others {
            lists.entry("http").or_default().push(json!({"methods": methods, "path": path}));
        }
        Some(lists.into_iter().map(|(key, entries)| (key.into(), entries.into())).collect())
    }

    /// How many requests to hosts with calls no rule lists in full.
    pub(super) fn unlisted(&self) -> u64 {
        let hosts = self.hosts.values().filter(|host| !host.endpoints.is_empty());
        self.left_out + hosts.map(HostRequests::unlisted).sum::<u64>()
    }
}

impl HostRequests {
    fn is_endpoint(&self, path: &str) -> bool {
        self.endpoints.keys().any(|(_, own)| own == path)
    }

    /// In MCP's oldest transport, responses come from a path of their own, which has this name by custom.
    fn event_stream(&self) -> Option<&str> {
        self.endpoints.keys().find(|(format, _)| *format == Format::Mcp)?;
        self.others
            .keys()
            .find(|path| path.ends_with("/sse") && !self.is_endpoint(path))
            .map(|it| &**it)
    }

    /// A POST to an endpoint has no calls in its record if it was too large, or is of an extension.
    fn unlisted(&self) -> u64 {
        let unread = self
            .others
            .iter()
            .filter(|(path, methods)| methods.contains("POST") && self.is_endpoint(path));
        self.left_out + unread.count() as u64
    }
}

/// Paths and calls of all hosts together. A package mirror alone has thousands.
const MAX_ITEMS: usize = 100_000;
