//! How a secret may be used beyond a request's headers: in its URL, or to sign it.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{SecretConfig, Value};

/// The options of a secret that the worker applies to each request.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    /// Where else its value goes.
    pub places: Vec<SecretPlace>,
    /// The only AWS services that requests are signed for, unless it is empty.
    pub services: Vec<String>,
    /// The same for regions.
    pub regions: Vec<String>,
    /// A call that returns real credentials is signed too.
    pub credential_calls: bool,
}

/// One value of a secret's `in`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum SecretPlace {
    /// `query`, or `query:NAME` for that parameter alone.
    Query(Option<String>),
    /// `path`.
    Path,
    /// `signature`: it is an AWS secret access key, whatever its name.
    Signature,
}

/// A secret's part in AWS credentials.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AwsRole {
    /// The access key id.
    KeyId,
    /// The secret access key. It signs, and is never sent.
    Key,
    /// The session token.
    Token,
}

impl Usage {
    /// Refuses options that cannot work, or that contradict each other.
    pub fn check(&self) -> Result<(), &'static str> {
        let is_code = |text: &String| {
            let is_plain = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.');
            (1..=MAX_WORD_BYTES).contains(&text.len()) && text.bytes().all(is_plain)
        };
        if [self.places.len(), self.services.len(), self.regions.len()]
            .iter()
            .any(|&n| n > MAX_ITEMS)
        {
            Err("`in`, `services` or `regions` has more than 64 items")
        } else if !self.services.iter().chain(&self.regions).all(is_code) {
            Err("a service or a region is one code in lower case, such as s3 or eu-west-1")
        } else if (self.signs() || self.is_about_aws()) && self.is_in_url() {
            Err("a signing key is never sent, so it cannot be in a query or a path")
        } else {
            Ok(())
        }
    }

    /// Whether the value goes into a query or a path.
    pub fn is_in_url(&self) -> bool {
        self.places.iter().any(|place| *place != SecretPlace::Signature)
    }

    /// Whether it limits or widens what is signed.
    pub fn is_about_aws(&self) -> bool {
        !self.services.is_empty() || !self.regions.is_empty() || self.credential_calls
    }

    fn signs(&self) -> bool {
        self.places.contains(&SecretPlace::Signature)
    }
}

impl SecretConfig {
    /// Its part among `all` of its sandbox's secrets. Only what the operator has given decides that,
    /// or a sandbox could have the key sent in the place of its id.
    pub fn aws_role(&self, all: &[Self]) -> Option<AwsRole> {
        let name = self.name.to_ascii_uppercase();
        let has_id = || all.iter().any(|it| it.host == self.host && it.is_key_id());
        if self.usage.signs() || name.ends_with("SECRET_ACCESS_KEY") {
            Some(AwsRole::Key)
        } else if self.is_key_id() {
            Some(AwsRole::KeyId)
        } else if name.ends_with("SESSION_TOKEN") || name.ends_with("SECURITY_TOKEN") {
            Some(AwsRole::Token)
        } else if self.usage.is_about_aws() {
            Some(AwsRole::Key)
        } else if name.contains("TOKEN") || self.header.is_some() || self.usage.is_in_url() {
            None
        } else {
            has_id().then_some(AwsRole::Key)
        }
    }

    fn is_key_id(&self) -> bool {
        let is_from_aws = |value: &Value| {
            let id = value.expose();
            (id.starts_with(b"AKIA") || id.starts_with(b"ASIA"))
                && id.iter().all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit())
        };
        self.name.to_ascii_uppercase().ends_with("ACCESS_KEY_ID")
            || self.value.iter().chain(&self.retired).any(is_from_aws)
    }
}

impl FromStr for SecretPlace {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        match (text, text.strip_prefix("query:")) {
            ("query", _) => Ok(Self::Query(None)),
            ("path", _) => Ok(Self::Path),
            ("signature", _) => Ok(Self::Signature),
            (_, Some(name))
                if (1..=MAX_WORD_BYTES).contains(&name.len()) && name.chars().all(is_plain) =>
            {
                Ok(Self::Query(Some(name.into())))
            }
            _ => Err("`in` is query, query:NAME, path or signature"),
        }
    }
}

impl TryFrom<String> for SecretPlace {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<SecretPlace> for String {
    fn from(place: SecretPlace) -> Self {
        place.to_string()
    }
}

impl fmt::Display for SecretPlace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Query(None) => f.write_str("query"),
            Self::Query(Some(name)) => write!(f, "query:{name}"),
            Self::Path => f.write_str("path"),
            Self::Signature => f.write_str("signature"),
        }
    }
}

/// More than AWS has regions.
const MAX_ITEMS: usize = 64;
const MAX_WORD_BYTES: usize = 64;
