//! Decides whether a token or cookie in a response was issued to the sandbox itself.
//!
//! A sandbox may try to have a stranger's token taken for its own. So nothing is learned from a
//! request that shows a stranger's credential, nor is text that the request held. Tokens are learned
//! only where hosts issue them, and not where they serve what someone has stored.

use std::cell::{OnceCell, RefCell};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper::body::{Body as _, Frame, SizeHint};
use hyper::header::{
    CONTENT_DISPOSITION, CONTENT_ENCODING, COOKIE, HeaderMap, LAST_MODIFIED, SET_COOKIE,
    WWW_AUTHENTICATE,
};
use hyper::http::response::Parts;
use hyper::{Method, Request, StatusCode, Uri};
use memchr::memmem;
use outgate_api::secret::is_credential;

use super::coding::content_type;
use super::exclusive::{Owner, cookies, split};
use super::fields::{self, FieldKind, FormField};
use super::issued::{OwnCredentials, TokenKind};
use super::mask::Patterns;
use super::pattern::SecretPattern;
use crate::message::{Body, BoxError, PollFrame};

/// Keeps a request to a secret's host as the sandbox sent it, to judge what the response issues.
pub(super) struct LoginObserver {
    credentials: OwnCredentials,
    /// The owner of the credentials in the request's headers.
    owner: Owner,
    method: Method,
    target: Uri,
    headers: HeaderMap,
    upload: Rc<RefCell<UploadCopy>>,
    /// The owner of all of its credentials, which is worked out if the response issues something.
    final_owner: OnceCell<Option<Owner>>,
}

/// A copy of a request's body, for as long as it is short.
enum UploadCopy {
    Arriving(Vec<u8>),
    Whole(Vec<u8>),
    TooLong,
}

impl LoginObserver {
    /// Starts observing a request. Call it before the placeholders are filled.
    pub(super) fn watch(
        credentials: OwnCredentials,
        owner: Owner,
        request: &mut Request<Body>,
    ) -> Self {
        let upload = Rc::new(RefCell::new(UploadCopy::Whole(Vec::new())));
        if !request.body().is_end_stream() {
            upload.replace(UploadCopy::Arriving(Vec::new()));
            let nothing: Body = Box::pin(Empty::new().map_err(Into::into));
            let body = std::mem::replace(request.body_mut(), nothing);
            *request.body_mut() = Box::pin(CopiedBody { body, upload: Rc::clone(&upload) });
        }
        Self {
            credentials,
            owner,
            method: request.method().clone(),
            target: request.uri().clone(),
            headers: request.headers().clone(),
            upload,
            final_owner: OnceCell::new(),
        }
    }

    pub(super) fn credentials(&self) -> &OwnCredentials {
        &self.credentials
    }

    /// Whether a field of the body is `text`. A conversation that only quotes it does not count.
    pub(super) fn has_field(&self, text: &str) -> bool {
        let UploadCopy::Whole(body) = &*self.upload.borrow() else { return false };
        memmem::find(body, text.as_bytes()).is_some()
            && fields::of_body(&content_type(&self.headers), body)
                .is_some_and(|fields| fields.iter().any(|(_, value)| value == text))
    }

    /// Learns from a masked `head`. `original` has its headers as the host sent them.
    pub(super) fn learn_from_head(&self, head: &Parts, original: &HeaderMap) {
        let both = |name| head.headers.get_all(name).iter().zip(original.get_all(name));
        if head.status == StatusCode::UNAUTHORIZED {
            let challenges = head.headers.get_all(WWW_AUTHENTICATE).iter().take(MAX_LEARNED);
            for realm in challenges.filter_map(|it| realm(it.to_str().ok()?)) {
                self.credentials.learn(TokenKind::Realm, realm.as_bytes());
            }
        }
        for (masked, original) in both(&SET_COOKIE).take(MAX_LEARNED) {
            let [masked, original] = [masked, original].map(|it| cookie(it.as_bytes()));
            if let Some(((name, value), (_, original))) = masked.zip(original)
                && self.sets_cookie(name)
                && !self.reflects(value)
            {
                self.credentials.learn(TokenKind::Cookie, &[name, b"=", value].concat());
                self.credentials.learn_masked(value, original);
            }
        }
        if self.issues_tokens(head) {
            let names =
                head.headers.keys().filter(|name| is_credential(name) || is_token(name.as_str()));
            for (masked, original) in names.flat_map(both).take(MAX_LEARNED) {
                let [masked, original] = [masked, original].map(|value| {
                    split(value.as_bytes(), b' ').map_or(value.as_bytes(), |(_scheme, token)| token)
                });
                self.learn_token(masked, original);
            }
        }
    }

