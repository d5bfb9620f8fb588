//! Secrets on the wire: a placeholder becomes its value on the way out, and an echo of the value
//! becomes the placeholder on the way back.
//!
//! `exclusive` refuses a stranger's credentials, `fill` and `url` put the values into a request, and
//! `aws` signs it again.
//! `response` masks what comes back, and `login` notes the tokens and cookies that the host issues.

mod aws;
mod body;
mod coding;
mod echoes;
mod escapes;
mod exclusive;
mod fields;
mod fill;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod grpc;
mod issued;
mod login;
mod mask;
mod mask_stream;
mod pattern;
mod report;
mod response;
mod tunnel;
mod url;
mod websocket;

use std::rc::Rc;
use std::sync::Arc;

use hyper::Request;
use hyper::header::{COOKIE, HeaderValue};
use outgate_api::record::{Action, Entry};
use outgate_api::secret::SecretConfig;
use outgate_policy::{Hostname, Reason};

pub(crate) use self::aws::{Signature, UncheckedSignature};
use self::echoes::Echoes;
use self::exclusive::Owner;
use self::fill::Filled;
use self::issued::OwnCredentials;
pub(crate) use self::issued::{IssuedToken, IssuedTokens};
use self::login::LoginObserver;
use self::mask::Patterns;
use self::pattern::SecretPattern;
use self::report::{Notice, SecretRecorder};
pub(crate) use self::response::Masker;
pub(crate) use self::tunnel::MaskedReader;
pub(crate) use self::websocket::WebSocketMasker;
use crate::message::Body;

/// The result of applying a sandbox's secrets to one request.
#[derive(Default)]
pub(crate) struct AppliedSecrets {
    filled: Filled,
    notices: Vec<Notice>,
    /// Present if the host has a secret, whether or not this request carries one.
    login: Option<LoginObserver>,
}

impl AppliedSecrets {
    /// Puts the secrets of the host `name` into a request that policy has allowed, and renews its `signature`.
    /// The placeholders stay unless the request will travel over `verified_tls` to that name.
    pub(crate) fn new(
        secrets: &[SecretConfig],
        issued: &Arc<IssuedTokens>,
        name: Option<&Hostname>,
        verified_tls: bool,
        signature: Option<Signature>,
        mut request: Request<Body>,
    ) -> Result<(Self, Request<Body>), Reason> {
        let mut applied = Self::default();
        if let Some(credentials) = name.and_then(|name| OwnCredentials::of(name, secrets, issued)) {
            applied = Self::admit(credentials, verified_tls, signature.is_some(), &mut request)?;
        }
        let (mut head, body) = request.into_parts();
        if let Some(login) = applied.login.as_ref().filter(|_| verified_tls) {
            let credentials = login.credentials();
            applied.filled = fill::fill(credentials, &mut head.headers)?;
            applied.filled.names.extend(url::fill(&credentials.secrets, &mut head.uri)?);
            if let Some(signature) = signature {
                signature.renew(&mut head, &mut applied.filled)?;
            }
            applied.filled.names.sort();
            applied.filled.names.dedup();
        }
        applied.notices.extend(fill::unfilled(secrets, name, verified_tls, &head));
        Ok((applied, Request::from_parts(head, body)))
    }

    /// Refuses a stranger's credentials, and readies the request for the search of its response.
    fn admit(
        credentials: OwnCredentials,
        verified_tls: bool,
        is_signed: bool,
        request: &mut Request<Body>,
    ) -> Result<Self, Reason> {
        let mut notices = Vec::new();
        if verified_tls {
            fill::set_headers(&credentials, request.headers_mut())?;
        }
        let mut owner = exclusive::owner(&credentials, request, is_signed);
        let own_cookies = exclusive::own_cookies(&credentials, request.headers());
        match (credentials.secrets.iter().any(|secret| secret.exclusive), own_cookies) {
            (true, _) if owner == Owner::Stranger => return Err(Reason::ForeignCredential),
            // Pages set cookies by script, so refusing these requests would refuse every browser.
            (true, Some(own)) => {
                match HeaderValue::from_bytes(&own).ok().filter(|own| !own.is_empty()) {
                    Some(own) => request.headers_mut().insert(COOKIE, own),
                    None => request.headers_mut().remove(COOKIE),
                };
                let detail = COOKIE_REMOVED.into();
                notices.push(Notice { action: Action::Withhold, secret: None, detail });
            }
            (false, Some(_)) => owner = Owner::Stranger,
            (_, None) => {}
        }
        coding::narrow_offers(request.headers_mut());
        websocket::narrow_offers(request.headers_mut());
        let login = LoginObserver::watch(credentials, owner, request);
        Ok(Self { filled: Filled::default(), notices, login: Some(login) })
    }

    /// Returns the names of the secrets that the request carries, joined by commas for its record.
    pub(crate) fn name(&self) -> Option<String> {
        (!self.filled.names.is_empty()).then(|| self.filled.names.join(","))
    }

    /// Records the notices of a request that is being sent with the record `request`.
    pub(crate) fn record_sent(
        self,
        request: &Entry,
        record: impl Fn(&Entry) + 'static,
    ) -> Option<Box<Masker>> {
        let report = Rc::new(SecretRecorder::new(request, record));
        self.notices.into_iter().for_each(|notice| report.note(notice));
        let login = self.login?;
        let (mut patterns, mut lowered) = (self.filled.patterns, Vec::new());
        let masked = login.credentials().secrets.iter().filter(|secret| secret.is_masked());
        for SecretConfig { name, placeholder, value, retired, .. } in masked {
            for value in value.iter().chain(retired) {
                let forms = SecretPattern::all_for(value.expose(), placeholder.as_bytes());
                patterns.extend(forms.into_iter().map(|form| (Arc::clone(name), form)));
                lowered.push((Arc::clone(name), value.expose().to_ascii_lowercase()));
            }
        }
        let echoes = Echoes::new(Patterns::new(patterns), lowered, report);
        Some(Box::new(Masker { echoes: Rc::new(echoes), login }))
    }
}

const COOKIE_REMOVED: &str = "a cookie was removed, since the host did not set it for this \
    sandbox; --exclusive-secrets=false lets it pass";

#[cfg(test)]
mod tests;
