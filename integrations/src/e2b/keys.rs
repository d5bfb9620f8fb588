//! The key file: one key on each line, and then optionally its name.

use anyhow::{bail, ensure};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// A key, without its text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Key {
    /// What its sandboxes and snapshots belong to. See [`owner_of`].
    pub(super) owner: String,
    /// For the records.
    pub(super) name: String,
}

/// Half of a SHA-256. Comparing these tells a caller nothing about any key.
pub(super) fn owner_of(key: &[u8]) -> String {
    hex::encode(&Sha256::digest(key)[..16])
}

/// No error quotes the file.
pub(super) fn parse(text: &str) -> anyhow::Result<Vec<Key>> {
    let mut keys: Vec<Key> = Vec::new();
    for (line, number) in text.lines().zip(1..) {
        let mut words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
        let Some(key) = words.next() else { continue };
        let (owner, name) = (owner_of(key.as_bytes()), Vec::from_iter(words).join(" "));
        if name.split(' ').any(|word| word.starts_with("e2b_") && word.len() >= MIN_KEY_CHARS) {
            bail!(
                "line {number} has a key where a name should be; write one key, and then its name"
            );
        }
        ensure!(
            key.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c)),
            "the key on line {number} has more than letters, digits, `_`, `-` and `.`"
        );
        ensure!(
            key.len() >= MIN_KEY_CHARS,
            "the key on line {number} is shorter than {MIN_KEY_CHARS} characters"
        );
        ensure!(
            name.len() <= MAX_NAME_BYTES,
            "the name on line {number} is longer than {MAX_NAME_BYTES} bytes"
        );
        ensure!(keys.iter().all(|it| it.owner != owner), "the key on line {number} is there twice");
        let name = if name.is_empty() { format!("key-{}", &owner[..8]) } else { name };
        keys.push(Key { owner, name });
    }
    Ok(keys)
}

const MIN_KEY_CHARS: usize = 16;
const MAX_NAME_BYTES: usize = 128;

#[cfg(test)]
mod tests {
    use outgate_common::text::decode;

    use super::*;

    const A: &str = "e2b_00112233445566778899";
    const B: &str = "e2b_aabbccddeeffaabbccdd";

    #[test]
    fn a_file_as_people_save_it_has_the_same_keys() {
        let clean = parse(&format!("{A} data team\n{B}\n")).unwrap();
        assert_eq!(clean[0].name, "data team");
        assert_eq!(clean[1].name, format!("key-{}", &owner_of(B.as_bytes())[..8]));
        let untidy = format!("\u{feff}# keys\r\n\r\n  {A}\tdata\u{a0} team # until May\r\n{B}");
        let utf16 = Vec::from_iter(untidy.encode_utf16().flat_map(u16::to_le_bytes));
        for bytes in [untidy.as_bytes(), &utf16] {
            assert_eq!(parse(&decode(bytes)).unwrap(), clean);
        }
    }

    #[test]
    fn a_mistake_is_named_and_no_key_is_quoted() {
        for (text, complaint) in [
            (format!("data-team-of-finance {A}"), "line 1 has a key where a name should be"),
            (format!("{A}\n{A} again"), "line 2 is there twice"),
            (format!("E2B_API_KEY={A}"), "more than letters"),
            (format!("\"{A}\""), "more than letters"),
            ("e2b_1234".into(), "shorter than 16"),
        ] {
            let error = parse(&text).unwrap_err().to_string();
            assert!(error.contains(complaint) && !error.contains("e2b_"), "{error}");
        }
    }
}
