//! Keeping a stranger's credentials from a host, so that nothing is uploaded to a stranger's account.

use hyper::header::{COOKIE, HeaderMap, HeaderName, HeaderValue};
use outgate_api::secret::Terms;
use outgate_policy::Reason;

use super::basic_credentials;

/// Refuses a request whose credential headers hold anything but the host's placeholders.
pub(super) fn screen(secrets: &[&Terms], headers: &mut HeaderMap) -> Result<(), Reason> {
    let is_ours = |text: &[u8]| secrets.iter().any(|secret| secret.placeholder.as_bytes() == text);
    let mut credentials = headers.iter().filter(|(name, _)| is_credential(name));
    if !credentials.all(|(_, value)| holds_only(value.as_bytes(), is_ours)) {
        return Err(Reason::ForeignCredential);
    }
    // Clients return whatever cookie a CDN has set, so to refuse those would refuse everyone.
    let cookies = headers.get_all(COOKIE).iter().flat_map(|it| it.as_bytes().split(|&b| b == b';'));
    let kept: Vec<_> = cookies
        .map(<[u8]>::trim_ascii)
        .filter(|cookie| split(cookie, b'=').is_some_and(|(_, value)| is_ours(value)))
        .collect();
    match HeaderValue::from_bytes(&kept.join(b"; ".as_slice())) {
        Ok(cookies) if !cookies.is_empty() => headers.insert(COOKIE, cookies),
        Ok(_) | Err(_) => headers.remove(COOKIE),
    };
    Ok(())
}

fn is_credential(name: &HeaderName) -> bool {
    // Some servers take one for the other.
    let name = name.as_str().replace('_', "-");
    CREDENTIAL_ENDINGS.iter().any(|ending| name.ends_with(ending))
}

/// A placeholder alone, after a scheme, or as one half of Basic credentials. To contain one is not
/// enough: a server might read the rest.
fn holds_only(value: &[u8], is_ours: impl Fn(&[u8]) -> bool) -> bool {
    if let Some(pair) = basic_credentials(value).filter(|_| !is_ours(value)) {
        // Forges take a token in either half.
        let is_harmless = |half: &[u8]| half.len() <= MAX_WORD_BYTES || is_ours(half);
        return split(&pair, b':').is_some_and(|(user, password)| {
            (is_ours(password) && is_harmless(user))
                || (is_ours(user) && FILLER_PASSWORDS.contains(&password))
        });
    }
    let is_scheme =
        |word: &[u8]| word.len() <= MAX_WORD_BYTES && word.iter().all(u8::is_ascii_alphabetic);
    value.is_empty()
        || is_ours(value)
        || split(value, b' ')
            .is_some_and(|(scheme, rest)| is_scheme(scheme) && is_ours(rest.trim_ascii()))
}

fn split(text: &[u8], at: u8) -> Option<(&[u8], &[u8])> {
    let mut halves = text.splitn(2, |&byte| byte == at);
    halves.next().zip(halves.next())
}

const CREDENTIAL_ENDINGS: [&str; 10] = [
    "authorization",
    "api-key",
    "apikey",
    "api-token",
    "auth-key",
    "auth-token",
    "access-token",
    "private-token",
    "job-token",
    "security-token",
];
/// What clients put after a token that stands in the user's place.
const FILLER_PASSWORDS: [&[u8]; 4] = [b"", b"x", b"X", b"x-oauth-basic"];
/// Enough for `x-access-token` and `oauth2accesstoken`, and shorter than a forge's tokens.
const MAX_WORD_BYTES: usize = 19;
