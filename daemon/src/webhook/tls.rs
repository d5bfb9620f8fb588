//! The webhook's TLS: whom we trust as a client, and who we are as a server.

use std::io;
use std::path::Path;
use std::sync::Arc;

use outgate_api::tls::{Verifier, certificates, server_config};
use rustls::ClientConfig;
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
    Ok(Arc::new(files::read(key, |pem| server_config(chain, pem))?).into())
}
