//! The calls in an MCP request, on every revision of the protocol. Only the body is believed, since
//! older servers ignore the headers that repeat it.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::{
    Call, CallKind, CallSite, Json, JsonRef, Kind, Message, Unreadable, passes_for, sets_key,
};

/// The ids that a JSON-RPC response must carry.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct McpEnvelope {
    /// One for each request. Notifications and a client's own responses have none.
    pub ids: Vec<Value>,
    /// Whether the response is an array.
    pub is_batch: bool,
}

impl McpEnvelope {
    pub(super) fn of(root: JsonRef) -> Self {
        let id = |member: JsonRef| {
            member.field("method").ok()??;
            match member.field("id").ok()??.kind() {
                Kind::Number(number) => Some(number.clone().into()),
                Kind::Text(text) if text.len() <= MAX_ID_BYTES => Some(text.into()),
                _ => None,
            }
        };
        let ids = root.batch().into_iter().flatten().filter_map(id).collect();
        Self { ids, is_batch: matches!(root.kind(), Kind::Array) }
    }

    /// That of a request which the strict reader refuses. A client ends its session on an error without an id.
    pub(super) fn of_unreadable(bytes: &[u8]) -> Self {
        #[derive(Deserialize)]
        struct Request<'a> {
            #[serde(borrow)]
            id: &'a RawValue,
        }
        let id = serde_json::from_slice::<Request>(bytes).ok().map(|it| it.id.get());
        let id = id.filter(|it| it.len() <= MAX_ID_BYTES).and_then(|it| it.parse::<Value>().ok());
        Self {
            ids: Vec::from_iter(id.filter(|it| it.is_number() || it.is_string())),
            is_batch: false,
        }
    }
}

pub(super) fn calls(message: &Message, json: &Json) -> Result<Vec<CallSite>, Unreadable> {
    if message
        .query
        .is_some_and(|query| ["method", "params"].iter().any(|key| sets_key(query, key)))
    {
        return Err("its URL has a parameter that some servers take for a part of it".into());
    }
    let headers =
        Vec::from_iter(message.headers.iter().filter_map(Repeated::of).take(MAX_HEADERS + 1));
    let Some(root) = json.root() else {
        return match message.method == "POST" || !headers.is_empty() {
            true => Err("it is empty".into()),
            false => Ok(Vec::new()),
        };
    };
    let mut calls = Vec::new();
    // The revision that has these headers has no batches.
    if headers.len() > MAX_HEADERS || (!headers.is_empty() && matches!(root.kind(), Kind::Array)) {
        return Err(MISMATCH.into());
    }
    for member in root.batch()? {
        if member.text_field("jsonrpc")? != Some("2.0") {
            return Err("it is not JSON-RPC 2.0".into());
        }
        let (method, params) = (member.text_field("method")?, member.field("params")?);
        let is_response = || member.members().any(|(key, _)| key == "result" || key == "error");
        let first = calls.len();
        match method {
            _ if params.is_some_and(|it| !matches!(it.kind(), Kind::Object)) => {
                return Err("its `params` is no object".into());
            }
            Some(method) => read_request(method, params, &mut calls)?,
            None if is_response() => {}
            None => return Err("it has no `method`".into()),
        }
        check_headers(&headers, method, params, calls.get(first), json)?;
    }
    if calls.len() > MAX_CALLS {
        return Err("it has too many calls".into());
    }
    Ok(calls)
}

/// Whether it only sets up, lists or follows what rules allow elsewhere.
pub fn needs_no_rule(call: &Call) -> bool {
    let is_notification = call.name.strip_prefix("notifications/").is_some_and(|rest| {
        rest.bytes().all(|byte| byte.is_ascii_alphabetic() || b"/_".contains(&byte))
    });
    call.kind == CallKind::Method && (is_notification || OPEN_METHODS.contains(&&*call.name))
}

/// The key that judges a method, if that is not `methods`.
pub(crate) fn has_own_key(method: &str) -> Option<CallKind> {
    NAMING_METHODS.iter().find(|(name, _)| passes_for(method.trim(), name)).map(|&(_, kind)| kind)
}

