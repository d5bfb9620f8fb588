//! Where the policies that records name are kept.
//!
//! Each is one file, named by its hash, that holds the JSON of an [`outgate_policy::Policy`] with
//! its `version`. The folder lies inside the journal's, so the same people can read both.

/// The archive's name in the journal's folder.
pub const FOLDER: &str = "policies";

/// The name of the file for a `sha256:…`, if that is what `hash` is.
pub fn file_name(hash: &str) -> Option<String> {
    hash.strip_prefix("sha256:").filter(|it| is_digest(it)).map(|it| format!("{it}.policy"))
}

/// The inverse of [`file_name`].
pub fn hash_in(file_name: &str) -> Option<String> {
    file_name.strip_suffix(".policy").filter(|it| is_digest(it)).map(|it| format!("sha256:{it}"))
}

fn is_digest(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
