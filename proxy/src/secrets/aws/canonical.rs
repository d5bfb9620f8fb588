//! The arithmetic of AWS Signature Version 4.

use hyper::header::HOST;
use hyper::http::request::Parts;
use outgate_policy::normal_path;
use percent_encoding::{AsciiSet, percent_decode, percent_encode};
use ring::hmac;
use sha2::{Digest, Sha256};

use crate::message::target;
use crate::secrets::url::UNRESERVED;

/// The fields of an `Authorization` header.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Authorization {
    pub(super) key_id: String,
    /// `DATE/REGION/SERVICE/aws4_request`.
    scope: String,
    /// In lower case, and in the order in which they were signed.
    pub(super) signed_headers: Vec<String>,
    pub(super) signature: String,
}

/// How a client has written the request's target before signing it. Services and clients differ, so the
/// new signature is made in whichever way the old one was.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Style {
    path: PathStyle,
    sorts_query: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum PathStyle {
    /// As S3's clients do.
    AsSent,
    /// As the clients of all other services do.
    EncodedTwice,
    /// Decoded, and encoded as S3 does.
    EncodedOnce,
}

impl Authorization {
    pub(super) fn parse(header: &str) -> Option<Self> {
        let fields = Vec::from_iter(header.strip_prefix(ALGORITHM)?.split(',').map(str::trim));
        let field = |name| fields.iter().find_map(|field| field.strip_prefix(name));
        let credential = field("Credential=").filter(|it| it.len() <= MAX_CREDENTIAL_BYTES)?;
        let (key_id, scope) = credential.split_once('/')?;
        let signed_headers = Vec::from_iter(field("SignedHeaders=")?.split(';').map(str::to_owned));
        let is_code =
            |text: &str| text.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_.".contains(&it));
        let is_whole = fields.len() == 3
            && matches!(Vec::from_iter(scope.split('/'))[..], [_, _, _, "aws4_request"])
            && scope.split('/').all(is_code)
            // A name that is repeated would multiply the work, and so would one in several cases.
            && !signed_headers.iter().any(|it| it.contains(char::is_uppercase))
            && signed_headers.is_sorted_by(|a, b| a < b);
        let (key_id, scope, signature) = (key_id.into(), scope.into(), field("Signature=")?.into());
        is_whole.then_some(Self { key_id, scope, signed_headers, signature })
    }

    pub(super) fn covers(&self, header: &str) -> bool {
        self.signed_headers.iter().any(|name| name == header)
    }

    pub(super) fn region(&self) -> &str {
        self.scope.split('/').nth(1).unwrap_or_default()
    }

    pub(super) fn service(&self) -> &str {
        self.scope.split('/').nth(2).unwrap_or_default()
    }

    /// What is signed for this request, whose time is `date` and whose body has the hash `payload`.
    pub(super) fn string_to_sign(
        &self,
        head: &Parts,
        style: Style,
        date: &str,
        payload: &str,
    ) -> String {
        let mut request = Sha256::new();
        let mut line = |bytes: &[u8]| {
            request.update(bytes);
            request.update("\n");
        };
        line(head.method.as_str().as_bytes());
        line(&style.path(&target::unescape(head.uri.path().as_bytes())));
        line(&style.query(&target::unescape(head.uri.query().unwrap_or_default().as_bytes())));
        for name in &self.signed_headers {
            line(&[name.as_bytes(), b":", &header_value(head, name)].concat());
        }
        line(b"");
        line(self.signed_headers.join(";").as_bytes());
        let digest = hex::encode(request.chain_update(payload).finalize());
        format!("{ALGORITHM}\n{date}\n{}\n{digest}", self.scope)
    }

    /// The key that signs for its scope.
    pub(super) fn signing_key(&self, secret: &[u8]) -> hmac::Key {
        let key = |bytes: &[u8]| hmac::Key::new(hmac::HMAC_SHA256, bytes);
        let derive = |earlier, part: &str| key(hmac::sign(&earlier, part.as_bytes()).as_ref());
        self.scope.split('/').fold(key(&[b"AWS4", secret].concat()), derive)
    }

    pub(super) fn header(&self) -> String {
        let Self { key_id, scope, signature, .. } = self;
        let names = self.signed_headers.join(";");
        format!(
            "{ALGORITHM} Credential={key_id}/{scope}, SignedHeaders={names}, Signature={signature}"
        )
    }
}

pub(super) fn sign(key: &hmac::Key, text: &str) -> String {
    hex::encode(hmac::sign(key, text.as_bytes()))
}

impl Style {
    /// The usual ones first.
    pub(super) fn all() -> impl Iterator<Item = Self> {
        let paths = [PathStyle::AsSent, PathStyle::EncodedTwice, PathStyle::EncodedOnce];
        [true, false]
            .into_iter()
            .flat_map(move |sorts_query| paths.map(|path| Self { path, sorts_query }))
    }

    fn path(self, sent: &[u8]) -> Vec<u8> {
        let encode = |bytes: &[u8]| percent_encode(bytes, IN_PATH).to_string().into_bytes();
        match self.path {
            PathStyle::AsSent => sent.to_vec(),
            // Escaping the escapes first leaves only slashes and dots to be resolved.
            PathStyle::EncodedTwice => normal_path(&encode(sent)).into(),
            PathStyle::EncodedOnce => encode(&Vec::from_iter(percent_decode(sent))),
        }
    }

    fn query(self, sent: &[u8]) -> Vec<u8> {
        if !self.sorts_query {
            return sent.to_vec();
        }
        let encode = |text: &[u8]| {
            let spaced = text.iter().map(|&byte| if byte == b'+' { b' ' } else { byte });
            let decoded = Vec::from_iter(percent_decode(&Vec::from_iter(spaced)));
            percent_encode(&decoded, UNRESERVED).to_string()
        };
        let pair = |text: &[u8]| {
            let mut halves = text.splitn(2, |&byte| byte == b'=').map(encode);
            (halves.next().unwrap_or_default(), halves.next().unwrap_or_default())
        };
        let mut pairs =
            Vec::from_iter(sent.split(|&byte| byte == b'&').filter(|it| !it.is_empty()).map(pair));
        pairs.sort_unstable();
        Vec::from_iter(pairs.iter().map(|(name, value)| format!("{name}={value}"))).join("&").into()
    }
}

/// The values of a header between commas, each with its runs of spaces as one.
fn header_value(head: &Parts, name: &str) -> Vec<u8> {
    let name = if name == ":authority" { HOST.as_str() } else { name };
    // HTTP/2 has the host in its target.
    if let Some(authority) =
        head.uri.authority().filter(|_| name == HOST && !head.headers.contains_key(HOST))
    {
        return authority.as_str().into();
    }
    let tidy = |value: &[u8]| {
        Vec::from_iter(value.split(u8::is_ascii_whitespace).filter(|it| !it.is_empty())).join(&b' ')
    };
    Vec::from_iter(head.headers.get_all(name).iter().map(|it| tidy(it.as_bytes()))).join(&b',')
}

pub(super) const ALGORITHM: &str = "AWS4-HMAC-SHA256";
const IN_PATH: &AsciiSet = &UNRESERVED.remove(b'/');
/// An id, which may be a placeholder with a long name, and a scope.
const MAX_CREDENTIAL_BYTES: usize = 512;
