//! AWS signatures. The sandbox signs with its placeholders; the gateway checks that signature, and signs
//! the same request again with the real key, which is never sent.
//!
//! A request that declares its body's hash, or leaves the body unsigned, still streams.

mod calls;
mod canonical;

use std::cmp::Reverse;
use std::sync::Arc;

use hyper::header::{AUTHORIZATION, DATE, HeaderMap, HeaderValue};
use hyper::http::request::Parts;
use jiff::fmt::rfc2822::DateTimeParser;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, civil};
use outgate_api::secret::{AwsRole, SecretConfig};
use outgate_policy::{Hostname, Reason};
use sha2::{Digest, Sha256};

use self::canonical::{ALGORITHM, Authorization, Style, sign};
use super::fill::Filled;
use super::pattern::SecretPattern;
use crate::message::Refusal;

/// A request to a secret's host that bears a signature of the kind that can be made again.
pub(crate) struct UncheckedSignature {
    authorization: Authorization,
    /// The secrets of the host, with their roles.
    secrets: Vec<(SecretConfig, Option<AwsRole>)>,
}

/// A signature that one of the sandbox's placeholders has made, for a call that its secret permits.
pub(crate) struct Signature {
    unchecked: UncheckedSignature,
    key: SecretConfig,
    style: Style,
    date: String,
    payload: String,
}

impl UncheckedSignature {
    /// Returns `None` if `host` has no secret, or the request has no such signature. It fails if a
    /// placeholder has made one of another kind, which the host would only call wrong.
    pub(crate) fn of(
        all: &[SecretConfig],
        host: &Hostname,
        head: &Parts,
    ) -> Result<Option<Self>, Refusal> {
        let own = || all.iter().filter(|secret| secret.host.matches(host));
        let header = single(&head.headers, AUTHORIZATION.as_str()).unwrap_or_default();
        if let Some(authorization) = Authorization::parse(header) {
            let mut secrets = Vec::from_iter(own().map(|it| (it.clone(), it.aws_role(all))));
            // Of those with one placeholder, the one for the narrowest host is used.
            secrets.sort_by_cached_key(|(it, _)| {
                (it.host.exact().is_none(), Reverse(it.host.to_string().len()))
            });
            return Ok((!secrets.is_empty()).then_some(Self { authorization, secrets }));
        }
        let is_own = |text: &str| own().any(|secret| text.contains(&*secret.placeholder));
        let query = head.uri.query().unwrap_or_default();
        let is_presigned =
            |it: &str| PRESIGNED.iter().any(|name| it.starts_with(name)) && is_own(it);
        let cause = if query.split('&').any(is_presigned) {
            "it is a presigned URL; have the client sign the request's headers"
        } else if !header.starts_with("AWS") || !is_own(header) {
            return Ok(None);
        } else if header.starts_with(ALGORITHM) {
            "its Authorization header is malformed"
        } else {
            "it is not of version 4 with HMAC-SHA256"
        };
        Err(Refusal::new(Reason::BadSignature, cause))
    }

    /// Whether [`Self::check`] needs the whole body, to hash it or to find the operation in it.
    pub(crate) fn needs_body(&self, head: &Parts) -> bool {
        // To an object store, curl signs an upload as if it were empty.
        let is_unsigned = || {
            let (date, empty) = (date_of(head).0, hex::encode(Sha256::digest("")));
            self.service().starts_with("s3") && self.find_key(head, &date, &empty).is_some()
        };
        calls::needs_body(&self.service(), head)
            || !(head.headers.contains_key(PAYLOAD) || is_unsigned())
    }

