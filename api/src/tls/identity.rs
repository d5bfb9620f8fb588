//! Who we are as a server, from the PEM files that an operator gives. Errors speak of the file as "it".

use std::sync::Arc;

use outgate_common::text::decode;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::{PROVIDER, explain};

/// The certificates in a file, of which there is at least one.
pub fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    let text = decode(pem);
    let chain = CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>();
    chain.ok().filter(|chain| !chain.is_empty()).ok_or("it holds no valid PEM certificate".into())
}

/// Shows `chain`, and signs with the key in the file `pem`.
pub fn server_config(
    chain: Vec<CertificateDer<'static>>,
    pem: &[u8],
) -> Result<ServerConfig, String> {
    // The parser's own errors can quote a line of the key.
    let key = PrivateKeyDer::from_pem_slice(decode(pem).as_bytes())
        .map_err(|_| "it holds no unencrypted PEM key")?;
    ServerConfig::builder_with_provider(Arc::clone(&PROVIDER))
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
        .map_err(|error| format!("it does not go with `cert`: {}", explain(&error)))
}