    /// Learns from the whole decompressed body, which is given before and after masking.
    pub(super) fn learn_from_body(&self, head: &Parts, original: &[u8], masked: &[u8]) {
        if !self.issues_tokens(head) {
            return;
        }
        let kind = content_type(&head.headers);
        let [masked, original] =
            [masked, original].map(|it| fields::of_body(&kind, it).unwrap_or_default());
        let pairs = masked.iter().zip(&original).filter(|((name, _), _)| is_token(name));
        for ((_, masked), (_, original)) in pairs.take(MAX_LEARNED) {
            self.learn_token(masked.as_bytes(), original.as_bytes());
        }
    }

    /// Whether this is a token service's answer to the sandbox itself.
    pub(super) fn issues_tokens(&self, head: &Parts) -> bool {
        let is_file =
            [LAST_MODIFIED, CONTENT_DISPOSITION].iter().any(|it| head.headers.contains_key(it));
        let is_read = self.method == Method::GET;
        if !matches!(head.status, StatusCode::OK | StatusCode::CREATED)
            || !((is_read && !is_file) || self.method == Method::POST)
        {
            return false;
        }
        let path = self.target.path();
        let realm = format!("{}{path}", self.credentials.host);
        let is_realm = self.credentials.knows(TokenKind::Realm, realm.as_bytes());
        let is_service =
            is_realm || if is_read { is_token_path(path) } else { is_login_path(path) };
        // Registries give anyone a token for what is public.
        let is_registry = || is_realm || self.query().iter().any(|(name, _)| name == "scope");
        is_service
            && match self.owner() {
                Some(Owner::Sandbox) => true,
                Some(Owner::Nobody) => is_read && is_registry(),
                Some(Owner::Stranger) | None => false,
            }
    }

    fn sets_cookie(&self, name: &[u8]) -> bool {
        let mut sent = cookies(&self.headers).filter_map(|cookie| split(cookie, b'='));
        match self.owner() {
            Some(Owner::Sandbox) => true,
            // A form that is posted with nothing of the sandbox's may be anyone's login.
            Some(Owner::Nobody) => self.method.is_safe() || sent.next().is_some(),
            Some(Owner::Stranger) => false,
            // An upload must not end a session whose cookie changes with each response.
            None => !is_login_path(self.target.path()) && sent.any(|(sent, _)| sent == name),
        }
    }

    fn learn_token(&self, masked: &[u8], original: &[u8]) {
        if !masked.is_empty() && !self.reflects(masked) {
            self.credentials.learn(TokenKind::Token, masked);
            self.credentials.learn_masked(masked, original);
        }
    }

    /// Returns the owner of the credentials in the headers, query and body. Returns `None` if the
    /// body cannot be read, or if a field may or may not hold a credential.
    fn owner(&self) -> Option<Owner> {
        *self.final_owner.get_or_init(|| {
            let body = match &*self.upload.borrow() {
                UploadCopy::Whole(body) if !self.headers.contains_key(CONTENT_ENCODING) => {
                    fields::of_body(&content_type(&self.headers), body)
                }
                UploadCopy::Whole(_) | UploadCopy::Arriving(_) | UploadCopy::TooLong => None,
            };
            let own = if self.shows_own_credential() { Owner::Sandbox } else { Owner::Nobody };
            let (mut owner, mut is_known) = (self.owner.max(own), body.is_some());
            for (name, value) in self.query().into_iter().chain(body.unwrap_or_default()) {
                match (fields::holds(&name), value.as_str()) {
                    (FieldKind::NoCredential, _) | (_, "" | "true" | "false") => {}
                    _ if self.credentials.has(value.as_bytes()) => {
                        owner = owner.max(Owner::Sandbox)
                    }
                    (FieldKind::Credential, _) => owner = Owner::Stranger,
                    (FieldKind::Either, _) => is_known = false,
                }
            }
            (is_known || owner == Owner::Stranger).then_some(owner)
        })
    }

    /// Whether a cookie, or a header of any name, holds something of the sandbox's own.
    fn shows_own_credential(&self) -> bool {
        let own = &self.credentials;
        let has_placeholder = |value: &[u8]| {
            own.secrets.iter().any(|it| memmem::find(value, it.placeholder.as_bytes()).is_some())
        };
        let is_own =
            |name: &str, value| has_placeholder(value) || (is_token(name) && own.has(value));
        self.headers.iter().any(|(name, value)| is_own(name.as_str(), value.as_bytes()))
            || cookies(&self.headers).any(|cookie| own.knows(TokenKind::Cookie, cookie))
    }

