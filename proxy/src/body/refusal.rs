//! A refusal in the caller's own protocol, so that its client shows the cause and carries on.

use hyper::StatusCode;
use outgate_api::record::Entry;
use outgate_policy::{CallKind, McpEnvelope};
use serde_json::{Value, json};

/// The protocol of a request whose body was read.
pub(crate) enum Caller {
    Mcp(McpEnvelope),
    Graphql,
}

impl Caller {
    /// The status and the body for the denial `entry`, whose status and text would otherwise be these.
    pub(crate) fn refusal(
        &self,
        entry: &Entry,
        status: StatusCode,
        text: &str,
    ) -> (StatusCode, Value) {
        match self {
            Self::Mcp(McpEnvelope { ids, is_batch }) => {
                let error =
                    json!({"code": DENIED, "message": text, "data": {"reason": entry.reason}});
                let response = |id: &Value| json!({"jsonrpc": "2.0", "id": id, "error": error});
                // Clients take another status for the end of their session, or for a call to log in.
                match ids.as_slice() {
                    [] => (status, response(&Value::Null)),
                    [id] if !is_batch => (StatusCode::OK, response(id)),
                    ids => (StatusCode::OK, ids.iter().map(response).collect()),
                }
            }
            Self::Graphql => {
                let error = json!({"message": text, "extensions": {"code": "FORBIDDEN"}});
                let mut calls = entry.calls.iter().flatten().peekable();
                if calls.peek().is_some() && calls.all(|call| call.kind == CallKind::Persisted) {
                    // On this, a client that has the text sends it, from now on.
                    let extensions = json!({"code": "PERSISTED_QUERY_NOT_SUPPORTED"});
                    let first =
                        json!({"message": "PersistedQueryNotSupported", "extensions": extensions});
                    return (StatusCode::OK, json!({"errors": [first, error]}));
                }
                // GitHub's clients print the outer message.
                (status, json!({"message": text, "errors": [error]}))
            }
        }
    }
}

/// Outside the range that JSON-RPC and MCP reserve.
const DENIED: i32 = 403;
