//! Secrets on the wire: a placeholder becomes its value on the way out, and an echo of the value
//! becomes the placeholder on the way back.

mod exclusive;
mod messages;
mod scrub;
mod swaps;

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use hyper::Response;
use hyper::body::{Body, Bytes};
use hyper::header::{ACCEPT_ENCODING, AUTHORIZATION, HOST, HeaderMap, HeaderValue};
use memchr::memmem;
use outgate_api::secret::Terms;
use outgate_policy::{Hostname, Reason};

pub(crate) use self::scrub::Scrubbed;
use self::swaps::Swaps;
use crate::sandbox::Sandbox;

/// What was done to one request, and so must be undone in its response.
#[derive(Default)]
pub(crate) struct Applied {
    names: Vec<String>,
    echoes: Swaps,
}

impl Sandbox {
    /// If so, TLS to that host is inspected. It allows nothing.
    pub(crate) fn has_secret_for(&self, name: &Hostname) -> bool {
        self.charter.load().secrets.iter().any(|secret| secret.host == *name)
    }
}

/// Puts the secrets of the host `name` into the headers of a request that policy has allowed.
/// Unless it will travel over `verified_tls` to that name, the placeholders stay.
pub(crate) fn apply(
    sandbox: &Sandbox,
    name: &Hostname,
    verified_tls: bool,
    headers: &mut HeaderMap,
) -> Result<Applied, Reason> {
    apply_terms(&sandbox.charter.load().secrets, name, verified_tls, headers)
}

impl Applied {
    /// For the record: the secrets that the request carries, between commas.
    pub(crate) fn name(&self) -> Option<String> {
        (!self.names.is_empty()).then(|| self.names.join(","))
    }

    /// Keeps the host's secrets out of its response, whether or not this request carried one.
    pub(crate) fn scrub<B: Body<Data = Bytes>>(
        self,
        response: Response<B>,
    ) -> Response<Scrubbed<B>> {
        scrub::response(response, self.echoes)
    }

    /// `text` with values for placeholders, if it has any.
    fn fill(&mut self, secrets: &[&Terms], text: &[u8]) -> Result<Option<Vec<u8>>, Reason> {
        let mut swaps = Swaps::default();
        for secret in secrets {
            let placeholder = secret.placeholder.as_bytes();
            let uses = memmem::find_iter(text, placeholder).count();
            if uses > 0 {
                swaps.add(
                    placeholder,
                    secret.value.as_ref().ok_or(Reason::SecretUnavailable)?.expose(),
                );
                self.names.extend(std::iter::repeat_n(secret.name.to_string(), uses));
            }
        }
        if self.names.len() > MAX_USES {
            return Err(Reason::MalformedRequest);
        }
        Ok(swaps.apply(text))
    }

    /// The same for the credentials of the Basic scheme, which come and go in Base64.
    fn fill_basic(&mut self, secrets: &[&Terms], value: &[u8]) -> Result<Option<Vec<u8>>, Reason> {
        let Some(pair) = basic_credentials(value) else { return Ok(None) };
        let Some(filled) = self.fill(secrets, &pair)? else { return Ok(None) };
        let (theirs, ours) = (BASE64.encode(pair), BASE64.encode(filled));
        self.echoes.add(ours.as_bytes(), theirs.as_bytes());
        let [theirs_bare, ours_bare] = [&theirs, &ours].map(|it| it.trim_end_matches('='));
        self.echoes.add(ours_bare.as_bytes(), theirs_bare.as_bytes());
        Ok(Some(format!("Basic {ours}").into()))
    }
}

fn apply_terms(
    secrets: &[Terms],
    name: &Hostname,
    verified_tls: bool,
    headers: &mut HeaderMap,
) -> Result<Applied, Reason> {
    let secrets: Vec<_> = secrets.iter().filter(|secret| secret.host == *name).collect();
    let mut applied = Applied::default();
    if secrets.iter().any(|secret| secret.exclusive) {
        exclusive::screen(&secrets, headers)?;
    }
    for secret in &secrets {
        for value in secret.value.iter().chain(&secret.retired) {
            applied.echoes.add(value.expose(), secret.placeholder.as_bytes());
        }
    }
    if secrets.is_empty() || !verified_tls {
        return Ok(applied);
    }
    for (header, value) in headers.iter_mut().filter(|(header, _)| **header != HOST) {
        let filled = match applied.fill(&secrets, value.as_bytes())? {
            None if header == AUTHORIZATION => applied.fill_basic(&secrets, value.as_bytes())?,
            filled => filled,
        };
        if let Some(filled) = filled {
            *value = HeaderValue::from_bytes(&filled).map_err(|_| Reason::MalformedRequest)?;
            value.set_sensitive(true);
        }
    }
    applied.names.sort();
    applied.names.dedup();
    if !applied.names.is_empty() {
        // We could not find an echo in a compressed answer.
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    }
    Ok(applied)
}

/// The `user:password` of an `Authorization` value in the Basic scheme.
fn basic_credentials(value: &[u8]) -> Option<Vec<u8>> {
    let (scheme, encoded) = value.split_at_checked("Basic ".len())?;
    scheme.eq_ignore_ascii_case(b"Basic ").then(|| BASE64.decode(encoded.trim_ascii()).ok())?
}

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);
/// A value may be far longer than its placeholder, so each use grows the request.
const MAX_USES: usize = 16;

#[cfg(test)]
mod tests;
