//! Whom we trust, and who we are.

use std::sync::Arc;

use outgate_api::tls::{self, Flaw, Rejection, Verifier};
use rustls::ClientConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::{Error, Outage, SinkConfig};

/// The settings of a destination's handshakes, with its certificates checked.
pub(super) fn config(destination: &SinkConfig) -> Result<Arc<ClientConfig>, Error> {
    let builder = Arc::new(verifier(destination)?).client();
    let (Some(chain), Some(key)) = (&destination.client_cert, &destination.client_key) else {
        return Ok(builder.with_no_client_auth().into());
    };
    let chain = certificates(chain).map_err(|cause| unusable("client certificate", cause))?;
    // The parser's own errors can quote a line of the key.
    let key = PrivateKeyDer::from_pem_slice(key)
        .map_err(|_| unusable("client key", "it holds no unencrypted PEM key"))?;
    let config = builder.with_client_auth_cert(chain, key).map_err(|error| match error {
        rustls::Error::InvalidCertificate(_) => {
            unusable("client certificate", "it is malformed, or not of X.509 version 3")
        }
        other => unusable("client certificate with this key", tls::explain(&other)),
    })?;
    Ok(config.into())
}

/// One side does not accept the other, which waiting will not change.
pub(super) fn outage(error: &rustls::Error) -> Outage {
    let advice = Rejection::behind(error).and_then(|Rejection { flaw, fingerprint, .. }| {
        let remedy = match flaw {
            Flaw::Untrusted | Flaw::CommonNameOnly => "name its issuer with --ca, or instead",
            Flaw::OtherNames(_) | Flaw::NotPinned => "if it is the right one,",
            Flaw::NotForServers | Flaw::Invalid(_) => "if it is the right one, leave out --ca and",
            Flaw::Expired(_) | Flaw::NotYetValid(_) | Flaw::Malformed => return None,
        };
        Some(format!("; {remedy} pin it with --fingerprint {fingerprint}"))
    });
    Outage::permanent(format!("TLS failed: {}{}", tls::explain(error), advice.unwrap_or_default()))
}

fn verifier(destination: &SinkConfig) -> Result<Verifier, Error> {
    let pins = destination.fingerprints.clone();
    let verifier = match &destination.ca {
        Some(pem) => {
            let roots = certificates(pem).map_err(|cause| unusable("CA file", cause))?;
            let (count, verifier) = (roots.len(), Verifier::new(roots));
            if verifier.count() < count {
                return Err(unusable("CA file", "a certificate is malformed"));
            }
            verifier
        }
        None if pins.is_empty() => {
            let verifier = Verifier::new(rustls_native_certs::load_native_certs().certs);
            if verifier.count() == 0 {
                return Err(unusable("system's authorities", "there are none; give a CA file"));
            }
            verifier
        }
        None => Verifier::new([]),
    };
    Ok(verifier.pinned(pins))
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, &'static str> {
    match CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
        Ok(chain) if chain.is_empty() => Err("it holds no PEM certificate"),
        Ok(chain) => Ok(chain),
        Err(_) => Err("its PEM is malformed"),
    }
}

fn unusable(what: &'static str, cause: impl Into<String>) -> Error {
    Error::Tls { what, cause: cause.into() }
}
