//! E2B's control API, in both generations of its routes. Somebody else's sandbox does not exist.

mod create;
mod lifecycle;
mod list;
mod network;
mod show;
mod snapshots;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{Query, Request};
use axum::http::request::Parts;
use axum::response::Response;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

#[cfg(feature = "fuzz")]
pub(super) use self::network::Egress;
use super::body::{self, Reader};
use super::sandbox::Sandbox;
use super::state::{Account, Server};
use crate::e2b::keys::Key;
use crate::e2b::problem::{Kind, Problem};

/// One request, from the holder of `key`.
struct ApiCall<'a> {
    server: &'a Arc<Server>,
    key: &'a Key,
    head: &'a Parts,
    body: &'a [u8],
}

/// The keys of a request that nothing else has taken.
#[derive(Default, Deserialize)]
struct Others(BTreeMap<String, Value>);

type Outcome = Result<Response, Problem>;

pub(super) async fn respond(server: &Arc<Server>, account: &Account, request: Request) -> Outcome {
    let (head, body) = request.into_parts();
    let mut body = Reader::new(body, account.bytes.clone());
    let call = &ApiCall {
        server,
        key: &account.key,
        head: &head,
        body: body.whole(MAX_BODY_BYTES).await?,
    };
    let (is_v2, path) =
        head.uri.path().strip_prefix("/v2").map_or((false, head.uri.path()), |rest| (true, rest));
    let decode = |part| percent_encoding::percent_decode_str(part).decode_utf8_lossy();
    let parts = Vec::from_iter(path.split('/').skip(1).map(decode));
    let answer = match (head.method.as_str(), &Vec::from_iter(parts.iter().map(|it| &**it))[..]) {
        ("POST", ["sandboxes"]) => create::create(call).await,
        ("GET", ["sandboxes"]) => list::list(call, is_v2).await,
        ("GET", ["snapshots"]) => snapshots::list(call).await,
        ("GET", ["templates", "aliases", name]) => snapshots::find_template(call, name).await,
        ("DELETE", ["templates", name]) => snapshots::remove(call, name).await,
        (method, ["sandboxes", id, rest @ ..]) if *id != "metrics" => {
            let own = server.sandbox(id).filter(|it| it.note().key.owner == account.key.owner);
            about_sandbox(call, &*own.ok_or_else(not_found)?, method, rest).await
        }
        _ => Err(call.unknown()),
    };
    answer.map_err(|problem| if problem == Problem::gone() { not_found() } else { problem })
}

async fn about_sandbox(
    call: &ApiCall<'_>,
    sandbox: &Sandbox,
    method: &str,
    rest: &[&str],
) -> Outcome {
    match (method, rest) {
        ("GET", []) => show::info(call, sandbox).await,
        ("GET", ["metrics"]) => show::metrics(call, sandbox).await,
        ("DELETE", []) => lifecycle::kill(call, sandbox).await,
        ("POST", ["connect" | "resume"]) => lifecycle::connect(call, sandbox).await,
        ("POST", ["timeout"]) => lifecycle::set_timeout(call, sandbox).await,
        ("POST", ["pause"]) => lifecycle::pause(call, sandbox).await,
        ("PUT", ["paused-retention"]) => lifecycle::set_retention(call, sandbox).await,
        ("PUT", ["network"]) => network::update(call, sandbox).await,
        ("POST", ["snapshots"]) => snapshots::take(call, sandbox).await,
        _ => Err(call.unknown()),
    }
}

impl ApiCall<'_> {
    fn json<T: DeserializeOwned>(&self) -> Result<T, Problem> {
        body::parse(self.body)
    }

    fn query<T: DeserializeOwned>(&self) -> Result<T, Problem> {
        Query::try_from_uri(&self.head.uri)
            .map(|Query(it)| it)
            .map_err(|it| Kind::Invalid.because(it.body_text()))
    }

    fn unknown(&self) -> Problem {
        Kind::Unsupported.because(format!(
            "Outgate does not support {} {}",
            self.head.method,
            self.head.uri.path()
        ))
    }
}

impl Others {
    fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>, Problem> {
        serde_json::from_value(self.0.remove(key).unwrap_or_default())
            .map_err(|error| Kind::Invalid.because(format!("{key}: {error}")))
    }

    /// Refuses the first that asks for anything.
    fn refuse(&self) -> Result<(), Problem> {
        let is_empty = |value: &Value| match value {
            Value::Null => true,
            Value::Array(items) => items.is_empty(),
            Value::Object(keys) => keys.is_empty(),
            Value::Bool(_) | Value::Number(_) | Value::String(_) => false,
        };
        let asked = self.0.iter().find(|(_, value)| !is_empty(value));
        asked.map_or(Ok(()), |(key, _)| {
            Err(Problem::unsupported(&format!("`{key}`"), "leave it out"))
        })
    }
}

fn not_found() -> Problem {
    Kind::NotFound.because("the sandbox was not found")
}

/// Far above the variables, the metadata and the rules of a real request.
const MAX_BODY_BYTES: usize = 1 << 20;
