//! Making a sandbox trust the gateway's CA: the files to write, and the variables that name them.
//!
//! Most variables replace a client's roots, so the bundle has the root's own as well. The files are
//! laid over the root at each start, and no image or cached disk ever holds them.

mod keystore;

use std::collections::{BTreeMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::Spec;
use crate::root::Tree;

/// The files to write into the root, by path. There are none unless `spec` has a CA to trust.
pub(crate) fn files(spec: &Spec) -> io::Result<Vec<(&'static str, Vec<u8>)>> {
    let Some(ca) = &spec.trust else { return Ok(Vec::new()) };
    let host = Tree::look_at("/".as_ref())?;
    let own = spec.rootfs.as_deref().map(Tree::look_at).transpose()?;
    let root = own.as_ref().unwrap_or(&host);

    // A root with no bundle has clients with roots built in, which the variables would take away.
    let system = |root: &Tree| SYSTEM_BUNDLES.iter().find_map(|path| root.read(path));
    let system = system(root).or_else(|| system(&host));
    // An image may have named a company's CA in a variable that we are about to replace.
    let named = spec.image_env().iter().filter(|(name, _)| VARIABLES.iter().any(|it| name == it));
    let named = named.filter_map(|(_, path)| root.read(path.to_str()?));
    let all = certificates(system.into_iter().chain(named).chain([ca.clone()]));
    let bundle: Vec<u8> = all.iter().flat_map(|der| pem(der).into_bytes()).collect();
    let store = keystore::encode(&all);

    // For programs that are started with an empty environment, as by sudo.
    let present = |paths: &'static [&'static str]| {
        paths.iter().copied().filter(|path| root.read(path).is_some())
    };
    let bundles = present(&SYSTEM_BUNDLES[1..]).chain([SYSTEM_BUNDLES[0], BUNDLE]);
    let stores = present(SYSTEM_KEYSTORES).chain([KEYSTORE]);
    Ok(bundles
        .map(|path| (path, bundle.clone()))
        .chain(stores.map(|path| (path, store.clone())))
        .chain([(CA, ca.clone().into_bytes())])
        .collect())
}

/// Points every client at the [`files`]. Java's options are added to those that `env` has.
pub(crate) fn set_variables(env: &mut BTreeMap<OsString, OsString>) {
    env.extend(VARIABLES.map(|name| (name.into(), BUNDLE.into())));
    let java = env.entry("JAVA_TOOL_OPTIONS".into()).or_default();
    java.push(OsStr::new(if java.is_empty() { "" } else { " " }));
    java.push(format!("-Djavax.net.ssl.trustStore={KEYSTORE}"));
    java.push(format!(" -Djavax.net.ssl.trustStorePassword={}", keystore::PASSWORD));
}

/// The folders that must exist before [`files`] can be written, the outermost first.
pub(crate) fn folders<'a>(files: &[(&'a str, Vec<u8>)]) -> Vec<&'a str> {
    let above = files.iter().flat_map(|&(path, _)| Path::new(path).ancestors().skip(1));
    let mut folders: Vec<_> = above.filter_map(Path::to_str).filter(|it| *it != "/").collect();
    folders.sort_unstable();
    folders.dedup();
    folders
}

/// Each once. Whatever else is in the texts is left out: one bad entry can make a client drop all.
fn certificates(texts: impl Iterator<Item = String>) -> Vec<CertificateDer<'static>> {
    let (mut all, mut seen) = (Vec::new(), HashSet::new());
    for text in texts {
        let found =
            CertificateDer::pem_slice_iter(text.as_bytes()).take(MAX_CERTIFICATES).flatten();
        all.extend(found.filter(|der| seen.insert(der.to_vec())));
    }
    all
}

fn pem(der: &[u8]) -> String {
    let lines: String = der.chunks(48).map(|line| STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}

/// The gateway's certificates alone.
const CA: &str = "/etc/ssl/outgate/ca.pem";
const BUNDLE: &str = "/etc/ssl/outgate/bundle.pem";
const KEYSTORE: &str = "/etc/ssl/outgate/cacerts";

/// Where Debian, Fedora, Alpine, Arch and SUSE keep their roots.
const SYSTEM_BUNDLES: &[&str] = &[
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
    "/etc/ssl/ca-bundle.pem",
];
const SYSTEM_KEYSTORES: &[&str] =
    &["/etc/ssl/certs/java/cacerts", "/etc/pki/ca-trust/extracted/java/cacerts"];

/// Each takes the path of a PEM file.
const VARIABLES: [&str; 12] = [
    "AWS_CA_BUNDLE",
    "BUNDLE_SSL_CA_CERT",
    "CARGO_HTTP_CAINFO",
    "CONDA_SSL_VERIFY",
    "CURL_CA_BUNDLE",
    "DENO_CERT",
    "GIT_SSL_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
];
/// In one file. A system has about 150.
const MAX_CERTIFICATES: usize = 4096;

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn trusting(root: &Path) -> BTreeMap<&'static str, Vec<u8>> {
        let mut spec = Spec::new(["true"]);
        (spec.rootfs, spec.trust) = (Some(root.into()), Some(pem(b"gateway")));
        files(&spec).unwrap().into_iter().collect()
    }

    #[test]
    fn a_roots_own_bundle_is_extended_wherever_it_lies() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("etc/ssl")).unwrap();
        let own = format!("# A comment\n{0}{0}", pem(b"own"));
        fs::write(root.path().join("etc/ssl/cert.pem"), own).unwrap();
        let files = trusting(root.path());
        for path in ["/etc/ssl/cert.pem", SYSTEM_BUNDLES[0], BUNDLE] {
            assert_eq!(files[path], (pem(b"own") + &pem(b"gateway")).into_bytes(), "{path}");
        }
        assert!(!files.contains_key("/etc/ssl/ca-bundle.pem"));
    }

    #[test]
    fn a_root_without_a_bundle_gets_the_hosts() {
        let files = trusting(tempfile::tempdir().unwrap().path());
        assert!(CertificateDer::pem_slice_iter(&files[BUNDLE]).count() > 10);
        assert!(files[BUNDLE].ends_with(pem(b"gateway").as_bytes()));
    }
}
