//! A refusal in the caller's own protocol. SDKs drop the text of any other, and their agent learns nothing.

use hyper::StatusCode;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap};
use outgate_api::record::Entry;
use outgate_policy::{CallKind, McpEnvelope};
use serde_json::{Value, json};

/// What a client is known to read.
pub(super) enum Caller {
    Mcp(McpEnvelope),
    Graphql,
    /// An API in JSON, such as a model's or most of AWS's.
    Json,
    /// An API of AWS that has XML, with the elements around its error.
    AwsXml(&'static [&'static str]),
}

impl Caller {
    /// Returns `None` unless the request bears an AWS signature.
    pub(super) fn of_aws(headers: &HeaderMap) -> Option<Self> {
        let fields = headers.get(AUTHORIZATION)?.as_bytes().strip_prefix(b"AWS4-")?;
        let service = fields.split(|&byte| byte == b'/').nth(3)?;
        let is_form = headers.get(CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(FORM));
        Some(match service {
            _ if service.starts_with(b"s3") => Self::AwsXml(&["Error"]),
            b"ec2" => Self::AwsXml(&["Response", "Errors", "Error"]),
            b"route53" | b"cloudfront" => Self::AwsXml(&["ErrorResponse", "Error"]),
            _ if is_form => Self::AwsXml(&["ErrorResponse", "Error"]),
            _ => Self::Json,
        })
    }

    pub(super) fn content_type(&self) -> &'static str {
        if matches!(self, Self::AwsXml(_)) { "application/xml" } else { "application/json" }
    }

    /// The status and the body for the denial `entry`, whose status and text would otherwise be these.
    pub(super) fn refusal(
        &self,
        entry: &Entry,
        status: StatusCode,
        text: &str,
    ) -> (StatusCode, String) {
        let (status, body) = match self {
            Self::Mcp(envelope) => json_rpc(envelope, entry, status, text),
            Self::Graphql => graphql(entry, status, text),
            // Between them, SDKs look in each of these places.
            Self::Json => {
                let error =
                    json!({"type": "permission_error", "code": entry.reason, "message": text});
                (
                    status,
                    json!({"type": "error", "error": error, "__type": AWS_CODE, "message": text}),
                )
            }
            Self::AwsXml(elements) => {
                let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
                let error = format!("<Code>{AWS_CODE}</Code><Message>{text}</Message>");
                let wrap = |inner, name| format!("<{name}>{inner}</{name}>");
                return (status, elements.iter().rfold(error, wrap));
            }
        };
        (status, body.to_string())
    }
}

fn json_rpc(
    envelope: &McpEnvelope,
    entry: &Entry,
    status: StatusCode,
    text: &str,
) -> (StatusCode, Value) {
    let error = json!({"code": JSON_RPC_CODE, "message": text, "data": {"reason": entry.reason}});
    let response = |id: &Value| json!({"jsonrpc": "2.0", "id": id, "error": error});
    // Clients take another status for the end of their session, or for a call to log in.
    match envelope.ids.as_slice() {
        [] => (status, response(&Value::Null)),
        [id] if !envelope.is_batch => (StatusCode::OK, response(id)),
        ids => (StatusCode::OK, ids.iter().map(response).collect()),
    }
}

fn graphql(entry: &Entry, status: StatusCode, text: &str) -> (StatusCode, Value) {
    let error = json!({"message": text, "extensions": {"code": "FORBIDDEN"}});
    let mut calls = entry.calls.iter().flatten().peekable();
    if calls.peek().is_some() && calls.all(|call| call.kind == CallKind::Persisted) {
        // On this, a client that has the text sends it, from now on.
        let extensions = json!({"code": "PERSISTED_QUERY_NOT_SUPPORTED"});
        let first = json!({"message": "PersistedQueryNotSupported", "extensions": extensions});
        return (StatusCode::OK, json!({"errors": [first, error]}));
    }
    // GitHub's clients print the outer message.
    (status, json!({"message": text, "errors": [error]}))
}

/// Outside the range that JSON-RPC and MCP reserve.
const JSON_RPC_CODE: i32 = 403;
const AWS_CODE: &str = "AccessDenied";
const FORM: &[u8] = b"application/x-www-form-urlencoded";
