//! OCSF: Network, DNS and HTTP Activity for traffic, and the base event for the rest.

use super::json::{Each, Object};
use super::record::{RawJson, RawProcess, RawRecord, Severity};
use super::{PRODUCT, PRODUCT_VERSION};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum OcsfVersion {
    V1_1,
    V1_8,
}

#[derive(Clone, Copy, PartialEq)]
enum EventClass {
    Base = 0,
    Network = 4001,
    Http = 4002,
    Dns = 4003,
}

/// A member of one of the schema's enumerations: its number and its caption.
type EnumValue = (i64, &'static str);

pub(super) fn render(record: &RawRecord, version: OcsfVersion) -> String {
    let class = match record.word("event") {
        "dns" => EventClass::Dns,
        "request" => EventClass::Http,
        "connect" | "progress" | "close" | "packet" => EventClass::Network,
        // A `response` in its request's class would be counted as a second request.
        _ => EventClass::Base,
    };
    // In 1.1 no profile reaches the base event.
    let takes_profiles = class != EventClass::Base || version == OcsfVersion::V1_8;
    let is_control = takes_profiles && (class != EventClass::Base || is_about_a_rule(record));
    Object::build(|event| {
        classify(event, record, class, version);
        let has_actor = takes_profiles && actor(event, record, version);
        let profiles = [is_control.then_some("security_control"), has_actor.then_some("host")];
        let profiles = Vec::from_iter(profiles.into_iter().flatten());
        event.nest("metadata", |into| metadata(into, record, version, &profiles));
        if is_control {
            control(event, record, version);
        }
        if class != EventClass::Base {
            connection(event, record, version);
        }
        match class {
            EventClass::Dns => dns(event, record, version),
            EventClass::Http => http(event, record, version),
            EventClass::Network | EventClass::Base => {}
        }
        event
            .put("status_detail", record.reason())
            .put("message", record.message())
            .put("duration", record.duration(1))
            .put("start_time", record.gap_span().map(|(began, _)| began.as_millisecond()))
            .put("end_time", record.gap_span().map(|(_, ended)| ended.as_millisecond()))
            .put("count", record.number("count"))
            .nest("unmapped", |unmapped| unmapped.rest(record));
    })
}

fn classify(event: &mut Object, record: &RawRecord, class: EventClass, version: OcsfVersion) {
    let (class_name, (category, category_name)) = match class {
        EventClass::Base => ("Base Event", (0, "Uncategorized")),
        EventClass::Network => ("Network Activity", NETWORK),
        EventClass::Http => ("HTTP Activity", NETWORK),
        EventClass::Dns => ("DNS Activity", NETWORK),
    };
    let (severity, severity_name) = match record.severity() {
        Severity::Informational => (1, "Informational"),
        Severity::Low => (2, "Low"),
        Severity::Medium => (3, "Medium"),
        Severity::High => (4, "High"),
    };
    let activity = match class {
        EventClass::Base => None,
        EventClass::Network => Some(network_activity(record)),
        EventClass::Http => http_activity(record, version),
        EventClass::Dns => Some((6, "Traffic")),
    };
    let activity_id = activity.map_or(OTHER, |(id, _)| id);
    event
        .put("time", record.time.as_millisecond())
        .put("category_uid", category)
        .put("category_name", category_name)
        .put("class_uid", class as i64)
        .put("class_name", class_name)
        .put("type_uid", class as i64 * 100 + activity_id)
        .put("severity_id", severity)
        .put("severity", severity_name)
        .put("activity_id", activity_id);
    match activity {
        Some((_, name)) => event.put("activity_name", name),
        None => {
            let own = record.get("action").or_else(|| record.get("event"));
            event.put("activity_name", own.and_then(RawJson::text))
        }
    };
}

fn network_activity(record: &RawRecord) -> EnumValue {
    match (record.word("event"), record.word("verdict"), record.word("ended")) {
        ("close", _, "unreachable") => (4, "Fail"),
        ("close", _, "reset" | "revoked" | "aborted") => (3, "Reset"),
        ("close", ..) => (2, "Close"),
        (_, "deny", _) => (5, "Refuse"),
        ("connect", ..) => (1, "Open"),
        _ => (6, "Traffic"),
    }
}

fn http_activity(record: &RawRecord, version: OcsfVersion) -> Option<EnumValue> {
    Some(match record.word("method") {
        "CONNECT" => (1, "Connect"),
        "DELETE" => (2, "Delete"),
        "GET" => (3, "Get"),
        "HEAD" => (4, "Head"),
        "OPTIONS" => (5, "Options"),
        "POST" => (6, "Post"),
        "PUT" => (7, "Put"),
        "TRACE" => (8, "Trace"),
        "PATCH" if version == OcsfVersion::V1_8 => (9, "Patch"),
        _ => return None,
    })
}

fn metadata<'o>(
    metadata: &'o mut Object,
    record: &RawRecord,
    version: OcsfVersion,
    profiles: &[&str],
) -> &'o mut Object {
    metadata
        .put("version", if version == OcsfVersion::V1_8 { "1.8.0" } else { "1.1.0" })
        .nest("product", |product| {
            product.put("name", PRODUCT).put("vendor_name", PRODUCT).put("version", PRODUCT_VERSION)
        })
        .put("profiles", (!profiles.is_empty()).then_some(profiles))
        .put("uid", record.id.as_str())
        .put("correlation_uid", record.grant_or_question())
        .put("log_name", record.text("stream"))
        .put("sequence", record.number("seq"))
        .put("event_code", record.text("event"))
        .put("original_time", record.text("time"))
}

