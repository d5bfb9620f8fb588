//! The Elastic Common Schema. What it has no field for goes under `outgate`.

use serde_json::{Map, Value};

use super::json::{Each, Object};
use super::record::{RawJson, RawRecord, Severity};
use super::{PRODUCT, PRODUCT_VERSION};

pub(super) fn render(record: &RawRecord) -> String {
    Object::build(|document| {
        document
            .put("@timestamp", record.text("time"))
            .put("message", record.message())
            .nest("ecs", |ecs| ecs.put("version", ECS_VERSION))
            .nest("event", |into| event(into, record))
            .nest("observer", |observer| {
                observer
                    .put("type", "firewall")
                    .put("vendor", PRODUCT)
                    .put("product", PRODUCT)
                    .put("version", PRODUCT_VERSION)
                    .put("hostname", record.text("node"))
            })
            .nest("container", |container| {
                container.put("id", record.text("sandbox_id")).put("name", record.text("sandbox"))
            })
            .nest("rule", |rule| {
                rule.put("id", record.grant_or_question())
                    .put("name", record.text("rule"))
                    .put("version", record.text("policy"))
            })
            .nest("process", |process| {
                let known = record.process();
                process
                    .put("pid", known.map(|it| it.pid))
                    .put("executable", known.and_then(|it| it.exe))
                    .put("name", record.text("command"))
                    .put("exit_code", record.number("exit_status"))
            })
            .nest("user", |user| {
                let (person, caller) = record.user_ids();
                user.put("id", person)
                    .put("name", record.text("user"))
                    .nest("effective", |effective| effective.put("id", caller))
            })
            .nest("service", |service| {
                service.nest("origin", |origin| origin.put("name", record.text("via")))
            });
        if record.is_traffic() {
            traffic(document, record);
        }
        let renamed_labels = labels(document, record);
        document.nest("outgate", |own| own.put("labels_json", renamed_labels).rest(record));
    })
}

fn event<'o>(event: &'o mut Object, record: &RawRecord) -> &'o mut Object {
    let (kind, verdict) = (record.word("event"), record.word("verdict"));
    let (category, step) = match (kind, record.word("action")) {
        ("dns" | "request", _) => ("network", "protocol"),
        ("connect", _) if verdict != "deny" => ("network", "start"),
        ("connect" | "packet", _) => ("network", "connection"),
        ("close", _) => ("network", "end"),
        ("gap" | "secret" | "progress" | "response" | "push", _) => ("network", "info"),
        ("command", "start") => ("process", "start"),
        ("command", "exit") => ("process", "end"),
        ("sandbox", "attach") => ("host", "start"),
        ("sandbox", "detach") => ("host", "end"),
        ("policy", "reject") => ("configuration", "info"),
        ("policy", _) => ("configuration", "change"),
        // The change that an approval makes has a `policy` record of its own.
        ("approval", _) => ("configuration", "info"),
        _ => ("host", "info"),
    };
    let failed = record.word("ended") == "unreachable" || record.word("action") == "reject";
    let failure = failed.then_some("failure");
    let (types, outcome): (&[&str], _) = match verdict {
        "allow" | "would-deny" => (&[step, "allowed"], failure.or(Some("success"))),
        "deny" => (&[step, "denied"], Some("failure")),
        _ if record.word("action") == "approve" => (&[step], Some("success")),
        _ => (&[step], failure),
    };
    // The scale of Elastic's own detection rules.
    let severity: i64 = match record.severity() {
        Severity::Informational => 0,
        Severity::Low => 21,
        Severity::Medium => 47,
        Severity::High => 73,
    };
    let gap =
        record.gap_span().map(|(began, ended)| (format!("{began:.6}"), format!("{ended:.6}")));
    event
        .put("id", record.id.as_str())
        .put("sequence", record.number("seq"))
        .put("kind", "event")
        .put("module", "outgate")
        .put("dataset", "outgate.audit")
        .put("category", [category].as_slice())
        .put("type", types)
        .put("action", record.text("event"))
        .put("outcome", outcome)
        .put("severity", severity)
        .put("reason", record.reason())
        .put("duration", record.duration(1_000_000))
        .put("start", gap.as_ref().map(|(began, _)| began.as_str()))
        .put("end", gap.as_ref().map(|(_, ended)| ended.as_str()))
}