    /// Whether the request held `text`, in any known encoding. Only the end of a token is compared,
    /// since that is what sets it apart from others.
    fn reflects(&self, text: &[u8]) -> bool {
        if text.len() < MIN_REFLECTED_BYTES {
            return false;
        }
        let (_, end) = text.split_at(text.len().saturating_sub(COMPARED_BYTES));
        let forms = SecretPattern::all_for(end, b"").into_iter().map(|form| ("".into(), form));
        let patterns = Patterns::new(forms.collect());
        let mut headers =
            self.headers.iter().filter(|(name, _)| *name != COOKIE && !is_credential(name));
        self.target.path_and_query().is_some_and(|it| patterns.occur_in(it.as_str().as_bytes()))
            || headers.any(|(_, value)| patterns.occur_in(value.as_bytes()))
            || matches!(&*self.upload.borrow(), UploadCopy::Whole(body) if patterns.occur_in(body))
    }

    fn query(&self) -> Vec<FormField> {
        fields::of_form(self.target.query().unwrap_or_default().as_bytes())
    }
}

/// A request's body, which leaves a copy of itself in `upload`.
struct CopiedBody {
    body: Body,
    upload: Rc<RefCell<UploadCopy>>,
}

impl hyper::body::Body for CopiedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> PollFrame {
        let frame = ready!(self.body.as_mut().poll_frame(cx)).transpose()?;
        let data = frame.as_ref().and_then(Frame::data_ref);
        let mut upload = self.upload.borrow_mut();
        if let UploadCopy::Arriving(copy) = &mut *upload {
            if copy.len() + data.map_or(0, Bytes::len) > MAX_UPLOAD_BYTES {
                *upload = UploadCopy::TooLong;
            } else {
                copy.extend_from_slice(data.map_or(&[], |data| data));
                // hyper asks for no more once it has sent the declared length.
                let is_complete = self.body.size_hint().exact() == Some(0);
                if data.is_none() || is_complete || self.body.is_end_stream() {
                    *upload = UploadCopy::Whole(std::mem::take(copy));
                }
            }
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// Returns the host and path that a `Bearer` challenge names.
fn realm(challenge: &str) -> Option<String> {
    let (_, rest) = challenge.split_once("realm=\"")?;
    let url: Uri = rest.split('"').next()?.parse().ok()?;
    Some(format!("{}{}", url.host()?.to_ascii_lowercase(), url.path()))
}

/// Returns the name and the value that a `Set-Cookie` header sets.
fn cookie(header: &[u8]) -> Option<(&[u8], &[u8])> {
    let (name, value) = split(header.split(|&byte| byte == b';').next()?, b'=')?;
    Some((name.trim_ascii(), value.trim_ascii()))
}

fn is_token(name: &str) -> bool {
    name.ends_with("token") || name.ends_with("jwt")
}

/// Whether a POST to `path` logs in, as one to `/realms/acme/protocol/openid-connect/token` does.
fn is_login_path(path: &str) -> bool {
    let mut segments = path.split('/').filter(|it| !it.is_empty()).map(fields::plain);
    segments.next_back().is_some_and(|last| is_login_word(&last))
        || segments.any(|segment| ["auth", "login", "oauth", "oauth2"].contains(&&*segment))
}

/// Whether a GET of `path` logs in. Anyone can name a stored file `token`, so every segment counts.
fn is_token_path(path: &str) -> bool {
    let mut segments = path.split('/').filter(|it| !it.is_empty()).map(fields::plain);
    let is_version = |word: &str| word.trim_start_matches('v').parse::<u8>().is_ok();
    segments.next_back().is_some_and(|last| is_login_word(&last))
        && segments.all(|it| is_login_word(&it) || is_version(&it) || PREFIXES.contains(&&*it))
}

fn is_login_word(segment: &str) -> bool {
    LOGIN_ENDINGS.iter().any(|ending| segment.trim_end_matches('s').ends_with(ending))
}

#[rustfmt::skip]
const LOGIN_ENDINGS: [&str; 9] = [
    "token", "login", "signin", "auth", "authenticate", "session", "refresh", "exchange", "jwt",
];
/// These segments may come before the name of a token service.
const PREFIXES: [&str; 5] = ["api", "rest", "service", "oauth2", "user"];
/// This is larger than any login form or token request.
const MAX_UPLOAD_BYTES: usize = 16 << 10;
/// The most tokens or cookies of each kind that are learned from one response.
const MAX_LEARNED: usize = 32;
/// A shorter text, such as a language in a cookie, is in many requests and is no credential.
const MIN_REFLECTED_BYTES: usize = 6;
/// This many bytes tell tokens apart, and bound the search.
const COMPARED_BYTES: usize = 32;
