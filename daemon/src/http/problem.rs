//! Reading requests, and saying what is wrong with them: always in JSON, naming the field.

use axum::Json;
use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use outgate_api::control::Problem;
use serde::de::DeserializeOwned;

use crate::error::Refusal;

/// Holds a policy of 100,000 rules as text.
pub(super) const MAX_BODY_BYTES: usize = 8 << 20;

pub(super) struct Rejection(StatusCode, Problem);

impl Rejection {
    pub(super) fn new(status: StatusCode, error: impl Into<String>) -> Self {
        Self(status, Problem { error: error.into(), field: None })
    }
}

impl From<Refusal> for Rejection {
    fn from(refusal: Refusal) -> Self {
        let (status, field) = match &refusal {
            Refusal::Invalid(field, _) => (StatusCode::BAD_REQUEST, Some(field.as_str())),
            Refusal::Forbidden(field, _) => (StatusCode::FORBIDDEN, Some(*field)),
            Refusal::NotPermitted(_) => (StatusCode::FORBIDDEN, None),
            Refusal::Conflict(field, _) => (StatusCode::CONFLICT, Some(*field)),
            Refusal::NoSandbox(_) => (StatusCode::NOT_FOUND, Some("name")),
            Refusal::NoQuestion(_) => (StatusCode::NOT_FOUND, Some("id")),
            Refusal::Rejected(_) => (StatusCode::UNPROCESSABLE_ENTITY, None),
            Refusal::Unavailable(_) => (StatusCode::SERVICE_UNAVAILABLE, None),
            Refusal::Failed(_) => (StatusCode::INTERNAL_SERVER_ERROR, None),
        };
        Self(status, Problem { error: refusal.to_string(), field: field.map(Into::into) })
    }
}

impl IntoResponse for Rejection {
    fn into_response(self) -> Response {
        (self.0, Json(self.1)).into_response()
    }
}

/// A request's body, of whatever content type: `curl -d` should just work.
pub(super) struct Body(Bytes);

impl Body {
    pub(super) fn parse<T: DeserializeOwned>(&self) -> Result<T, Refusal> {
        let mut json = serde_json::Deserializer::from_slice(&self.0);
        let parsed = serde_path_to_error::deserialize(&mut json).map_err(|error| {
            let (path, message) = (error.path().to_string(), error.inner().to_string());
            // A missing field has no path, but serde quotes it.
            let missing =
                message.strip_prefix("missing field `").and_then(|rest| rest.split('`').next());
            let field = if path == "." || path == "?" { missing.unwrap_or("body") } else { &path };
            Refusal::invalid(field, &message)
        })?;
        json.end().map_err(|error| Refusal::invalid("body", error))?;
        Ok(parsed)
    }

    /// For a body that may be left out.
    pub(super) fn parse_or_default<T: DeserializeOwned + Default>(&self) -> Result<T, Refusal> {
        if self.0.trim_ascii().is_empty() { Ok(T::default()) } else { self.parse() }
    }
}

impl<S: Sync + Send> FromRequest<S> for Body {
    type Rejection = Rejection;

    async fn from_request(request: Request, state: &S) -> Result<Self, Rejection> {
        Bytes::from_request(request, state).await.map(Self).map_err(|rejection| {
            match rejection.status() {
                status @ StatusCode::PAYLOAD_TOO_LARGE => {
                    let refusal = Refusal::invalid(
                        "body",
                        format!("it is larger than {MAX_BODY_BYTES} bytes"),
                    );
                    Rejection(status, Rejection::from(refusal).1)
                }
                _ => Refusal::invalid("body", rejection.body_text()).into(),
            }
        })
    }
}

/// The sandbox's name in the path, or the question's id.
pub(super) struct Name(pub(super) String);

impl<S: Sync + Send> FromRequestParts<S> for Name {
    type Rejection = Rejection;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Rejection> {
        let name = Path::from_request_parts(parts, state).await;
        Ok(Self(name.map_err(|rejection| Refusal::invalid("name", rejection.body_text()))?.0))
    }
}

/// The query string.
pub(super) struct Parameters<T>(pub(super) T);

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Parameters<T> {
    type Rejection = Rejection;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Rejection> {
        let query = Query::try_from_uri(&parts.uri);
        Ok(Self(query.map_err(|rejection| Refusal::invalid("query", rejection.body_text()))?.0))
    }
}

/// For a route without parameters: a filter that was ignored would widen what it does.
pub(super) type NoQuery = Parameters<Nothing>;

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Nothing {}

/// For a route without a body, for the same reason. Some clients always send `{}`.
pub(super) struct NoBody;

impl<S: Sync + Send> FromRequest<S> for NoBody {
    type Rejection = Rejection;

    async fn from_request(request: Request, state: &S) -> Result<Self, Rejection> {
        match Body::from_request(request, state).await?.0.trim_ascii() {
            b"" | b"{}" => Ok(Self),
            _ => {
                Err(Refusal::invalid("body", "this route takes none; see /v1/openapi.json").into())
            }
        }
    }
}
