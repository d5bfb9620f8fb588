//! `/files`: downloads, uploads and signed URLs. Both directions stream.

use axum::Json;
use axum::body::Body;
use axum::http::header::{ACCESS_CONTROL_ALLOW_ORIGIN, CONTENT_LENGTH};
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use futures_util::stream::{self, StreamExt, unfold};
use jiff::Timestamp;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use sha2::{Digest, Sha256};

use super::filesystem::name_of;
use super::upload::upload;
use crate::e2b::problem::{Kind, Problem};
use crate::e2b::server::sandbox::{Sandbox, is_same};
use crate::e2b::server::tool::Running;

#[derive(Default)]
pub(in crate::e2b::server) struct FileQuery {
    path: Option<String>,
    user: Option<String>,
    signature: Option<String>,
    expiry: Option<String>,
}

impl FileQuery {
    pub(in crate::e2b::server) fn of(uri: &Uri) -> Self {
        let mut query = Self::default();
        for (key, value) in form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()) {
            let place = match &*key {
                "path" => &mut query.path,
                "username" => &mut query.user,
                "signature" => &mut query.signature,
                "signature_expiration" => &mut query.expiry,
                _ => continue,
            };
            *place = Some(value.into_owned()).filter(|value| !value.is_empty());
        }
        query
    }

    /// Whether it has a signature that was made with `token` for this method, and has not expired.
    pub(in crate::e2b::server) fn is_signed_by(&self, token: &str, method: &Method) -> bool {
        let Self { path, user, signature, expiry } = self;
        let operation = match *method {
            Method::GET => "read",
            Method::POST => "write",
            _ => return false,
        };
        let is_live = |expiry: &String| {
            expiry.parse().is_ok_and(|it: i64| it >= Timestamp::now().as_second())
        };
        // With a colon in the user, the same text would sign another path.
        let is_plain = user.as_ref().is_none_or(|user| !user.contains(':'));
        signature.as_ref().filter(|_| is_plain && expiry.as_ref().is_none_or(is_live)).is_some_and(
            |given| {
                let [path, user] = [path, user].map(|it| it.as_deref().unwrap_or_default());
                let parts = Vec::from_iter(
                    [path, operation, user, token].into_iter().chain(expiry.as_deref()),
                );
                is_same(
                    given.as_bytes(),
                    &format!(
                        "v1_{}",
                        BASE64_STANDARD_NO_PAD.encode(Sha256::digest(parts.join(":")))
                    ),
                )
            },
        )
    }
}

/// A page of any origin may use a signed URL, which needs no cookie.
pub(in crate::e2b::server) fn preflight() -> Response {
    let allowed =
        ["origin", "methods", "headers"].map(|what| (format!("access-control-allow-{what}"), "*"));
    (StatusCode::NO_CONTENT, allowed).into_response()
}

pub(super) async fn respond(sandbox: &Sandbox, head: Parts, body: Body) -> Response {
    let FileQuery { path, user, .. } = FileQuery::of(&head.uri);
    let response = match (&head.method, path.as_deref(), user.as_deref()) {
        (&Method::GET, Some(path), user) => download(sandbox, user, path).await,
        (&Method::GET, None, _) => Err(Kind::Invalid.because("`path` is missing")),
        (&Method::POST, path, user) => upload(sandbox, (user, path), &head.headers, body)
            .await
            .map(|it| Json(it).into_response()),
        _ => Err(Kind::Invalid.because("/files takes GET and POST")),
    };
    let mut response = response.unwrap_or_else(IntoResponse::into_response);
    response.headers_mut().insert(ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
    response
}

/// If the tool fails on the way, the response breaks off, so that a part is not taken for the whole.
async fn download(sandbox: &Sandbox, user: Option<&str>, path: &str) -> Result<Response, Problem> {
    let mut tool = Running::on_file(sandbox, user, ["read", path, ""]).await?;
    let name = utf8_percent_encode(name_of(&tool.info().await?.path), NON_ALPHANUMERIC).to_string();
    // No browser may run a sandbox's file as a page of ours.
    let headers = [
        ("content-type", "application/octet-stream".into()),
        ("x-content-type-options", "nosniff".into()),
        ("content-disposition", format!("attachment; filename*=UTF-8''{name}")),
    ];
    let Some(first) = tool.read().await else {
        return tool.finish().await.map(|_| (headers, [(CONTENT_LENGTH, "0")]).into_response());
    };
    let rest = unfold(Some(tool), async |tool| {
        let mut tool = tool?;
        match tool.read().await {
            Some(bytes) => Some((Ok(bytes), Some(tool))),
            None => Some((Err(tool.finish().await.err()?.1), None)),
        }
    });
    Ok((headers, Body::from_stream(stream::iter([Ok(first)]).chain(rest))).into_response())
}
