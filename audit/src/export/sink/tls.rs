//! Whom we trust, and who we are.

use std::fmt::Display;
use std::io;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};

use super::{Destination, Error};

/// A destination's certificates, checked, in the forms that its two clients take.
pub(super) struct Tls {
    pub(super) stream: Arc<ClientConfig>,
    pub(super) http: TlsConfig,
}

impl Tls {
    pub(super) fn new(destination: &Destination) -> Result<Self, Error> {
        let (roots, store) = roots(destination)?;
        let stream = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(unusable("TLS library"))?
            .with_root_certificates(store);
        let http = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(provider())
            .root_certs(RootCerts::new_with_certs(&for_http(&roots)));

        let (Some(chain), Some(key)) = (&destination.client_cert, &destination.client_key) else {
            return Ok(Self { stream: stream.with_no_client_auth().into(), http: http.build() });
        };
        let chain = certificates(chain).map_err(unusable("client certificate"))?;
        // The parsers' own errors can quote a line of the key.
        let (Ok(key), Ok(http_key)) =
            (PrivateKeyDer::from_pem_slice(key), PrivateKey::from_pem(key))
        else {
            return Err(unusable("client key")("it holds no unencrypted PEM key"));
        };
        let http = http.client_cert(Some(ClientCert::new_with_certs(&for_http(&chain), http_key)));
        let stream = stream
            .with_client_auth_cert(chain, key)
            .map_err(unusable("client certificate with this key"))?;
        Ok(Self { stream: stream.into(), http: http.build() })
    }
}

/// Whether one side does not accept the other, as opposed to the network failing.
pub(super) fn is_refusal(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|inner| inner.is::<rustls::Error>())
}

fn roots(destination: &Destination) -> Result<(Chain, RootCertStore), Error> {
    let mut store = RootCertStore::empty();
    let Some(pem) = &destination.ca else {
        let roots = rustls_native_certs::load_native_certs().certs;
        store.add_parsable_certificates(roots.iter().cloned());
        if store.is_empty() {
            return Err(unusable("system's authorities")("there are none; give a CA file"));
        }
        return Ok((roots, store));
    };
    let roots = certificates(pem).map_err(unusable("CA file"))?;
    for root in &roots {
        store.add(root.clone()).map_err(unusable("CA file"))?;
    }
    Ok((roots, store))
}

fn certificates(pem: &[u8]) -> Result<Chain, &'static str> {
    match CertificateDer::pem_slice_iter(pem).collect::<Result<Chain, _>>() {
        Ok(chain) if chain.is_empty() => Err("it holds no PEM certificate"),
        Ok(chain) => Ok(chain),
        Err(_) => Err("its PEM is malformed"),
    }
}

fn for_http(chain: &[CertificateDer<'_>]) -> Vec<Certificate<'static>> {
    chain.iter().map(|der| Certificate::from_der(der).to_owned()).collect()
}

fn unusable<Cause: Display>(what: &'static str) -> impl Fn(Cause) -> Error {
    move |cause| Error::Tls { what, cause: cause.to_string() }
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but it is our one backend")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

type Chain = Vec<CertificateDer<'static>>;
