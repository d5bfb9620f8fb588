//! Whom a request is for, and whether its caller may ask.
//!
//! A sandbox is named by the host, `PORT-ID.DOMAIN`, or by two headers, or by the signature of a URL.
//! Anything else is for the control API.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use http_body_util::BodyExt;

use super::envd::{self, FileQuery};
use super::sandbox::{Sandbox, is_same};
use super::state::{Account, MAX_REQUESTS, Server};
use super::{control, interpreter, preview};
use crate::e2b::keys::owner_of;
use crate::e2b::messages::is_id;
use crate::e2b::problem::{Kind, Problem};

pub(super) async fn respond(server: &Arc<Server>, request: Request) -> Response {
    let response =
        match target(request.headers()) {
            Err(problem) => Err(problem),
            Ok(Some((id, port))) => to_sandbox(server, server.sandbox(&id), port, request).await,
            Ok(None) if request.uri().path() == envd::FILES => {
                let query = FileQuery::of(request.uri());
                match server
                    .sandboxes(|note| query.is_signed_by(&note.access_token, request.method()))
                    .pop()
                {
                    None if request.method() == Method::OPTIONS => Ok(envd::preflight()),
                    None => Err(Kind::Unauthenticated
                        .because("the signature fits no sandbox, or has expired")),
                    sandbox => to_sandbox(server, sandbox, envd::PORT, request).await,
                }
            }
            Ok(None) => to_control(server, request).await,
        };
    response.unwrap_or_else(IntoResponse::into_response)
}

/// The sandbox and the port that a request names.
pub(super) fn target(headers: &HeaderMap) -> Result<Option<(String, u16)>, Problem> {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let label = text("host")
        .and_then(|host| host.split_once('.'))
        .map(|(label, _)| label.to_ascii_lowercase());
    let named = label.as_ref().and_then(|label| label.split_once('-')).filter(|(_, id)| is_id(id));
    let Some((port, id)) =
        named.or_else(|| Some((text("e2b-sandbox-port")?, text("e2b-sandbox-id")?)))
    else {
        return Ok(None);
    };
    let port = port.parse().ok().filter(|port| *port != 0);
    Ok(Some((
        id.into(),
        port.ok_or_else(|| Kind::Invalid.because("the sandbox's port is not valid"))?,
    )))
}

async fn to_control(server: &Arc<Server>, request: Request) -> Result<Response, Problem> {
    if request.uri().path() == "/health" {
        return Ok(StatusCode::NO_CONTENT.into_response());
    }
    let account = request
        .headers()
        .get("x-api-key")
        .and_then(|key| server.account(&owner_of(key.as_bytes())));
    let account = account
        .ok_or_else(|| Kind::Unauthenticated.because("X-API-KEY has no key of this server's"))?;
    // A change runs to its end even if its caller goes away, so that none is left half made.
    let (server, caller) = (Arc::clone(server), account.clone());
    let work = async move { counted(&caller, control::respond(&server, &account, request)).await };
    tokio::spawn(work).await.map_err(std::io::Error::from)?
}

async fn to_sandbox(
    server: &Server,
    sandbox: Option<Arc<Sandbox>>,
    port: u16,
    request: Request,
) -> Result<Response, Problem> {
    let sandbox = sandbox.ok_or_else(Problem::gone)?;
    let note = sandbox.note();
    // A key that has left the file takes its sandboxes' tokens with it.
    let account = server.account(&note.key.owner).ok_or_else(Problem::gone)?;
    let (headers, uri) = (request.headers(), request.uri());
    let shows = |name, token| headers.get(name).is_some_and(|it| is_same(it.as_bytes(), token));
    let (has_access, has_traffic) = (
        shows(preview::ACCESS_TOKEN, &note.access_token),
        shows(preview::TRAFFIC_TOKEN, &note.traffic_token),
    );
    let (path, method) = (uri.path(), request.method());
    let may = match port {
        envd::PORT if path == envd::FILES && method == Method::OPTIONS => {
            return Ok(envd::preflight());
        }
        envd::PORT if path == envd::FILES => {
            has_access || FileQuery::of(uri).is_signed_by(&note.access_token, method)
        }
        envd::PORT => has_access,
        // The Python SDK sends no other token for contexts.
        interpreter::PORT => has_access || (has_traffic && path != interpreter::EXECUTE),
        _ if note.is_public || has_traffic => {
            sandbox.wake().await?;
            return preview::relay(&sandbox, port, server.acceptor().is_some(), request).await;
        }
        _ => {
            return Err(
                Kind::Forbidden.because("this sandbox's ports need its E2B-Traffic-Access-Token")
            );
        }
    };
    if !may {
        let problem = Kind::Unauthenticated
            .because("this sandbox needs its X-Access-Token, or a signature that has not expired");
        return if path.contains('.') { Ok(problem.into_rpc_response()) } else { Err(problem) };
    }
    let work = async {
        sandbox.wake().await?;
        match port {
            envd::PORT => envd::respond(&sandbox, &account, request).await,
            _ => interpreter::respond(&sandbox, &account, request).await,
        }
    };
    counted(&account, work).await
}

/// Counts a request against its key, until its response has been sent.
async fn counted(
    account: &Account,
    work: impl Future<Output = Result<Response, Problem>>,
) -> Result<Response, Problem> {
    let full =
        |_| Kind::OverLimit.because(format!("this key has {MAX_REQUESTS} requests under way"));
    let place = Arc::clone(&account.requests).try_acquire_owned().map_err(full)?;
    let keep_place = move |error| {
        let _place = &place;
        error
    };
    Ok(work.await?.map(|body| Body::new(body.map_err(keep_place))))
}