fn is_about_a_rule(record: &RawRecord) -> bool {
    record.get("verdict").is_some() || record.grant_or_question().is_some()
}

/// Adds the person and the process. Returns whether the record has either.
fn actor(event: &mut Object, record: &RawRecord, version: OcsfVersion) -> bool {
    // Both ids are also left for `unmapped`, since the schema has a place for one.
    let uid = record.get(if record.is_on_behalf() { "login_uid" } else { "uid" });
    let (name, uid) =
        (record.text("user"), uid.filter(|it| it.number().is_some()).map(RawJson::json));
    let via = (version == OcsfVersion::V1_8).then(|| record.text("via")).flatten();
    let process = record.process();
    event.nest("actor", |actor| {
        actor.nest("user", |user| user.put("name", name).put("uid", uid)).put("app_name", via);
        let Some(RawProcess { pid, exe }) = process else { return actor };
        actor.nest("process", |process| {
            process.put("pid", pid).nest("file", |file| {
                let name = exe.and_then(RawJson::decoded);
                file.put("name", name.as_deref().and_then(|path| path.rsplit('/').next()))
                    .put("path", exe)
                    .put("type_id", exe.map(|_| REGULAR_FILE))
            })
        })
    });
    name.is_some() || uid.is_some() || via.is_some() || process.is_some()
}

fn control(event: &mut Object, record: &RawRecord, version: OcsfVersion) {
    let (action, disposition): (EnumValue, EnumValue) = match record.word("verdict") {
        "deny" if record.word("ended") == "revoked" => ((2, "Denied"), (21, "Reset")),
        "deny" => ((2, "Denied"), (2, "Blocked")),
        "would-deny" => ((1, "Allowed"), (15, "Detected")),
        "allow" => ((1, "Allowed"), (1, "Allowed")),
        // An answer is no verdict, so whoever counts actions does not count it.
        _ if record.is_approval() => (
            NO_VALUE,
            match record.word("action") {
                "ask" | "update" => (14, "Delayed"),
                "approve" => (8, "Approved"),
                "reject" => (25, "Rejected"),
                _ => NO_VALUE,
            },
        ),
        _ => (NO_VALUE, NO_VALUE),
    };
    event
        .put("action_id", action.0)
        .put("action", action.1)
        .put("disposition_id", disposition.0)
        .put("disposition", disposition.1)
        .nest("firewall_rule", |rule| {
            rule.put("name", record.text("rule"))
                .put("uid", record.get("grant").and_then(RawJson::text))
        });
    if version == OcsfVersion::V1_8 {
        event.nest("policy", |policy| policy.put("uid", record.text("policy")));
    }
}