fn read_request(
    method: &str,
    params: Option<JsonRef>,
    calls: &mut Vec<CallSite>,
) -> Result<(), Unreadable> {
    let named = |kind, holder: Option<JsonRef>| {
        let key = if kind == CallKind::Resource { "uri" } else { "name" };
        let name = holder.map(|it| it.text_field(key)).transpose()?.flatten();
        Ok::<_, Unreadable>(Call::new(kind, name.ok_or_else(|| format!("it has no `{key}`"))?))
    };
    match (method, has_own_key(method)) {
        ("completion/complete", _) => {
            let target = field(params, "ref")?;
            let kind = match field(target, "type")?.and_then(JsonRef::as_str) {
                Some("ref/prompt") => CallKind::Prompt,
                Some("ref/resource") => CallKind::Resource,
                _ => return Err("it completes neither a prompt nor a resource".into()),
            };
            calls.push((named(kind, target)?, None));
        }
        ("subscriptions/listen", _) => {
            calls.push((Call::new(CallKind::Method, method), None));
            let uris = field(field(params, "notifications")?, "resourceSubscriptions")?;
            if uris.is_some_and(|it| !matches!(it.kind(), Kind::Array)) {
                return Err("its `resourceSubscriptions` is no list".into());
            }
            for uri in uris.into_iter().flat_map(JsonRef::items).take(MAX_CALLS) {
                let uri = uri.as_str().ok_or("it subscribes to something that is no URI")?;
                calls.push((Call::new(CallKind::Resource, uri), None));
            }
        }
        (_, Some(kind)) if NAMING_METHODS.contains(&(method, kind)) => {
            let arguments = field(params, "arguments")?;
            if arguments.is_some_and(|it| !matches!(it.kind(), Kind::Object)) {
                return Err("its `arguments` is no object".into());
            }
            calls.push((named(kind, params)?, arguments.map(|it| it.index)));
        }
        (_, Some(_)) => return Err("it has another spelling of one of MCP's methods".into()),
        (_, None) => calls.push((Call::new(CallKind::Method, method), None)),
    }
    Ok(())
}

/// A header that repeats a part of the body, with its value out of any `=?base64?…?=`.
enum Repeated<'a> {
    Method(Vec<u8>),
    Name(Vec<u8>),
    Argument(&'a str, Vec<u8>),
}

impl<'a> Repeated<'a> {
    fn of((header, value): &'a (String, Vec<u8>)) -> Option<Self> {
        let value = || {
            let encoded =
                value.strip_prefix(b"=?base64?").and_then(|rest| rest.strip_suffix(b"?="));
            encoded.and_then(|it| BASE64_STANDARD.decode(it).ok()).unwrap_or_else(|| value.clone())
        };
        match header.strip_prefix("mcp")?.strip_prefix(['-', '_'])? {
            "method" => Some(Self::Method(value())),
            "name" => Some(Self::Name(value())),
            rest => {
                let name = rest.strip_prefix("param")?.strip_prefix(['-', '_'])?;
                Some(Self::Argument(name.get(..MAX_HEADER_BYTES).unwrap_or(name), value()))
            }
        }
    }
}

/// A router may act on the headers alone, so they must not say anything else than the body.
fn check_headers(
    headers: &[Repeated],
    method: Option<&str>,
    params: Option<JsonRef>,
    call: Option<&CallSite>,
    json: &Json,
) -> Result<(), Unreadable> {
    let is = |text: Option<&str>, value: &[u8]| text.is_some_and(|text| text.as_bytes() == value);
    let agrees = |header: &Repeated| match header {
        Repeated::Method(value) => is(method, value),
        Repeated::Name(value) => match call.filter(|(call, _)| call.kind != CallKind::Method) {
            Some((call, _)) => is(Some(&call.name), value),
            // A task is routed by its id.
            None => params.into_iter().flat_map(JsonRef::items).any(|it| is(it.as_str(), value)),
        },
        // Only the tool's schema says which argument it repeats, but it is usually the namesake.
        Repeated::Argument(name, value) => {
            let arguments = call.and_then(|(_, index)| json.at((*index)?));
            let members = arguments.into_iter().flat_map(JsonRef::members);
            members.filter(|(key, _)| passes_for(key, name)).all(|(_, it)| match it.kind() {
                Kind::Text(text) => is(Some(text), value),
                Kind::Bool(flag) => is(Some(&flag.to_string()), value),
                Kind::Number(number) => {
                    str::from_utf8(value).is_ok_and(|it| it.parse().ok() == number.as_f64())
                }
                _ => true,
            })
        }
    };
    if headers.iter().all(agrees) { Ok(()) } else { Err(MISMATCH.into()) }
}

fn field<'a>(object: Option<JsonRef<'a>>, name: &str) -> Result<Option<JsonRef<'a>>, Unreadable> {
    object.map_or(Ok(None), |object| object.field(name))
}

/// The methods that name a tool, a resource or a prompt.
const NAMING_METHODS: [(&str, CallKind); 7] = [
    ("tools/call", CallKind::Tool),
    ("resources/read", CallKind::Resource),
    ("resources/subscribe", CallKind::Resource),
    ("resources/unsubscribe", CallKind::Resource),
    ("prompts/get", CallKind::Prompt),
    ("completion/complete", CallKind::Prompt),
    ("subscriptions/listen", CallKind::Resource),
];
/// A task is the result of a call that was judged.
const OPEN_METHODS: [&str; 13] = [
    "initialize",
    "server/discover",
    "ping",
    "logging/setLevel",
    "subscriptions/listen",
    "tools/list",
    "resources/list",
    "resources/templates/list",
    "prompts/list",
    "tasks/get",
    "tasks/result",
    "tasks/update",
    "tasks/cancel",
];
const MISMATCH: &str = "its `Mcp-` headers do not repeat its body";
/// Each is compared with every argument.
const MAX_HEADERS: usize = 32;
const MAX_HEADER_BYTES: usize = 128;
const MAX_CALLS: usize = 1024;
/// A refusal repeats the id.
const MAX_ID_BYTES: usize = 1024;
