//! The webhook's TLS: whom we trust as a client, and who we are as a server.

use std::io;
use std::path::Path;
use std::sync::Arc;

use outgate_api::tls::{PROVIDER, Verifier, explain};
use outgate_common::text::decode;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ServerConfig};
use tokio_rustls::TlsAcceptor;

use super::files;

/// Trusts the authorities in `ca`, or else the system's.
pub(super) fn client(ca: Option<&Path>) -> io::Result<Arc<ClientConfig>> {
    let verifier = Verifier::new(match ca {
        Some(path) => files::read(path, certificates)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    if verifier.count() == 0 {
        return Err(io::Error::other("there is no authority to trust; name a valid one with `ca`"));
    }
    Ok(Arc::new(verifier).client().with_no_client_auth().into())
}

pub(super) fn acceptor(cert: &Path, key: &Path) -> io::Result<TlsAcceptor> {
    let chain = files::read(cert, certificates)?;
    let config = files::read(key, |pem| {
        // The parser's own errors can quote a line of the key.
        let key = PrivateKeyDer::from_pem_slice(decode(pem).as_bytes())
            .map_err(|_| "it holds no unencrypted PEM key")?;
        ServerConfig::builder_with_provider(Arc::clone(&PROVIDER))
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
            .map_err(|error| format!("it does not go with `cert`: {}", explain(&error)))
    })?;
    Ok(Arc::new(config).into())
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    let text = decode(pem);
    let chain = CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>();
    chain.ok().filter(|chain| !chain.is_empty()).ok_or("it holds no valid PEM certificate".into())
}
