//! Why a request fails, in the two forms that E2B's clients read.

use axum::Json;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Problem(pub(super) Kind, pub(super) String);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Kind {
    Invalid,
    Unauthenticated,
    Forbidden,
    NotFound,
    Conflict,
    TooLarge,
    /// It may work a moment later.
    Busy,
    /// It works only once something else has ended.
    OverLimit,
    Failed,
    Unsupported,
    /// The sandbox, or its port, cannot be reached.
    Unreachable,
    TimedOut,
    DiskFull,
}

impl Kind {
    pub(super) fn because(self, message: impl ToString) -> Problem {
        Problem(self, message.to_string())
    }

    /// Its status, and its code in Connect's protocol.
    fn spelling(self) -> (StatusCode, &'static str) {
        match self {
            Self::Invalid => (StatusCode::BAD_REQUEST, "invalid_argument"),
            Self::Unauthenticated => (StatusCode::UNAUTHORIZED, "unauthenticated"),
            Self::Forbidden => (StatusCode::FORBIDDEN, "permission_denied"),
            Self::NotFound => (StatusCode::NOT_FOUND, "not_found"),
            Self::Conflict => (StatusCode::CONFLICT, "already_exists"),
            Self::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "invalid_argument"),
            Self::Busy => (StatusCode::SERVICE_UNAVAILABLE, "resource_exhausted"),
            Self::OverLimit => (StatusCode::TOO_MANY_REQUESTS, "resource_exhausted"),
            Self::Failed => (StatusCode::INTERNAL_SERVER_ERROR, "internal"),
            Self::Unsupported => (StatusCode::NOT_IMPLEMENTED, "unimplemented"),
            Self::Unreachable => (StatusCode::BAD_GATEWAY, "unavailable"),
            Self::TimedOut => (StatusCode::GATEWAY_TIMEOUT, "deadline_exceeded"),
            Self::DiskFull => (StatusCode::INSUFFICIENT_STORAGE, "internal"),
        }
    }
}

impl Problem {
    /// The SDKs know a sandbox that is gone by these words.
    pub(super) fn gone() -> Self {
        Kind::Unreachable.because("the sandbox was not found; it has ended, or is paused")
    }

    /// For something of E2B's that we do not honour.
    pub(super) fn unsupported(what: &str, why: &str) -> Self {
        Kind::Invalid.because(format!("Outgate does not support {what}: {why}"))
    }

    /// As the error of a Connect call.
    pub(super) fn to_rpc(&self) -> Value {
        json!({ "code": self.0.spelling().1, "message": self.1 })
    }

    pub(super) fn into_rpc_response(self) -> Response {
        (self.0.spelling().0, Json(self.to_rpc())).into_response()
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let (Self(kind, message), status) = (&self, self.0.spelling().0);
        let mut response =
            (status, Json(json!({ "code": status.as_u16(), "message": message }))).into_response();
        let (name, value) =
            if *kind == Kind::Busy { ("retry-after", "1") } else { ("should-retry", "false") };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}

impl From<std::io::Error> for Problem {
    fn from(error: std::io::Error) -> Self {
        Kind::Failed.because(error)
    }
}

impl From<outgate_runner::Error> for Problem {
    fn from(error: outgate_runner::Error) -> Self {
        match error {
            outgate_runner::Error::NoSandbox(_) => Self::gone(),
            outgate_runner::Error::OnlyForRoot(what) => {
                Self::unsupported(what, "`outgate serve` would have to be started as root")
            }
            error => {
                let message = outgate_common::text::error_chain(&error);
                // The gateway's refusals begin with the field that is at fault.
                let is_callers = ["policy: ", "secrets"].iter().any(|it| message.starts_with(it));
                (if is_callers { Kind::Invalid } else { Kind::Failed }).because(message)
            }
        }
    }
}
