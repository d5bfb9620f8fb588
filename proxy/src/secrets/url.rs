//! Puts a secret into a request's path or query, where its `in` allows that.
//!
//! It goes into each at most once. The API needs that one, so the sandbox cannot also have the value
//! stored as, say, the text of a message.

use std::sync::Arc;

use hyper::Uri;
use hyper::http::uri::PathAndQuery;
use outgate_api::secret::{SecretConfig, SecretPlace};
use outgate_policy::Reason;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use super::fields;
use super::fill::MAX_USES;
use super::issued::OwnCredentials;

/// Fills `uri`, and returns the names of the secrets that it now carries. The caller must send the
/// request only over TLS verified for the host.
pub(super) fn fill(secrets: &[SecretConfig], uri: &mut Uri) -> Result<Vec<Arc<str>>, Reason> {
    let target = uri.path_and_query().map_or("", |it| it.as_str());
    // All places are found first. A search through a value would tell of what it holds.
    let mut found = Vec::new();
    for secret in secrets.iter().filter(|it| it.usage.is_in_url()) {
        let places = target.match_indices(&*secret.placeholder).map(|(at, _)| at).take(MAX_USES);
        let places =
            places.filter(|&at| target.get(..at).is_some_and(|before| takes_value(secret, before)));
        let (in_path, in_query): (Vec<_>, Vec<_>) = places.partition(|&at| at < uri.path().len());
        found.extend(in_path.first().map(|&at| (at, secret, IN_PATH)));
        found.extend(in_query.first().map(|&at| (at, secret, UNRESERVED)));
    }
    found.sort_by_key(|&(at, ..)| at);
    let (mut filled, mut end, mut names) = (String::new(), 0, Vec::new());
    for (at, SecretConfig { name, placeholder, value, .. }, escaped) in found {
        let Some(between) = target.get(end..at) else { continue };
        let value = value.as_ref().ok_or(Reason::SecretUnavailable)?;
        filled.push_str(between);
        filled.extend(percent_encode(value.expose(), escaped));
        end = at + placeholder.len();
        names.push(Arc::clone(name));
    }
    if !names.is_empty() {
        filled.push_str(target.get(end..).unwrap_or_default());
        let mut parts = std::mem::take(uri).into_parts();
        parts.path_and_query =
            Some(PathAndQuery::try_from(filled).map_err(|_| Reason::MalformedRequest)?);
        *uri = Uri::from_parts(parts).map_err(|_| Reason::MalformedRequest)?;
    }
    Ok(names)
}

/// Whether a parameter that is named for a secret holds something else.
pub(super) fn has_foreign_credential(credentials: &OwnCredentials, uri: &Uri) -> bool {
    let mut places = credentials.secrets.iter().flat_map(|secret| &secret.usage.places);
    places.any(|place| {
        let SecretPlace::Query(Some(own)) = place else { return false };
        let fields = fields::of_form(uri.query().unwrap_or_default().as_bytes());
        let is_foreign = |value: &str| !value.is_empty() && !credentials.has(value.as_bytes());
        fields.iter().any(|(name, value)| *name == fields::plain(own) && is_foreign(value))
    })
}

/// Whether the value goes where a target has its placeholder after this text.
fn takes_value(secret: &SecretConfig, before: &str) -> bool {
    // The host would decode the start of the value with an unfinished escape, and its echo would pass.
    let digits = before.bytes().rev().take(MAX_ESCAPE_BYTES).take_while(u8::is_ascii_hexdigit);
    let (front, digits) = before.split_at(before.len() - digits.count());
    if front.ends_with('%') && (digits.len() < 2 || digits.starts_with("25")) {
        return false;
    }
    let is_in_query = before.contains('?');
    secret.usage.places.iter().any(|place| match place {
        SecretPlace::Path => !is_in_query,
        SecretPlace::Query(None) => is_in_query,
        SecretPlace::Query(Some(name)) => {
            let front = before.strip_suffix('=').and_then(|it| it.strip_suffix(name));
            front.is_some_and(|it| {
                (is_in_query && it.ends_with('&'))
                    || it.find('?').is_some_and(|at| at + 1 == it.len())
            })
        }
        SecretPlace::Signature => false,
    })
}

/// The digits of an escape that a host decodes several times, such as `%25254`.
const MAX_ESCAPE_BYTES: usize = 16;
/// Escapes all but the characters that RFC 3986 calls unreserved.
pub(super) const UNRESERVED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// A bot's token has a colon, and a webhook's secret has slashes.
const IN_PATH: &AsciiSet =
    &UNRESERVED.remove(b'/').remove(b':').remove(b'@').remove(b'=').remove(b'+');
