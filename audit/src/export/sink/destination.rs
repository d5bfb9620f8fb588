//! A destination's settings, and which of them go together.

use std::path::{Path, PathBuf};

use outgate_api::exporter::Spec;
use outgate_api::tls::Fingerprint;
use outgate_common::file;

use super::address::{SinkKind, SinkUrl};
use super::error::Error;
use crate::format::Format;

/// Where to export, and how: a [`Spec`] with its files read, so that an exporter needs no access to
/// them.
pub(crate) struct SinkConfig {
    pub(super) address: SinkUrl,
    /// The one that was chosen, or else ECS for Elasticsearch and our own JSON for the rest.
    pub(crate) format: Format,
    pub(super) token: Option<Vec<u8>>,
    /// Authorities in PEM, to trust instead of the system's.
    pub(super) ca: Option<Vec<u8>>,
    /// The receiver's certificate must be one of these, if there are any, and may have any name.
    pub(super) fingerprints: Vec<Fingerprint>,
    pub(super) client_cert: Option<Vec<u8>>,
    pub(super) client_key: Option<Vec<u8>>,
    /// Whether to wait for Splunk's indexers to acknowledge each batch.
    pub(super) ack: bool,
    /// Whether to compress requests, unless the receiver objects.
    pub(super) gzip: bool,
}

impl SinkConfig {
    /// Reads the files and checks the settings. A URL that passes holds no password.
    pub(crate) fn read(spec: &Spec) -> Result<Self, Error> {
        let read = |path: &Path| {
            file::read(path, MAX_FILE_BYTES).map_err(|it| Error::File(path.into(), it))
        };
        let read = |path: &Option<PathBuf>| path.as_deref().map(read).transpose();
        let chosen = spec.format.as_deref().map(str::parse).transpose()?;
        let address = SinkUrl::parse(&spec.to)?;
        let usual = if address.kind == SinkKind::Elastic { Format::Ecs } else { Format::Json };
        let destination = Self {
            address,
            format: chosen.unwrap_or(usual),
            token: read(&spec.token_file)?,
            ca: read(&spec.ca)?,
            fingerprints: spec.fingerprints.clone(),
            client_cert: read(&spec.cert)?,
            client_key: read(&spec.key)?,
            ack: spec.ack,
            gzip: !spec.no_gzip,
        };
        destination.check().map(|()| destination)
    }

    fn check(&self) -> Result<(), Error> {
        let SinkUrl { kind, tls, .. } = self.address;
        let (certificate, key) = (self.client_cert.is_some(), self.client_key.is_some());
        let misfits = [
            (self.token.is_some() && !kind.is_http(), "a token", "HTTP destinations"),
            (self.ack && kind != SinkKind::Splunk, "acknowledgement", "Splunk"),
            (self.ca.is_some() && !tls, "a CA file", "https and syslog+tls"),
            (!self.fingerprints.is_empty() && !tls, "a fingerprint", "https and syslog+tls"),
            (certificate && !tls, "a client certificate", "https and syslog+tls"),
            (certificate && !key, "a client certificate", "its key"),
            (key && !certificate, "a client key", "its certificate"),
            (kind == SinkKind::Elastic && !self.format.is_json(), "Elasticsearch", "JSON formats"),
        ];
        match misfits.into_iter().find(|&(misfit, ..)| misfit) {
            Some((_, setting, needs)) => Err(Error::Unsuited { setting, needs }),
            None => Ok(()),
        }
    }
}

/// Many times a whole system's authorities.
const MAX_FILE_BYTES: usize = 4 << 20;
