//! Signatures as the Standard Webhooks specification has them: HMAC-SHA256 over `ID.TIMESTAMP.BODY`.

use std::io;
use std::path::Path;

use axum::http::HeaderMap;
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use jiff::Timestamp;
use ring::hmac;

use super::files;

/// The secrets of the file, of which there are several while one replaces another.
pub(super) struct Keys(Vec<hmac::Key>);

/// Why a message is not believed.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum Unverified {
    #[error("the header {0} is missing")]
    Missing(&'static str),
    #[error("the signature is not right")]
    Wrong,
    #[error("{TIMESTAMP} is not within {TOLERANCE_SECONDS} seconds of this machine's clock")]
    Stale,
}

impl Keys {
    /// It is read for each message, so that a new secret needs no reload.
    pub(super) fn read(path: &Path) -> io::Result<Self> {
        files::read(path, Self::parse)
    }

    /// The headers that sign `body` with every key.
    pub(super) fn sign(
        &self,
        id: &str,
        now: Timestamp,
        body: &[u8],
    ) -> [(&'static str, String); 3] {
        let timestamp = now.as_second().to_string();
        let content = content(id, &timestamp, body);
        let signature = |key| format!("v1,{}", STANDARD.encode(hmac::sign(key, &content)));
        let signatures = Vec::from_iter(self.0.iter().map(signature)).join(" ");
        [(ID, id.into()), (TIMESTAMP, timestamp), (SIGNATURE, signatures)]
    }

    /// Passes a body that any of the keys signed, lately.
    pub(super) fn verify(
        &self,
        headers: &HeaderMap,
        now: Timestamp,
        body: &[u8],
    ) -> Result<(), Unverified> {
        let header = |name| {
            headers.get(name).and_then(|value| value.to_str().ok()).ok_or(Unverified::Missing(name))
        };
        let (id, timestamp, signatures) = (header(ID)?, header(TIMESTAMP)?, header(SIGNATURE)?);
        let content = content(id, timestamp, body);
        let tags =
            signatures.split(' ').filter_map(|it| STANDARD.decode(it.strip_prefix("v1,")?).ok());
        let is_ours =
            |tag: Vec<u8>| self.0.iter().any(|key| hmac::verify(key, &content, &tag).is_ok());
        // With a dot in the id, the three parts could be divided otherwise than they were signed,
        // and a sandbox's text in a message of ours could pass for a body.
        if id.contains('.') || !tags.take(MAX_KEYS).any(is_ours) {
            return Err(Unverified::Wrong);
        }
        let skew = timestamp.parse().map(|signed: i64| signed.abs_diff(now.as_second()));
        skew.is_ok_and(|skew| skew <= TOLERANCE_SECONDS).then_some(()).ok_or(Unverified::Stale)
    }

    fn parse(file: &[u8]) -> Result<Self, String> {
        let text = outgate_common::text::decode(file);
        let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
        let keys = lines.map(key).collect::<Result<Vec<_>, _>>()?;
        match keys.len() {
            0 => Err(format!("it is empty; {ADVICE}")),
            1..=MAX_KEYS => Ok(Self(keys)),
            _ => Err(format!("it has more than {MAX_KEYS} secrets")),
        }
    }
}

/// Whether a message claims to be signed.
pub(super) fn is_signed(headers: &HeaderMap) -> bool {
    headers.contains_key(SIGNATURE)
}

/// `whsec_` and base64, or else the key's own text.
fn key(line: &str) -> Result<hmac::Key, String> {
    let bytes = match line.strip_prefix("whsec_") {
        Some(encoded) => (STANDARD_NO_PAD.decode(encoded.trim_end_matches('=')))
            .map_err(|_| "what follows `whsec_` is not base64")?,
        None if line.contains(char::REPLACEMENT_CHARACTER) => {
            return Err(format!("it is not text; {ADVICE}"));
        }
        None => line.into(),
    };
    if bytes.len() < MIN_KEY_BYTES {
        return Err(format!("a secret needs at least {MIN_KEY_BYTES} bytes; {ADVICE}"));
    }
    Ok(hmac::Key::new(hmac::HMAC_SHA256, &bytes))
}

fn content(id: &str, timestamp: &str, body: &[u8]) -> Vec<u8> {
    [id.as_bytes(), b".", timestamp.as_bytes(), b".", body].concat()
}

const ID: &str = "webhook-id";
const TIMESTAMP: &str = "webhook-timestamp";
const SIGNATURE: &str = "webhook-signature";
const ADVICE: &str = "make one with: echo whsec_$(openssl rand -base64 32)";
/// As the specification asks.
const MIN_KEY_BYTES: usize = 24;
/// In the file, and among a message's signatures. A rotation needs two.
const MAX_KEYS: usize = 8;
/// As the specification's own libraries have it.
const TOLERANCE_SECONDS: u64 = 300;

#[cfg(test)]
mod tests {
    use super::*;

    const SECRET: &str = "whsec_AAECAwQFBgcICQoLDA0ODxAREhMUFRYX";

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn headers(pairs: [(&'static str, String); 3]) -> HeaderMap {
        pairs.into_iter().map(|(name, it)| (name.parse().unwrap(), it.parse().unwrap())).collect()
    }

    #[test]
    fn a_file_signs_alike_however_it_was_saved() {
        let utf16 =
            format!("\u{feff}{SECRET}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for file in [SECRET.into(), format!("\u{feff} {SECRET}\r\n\r\n").into_bytes(), utf16] {
            let [.., (_, signature)] = Keys::parse(&file).unwrap().sign("msg_1", at(1000), b"{}");
            // From Python's `hmac`.
            assert_eq!(signature, "v1,UFDWdmdJzeun+28kswWaVLszA2dsCFUaRjdy+IrpE5g=");
        }
    }

    #[test]
    fn only_a_recent_signature_by_one_of_the_keys_passes() {
        let other = "another secret, long enough";
        let [one, both, stranger] = [SECRET, &format!("{other}\n{SECRET}"), other]
            .map(|file| Keys::parse(file.as_bytes()).unwrap());
        let signed = headers(one.sign("msg_1", at(1000), b"{}"));
        assert_eq!([700, 1300].map(|now| both.verify(&signed, at(now), b"{}")), [Ok(()), Ok(())]);
        assert_eq!(one.verify(&headers(both.sign("a", at(9), b"")), at(9), b""), Ok(()));
        for now in [699, 1301] {
            assert_eq!(one.verify(&signed, at(now), b"{}"), Err(Unverified::Stale));
        }
        assert_eq!(one.verify(&signed, at(1000), b"{ }"), Err(Unverified::Wrong));
        assert_eq!(stranger.verify(&signed, at(1000), b"{}"), Err(Unverified::Wrong));
        assert_eq!(one.verify(&HeaderMap::new(), at(1000), b"{}"), Err(Unverified::Missing(ID)));
    }

    #[test]
    fn a_signature_does_not_cover_the_end_of_its_body_alone() {
        let keys = Keys::parse(SECRET.as_bytes()).unwrap();
        let [_, timestamp, signature] = keys.sign("msg_1", at(1000), b"start.1000.end");
        let shifted = headers([(ID, "msg_1.1000.start".into()), timestamp, signature]);
        assert_eq!(keys.verify(&shifted, at(1000), b"end"), Err(Unverified::Wrong));
    }
}
