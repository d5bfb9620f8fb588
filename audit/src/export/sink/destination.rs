//! A destination's settings, and which of them go together.

use std::fmt;
use std::path::{Path, PathBuf};

use outgate_api::exporter::Spec;
use outgate_api::tls::Fingerprint;
use outgate_common::file;

use super::address::{Address, Kind};
use super::error::Error;
use crate::format::Format;

/// Where to export, and how. Files are already read, so that an exporter needs no access to them.
#[derive(Clone, Default)]
pub struct Destination {
    /// Such as `splunk+https://splunk.example.com:8088`, or `-` for stdout.
    pub url: String,
    /// `None` is the format that suits the receiver.
    pub format: Option<Format>,
    /// The content of the token file.
    pub token: Option<Vec<u8>>,
    /// Authorities in PEM, to trust instead of the system's.
    pub ca: Option<Vec<u8>>,
    /// The receiver's certificate must be one of these, if there are any, and may have any name.
    pub fingerprints: Vec<Fingerprint>,
    /// Our certificate chain, in PEM.
    pub client_cert: Option<Vec<u8>>,
    /// Its key, in PEM.
    pub client_key: Option<Vec<u8>>,
    /// Whether to wait for Splunk's indexers to acknowledge each batch.
    pub ack: bool,
    /// Whether to compress requests. `None` does so unless the receiver objects.
    pub gzip: Option<bool>,
}

impl Destination {
    pub(crate) fn read(spec: &Spec) -> Result<Self, Error> {
        let read = |path: &Path| {
            file::read(path, MAX_FILE_BYTES).map_err(|it| Error::File(path.into(), it))
        };
        let read = |path: &Option<PathBuf>| path.as_deref().map(read).transpose();
        Ok(Self {
            url: spec.to.clone(),
            format: spec.format.as_deref().map(str::parse).transpose()?,
            token: read(&spec.token_file)?,
            ca: read(&spec.ca)?,
            fingerprints: spec.fingerprints.clone(),
            client_cert: read(&spec.cert)?,
            client_key: read(&spec.key)?,
            ack: spec.ack,
            gzip: spec.no_gzip.then_some(false),
        })
    }

    /// The format that was chosen, or else ECS for Elasticsearch and our own JSON for the rest.
    pub(crate) fn format(&self) -> Format {
        self.format.unwrap_or_else(|| match Address::parse(&self.url) {
            Ok(Address { kind: Kind::Elastic, .. }) => Format::Ecs,
            _ => Format::Json,
        })
    }

    /// Finds what is wrong without connecting. A URL that passes holds no password.
    pub fn check(&self) -> Result<(), Error> {
        super::open(self).map(drop)
    }

    pub(super) fn suits(&self, address: &Address) -> Result<(), Error> {
        let Address { kind, tls, .. } = *address;
        let (certificate, key) = (self.client_cert.is_some(), self.client_key.is_some());
        let misfits = [
            (self.token.is_some() && !kind.is_http(), "a token", "HTTP destinations"),
            (self.gzip == Some(true) && !kind.is_http(), "gzip", "HTTP destinations"),
            (self.ack && kind != Kind::Splunk, "acknowledgement", "Splunk"),
            (self.ca.is_some() && !tls, "a CA file", "https and syslog+tls"),
            (!self.fingerprints.is_empty() && !tls, "a fingerprint", "https and syslog+tls"),
            (certificate && !tls, "a client certificate", "https and syslog+tls"),
            (certificate && !key, "a client certificate", "its key"),
            (key && !certificate, "a client key", "its certificate"),
            (kind == Kind::Elastic && !self.format().is_json(), "Elasticsearch", "JSON formats"),
        ];
        match misfits.into_iter().find(|&(misfit, ..)| misfit) {
            Some((_, setting, needs)) => Err(Error::Unsuited { setting, needs }),
            None => Ok(()),
        }
    }
}

impl fmt::Debug for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let origin = Address::parse(&self.url).map(|address| address.origin);
        f.debug_struct("Destination").field("origin", &origin).finish_non_exhaustive()
    }
}

/// Many times a whole system's authorities.
const MAX_FILE_BYTES: usize = 4 << 20;