    /// Checks it against the request as the client sent it. Returns `None` if it is a stranger's.
    pub(crate) fn check(
        self,
        head: &Parts,
        body: &[u8],
        now: Timestamp,
    ) -> Result<Option<Signature>, Refusal> {
        let bad = |cause: &'static str| Err(Refusal::new(Reason::BadSignature, cause));
        let (date, time) = date_of(head);
        let hash = hex::encode(Sha256::digest(body));
        let payloads = match single(&head.headers, PAYLOAD) {
            Some(declared) => vec![declared.to_owned()],
            None => vec![hash.clone(), UNSIGNED.to_owned()],
        };
        let found =
            payloads.into_iter().find_map(|it| Some((self.find_key(head, &date, &it)?, it)));
        let Some(((key, style), payload)) = found else {
            let is_own = |(it, _): &(SecretConfig, _)| *it.placeholder == self.authorization.key_id;
            return if self.secrets.iter().any(is_own) { bad(NOT_OURS) } else { Ok(None) };
        };
        let covers = |header| self.authorization.covers(header);
        let is_about_body =
            calls::needs_body(&self.service(), head) && !self.service().starts_with("s3");
        if payload.starts_with("STREAMING-AWS4") {
            return bad(
                "each chunk of its body is signed; have the client send an unsigned payload",
            );
        } else if !(covers("host") || covers(":authority"))
            || (head.headers.contains_key(calls::TARGET) && !covers(calls::TARGET))
            || (is_about_body && payload != hash)
        {
            // Whoever receives it could use it for another host, or for another call.
            return bad("it does not cover the host, or what names the operation");
        } else if time.is_none_or(|time| time.duration_since(now) > MAX_SKEW) {
            return bad("it has no date, or the sandbox's clock is more than 15 minutes ahead");
        }
        self.check_scope()?;
        if !key.usage.credential_calls && calls::returns_credentials(&self.service(), head, body) {
            let hint = format!("`credential_calls` on the secret {} lets it pass", key.name);
            return Err(Refusal::new(Reason::CredentialCall, hint));
        }
        Ok(Some(Signature { unchecked: self, key, style, date, payload }))
    }

    /// The secret whose placeholder has signed, and how.
    fn find_key(&self, head: &Parts, date: &str, payload: &str) -> Option<(SecretConfig, Style)> {
        let may_sign = |(secret, role): &&(SecretConfig, _)| match role {
            Some(role) => *role == AwsRole::Key,
            None => secret.host.exact().is_some(),
        };
        let key_of =
            |(it, _): &(SecretConfig, _)| self.authorization.signing_key(it.placeholder.as_bytes());
        let keys =
            Vec::from_iter(self.secrets.iter().filter(may_sign).map(|it| (key_of(it), &it.0)));
        Style::all().find_map(|style| {
            let text = self.authorization.string_to_sign(head, style, date, payload);
            let found =
                keys.iter().find(|(key, _)| sign(key, &text) == self.authorization.signature);
            found.map(|&(_, secret)| (secret.clone(), style))
        })
    }

    /// The limits of all the host's secrets hold, since the sandbox chooses which of them it uses.
    fn check_scope(&self) -> Result<(), Refusal> {
        let (service, region) = (self.authorization.service(), self.authorization.region());
        for (SecretConfig { name, usage, .. }, _) in &self.secrets {
            for (what, asked, list) in
                [("service", service, &usage.services), ("region", region, &usage.regions)]
            {
                if !list.is_empty() && !list.iter().any(|it| it == asked) {
                    let cause =
                        format!("its {what} is {asked}, and {name} is for {}", list.join(", "));
                    return Err(Refusal::new(Reason::SecretScope, cause));
                }
            }
        }
        Ok(())
    }

    fn service(&self) -> String {
        self.authorization.service().to_ascii_lowercase()
    }
}