fn connection(event: &mut Object, record: &RawRecord, version: OcsfVersion) {
    let inbound = record.is_inbound();
    let (own, peer, (direction, direction_name)) = match inbound {
        true => ("dst_endpoint", "src_endpoint", (1, "Inbound")),
        false => ("src_endpoint", "dst_endpoint", (2, "Outbound")),
    };
    let port = record.port();
    event.nest(own, |end| {
        let (name, id) = (record.text("sandbox"), record.text("sandbox_id"));
        end.put("name", name).put("uid", id).put("port", port.filter(|_| inbound));
        end.put("name", (name.is_none() && id.is_none()).then_some(UNKNOWN))
    });

    // A query's `host` is what was asked about, not who was asked.
    let is_dns = record.word("event") == "dns";
    let hostname = if is_dns { None } else { hostname(record, version) };
    let address = record.address();
    if !is_dns || inbound || address.is_some() || port.is_some() {
        event.nest(peer, |end| {
            end.put("ip", address).put("hostname", hostname).put("port", port.filter(|_| !inbound));
            end.put("name", (address.is_none() && hostname.is_none()).then_some(UNKNOWN))
        });
    }

    let (sent, received) = record.bytes();
    event
        .nest("connection_info", |info| {
            info.put("uid", record.text("flow"))
                .put("direction_id", direction)
                .put("direction", direction_name)
                .put("protocol_name", record.transport())
        })
        .nest("traffic", |traffic| traffic.put("bytes_out", sent).put("bytes_in", received));
    if record.is_progress() && version == OcsfVersion::V1_8 {
        let (sent, received) = record.bytes_so_far();
        event
            .nest("cumulative_traffic", |sum| sum.put("bytes_out", sent).put("bytes_in", received));
    }
}

fn dns(event: &mut Object, record: &RawRecord, version: OcsfVersion) {
    if let Some(hostname) = hostname(record, version) {
        event.nest("query", |query| {
            query.put("hostname", hostname).put("type", record.text("query_type"))
        });
    }
    let rcode = record.text("rcode");
    let position = (0..).zip(RCODES).find(|(_, name)| *name == record.word("rcode"));
    event
        .put("rcode_id", rcode.map(|_| position.map_or(OTHER, |(id, _)| id)))
        .put("rcode", rcode)
        .put("answers", record.texts("answers").as_deref().map(|all| Each("rdata", all)));
}

fn http(event: &mut Object, record: &RawRecord, version: OcsfVersion) {
    let method = http_activity(record, version).and_then(|_| record.text("method"));
    event.nest("http_request", |request| {
        request.put("uid", record.id.as_str()).put("http_method", method);
        let Some(path) = record.text("path") else { return request };
        request.nest("url", |url| {
            url.put("scheme", record.scheme())
                .put("hostname", hostname(record, version))
                .put("port", record.port())
                .put("path", path)
        })
    });
    // 1.1 demands a response, even to a request that got none.
    let code = record.number("status").or((version == OcsfVersion::V1_1).then_some(0));
    event.nest("http_response", |response| response.put("code", code));
}

/// Takes `host` if the schema does: 1.1 wants letters, digits and inner hyphens.
fn hostname<'a>(record: &RawRecord<'a>, version: OcsfVersion) -> Option<RawJson<'a>> {
    let is_strict = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    record.take("host", |host| {
        let fits = version == OcsfVersion::V1_8 || host.string()?.split('.').all(is_strict);
        host.text().filter(|_| fits)
    })
}

const NETWORK: EnumValue = (4, "Network Activity");

/// Every enumeration's member for what is not known.
const NO_VALUE: EnumValue = (0, "Unknown");

/// A file's `type_id`.
const REGULAR_FILE: i64 = 1;

/// Every enumeration's number for what it does not list.
const OTHER: i64 = 99;

/// The name of an endpoint that the record does not identify, as the schema demands one.
const UNKNOWN: &str = "unknown";

/// In the order of their numbers.
const RCODES: [&str; 6] = ["NOERROR", "FORMERR", "SERVFAIL", "NXDOMAIN", "NOTIMP", "REFUSED"];
