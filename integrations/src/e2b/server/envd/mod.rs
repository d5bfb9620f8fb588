//! The routes of E2B's daemon in a sandbox. We answer them from outside, so no such daemon runs.

mod filesystem;
mod process;
mod stream;
mod transfer;
mod upload;

use std::sync::Arc;

use axum::extract::Request;
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};

#[cfg(feature = "fuzz")]
pub(super) use self::filesystem::describe;
pub(super) use self::process::{KERNEL_TAG, processes};
pub(super) use self::transfer::{FileQuery, preflight};
#[cfg(feature = "fuzz")]
pub(super) use self::upload::{Inflater, Multipart};
use super::body::{Reader, Share};
use super::sandbox::Sandbox;
use super::state::Account;
use crate::e2b::problem::{Kind, Problem};

pub(super) const PORT: u16 = 49_983;
pub(super) const FILES: &str = "/files";
/// With this version, the SDKs themselves refuse file metadata and the later options of a watch.
pub(super) const VERSION: &str = "0.5.7";
/// Of one message, such as a piece of stdin in Base64.
pub(super) const MAX_MESSAGE_BYTES: usize = 32 << 20;

/// One call of Connect's protocol.
struct Rpc<'a> {
    sandbox: &'a Arc<Sandbox>,
    headers: &'a HeaderMap,
    body: Reader,
}

pub(super) async fn respond(
    sandbox: &Arc<Sandbox>,
    account: &Account,
    request: Request,
) -> Result<Response, Problem> {
    let (head, body) = request.into_parts();
    let (service, method) = match (&head.method, head.uri.path()) {
        (&Method::GET, "/health") => return Ok(StatusCode::NO_CONTENT.into_response()),
        (_, FILES) => return Ok(transfer::respond(sandbox, head, body).await),
        (_, path) => path.rsplit_once('/').unwrap_or_default(),
    };
    let kind = head.headers.get(CONTENT_TYPE).and_then(|it| it.to_str().ok()?.split(';').next());
    let mut rpc =
        Rpc { sandbox, headers: &head.headers, body: Reader::new(body, account.bytes.clone()) };
    let mut share = Share::of(account.bytes.clone());
    let answer = match (kind, service) {
        (Some(stream::CONTENT_TYPE), _) => {
            let messages = match (service, method) {
                (PROCESS, "Start") => process::start(&mut rpc).await,
                (PROCESS, "Connect") => process::connect(&mut rpc).await,
                (PROCESS, "StreamInput") => process::stream_input(&mut rpc).await,
                (FILESYSTEM, "WatchDir") => filesystem::watch(&mut rpc).await,
                _ => Err(unknown(method)),
            };
            return Ok(stream::respond(messages));
        }
        (Some(JSON), PROCESS) => {
            process::answer(&mut rpc, method).await.and_then(|it| encode(&it, &mut share))
        }
        (Some(JSON), FILESYSTEM) if method == "ListDir" => {
            filesystem::list(&mut rpc, &mut share).await
        }
        (Some(JSON), FILESYSTEM) => {
            filesystem::answer(&mut rpc, method).await.and_then(|it| encode(&it, &mut share))
        }
        (_, PROCESS | FILESYSTEM) => Err(Problem::unsupported("that type of content", "send JSON")),
        _ => Err(unknown(head.uri.path())),
    };
    match answer {
        Err(problem) if problem.0 == Kind::Unreachable => Err(problem),
        Err(problem) => Ok(problem.into_rpc_response()),
        Ok(bytes) => Ok(([(CONTENT_TYPE, JSON)], share.cover(bytes)).into_response()),
    }
}

fn encode(value: &serde_json::Value, share: &mut Share) -> Result<Vec<u8>, Problem> {
    let bytes = value.to_string().into_bytes();
    share.grow(bytes.len()).map(|()| bytes)
}

impl Rpc<'_> {
    /// The user that it names, as the first half of Basic credentials.
    fn user(&self) -> Result<Option<String>, Problem> {
        let read = |value: &[u8]| {
            let pair =
                String::from_utf8(BASE64_STANDARD.decode(value.strip_prefix(b"Basic ")?).ok()?)
                    .ok()?;
            Some(pair.strip_suffix(':')?.to_owned())
        };
        let invalid =
            || Kind::Invalid.because("Authorization is not Basic, with a user and no password");
        self.headers
            .get(AUTHORIZATION)
            .map(|it| read(it.as_bytes()).ok_or_else(invalid))
            .transpose()
    }

    /// The one message of a call whose answer is a stream.
    async fn first<T: serde::de::DeserializeOwned>(&mut self) -> Result<T, Problem> {
        let message = self.body.message(MAX_MESSAGE_BYTES).await?;
        message.ok_or_else(|| Kind::Invalid.because("the request has no message"))
    }

    fn number(&self, header: &str) -> Option<u64> {
        self.headers.get(header)?.to_str().ok()?.parse().ok().filter(|number| *number > 0)
    }
}

fn unknown(what: &str) -> Problem {
    Kind::Unsupported.because(format!("Outgate does not support {what}"))
}

const JSON: &str = "application/json";
const PROCESS: &str = "/process.Process";
const FILESYSTEM: &str = "/filesystem.Filesystem";
