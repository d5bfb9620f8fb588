//! Replaces the placeholders in a request's headers with values, and reports those that stay.

use std::cmp::Reverse;
use std::sync::Arc;

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use hyper::header::{AUTHORIZATION, HOST, HeaderMap, HeaderValue};
use hyper::http::request::Parts;
use memchr::memmem;
use outgate_api::secret::{SecretConfig, Value};
use outgate_policy::{Hostname, Reason};

use super::issued::{OwnCredentials, is_sent};
use super::pattern::SecretPattern;
use super::report::Notice;

/// What was put into one request.
#[derive(Default)]
pub(super) struct Filled {
    /// The names of the secrets.
    pub(super) names: Vec<Arc<str>>,
    /// Patterns for the Basic credentials as sent, so that an echo becomes what the client wrote.
    pub(super) patterns: Vec<(Arc<str>, SecretPattern)>,
    uses: usize,
}

/// What the sandbox sends, what the host gets for it, and the secret's name.
type Swap<'a> = (&'a [u8], Option<&'a [u8]>, Option<&'a Arc<str>>);

/// Gives each secret that has a header of its own that header, with its placeholder.
pub(super) fn set_headers(
    credentials: &OwnCredentials,
    headers: &mut HeaderMap,
) -> Result<(), Reason> {
    for SecretConfig { header, placeholder, .. } in &credentials.secrets {
        let Some(header) = header else { continue };
        let scheme = header.scheme.as_ref().map(|scheme| format!("{scheme} ")).unwrap_or_default();
        let value = HeaderValue::try_from(scheme + placeholder).ok();
        let (name, value) = header.check().ok().zip(value).ok_or(Reason::SecretUnavailable)?;
        headers.try_insert(name, value).map_err(|_| Reason::MalformedRequest)?;
    }
    Ok(())
}

/// Fills the placeholders. The caller must send the request only over TLS verified for the host.
pub(super) fn fill(
    credentials: &OwnCredentials,
    headers: &mut HeaderMap,
) -> Result<Filled, Reason> {
    let tokens = credentials.masked_tokens();
    let secrets = credentials.sent_secrets();
    let swaps: Vec<Swap> = secrets
        .map(|it| (it.placeholder.as_bytes(), it.value.as_ref().map(Value::expose), Some(&it.name)))
        .chain(tokens.iter().map(|it| (&*it.masked, Some(&*it.original), None)))
        .collect();
    let mut filled = Filled::default();
    for (header, value) in headers.iter_mut().filter(|(header, _)| **header != HOST) {
        let text = match filled.swap(&swaps, value.as_bytes())? {
            None if header == AUTHORIZATION => filled.swap_basic(&swaps, value.as_bytes())?,
            text => text,
        };
        if let Some(text) = text {
            *value = HeaderValue::from_bytes(&text).map_err(|_| Reason::MalformedRequest)?;
            value.set_sensitive(true);
        }
    }
    Ok(filled)
}

/// Returns a notice for each secret whose placeholder has stayed in this request to `host`.
pub(super) fn unfilled(
    secrets: &[SecretConfig],
    host: Option<&Hostname>,
    is_tls: bool,
    head: &Parts,
) -> Vec<Notice> {
    let target = head.uri.path_and_query().map_or("", |target| target.as_str());
    let pairs = head.headers.get_all(AUTHORIZATION).iter();
    let pairs: Vec<_> = pairs.filter_map(|it| basic_credentials(it.as_bytes())).collect();
    let mut notices: Vec<Notice> = Vec::new();
    for SecretConfig { name, host: its_host, placeholder, .. } in secrets {
        let is_for_host = |it: &&SecretConfig| {
            host.is_some_and(|host| it.host.matches(host)) && it.placeholder == *placeholder
        };
        let own = secrets.iter().find(is_for_host);
        let is_filled = is_tls && own.is_some_and(|it| is_sent(it, secrets));
        let headers = head.headers.values().map(HeaderValue::as_bytes);
        let mut texts = headers.chain(pairs.iter().map(Vec::as_slice));
        let has_stayed = target.contains(&**placeholder)
            || (!is_filled
                && texts.any(|text| memmem::find(text, placeholder.as_bytes()).is_some()));
        if !has_stayed || notices.iter().any(|it| it.secret.as_ref() == Some(name)) {
            continue;
        }
        let why = match own {
            None => format!("that secret is for {its_host}"),
            Some(_) if !is_tls => "a value goes only over HTTPS".into(),
            Some(_) if !is_filled => "that secret is only for AWS signatures".into(),
            Some(own) if own.usage.is_in_url() => {
                "a value goes into a URL only where its `in` says, and once".into()
            }
            Some(_) => "a value goes only into headers, not the path or the query, without in=path or in=query".into(),
        };
        notices.push(Notice::unfilled(name, &why));
    }
    notices
}

/// Returns the `user:password` of an `Authorization` value in the Basic scheme.
pub(super) fn basic_credentials(value: &[u8]) -> Option<Vec<u8>> {
    let (scheme, encoded) = value.split_at_checked("Basic ".len())?;
    scheme.eq_ignore_ascii_case(b"Basic ").then(|| BASE64.decode(encoded.trim_ascii()).ok())?
}

impl Filled {
    /// Replaces the placeholders in `text` with values. Returns `None` if it has none.
    fn swap(&mut self, swaps: &[Swap], mut text: &[u8]) -> Result<Option<Vec<u8>>, Reason> {
        let mut swapped = Vec::new();
        loop {
            let found = swaps.iter().filter_map(|swap| Some((memmem::find(text, swap.0)?, swap)));
            let first = found.min_by_key(|(at, swap)| (*at, Reverse(swap.0.len())));
            let Some((at, &(old, new, name))) = first else { break };
            self.uses += 1;
            if self.uses > MAX_USES {
                return Err(Reason::MalformedRequest);
            }
            self.names.extend(name.cloned());
            let (before, rest) = text.split_at(at);
            swapped.extend([before, new.ok_or(Reason::SecretUnavailable)?].concat());
            text = rest.split_at(old.len()).1;
        }
        Ok((!swapped.is_empty()).then(|| [&swapped, text].concat()))
    }

    /// Does the same for the credentials of the Basic scheme, which are in Base64.
    fn swap_basic(&mut self, swaps: &[Swap], value: &[u8]) -> Result<Option<Vec<u8>>, Reason> {
        let Some(pair) = basic_credentials(value) else { return Ok(None) };
        let Some(filled) = self.swap(swaps, &pair)? else { return Ok(None) };
        let (theirs, ours) = (BASE64.encode(&pair), BASE64.encode(filled));
        let is_affordable = self.patterns.is_empty() && pair.len() <= MAX_PAIR_BYTES;
        if let Some(name) = self.names.last().filter(|_| is_affordable) {
            let [ours_bare, theirs_bare] = [&ours, &theirs].map(|it| it.trim_end_matches('='));
            let patterns = [
                SecretPattern::base64(&ours, &theirs),
                SecretPattern::base64(ours_bare, theirs_bare),
            ];
            self.patterns.extend(patterns.map(|pattern| (Arc::clone(name), pattern)));
        }
        Ok(Some(format!("Basic {ours}").into()))
    }
}

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);
/// A value may be far longer than its placeholder, so each use grows the request.
pub(super) const MAX_USES: usize = 16;
/// Long or many patterns of the sandbox's choosing would slow the search. The value within them is
/// found anyway.
const MAX_PAIR_BYTES: usize = 128;
