//! A caller's network options, as a narrowing of the operator's policy.
//!
//! At E2B all is open until `denyOut` closes it, and `allowOut` beats that. Here the two choose a part of
//! what the operator allows. Header rules become secrets.

use std::collections::BTreeMap;
use std::net::IpAddr;

use axum::http::StatusCode;
use axum::response::IntoResponse;
use ipnet::IpNet;
use outgate_api::narrowing::{Narrowing, NewNarrowing};
use outgate_api::secret::{self, Header, Secret, is_credential};
use outgate_common::random;
use outgate_policy::Hostname;
use outgate_runner::requests::Request;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{ApiCall, Others, Outcome};
use crate::e2b::problem::{Kind, Problem};
use crate::e2b::server::note::Note;
use crate::e2b::server::sandbox::Sandbox;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(in crate::e2b::server) struct Egress {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    rules: Option<BTreeMap<String, Vec<Rule>>>,
    #[serde(rename = "allow_internet_access")]
    pub(super) allow_internet_access: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    transform: Option<Transform>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Transform {
    #[serde(default)]
    headers: BTreeMap<String, String>,
}

/// It replaces all that was chosen before, and holds for open connections too.
pub(super) async fn update(call: &ApiCall<'_>, sandbox: &Sandbox) -> Outcome {
    let egress: Egress = call.json()?;
    let _turn = sandbox.changing.lock().await;
    sandbox.ask(&Request::Narrow(egress.narrowing()?)).await?;
    let (network, allow_internet_access) = (egress.show(), egress.allow_internet_access);
    sandbox
        .set_note(Note { network, allow_internet_access, ..Note::clone(&sandbox.note()) })
        .await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

impl Egress {
    /// The lists as they were given. Header rules are left out, for their values.
    pub(super) fn show(&self) -> Value {
        let lists = [("allowOut", &self.allow_out), ("denyOut", &self.deny_out)];
        Value::from_iter(
            lists.into_iter().filter_map(|(key, list)| Some((key, json!(list.as_ref()?)))),
        )
    }

    pub(in crate::e2b::server) fn narrowing(&self) -> Result<NewNarrowing, Problem> {
        self.others.refuse()?;
        let [allowed, denied] =
            [&self.allow_out, &self.deny_out].map(|it| it.as_deref().unwrap_or_default());
        if allowed.len().max(denied.len()) > MAX_ENTRIES {
            return Err(Kind::Invalid
                .because(format!("allowOut and denyOut can each have {MAX_ENTRIES} entries")));
        }
        let not_a_range = |text| {
            Kind::Invalid.because(format!("denyOut takes addresses and ranges, and not {text:?}"))
        };
        let denied = denied
            .iter()
            .map(|it| range(it).ok_or_else(|| not_a_range(it)))
            .collect::<Result<Vec<_>, _>>()?;
        let (denied, holes) =
            (IpNet::aggregate(&denied), Vec::from_iter(allowed.iter().filter_map(|it| range(it))));
        let entries = allowed
            .iter()
            .map(|it| range(it).map_or_else(|| name_pattern(it), |range| Ok(range.to_string())));
        let entries = entries.collect::<Result<Vec<_>, _>>()?;

        // Whoever gives a name, or a list and nothing to deny, means it as an allowlist.
        let is_list =
            holes.len() < allowed.len() || (denied.is_empty() && self.allow_out.is_some());
        let is_closed = is_list
            || self.allow_internet_access == Some(false)
            || denied.iter().any(is_everything);
        let narrow = match is_closed {
            _ if holes.iter().any(is_everything) => None,
            true => Some(Narrowing { only: Some(entries), deny: Vec::new() }),
            false if denied.is_empty() => None,
            false => {
                let deny = Vec::from_iter(
                    denied.into_iter().flat_map(|it| without(it, &holes)).take(MAX_PIECES + 1),
                );
                if deny.len() > MAX_PIECES {
                    return Err(Kind::Invalid.because("allowOut cuts denyOut into too many ranges"));
                }
                Some(Narrowing { only: None, deny })
            }
        };
        Ok(NewNarrowing { narrow, secrets: self.secrets()? })
    }

    fn secrets(&self) -> Result<Vec<Secret>, Problem> {
        let mut secrets = Vec::new();
        for (host, rules) in self.rules.iter().flatten() {
            let invalid =
                |why: String| Kind::Invalid.because(format!("the header rule for {host:?}: {why}"));
            if host.contains('*') {
                return Err(Problem::unsupported(
                    "a wildcard in a header rule",
                    "name each host that gets the value",
                ));
            }
            let name: Hostname = host.parse().map_err(|error| invalid(format!("{error}")))?;
            // A later rule for a header replaces an earlier one.
            let headers = rules.iter().flat_map(|it| &it.transform).flat_map(|it| &it.headers);
            let headers = BTreeMap::from_iter(
                headers.map(|(name, value)| (name.to_ascii_lowercase(), value)),
            );
            if headers.len() > MAX_HEADERS {
                return Err(invalid(format!("it can set {MAX_HEADERS} headers")));
            }
            for (header, value) in headers {
                secrets.push(header_secret(&name, header, value).map_err(invalid)?);
            }
        }
        Ok(secrets)
    }
}

/// No error quotes the value.
fn header_secret(host: &Hostname, name: String, text: &str) -> Result<Secret, String> {
    if text.contains("${e2b.") {
        return Err(
            "Outgate does not support E2B's stored secrets or identity tokens; give the value"
                .into(),
        );
    }
    let mut header = Header { name, scheme: None };
    let is_credential = is_credential(&header.check()?);
    // The host may echo the token without the word before it.
    let is_word = |word: &str| word.len() <= 16 && word.chars().all(|c| c.is_ascii_alphabetic());
    let parts = text.trim().split_once(' ').filter(|(scheme, _)| is_credential && is_word(scheme));
    header.scheme = parts.map(|(scheme, _)| scheme.into());
    let value = secret::Value::new(parts.map_or(text, |(_, token)| token).as_bytes());
    let value = value.map_err(|why| format!("{}: {why}", header.name))?;
    // No earlier value has had this name, so a gateway that restarts cannot be given one for it.
    let name = format!("HEADER_{}", random::id::<4>());
    Ok(Secret {
        placeholder: Some(Secret::padded_placeholder(&name, &value)),
        name,
        host: Some(host.clone().into()),
        value: Some(value),
        exclusive: Some(is_credential),
        header: Some(header),
        ..Secret::default()
    })
}

fn range(text: &str) -> Option<IpNet> {
    text.parse::<IpNet>()
        .ok()
        .or_else(|| text.parse::<IpAddr>().ok().map(Into::into))
        .map(|it| it.trunc())
}

/// E2B has no IPv6, so its callers spell all traffic `0.0.0.0/0`.
fn is_everything(range: &IpNet) -> bool {
    range.prefix_len() == 0 && range.addr().is_ipv4()
}

/// `NAME`, `*.NAME` or `*`, as a policy spells it.
fn name_pattern(text: &str) -> Result<String, Problem> {
    let (wildcard, name) = text.strip_prefix("*.").map_or(("", text), |name| ("*.", name));
    let pattern = name.parse::<Hostname>().map(|name| format!("{wildcard}{name}."));
    let invalid = |why| {
        Kind::Invalid.because(format!(
            "allowOut takes addresses, ranges, NAME and *.NAME, and not {text:?}: {why}"
        ))
    };
    if text == "*" { Ok(text.into()) } else { pattern.map_err(invalid) }
}

/// The parts of `range` that lie in no hole.
fn without(range: IpNet, holes: &[IpNet]) -> Vec<IpNet> {
    let inside = Vec::from_iter(holes.iter().copied().filter(|hole| range.contains(hole)));
    if holes.iter().any(|hole| hole.contains(&range)) {
        Vec::new()
    } else if inside.is_empty() {
        vec![range]
    } else {
        let halves = range.subnets(range.prefix_len() + 1).into_iter().flatten();
        halves.flat_map(|half| without(half, &inside)).collect()
    }
}

/// As many as a policy's `only` takes.
const MAX_ENTRIES: usize = 1000;
const MAX_PIECES: usize = 10_000;
/// For one host. The gateway fills no more placeholders in one request.
const MAX_HEADERS: usize = 16;

#[cfg(test)]
mod tests {
    use super::*;

    fn narrowing(options: Value) -> Result<NewNarrowing, Problem> {
        serde_json::from_value::<Egress>(options).unwrap().narrowing()
    }

    #[test]
    fn the_lists_mean_what_they_do_at_e2b_or_less() {
        let (all, nothing) = ("0.0.0.0/0", json!({ "only": [], "deny": [] }));
        for (options, expected) in [
            (
                json!({ "allow_internet_access": true, "denyOut": [], "dnsServers": [] }),
                json!(null),
            ),
            (json!({ "allowOut": [] }), nothing.clone()),
            (json!({ "denyOut": [all], "allowOut": [all] }), json!(null)),
            (json!({ "denyOut": [all] }), nothing.clone()),
            (json!({ "denyOut": ["0.0.0.0/1", "128.0.0.0/1"] }), nothing.clone()),
            (json!({ "allow_internet_access": false }), nothing),
            (
                json!({ "denyOut": [all], "allowOut": ["A.test", "*.b.test", "192.0.2.9/24"] }),
                json!({ "only": ["a.test.", "*.b.test.", "192.0.2.0/24"], "deny": [] }),
            ),
            (json!({ "allowOut": ["192.0.2.1"] }), json!({ "only": ["192.0.2.1/32"], "deny": [] })),
            (
                json!({ "denyOut": ["192.0.2.0/24", "198.51.100.7"], "allowOut": ["192.0.2.64/26", "198.51.100.0/24"] }),
                json!({ "deny": ["192.0.2.0/26", "192.0.2.128/25"] }),
            ),
        ] {
            assert_eq!(json!(narrowing(options.clone()).unwrap().narrow), expected, "{options}");
        }
    }

    #[test]
    fn what_cannot_be_honoured_is_named_and_no_value_is_quoted() {
        let rule = |host: &str, name: &str, value: &str| json!({ "rules": { host: [{ "transform": { "headers": { name: value } } }] } });
        for (options, complaint) in [
            (json!({ "denyOut": ["a.test"] }), "\"a.test\""),
            (json!({ "allowOut": ["a.test:443"] }), "\"a.test:443\""),
            (json!({ "allowOut": ["preset:github"] }), "\"preset:github\""),
            (json!({ "egressProxy": { "address": "a.test:1080" } }), "`egressProxy`"),
            (json!({ "dnsServers": ["192.0.2.53"] }), "`dnsServers`"),
            (rule("*.a.test", "x-key", "hunter2"), "wildcard"),
            (rule("a.test", "x-key", "hunter2${e2b.secrets.K}"), "stored secrets"),
            (rule("a.test", "x-key", "hunter2\r\nHost: b"), "one line"),
            (rule("a.test", "Host", "hunter2"), "cannot be set"),
            (rule("a.test", "X_HTTP_Method_Override", "hunter2"), "cannot be set"),
        ] {
            let Problem(_, said) = narrowing(options).unwrap_err();
            assert!(said.contains(complaint) && !said.contains("hunter2"), "{said}");
        }
    }
}
