//! The policy files from which browsers take further authorities. They read no system bundle.

use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustls::pki_types::CertificateDer;
use serde_json::{Value, json};

use super::{Files, pem, read_text};
use crate::tree::Tree;

/// The files that have every browser trust `ca`, beside what the policies in `root` say.
pub(super) fn policies(root: &Tree, ca: &[CertificateDer<'_>], is_host: bool) -> Files {
    // The host's `/etc` is not the sandbox's, and its policies may hold enrolment tokens.
    let read = |path: &Path| {
        let text = read_text(root, path).filter(|_| !(is_host && path.starts_with("/etc")))?;
        serde_json::from_str::<Value>(&text).ok()
    };

    let mut files = Files::new();
    for folder in CHROMIUM_FOLDERS.map(Path::new) {
        // Of the files that set a policy, the last by name wins.
        let mut own = root.list(folder).into_iter().rev().filter_map(|path| read(&path));
        let own = own.find_map(|it| it["CACertificates"].as_array().cloned());
        let ours = ca.iter().map(|der| STANDARD.encode(der).into());
        let all: Vec<Value> = own.into_iter().flatten().chain(ours).collect();
        let policy = json!({ "CACertificates": all });
        files.push((folder.join("zz-outgate.json"), policy.to_string().into()));
    }

    // Firefox reads only the first of its files, and one certificate from each path in it.
    let own = FIREFOX_FILES.iter().find_map(|path| read(path.as_ref()));
    let mut policies = own.and_then(|it| it["policies"].as_object().cloned()).unwrap_or_default();
    let own = policies.get("Certificates").and_then(Value::as_object);
    let mut certificates = own.cloned().unwrap_or_default();
    let own = certificates.get("Install").and_then(Value::as_array);
    let mut install = own.cloned().unwrap_or_default();
    for (index, der) in ca.chunks(1).enumerate() {
        let path = format!("/etc/firefox/policies/outgate-{index}.pem");
        install.push(path.as_str().into());
        files.push((path.into(), pem(der)));
    }
    certificates.insert("Install".into(), install.into());
    policies.insert("Certificates".into(), certificates.into());
    files.push((FIREFOX_FILES[0].into(), json!({ "policies": policies }).to_string().into()));
    files
}

/// Of Chromium, Chrome, Chrome for Testing (which Playwright and Puppeteer fetch) and Edge.
const CHROMIUM_FOLDERS: [&str; 4] = [
    "/etc/chromium/policies/managed",
    "/etc/opt/chrome/policies/managed",
    "/etc/opt/chrome_for_testing/policies/managed",
    "/etc/opt/edge/policies/managed",
];
const FIREFOX_FILES: [&str; 4] = [
    "/etc/firefox/policies/policies.json",
    "/usr/lib/firefox-esr/distribution/policies.json",
    "/usr/lib/firefox/distribution/policies.json",
    "/usr/lib64/firefox/distribution/policies.json",
];
