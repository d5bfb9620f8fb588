//! Who is at the other end of the API's socket, and which person is behind them.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use outgate_api::actor::{Actor, Claim};
use outgate_api::roles::Credentials;
use tokio::net::UnixStream;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::problem::Rejection;
use crate::error::Refusal;
use crate::rights;

/// The process at the other end, as the kernel tells it.
#[derive(Clone)]
pub(super) struct Caller {
    pub(super) credentials: Arc<Credentials>,
    /// The uid that logged in. sudo and su leave it as it is.
    login_uid: Option<u32>,
}

/// The actor of a request that changes something.
pub(super) struct Requester(pub(super) Actor);

impl Caller {
    pub(super) fn of(stream: &UnixStream) -> io::Result<Self> {
        // The Docker driver is in this process, and acts for nobody who started the daemon.
        let pid =
            stream.peer_cred()?.pid().filter(|&pid| pid.cast_unsigned() != std::process::id());
        let text =
            pid.and_then(|pid| std::fs::read_to_string(format!("/proc/{pid}/loginuid")).ok());
        let login_uid = text.and_then(|text| text.parse().ok()).filter(|&uid| uid != u32::MAX);
        Ok(Self { credentials: rights::credentials(stream)?.into(), login_uid })
    }
}

impl Requester {
    /// The actor, with the `reason` of a request's body in place of that of its header.
    pub(super) fn because(self, reason: Option<String>) -> Result<Actor, Refusal> {
        let reason = rights::checked_reason(reason)?;
        Ok(Actor { justification: reason.or(self.0.justification), ..self.0 })
    }
}

impl<S: Sync> FromRequestParts<S> for Requester {
    type Rejection = Rejection;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Rejection> {
        let caller = parts.extensions.get::<Caller>().ok_or_else(Refusal::stopping)?;
        let claim = Claim::from_headers(&parts.headers);
        let claim = claim.map_err(|(header, why)| Refusal::invalid(header, why))?;
        let mut actor = Actor::of(caller.credentials.uid, caller.login_uid, claim);
        if actor.user.is_none() {
            let person = actor.login_uid.unwrap_or(actor.uid);
            let lookup = spawn_blocking(move || nix::unistd::User::from_uid(person.into()));
            let found = timeout(NAME_PATIENCE, lookup).await.ok().and_then(Result::ok);
            actor.user = found.and_then(|user| Some(user.ok()??.name));
        }
        Ok(Self(actor))
    }
}

/// A directory server that is down must not hold up a quarantine. The record then has only the uid.
const NAME_PATIENCE: Duration = Duration::from_millis(100);
