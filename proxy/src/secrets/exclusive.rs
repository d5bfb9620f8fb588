//! Keeps a stranger's credentials from a host, so that nothing is uploaded to a stranger's account.

use hyper::header::{AUTHORIZATION, COOKIE, HeaderMap, HeaderName, HeaderValue};
use hyper::{Method, Request};
use outgate_api::secret::is_credential;

use super::coding::content_type;
use super::fill::basic_credentials;
use super::issued::{OwnCredentials, TokenKind};
use super::url;

/// Whose credentials a request holds. If it has several, the latest variant here counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Owner {
    Nobody,
    Sandbox,
    Stranger,
}

/// `is_signed` says that the `Authorization` header has a placeholder's signature.
pub(super) fn owner<B>(
    credentials: &OwnCredentials,
    request: &Request<B>,
    is_signed: bool,
) -> Owner {
    if url::has_foreign_credential(credentials, request.uri()) {
        return Owner::Stranger;
    }
    // In a token request the user is an OAuth client's id, which may be long and is no credential.
    let is_token_request = request.method() == Method::POST
        && request.uri().path().ends_with("/token")
        && content_type(request.headers()) == "application/x-www-form-urlencoded";
    let owner = |(name, value): (&HeaderName, &HeaderValue)| match value.as_bytes() {
        _ if !is_credential(name) || value.is_empty() => Owner::Nobody,
        _ if is_signed && name == AUTHORIZATION => Owner::Sandbox,
        value
            if is_own(value, credentials) || is_own_basic(value, credentials, is_token_request) =>
        {
            Owner::Sandbox
        }
        _ => Owner::Stranger,
    };
    request.headers().iter().map(owner).max().unwrap_or(Owner::Nobody)
}

/// Returns the sandbox's own cookies, or `None` if the request has no others.
pub(super) fn own_cookies(credentials: &OwnCredentials, headers: &HeaderMap) -> Option<Vec<u8>> {
    let (own, others): (Vec<_>, Vec<_>) = cookies(headers).partition(|cookie| {
        is_of_cdn(cookie)
            || credentials.knows(TokenKind::Cookie, cookie)
            || split(cookie, b'=')
                .is_some_and(|(name, value)| is_word(name) && credentials.has(value))
    });
    (!others.is_empty()).then(|| own.join(b"; ".as_slice()))
}

/// Returns each cookie as `name=value`.
pub(super) fn cookies(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let cookies = headers.get_all(COOKIE).iter().flat_map(|it| it.as_bytes().split(|&b| b == b';'));
    cookies.map(<[u8]>::trim_ascii).filter(|cookie| !cookie.is_empty())
}

pub(super) fn split(text: &[u8], at: u8) -> Option<(&[u8], &[u8])> {
    let mut halves = text.splitn(2, |&byte| byte == at);
    halves.next().zip(halves.next())
}

/// Whether `value` is the sandbox's credential: alone, after a scheme, or in `Token token="…"`. It
/// is not enough to contain the credential, since a server might read the rest.
fn is_own(value: &[u8], credentials: &OwnCredentials) -> bool {
    fn after_word(text: &[u8], separator: u8) -> Option<&[u8]> {
        let (word, rest) = split(text, separator)?;
        (word.len() <= MAX_WORD_BYTES && is_word(word)).then_some(rest.trim_ascii())
    }
    let bare = after_word(value, b' ').unwrap_or(value);
    let parameter = after_word(bare, b'=');
    let unquoted = parameter.and_then(|it| it.strip_prefix(b"\"")?.strip_suffix(b"\""));
    [Some(value), Some(bare), parameter, unquoted]
        .into_iter()
        .flatten()
        .any(|text| credentials.has(text))
}

/// Forges take a token as the user or as the password, so the other half must not be a token.
fn is_own_basic(value: &[u8], credentials: &OwnCredentials, takes_any_user: bool) -> bool {
    let is_user = |user: &[u8]| {
        takes_any_user
            || user.len() <= MAX_WORD_BYTES
            || user.iter().any(|byte| ACCOUNT_MARKS.contains(byte))
            || user.split(|&byte| byte == b'-').map(<[u8]>::len).eq(UUID_GROUPS)
            || credentials.has(user)
    };
    let pair = basic_credentials(value).unwrap_or_default();
    split(&pair, b':').is_some_and(|(user, password)| {
        (credentials.has(password) && is_user(user))
            || (credentials.has(user) && FILLER_PASSWORDS.contains(&password))
    })
}

/// Whether a CDN set the cookie. It must not hide another cookie behind a space or a comma.
fn is_of_cdn(cookie: &[u8]) -> bool {
    CDN_COOKIES.iter().any(|start| cookie.starts_with(start.as_bytes()))
        && cookie.iter().all(|&byte| byte.is_ascii_graphic() && byte != b',')
}

fn is_word(text: &[u8]) -> bool {
    text.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(byte))
}

/// The cookies of CDNs and load balancers begin so. They name no account, and scripts set some.
const CDN_COOKIES: [&str; 13] = [
    "__cf",
    "_cfuvid=",
    "cf_clearance=",
    "AWSALB",
    "AWSELB",
    "aws-waf-token=",
    "ak_bmsc=",
    "_abck=",
    "incap_ses_",
    "visid_incap_",
    "ARRAffinity",
    "GCLB=",
    "BIGipServer",
];
/// Clients send one of these as the password when the token is in the user's place.
const FILLER_PASSWORDS: [&[u8]; 4] = [b"", b"x", b"X", b"x-oauth-basic"];
/// This is enough for `x-access-token` and `oauth2accesstoken`, and shorter than a forge's tokens.
const MAX_WORD_BYTES: usize = 19;
/// Mail addresses and the robot accounts of registries have one of these, and forges' tokens none.
const ACCOUNT_MARKS: &[u8] = b"@$+";
/// Service accounts are often named by a UUID.
const UUID_GROUPS: [usize; 5] = [8, 4, 4, 4, 12];
