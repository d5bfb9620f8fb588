//! The token: the header that carries it, and keeping it out of what we print.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ureq::http::header::AUTHORIZATION;
use ureq::http::{HeaderName, HeaderValue};

use super::Error;
use super::address::SinkKind;

#[derive(Default)]
pub(super) struct Credential {
    pub(super) header: Option<(HeaderName, HeaderValue)>,
    /// Each form in which a receiver might repeat the token, longest first.
    secrets: Vec<String>,
}

impl Credential {
    /// Reads `TOKEN`, `USER:PASSWORD` (for Elasticsearch) or a whole header, `Name: value`.
    pub(super) fn parse(file: &[u8], kind: SinkKind) -> Result<Self, Error> {
        let text = outgate_common::text::decode(file);
        let text = text.trim();
        if text.contains(char::REPLACEMENT_CHARACTER) {
            return Err(Error::Token("is not UTF-8"));
        }
        if text.is_empty() {
            return Err(Error::Token("is empty"));
        }
        let (name, value, secret) = match (text.split_once(": "), text.split_once(':'), kind) {
            (Some((name, value)), ..) => {
                let name = name.parse().map_err(|_| Error::Token("has a malformed header name"))?;
                (name, value.to_owned(), value)
            }
            (_, Some((_, password)), SinkKind::Elastic) => {
                (AUTHORIZATION, format!("Basic {}", STANDARD.encode(text)), password)
            }
            (.., SinkKind::Elastic) => (AUTHORIZATION, format!("ApiKey {text}"), text),
            (.., SinkKind::Splunk) => (AUTHORIZATION, format!("Splunk {text}"), text),
            _ => (AUTHORIZATION, format!("Bearer {text}"), text),
        };
        let header = HeaderValue::from_str(&value).ok();
        let Some(mut header) = header.filter(|_| !text.contains(char::is_control)) else {
            return Err(Error::Token("must hold one line, without control characters"));
        };
        header.set_sensitive(true);

        let last_word = value.rsplit(' ').next().unwrap_or_default();
        let mut secrets: Vec<_> = [secret, last_word].into_iter().flat_map(spellings).collect();
        secrets.retain(|secret| !secret.is_empty());
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        Ok(Self { header: Some((name, header)), secrets })
    }

    /// A receiver's words, fit for a terminal or a log: short, printable, and without the token.
    pub(super) fn quote(&self, words: &str) -> String {
        // Hiding comes first: a cut or an escape could leave a part of the token unrecognised.
        let hide = |words: String, secret: &String| words.replace(secret, "[token]");
        let words = self.secrets.iter().fold(words.trim().to_owned(), hide);
        let mut quoted = String::new();
        for character in words.chars() {
            match character {
                _ if quoted.len() >= QUOTE_LENGTH => return quoted + "...",
                ' '..='~' => quoted.push(character),
                _ => quoted.extend(character.escape_default()),
            }
        }
        quoted
    }
}

/// As it is, inside a JSON string (where some escape `/`), and inside a URL.
fn spellings(secret: &str) -> [String; 4] {
    let json = secret.replace('\\', r"\\").replace('"', "\\\"");
    let url = form_urlencoded::byte_serialize(secret.as_bytes()).collect();
    [secret.to_owned(), json.replace('/', r"\/"), json, url]
}

/// Enough for a mapping error to name its field, and too little for a page of HTML.
const QUOTE_LENGTH: usize = 300;
