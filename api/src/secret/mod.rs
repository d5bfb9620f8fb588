//! Secrets: credentials that the gateway puts into a sandbox's requests, so that it never holds them.

mod host;
mod usage;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use hyper::header::HeaderName;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

pub use self::host::{InvalidSecretHost, SecretHost};
pub use self::usage::{AwsRole, SecretPlace, Usage};

/// A secret for one sandbox and one host. A `name` without a `host` takes the secrets of that name
/// in the daemon's config; with a `host`, give one of `value`, `file` and `command`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Secret {
    /// Its name in records, spelled like an environment variable.
    #[schema(example = "MODEL_KEY")]
    pub name: String,
    /// The only host that receives it. AWS keys may have a wildcard, such as `*.example.com`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>, example = "api.example.com")]
    pub host: Option<SecretHost>,
    /// The value itself. It is never shown or saved, so a restarted daemon needs it again. One that
    /// takes over is given it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>, write_only)]
    pub value: Option<Value>,
    /// The absolute path of a file that holds it, followed as it changes. Only root may name one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub file: Option<PathBuf>,
    /// A program that prints it, and the program's arguments. Only root may name one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command: Option<Vec<String>>,
    /// For how many seconds the command's output is good.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lifetime: Option<f64>,
    /// What the sandbox sends in its place. By default `outgate-NAME-placeholder`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub placeholder: Option<String>,
    /// Refuse requests to the host that carry some other credential. It is on unless this or the
    /// config turns it off, and always if the config says `true`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exclusive: Option<bool>,
    /// Have the gateway set this header on every HTTPS request to the host, whatever the sandbox sends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub header: Option<Header>,
    /// Where else the value goes: `query`, `query:NAME` or `path`. With `signature`, it is an AWS secret
    /// access key, which signs and is never sent.
    #[serde(default, rename = "in", skip_serializing_if = "Vec::is_empty")]
    #[schema(value_type = Vec<String>)]
    pub places: Vec<SecretPlace>,
    /// The only AWS services that requests to its host are signed for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub services: Vec<String>,
    /// The only AWS regions that they are signed for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub regions: Vec<String>,
    /// On a secret access key: also sign the calls that return real credentials.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub credential_calls: bool,
}

/// A header that carries a secret's value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = SecretHeader)]
#[serde(deny_unknown_fields)]
pub struct Header {
    /// Its name.
    #[schema(example = "Authorization")]
    pub name: String,
    /// A word that stands before the value, such as `Bearer`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scheme: Option<String>,
}

/// What the API shows of a sandbox's secret.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = SecretStatus)]
pub struct Status {
    /// Its name in records.
    pub name: String,
    /// The only host that receives it.
    #[schema(value_type = String)]
    pub host: SecretHost,
    /// What the sandbox sends in its place.
    pub placeholder: String,
    /// Requests to the host that carry some other credential are refused.
    pub exclusive: bool,
    /// Why it has no value now. Requests that need it are then refused.
    pub error: Option<String>,
    /// Why the policy denies its host, if it does. Only in the answer to a PUT of the sandbox.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host_denied: Option<String>,
}

/// What the worker is told of a sandbox's secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SecretConfig {
    /// Its name in records.
    pub name: Arc<str>,
    /// The only host that receives it.
    pub host: SecretHost,
    /// What the sandbox sends in its place.
    pub placeholder: Arc<str>,
    /// Requests to the host that carry some other credential are refused.
    pub exclusive: bool,
    /// Without one, requests that carry the placeholder are refused.
    pub value: Option<Value>,
    /// The value before, which may still be good, and so is still kept out of responses.
    pub retired: Option<Value>,
    /// The header that is set on every request.
    pub header: Option<Header>,
    /// How else it may be used.
    pub usage: Usage,
}

/// Text that fits in a header. It has no `Display`, and its `Debug` shows nothing.
#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
#[serde(transparent)]
pub struct Value(Arc<str>);

/// Why some bytes cannot be a [`Value`]. It never quotes them.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum InvalidValue {
    /// It would be found all over the responses.
    #[error("the value is empty, or shorter than {} bytes", Value::MIN_BYTES)]
    Short,
    /// No server takes such a header.
    #[error("the value is longer than {} bytes", Value::MAX_BYTES)]
    Long,
    /// It could end a header early.
    #[error("the value is not one line of text")]
    NotALine,
}

impl Secret {
    /// The placeholder of a secret that chooses none. The end keeps one from beginning another.
    pub fn usual_placeholder(name: &str) -> String {
        format!("outgate-{name}-placeholder")
    }

    /// The same, as long as `value` where it can be, so that it replaces any echo without padding.
    pub fn padded_placeholder(name: &str, value: &Value) -> String {
        format!("{:0<width$}", Self::usual_placeholder(name), width = value.expose().len())
    }