fn traffic(document: &mut Object, record: &RawRecord) {
    let (inbound, is_lookup) = (record.is_inbound(), record.is_lookup());
    let asked = |name| (!record.repeats_request()).then(|| record.text(name))?;
    let host = if is_lookup { asked("host") } else { record.text("host") };
    let (address, port) = (record.address(), record.port());
    let (sent, received) = record.bytes();
    let peer = (address, host.filter(|_| !is_lookup));
    let (source, destination) = if inbound { (peer, (None, None)) } else { ((None, None), peer) };
    let protocol = record.word("protocol");
    document
        .nest("source", |end| end.put("ip", source.0).put("domain", source.1).put("bytes", sent))
        .nest("destination", |end| {
            end.put("ip", destination.0)
                .put("domain", destination.1)
                .put("port", port)
                .put("bytes", received)
        })
        .nest("network", |network| {
            let family = address.and_then(RawJson::ip);
            network
                .put("direction", if inbound { "inbound" } else { "outbound" })
                .put("type", family.map(|ip| if ip.is_ipv4() { "ipv4" } else { "ipv6" }))
                .put("transport", record.transport())
                .put("protocol", matches!(protocol, "dns" | "tls" | "http").then_some(protocol))
                .put("bytes", sent.zip(received).and_then(|(a, b)| a.checked_add(b)))
        })
        .nest("http", |http| {
            http.nest("request", |request| request.put("method", asked("method")))
                .nest("response", |response| response.put("status_code", record.number("status")))
        });
    if let Some(path) = asked("path") {
        document.nest("url", |url| {
            url.put("scheme", record.scheme()).put("domain", host).put("path", path)
        });
    }
    if protocol == "tls" {
        document.nest("tls", |tls| tls.nest("client", |client| client.put("server_name", host)));
    }
    if is_lookup {
        document.nest("dns", |into| {
            into.nest("question", |it| it.put("name", host).put("type", asked("query_type")));
            dns_outcome(into, record)
        });
    }
}

fn dns_outcome<'o>(dns: &'o mut Object, record: &RawRecord) -> &'o mut Object {
    let answers = record.texts("answers");
    let addresses: Vec<_> =
        answers.iter().flatten().copied().filter(|answer| answer.ip().is_some()).collect();
    let is_unanswered = record.word("event") == "dns"
        && record.get("request_id").is_some()
        && record.get("rcode").is_none();
    dns.put("type", if is_unanswered { "query" } else { "answer" })
        .put("response_code", record.text("rcode"))
        .put("answers", answers.as_deref().map(|all| Each("data", all)))
        .put("resolved_ip", (!addresses.is_empty()).then_some(addresses.as_slice()))
}

/// Elasticsearch reads a dot in a key as nesting, and would refuse `app` beside `app.tier`. If keys
/// had to be changed for that, returns the labels as they were.
fn labels<'a>(document: &mut Object, record: &RawRecord<'a>) -> Option<&'a str> {
    let labels =
        record.take("labels", |labels| labels.json().starts_with('{').then_some(labels))?;
    let dotted = labels.json().contains('.').then(|| serde_json::from_str(labels.json()).ok());
    match dotted.flatten().filter(|all: &Map<_, _>| all.keys().any(|key| key.contains('.'))) {
        Some(all) => {
            let renamed = all.into_iter().map(|(key, value)| (key.replace('.', "_"), value));
            document.put("labels", Value::Object(renamed.collect()));
            Some(labels.json())
        }
        None => {
            document.put("labels", labels);
            None
        }
    }
}

/// The release whose field list the tests check against.
const ECS_VERSION: &str = "9.4.0";
