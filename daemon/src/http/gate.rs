//! Which roles may call which route. Every request passes here before its body is read.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{MatchedPath, Request, State};
use axum::middleware::Next;
use axum::response::Response;
use outgate_api::roles::Role::{self, Approver, Auditor, User};

use super::caller::Caller;
use super::problem::Rejection;
use crate::rights::Rights;
use crate::supervisor::Supervisor;

const ANY_ROLE: &[Role] = &[Approver, User, Auditor];

/// The routes that others than an admin may call. Any route that is not listed is an admin's alone.
///
/// A route that lists `User` must show only what [`Rights::sees`] lets the caller see.
const ROUTES: &[(&str, &str, &[Role])] = &[
    ("GET", "/healthz", ANY_ROLE),
    ("GET", "/readyz", ANY_ROLE),
    ("GET", "/metrics", &[Auditor]),
    ("GET", "/v1/openapi.json", ANY_ROLE),
    ("GET", "/v1/gateway", ANY_ROLE),
    ("GET", "/v1/ca", &[User]),
    ("GET", "/v1/events", ANY_ROLE),
    ("GET", "/v1/sandboxes", ANY_ROLE),
    ("GET", "/v1/sandboxes/{name}", ANY_ROLE),
    ("PUT", "/v1/sandboxes/{name}/quarantine", &[Approver]),
    ("PUT", "/v1/quarantine", &[Approver]),
    ("GET", "/v1/approvals", ANY_ROLE),
    ("GET", "/v1/approvals/{id}", ANY_ROLE),
    ("POST", "/v1/approvals/{id}/approve", &[Approver]),
    ("POST", "/v1/approvals/{id}/reject", &[Approver]),
    ("POST", "/v1/approvals/{id}/hold", &[Approver]),
];

/// Refuses the request, or gives its handler the caller's [`Rights`].
pub(super) async fn check(
    State(supervisor): State<Arc<Supervisor>>,
    Extension(caller): Extension<Caller>,
    mut request: Request,
    next: Next,
) -> Result<Response, Rejection> {
    let rights = Rights::of(&caller.credentials, &supervisor.snapshot().global.config.roles);
    let route = request.extensions().get::<MatchedPath>().map(MatchedPath::as_str);
    let method = request.method().as_str();
    let entry = ROUTES.iter().find(|(listed, path, _)| *listed == method && Some(*path) == route);
    let what = route.map_or("that".into(), |route| format!("{method} {route}"));
    rights.require(entry.map_or(&[], |(.., roles)| roles), &what)?;
    request.extensions_mut().insert(rights);
    Ok(next.run(request).await)
}

#[cfg(test)]
mod tests {
    use utoipa::OpenApi;

    use super::*;

    #[test]
    fn every_entry_names_a_route() {
        let description = serde_json::json!(super::super::Description::openapi());
        for (method, path, _) in ROUTES {
            assert!(
                description["paths"][path][method.to_lowercase()].is_object(),
                "{method} {path}"
            );
        }
    }
}
