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
use super::issued::OwnCredentials;

/// Fills `uri`, and returns the names of the secrets that it now carries. The caller must send the
/// request only over TLS verified for the host.
pub(super) fn fill(secrets: &[SecretConfig], uri: &mut Uri) -> Result<Vec<Arc<str>>, Reason> {
    let (mut path, mut query) = (uri.path().to_owned(), uri.query().map(str::to_owned));
    let mut names = Vec::new();
    for SecretConfig { name, placeholder, value, usage, .. } in secrets {
        let mut put = |text: &mut String, at: usize, escaped| {
            let value = value.as_ref().ok_or(Reason::SecretUnavailable)?;
            let value = percent_encode(value.expose(), escaped).to_string();
            text.replace_range(at..at + placeholder.len(), &value);
            names.push(Arc::clone(name));
            Ok::<_, Reason>(())
        };
        if usage.places.contains(&SecretPlace::Path)
            && let Some(at) = path.find(&**placeholder)
        {
            put(&mut path, at, IN_PATH)?;
        }
        if let Some(query) = &mut query
            && let Some(at) = find_in_query(query, placeholder, &usage.places)
        {
            put(query, at, UNRESERVED)?;
        }
    }
    if !names.is_empty() {
        let target = query.iter().fold(path, |path, query| format!("{path}?{query}"));
        let mut parts = std::mem::take(uri).into_parts();
        parts.path_and_query = PathAndQuery::try_from(target).ok();
        parts.path_and_query.as_ref().ok_or(Reason::MalformedRequest)?;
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

fn find_in_query(query: &str, placeholder: &str, places: &[SecretPlace]) -> Option<usize> {
    query.match_indices(placeholder).map(|(at, _)| at).find(|&at| {
        let parameter = query.get(..at).and_then(|before| before.rsplit('&').next());
        let name = parameter.and_then(|it| it.strip_suffix('='));
        places.iter().any(|place| match place {
            SecretPlace::Query(own) => own.is_none() || own.as_deref() == name,
            SecretPlace::Path | SecretPlace::Signature => false,
        })
    })
}

/// Escapes all but the characters that RFC 3986 calls unreserved.
pub(super) const UNRESERVED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// A bot's token has a colon, and a webhook's secret has slashes.
const IN_PATH: &AsciiSet =
    &UNRESERVED.remove(b'/').remove(b':').remove(b'@').remove(b'=').remove(b'+');
