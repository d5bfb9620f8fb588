//! The code interpreter's routes. Each context is a job that runs `kernel.py` on the sandbox's own Python.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::stream::unfold;
use jiff::Timestamp;
use outgate_common::random;
use outgate_guest::protocol::STDOUT;
use outgate_runner::requests::{
    ProcessSpec, Reply, Request as ShimRequest, Selector, Steering, Tool,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::body::Reader;
use super::envd::{KERNEL_TAG, MAX_MESSAGE_BYTES, processes};
use super::sandbox::{Sandbox, hear};
use super::state::Account;
use super::tool::Running;
use crate::e2b::problem::{Kind, Problem};

pub(super) const PORT: u16 = 49_999;
pub(super) const EXECUTE: &str = "/execute";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Execution {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NewContext {
    language: Option<String>,
    cwd: Option<String>,
}

pub(super) async fn respond(
    sandbox: &Arc<Sandbox>,
    account: &Account,
    request: Request,
) -> Result<Response, Problem> {
    let (head, body) = request.into_parts();
    let mut body = Reader::new(body, account.bytes.clone());
    let path = Vec::from_iter(head.uri.path().split('/').skip(1));
    let answer = match (head.method.as_str(), &path[..]) {
        ("POST", ["execute"]) => {
            return execute(sandbox, body.json(MAX_MESSAGE_BYTES).await?).await;
        }
        ("GET", ["health"]) => json!("OK"),
        ("GET", ["contexts"]) => {
            start_default(sandbox).await?;
            contexts(sandbox).await?.iter().map(|(id, cwd)| describe(id, cwd)).collect()
        }
        ("POST", ["contexts"]) => {
            let NewContext { language, cwd } = body.json(1 << 20).await?;
            check_language(language.as_deref())?;
            start(sandbox, &random::id::<8>(), cwd.as_deref().unwrap_or("~")).await?
        }
        ("DELETE", ["contexts", id]) => stop(sandbox, id).await.map(|_| json!({}))?,
        ("POST", ["contexts", id, "restart"]) => {
            start(sandbox, id, &stop(sandbox, id).await?).await?
        }
        _ => return Err(Kind::NotFound.because("the code interpreter has no such route")),
    };
    Ok(Json(answer).into_response())
}

/// The kernel writes the response. If our client leaves, the tool interrupts the code.
async fn execute(sandbox: &Arc<Sandbox>, execution: Execution) -> Result<Response, Problem> {
    let Execution { code, context_id, language, env_vars } = execution;
    check_language(language.as_deref())?;
    let id = context_id.as_deref().unwrap_or(DEFAULT);
    if id == DEFAULT {
        start_default(sandbox).await?;
    }
    let called = Running::start(sandbox, Tool::Call(tag(id))).await;
    let mut kernel = called.map_err(|it| if it.0 == Kind::NotFound { no_context() } else { it })?;
    kernel.write(&line(&json!({ "code": code, "env": env_vars.unwrap_or_default() }))).await?;

    let lines = unfold(Some((kernel, Vec::new())), async |state| {
        let (mut kernel, mut tail) = state?;
        let Some(bytes) = kernel.read().await else {
            return Some((Ok::<_, Infallible>(last_lines(kernel.finish().await, &tail)), None));
        };
        tail.extend(&bytes[bytes.len().saturating_sub(END.len())..]);
        tail.drain(..tail.len().saturating_sub(END.len()));
        Some((Ok(bytes), Some((kernel, tail))))
    });
    Ok(([("content-type", "application/x-ndjson")], Body::from_stream(lines)).into_response())
}

/// What the code was denied, and an error unless the kernel's output had its proper `tail`.
fn last_lines(said: Result<String, Problem>, tail: &[u8]) -> Bytes {
    let why = "the interpreter has ended, perhaps for want of memory, and its variables are lost";
    let why = said.as_ref().err().map_or(why, |problem| &problem.1);
    let error = json!({ "type": "error", "name": "KernelDied", "value": why, "traceback": "" });
    let now = i64::try_from(Timestamp::now().as_nanosecond()).unwrap_or_default();
    let said = said.ok().filter(|text| !text.is_empty());
    let said = said.map(|text| json!({ "type": "stderr", "text": text, "timestamp": now }));
    said.into_iter().chain((tail != END).then_some(error)).flat_map(|it| line(&it)).collect()
}

/// It goes on if our client leaves, or the next would find a kernel that does not listen yet.
async fn start_default(sandbox: &Arc<Sandbox>) -> Result<(), Problem> {
    let (turn, sandbox) =
        (Arc::clone(&sandbox.interpreter).lock_owned().await, Arc::clone(sandbox));
    let start = async move {
        let _turn = turn;
        match contexts(&sandbox).await?.contains_key(DEFAULT) {
            true => Ok(()),
            false => start(&sandbox, DEFAULT, "~").await.map(drop),
        }
    };
    tokio::spawn(start).await.map_err(std::io::Error::from)?
}

/// Returns once the kernel listens.
async fn start(sandbox: &Sandbox, id: &str, cwd: &str) -> Result<Value, Problem> {
    let cwd = Running::on_file(sandbox, None, ["stat", cwd, ""]).await?.outcome().await?.path;
    let command = ["python3", "-c", KERNEL, &tag(id)].map(Into::into).into();
    let spec = ProcessSpec {
        command,
        workdir: Some(cwd.clone()),
        tag: Some(tag(id)),
        ..ProcessSpec::default()
    };
    let (mut call, mut said) = (sandbox.call(&ShimRequest::Start(spec)).await?, Vec::new());
    let failed = |why: &str| {
        Kind::Invalid.because(format!("run_code needs Python 3.9 or later in the template: {why}"))
    };
    while said.len() < MAX_COMPLAINT_BYTES {
        match hear(&mut call)
            .await
            .map_err(|it| if it.0 == Kind::Invalid { failed(&it.1) } else { it })?
            .0
        {
            Reply::Data(STDOUT, _) => return Ok(describe(id, &cwd)),
            Reply::Data(_, text) => said.extend(BASE64_STANDARD.decode(text).unwrap_or_default()),
            Reply::Started { .. } => {}
            _ => break,
        }
    }
    Err(failed(&String::from_utf8_lossy(&said)))
}

/// Returns the context's folder.
async fn stop(sandbox: &Sandbox, id: &str) -> Result<String, Problem> {
    let cwd = contexts(sandbox).await?.remove(id).ok_or_else(no_context)?;
    sandbox
        .ask(&ShimRequest::Steer(Selector::Tag(tag(id)), Steering::Signal(None)))
        .await
        .map(|_| cwd)
}

/// The folder of each, by its id.
async fn contexts(sandbox: &Sandbox) -> Result<BTreeMap<String, String>, Problem> {
    let context = |(_, spec): (u32, ProcessSpec)| {
        Some((spec.tag?.strip_prefix(KERNEL_TAG)?.into(), spec.workdir?))
    };
    Ok(processes(sandbox).await?.into_iter().filter_map(context).collect())
}

fn check_language(language: Option<&str>) -> Result<(), Problem> {
    match language.filter(|it| !it.is_empty() && !it.eq_ignore_ascii_case("python")) {
        Some(other) => {
            Err(Problem::unsupported(&format!("the language {other:?}"), "run_code runs Python"))
        }
        None => Ok(()),
    }
}

fn describe(id: &str, cwd: &str) -> Value {
    json!({ "id": id, "language": "python", "cwd": cwd })
}

fn tag(id: &str) -> String {
    format!("{KERNEL_TAG}{id}")
}

fn line(value: &Value) -> Vec<u8> {
    format!("{value}\n").into_bytes()
}

fn no_context() -> Problem {
    Kind::NotFound.because("there is no such context")
}

const KERNEL: &str = include_str!("kernel.py");
/// The kernel's last line for each request.
const END: &[u8] = b"{\"type\": \"end_of_execution\"}\n";
/// The id of the context of code that names none.
const DEFAULT: &str = "default";
const MAX_COMPLAINT_BYTES: usize = 16 << 10;