    /// Its options for URLs and signatures.
    pub fn usage(&self) -> Usage {
        let (places, services, regions) =
            (self.places.clone(), self.services.clone(), self.regions.clone());
        Usage { places, services, regions, credential_calls: self.credential_calls }
    }

    /// Whether `name` is spelled like an environment variable.
    pub fn is_name(name: &str) -> bool {
        name.len() <= MAX_NAME_BYTES
            && name.starts_with(|c: char| !c.is_ascii_digit())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    }
}

impl Header {
    /// Refuses one that would make a request mean something else than what was judged.
    pub fn check(&self) -> Result<HeaderName, String> {
        let name =
            HeaderName::try_from(&self.name).map_err(|_| "the header's name is not valid")?;
        // Some servers read `_` as `-`.
        let plain = name.as_str().replace('_', "-");
        if FIXED_HEADERS.contains(&&*plain) || METHOD_OVERRIDES.contains(&&*plain) {
            return Err(format!("the header {name} cannot be set"));
        }
        let is_word =
            |text: &str| text.len() <= 32 && text.chars().all(|c| c.is_ascii_alphanumeric());
        self.scheme
            .as_deref()
            .is_none_or(is_word)
            .then_some(name)
            .ok_or("`scheme` is not a word".into())
    }
}

impl SecretConfig {
    /// Whether its echoes are masked. A short value of an ordinary header, such as `X-Stage: test`, is
    /// no secret, and would be found all over the responses.
    pub fn is_masked(&self) -> bool {
        let is_short = |value: &Value| value.expose().len() < MIN_MASKED_BYTES;
        let is_ordinary = |header: &Header| header.check().is_ok_and(|name| !is_credential(&name));
        !(self.header.as_ref().is_some_and(is_ordinary)
            && self.value.as_ref().is_some_and(is_short))
    }
}

/// Whether a header of this name carries a credential.
pub fn is_credential(name: &HeaderName) -> bool {
    // Some servers read `_` in a header's name as `-`.
    let name = name.as_str().replace('_', "-");
    CREDENTIAL_ENDINGS.iter().any(|ending| name.ends_with(ending))
}

impl Value {
    /// Above any token, and at what servers take for all headers together.
    pub const MAX_BYTES: usize = 16 << 10;
    const MIN_BYTES: usize = 4;

    /// Drops white space at the ends, such as the newline of a file.
    pub fn new(bytes: &[u8]) -> Result<Self, InvalidValue> {
        let bytes = bytes.trim_ascii();
        match str::from_utf8(bytes) {
            _ if bytes.len() < Self::MIN_BYTES => Err(InvalidValue::Short),
            _ if bytes.len() > Self::MAX_BYTES => Err(InvalidValue::Long),
            Ok(text) if !text.contains(char::is_control) => Ok(Self(text.into())),
            Ok(_) | Err(_) => Err(InvalidValue::NotALine),
        }
    }

    /// The only way to the bytes.
    pub fn expose(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Value(..)")
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // serde's own complaint would quote a number.
        let text =
            String::deserialize(deserializer).map_err(|_| Error::custom("expected a string"))?;
        Self::new(text.as_bytes()).map_err(Error::custom)
    }
}

/// The headers by which a request takes another method. Rules read them.
pub const METHOD_OVERRIDES: [&str; 3] =
    ["x-http-method-override", "x-http-method", "x-method-override"];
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
/// Those that say where a request goes, where it ends, and how it or its response is read.
const FIXED_HEADERS: [&str; 14] = [
    "accept-encoding",
    "connection",
    "content-encoding",
    "content-length",
    "content-type",
    "expect",
    "host",
    "keep-alive",
    "proxy-connection",
    "sec-websocket-extensions",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];
const MIN_MASKED_BYTES: usize = 16;
const MAX_NAME_BYTES: usize = 128;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_one_line_and_is_never_quoted() {
        assert_eq!(Value::new(b" hunter2\r\n").unwrap().expose(), b"hunter2");
        assert_eq!(Value::new(b"hunter2\r\nHost: x"), Err(InvalidValue::NotALine));
        assert_eq!(Value::new(b"\n"), Err(InvalidValue::Short));
        assert_eq!(Value::new(&[b'x'; Value::MAX_BYTES + 1]), Err(InvalidValue::Long));

        let parse = serde_json::from_str::<Secret>;
        let shown = format!("{:?}", parse(r#"{"name": "K", "value": "hunter2"}"#).unwrap());
        assert!(!shown.contains("hunter2"), "{shown}");
        let error = parse(r#"{"name": "K", "value": 7654321}"#).unwrap_err().to_string();
        assert!(!error.contains("7654321"), "{error}");
    }
}