impl Signature {
    /// Signs the request as it now is, with the real id and token. Nothing may change it afterwards, and it
    /// must be sent only over TLS verified for the host.
    pub(super) fn renew(self, head: &mut Parts, filled: &mut Filled) -> Result<(), Reason> {
        let Self {
            unchecked: UncheckedSignature { authorization: old, secrets },
            key,
            style,
            date,
            payload,
        } = self;
        // A stranger can own a name under a wildcard, so there each place takes only its own secret.
        let mut value_for = |text: &[u8], wanted| {
            let fits = |(it, role): &&(SecretConfig, Option<AwsRole>)| {
                it.placeholder.as_bytes() == text
                    && it.name != key.name
                    && role.map_or(it.host.exact().is_some(), |role| role == wanted)
            };
            let Some((secret, _)) = secrets.iter().find(fits) else { return Ok(None) };
            filled.names.push(Arc::clone(&secret.name));
            secret.value.clone().map(Some).ok_or(Reason::SecretUnavailable)
        };
        if let Some(header) = head.headers.get_mut(TOKEN)
            && let Some(token) = value_for(header.as_bytes(), AwsRole::Token)?
        {
            *header = sensitive(token.expose())?;
        }
        let mut new = old.clone();
        if let Some(id) = value_for(old.key_id.as_bytes(), AwsRole::KeyId)? {
            new.key_id = String::from_utf8_lossy(id.expose()).into();
        }
        // These have been removed, or do not outlive a translation to HTTP/2.
        new.signed_headers.retain(|name| {
            ["host", ":authority"].contains(&&**name)
                || (head.headers.contains_key(name) && !HOP_BY_HOP.contains(&&**name))
        });
        let secret = key.value.as_ref().ok_or(Reason::SecretUnavailable)?;
        let text = new.string_to_sign(head, style, &date, &payload);
        new.signature = sign(&new.signing_key(secret.expose()), &text);
        head.headers.insert(AUTHORIZATION, sensitive(new.header().as_bytes())?);
        // An error may quote the signature, which would be good for a while without us.
        let patterns = SecretPattern::all_for(new.signature.as_bytes(), old.signature.as_bytes());
        filled.patterns.extend(patterns.into_iter().map(|it| (Arc::clone(&key.name), it)));
        filled.names.push(key.name);
        Ok(())
    }
}

/// The value of a header that occurs once.
fn single<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    let mut values = headers.get_all(name).iter();
    values.next().filter(|_| values.next().is_none())?.to_str().ok()
}

fn sensitive(bytes: &[u8]) -> Result<HeaderValue, Reason> {
    let mut value = HeaderValue::from_bytes(bytes).map_err(|_| Reason::MalformedRequest)?;
    value.set_sensitive(true);
    Ok(value)
}

/// The request's time, as it is signed and as a moment.
fn date_of(head: &Parts) -> (String, Option<Timestamp>) {
    let date = single(&head.headers, "x-amz-date").or(single(&head.headers, DATE.as_str()));
    let time = date.and_then(time_of);
    (time.map(|it| it.strftime(DATE_FORMAT).to_string()).unwrap_or_default(), time)
}

fn time_of(date: &str) -> Option<Timestamp> {
    let compact = civil::DateTime::strptime(DATE_FORMAT, date);
    let compact = compact.and_then(|time| TimeZone::UTC.to_timestamp(time));
    compact.or_else(|_| DateTimeParser::new().parse_timestamp(date)).ok()
}

const NOT_OURS: &str =
    "it does not fit the request, or the secret access key is not a secret for this host";
const PAYLOAD: &str = "x-amz-content-sha256";
const TOKEN: &str = "x-amz-security-token";
const UNSIGNED: &str = "UNSIGNED-PAYLOAD";
const DATE_FORMAT: &str = "%Y%m%dT%H%M%SZ";
/// The parameters that name the key of a presigned URL.
const PRESIGNED: [&str; 2] = ["X-Amz-Credential=", "AWSAccessKeyId="];
const HOP_BY_HOP: [&str; 4] = ["connection", "keep-alive", "te", "transfer-encoding"];
/// AWS takes no more. A signature for a later time is of use only to someone who keeps it.
const MAX_SKEW: SignedDuration = SignedDuration::from_mins(15);

#[cfg(test)]
mod tests;
