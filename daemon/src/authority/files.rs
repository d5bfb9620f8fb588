//! The authority's files, all in PEM. No error quotes them, since one may hold a key.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use outgate_common::file;
use rcgen::KeyPair;
use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tracing::info;

use super::signer::{self, Signer};
use crate::error::{Error, Step};

/// The authority of a bundle and the key of one of its certificates.
pub(super) fn signer(bundle: &Path, key: &Path) -> Result<Signer, Error> {
    let certificates = certificates(BUNDLE, bundle)?;
    let pair = match PrivateKeyDer::from_pem_slice(&read(KEY, key)?) {
        Ok(der @ PrivateKeyDer::Pkcs8(_)) => KeyPair::try_from(&der)
            .map_err(|_| "it is not P-256, P-384, Ed25519, or RSA of 2048 to 4096 bits"),
        Ok(_) => Err("it is not PKCS #8; convert it with `openssl pkcs8 -topk8 -nocrypt`"),
        Err(_) => Err("it holds no unencrypted PEM key"),
    };
    let pair = pair.map_err(|problem| unusable(KEY, key, problem))?;
    Signer::new(&certificates, pair).map_err(|problem| unusable(BUNDLE, bundle, &problem))
}

/// The authority in `folder`, which is generated if there is no such folder.
pub(super) fn kept(folder: &Path) -> Result<Signer, Error> {
    if !folder.try_exists().step(format!("look for {}", folder.display()))? {
        let (certificate, key) = signer::generate()?;
        save(folder, &[(KEPT_BUNDLE, certificate.pem()), (KEPT_KEY, key.serialize_pem())])
            .step(format!("save a new CA in {}", folder.display()))?;
        info!(folder = %folder.display(), "generated a CA");
    }
    signer(&folder.join(KEPT_BUNDLE), &folder.join(KEPT_KEY))
}

/// The certificates of `--upstream-ca`.
pub(super) fn roots(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    let roots = certificates(UPSTREAM, path)?;
    match RootCertStore::empty().add_parsable_certificates(roots.iter().cloned()) {
        (_, 0) => Ok(roots),
        _ => Err(unusable(UPSTREAM, path, "a certificate is malformed")),
    }
}

/// The folder appears whole or not at all, and outlives a power cut: disk images may trust it.
fn save(folder: &Path, files: &[(&str, String)]) -> io::Result<()> {
    let parent = folder.parent().unwrap_or(folder);
    let draft =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir_in(parent)?;
    for (name, text) in files {
        let path = draft.path().join(name);
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
    }
    File::open(&draft)?.sync_all()?;
    fs::rename(&draft, folder)?;
    File::open(parent)?.sync_all()
}

fn certificates(what: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    match CertificateDer::pem_slice_iter(&read(what, path)?).collect::<Result<Vec<_>, _>>() {
        Ok(all) if all.is_empty() => Err(unusable(what, path, "it holds no PEM certificate")),
        Ok(all) => Ok(all),
        Err(_) => Err(unusable(what, path, "its PEM is malformed")),
    }
}

fn read(what: &str, path: &Path) -> Result<Vec<u8>, Error> {
    let read = |opened| file::read_all(opened, MAX_FILE_BYTES);
    file::open_regular(path).and_then(read).step(format!("read {what} {}", path.display()))
}

fn unusable(what: &str, path: &Path, problem: &str) -> Error {
    Error::Config(format!("cannot use {what} {}: {problem}", path.display()))
}

const BUNDLE: &str = "the CA's certificates";
const KEY: &str = "the CA's key";
const UPSTREAM: &str = "the upstream CA";
const KEPT_BUNDLE: &str = "cert.pem";
const KEPT_KEY: &str = "key.pem";
/// Many times a system's whole bundle.
const MAX_FILE_BYTES: usize = 4 << 20;
