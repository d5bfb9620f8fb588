//! The named values of a query, a form or a JSON document, and which names stand for a credential.

use serde_json::{Deserializer, Value};

/// A name in lower case and without punctuation, and a value. A name may come more than once.
pub(super) type FormField = (String, String);

/// What a field holds, to judge by its name.
pub(super) enum FieldKind {
    Credential,
    NoCredential,
    /// The name may mean either, like `license_key` and `sort_key`, or `mfa_code` and `zip_code`.
    Either,
}

pub(super) fn holds(name: &str) -> FieldKind {
    let ends_in = |endings: &[&str]| endings.iter().any(|ending| name.ends_with(ending));
    if HARMLESS_WORDS.iter().any(|word| name.contains(word)) {
        FieldKind::NoCredential
    } else if ends_in(&CREDENTIAL_ENDINGS) || AMBIGUOUS_ENDINGS.contains(&name) {
        FieldKind::Credential
    } else if ends_in(&AMBIGUOUS_ENDINGS) {
        FieldKind::Either
    } else {
        FieldKind::NoCredential
    }
}

pub(super) fn of_form(text: &[u8]) -> Vec<FormField> {
    // Some servers still separate fields with a semicolon.
    let pairs = text.split(|&byte| byte == b';').flat_map(form_urlencoded::parse);
    pairs.map(|(name, value)| (plain(&name), value.into_owned())).collect()
}

/// Returns the fields in every reading of a body, or `None` if it is neither JSON nor a form.
pub(super) fn of_body(content_type: &str, body: &[u8]) -> Option<Vec<FormField>> {
    let may_be_form = ["", "application/x-www-form-urlencoded"].contains(&content_type);
    match of_json(body) {
        Some(fields) if may_be_form && body.contains(&b'&') => {
            Some([fields, of_form(body)].concat())
        }
        Some(fields) => Some(fields),
        None if body.is_empty() => Some(Vec::new()),
        None if !may_be_form || body.trim_ascii().starts_with(b"{") => None,
        None => str::from_utf8(body).ok().map(|_| of_form(body)),
    }
}

/// Returns each string and number with the latest key. A parsed document would hide repeated keys.
fn of_json(mut text: &[u8]) -> Option<Vec<FormField>> {
    serde_json::from_slice::<Value>(text).ok()?;
    let (mut fields, mut key) = (Vec::new(), String::new());
    while let Some(start) = text.iter().position(|&byte| byte == b'"' || byte.is_ascii_digit()) {
        let mut values = Deserializer::from_slice(text.get(start..)?).into_iter();
        let value = values.next()?.ok()?;
        text = text.get(start + values.byte_offset()..)?;
        match value {
            Value::String(name) if text.trim_ascii_start().starts_with(b":") => key = plain(&name),
            Value::String(value) => fields.push((key.clone(), value)),
            number => fields.push((key.clone(), number.to_string())),
        }
    }
    Some(fields)
}

/// Keeps a name's letters and digits. A long name keeps only its end, which is what is judged.
pub(super) fn plain(name: &str) -> String {
    // That is the name of the CSRF token in Laravel and Symfony.
    let name = if name == "_token" || name.ends_with("[_token]") { "csrf" } else { name };
    let letters = name.bytes().rev().filter(u8::is_ascii_alphanumeric).take(MAX_NAME_BYTES);
    let letters: Vec<_> = letters.collect();
    letters.into_iter().rev().map(|byte| char::from(byte.to_ascii_lowercase())).collect()
}

/// In a login form or a token request, a field whose name has such an ending holds a credential.
#[rustfmt::skip]
const CREDENTIAL_ENDINGS: [&str; 26] = [
    "token", "password", "passwd", "passphrase", "pwd", "secret", "secretid", "assertion",
    "credential", "credentials", "jwt", "otp", "ticket", "auth", "authorization", "signature",
    "samlresponse", "apikey", "accesskey", "secretkey", "privatekey", "authkey", "authcode",
    "authorizationcode", "devicecode", "passcode",
];
/// Each of these names a credential when it is the whole name.
const AMBIGUOUS_ENDINGS: [&str; 3] = ["key", "code", "pass"];
/// These occur in the names of tokens that guard a form or select a page.
const HARMLESS_WORDS: [&str; 6] =
    ["csrf", "xsrf", "authenticity", "requestverification", "page", "continuation"];
/// Names are bounded, because a key is copied for each item of its array.
const MAX_NAME_BYTES: usize = 48;
