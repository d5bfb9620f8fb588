//! One exporter's options as written. One list serves the flags and the config file.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use outgate_api::exporter::Spec;
use outgate_api::tls::Fingerprint;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::values::list;

#[allow(missing_docs, reason = "clap would take the comment for the command's")]
#[derive(Clone, Default, PartialEq, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Export {
    /// splunk+https://, elastic+https://, otlp+https://, https:// (each also with http),
    /// syslog+tls://, syslog+tcp://, syslog+udp://, or - for standard output
    #[arg(long, value_name = "URL", required_unless_present = "name")]
    to: Option<String>,
    /// json, ocsf, ocsf-1.1, ecs or cef [default: what suits the destination]
    #[arg(long)]
    format: Option<String>,
    /// A file that holds the receiver's token
    #[arg(long, value_name = "FILE")]
    #[serde(alias = "token-file")]
    token_file: Option<PathBuf>,
    /// The authorities to trust, in PEM [default: the system's]
    #[arg(long, alias = "ca-file", value_name = "FILE")]
    ca: Option<PathBuf>,
    /// Accept only the certificate with this SHA-256 fingerprint, whatever its name (repeatable)
    #[arg(long, value_name = "SHA256", value_delimiter = ',')]
    #[serde(deserialize_with = "list")]
    fingerprint: Vec<Fingerprint>,
    /// A client certificate, in PEM
    #[arg(long, alias = "client-cert", value_name = "FILE")]
    cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, alias = "client-key", value_name = "FILE")]
    key: Option<PathBuf>,
    /// Wait for Splunk's indexer acknowledgement
    #[arg(long)]
    ack: bool,
    /// Do not compress requests
    #[arg(long)]
    #[serde(alias = "no-gzip")]
    no_gzip: bool,
    /// Names the cursor; alone, it picks an exporter of the config [default: from the URL and format]
    #[arg(long)]
    name: Option<String>,
}

impl Export {
    /// The exporter that the flags describe, or else the one of `configured` that they name.
    pub fn choose(self, configured: &[Spec]) -> anyhow::Result<Spec> {
        let only_named = self == Self { name: self.name.clone(), ..Self::default() };
        if let Some(name) = self.name.as_ref().filter(|_| only_named) {
            let found = configured.iter().find(|spec| spec.name == *name).cloned();
            return found
                .with_context(|| format!("the config has no exporter {name:?}; give --to"));
        }
        let spec = self.into_spec()?;
        // Its cursor would pass records that its own receiver never got.
        if configured.iter().any(|other| other.name == spec.name && other.to != spec.to) {
            bail!(
                "the config's exporter {} has another destination; give another --name",
                spec.name
            );
        }
        Ok(spec)
    }

    pub(super) fn relative_to(&mut self, folder: &Path) {
        let paths = [&mut self.token_file, &mut self.ca, &mut self.cert, &mut self.key];
        paths.into_iter().flatten().for_each(|path| *path = folder.join(&path));
    }

    fn into_spec(self) -> anyhow::Result<Spec> {
        let Self { to, format, token_file, ca, fingerprint, cert, key, ack, no_gzip, name } = self;
        let to = to.context("an exporter needs `to`, the URL of its destination")?;
        let name = name.unwrap_or_else(|| default_name(&to, format.as_deref()));
        let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
        ensure!(
            (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(is_plain),
            "an exporter's name is 1 to {MAX_NAME_BYTES} letters, digits, - and _, unlike {name:?}"
        );
        // The daemon's exporters work in another folder.
        let absolute = |path: Option<PathBuf>| path.map(std::path::absolute).transpose();
        let (token_file, ca) = (absolute(token_file)?, absolute(ca)?);
        let (cert, key) = (absolute(cert)?, absolute(key)?);
        Ok(Spec {
            name,
            to,
            format,
            token_file,
            ca,
            fingerprints: fingerprint,
            cert,
            key,
            ack,
            no_gzip,
        })
    }
}

/// A name that stays the same for one URL and format, and shows nothing of it but the scheme.
fn default_name(url: &str, format: Option<&str>) -> String {
    let scheme = url.split(|c: char| !c.is_ascii_lowercase()).next().filter(|_| url != "-");
    let hash = Sha256::digest(format!("{url} {}", format.unwrap_or_default()));
    format!("{:.8}-{}", scheme.unwrap_or("stdout"), hex::encode(&hash[..4]))
}

/// The config's `export` list.
pub(super) fn specs(list: Vec<Export>) -> anyhow::Result<Vec<Spec>> {
    let mut specs: Vec<Spec> = Vec::new();
    for (export, place) in list.into_iter().zip(1..) {
        let spec = export.into_spec().with_context(|| format!("item {place} of `export`"))?;
        let is_new = specs.iter().all(|other| other.name != spec.name);
        ensure!(is_new, "two items of `export` have the name {}", spec.name);
        specs.push(spec);
    }
    Ok(specs)
}

const MAX_NAME_BYTES: usize = 64;
