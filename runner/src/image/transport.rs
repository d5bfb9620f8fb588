//! The HTTP client for one registry: whom it trusts, and how long it waits.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ureq::config::RedirectAuthHeaders;
use ureq::tls::{Certificate, PemItem, RootCerts, TlsConfig, parse_pem};
use ureq::{Agent, Proxy};

use super::error::{During, Result, invalid};
use super::reference::is_loopback;

pub(super) fn agent(registry: &str, authorities: &[PathBuf]) -> Result<Agent> {
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but it is our one backend"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(provider)
        .root_certs(roots(registry, authorities)?);
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .proxy(Proxy::try_from_env().filter(|_| !is_loopback(registry)))
        .http_status_as_error(false)
        // Blobs are often served by a third party, which must not see the registry's token.
        .redirect_auth_headers(RedirectAuthHeaders::Never)
        .user_agent(concat!("outgate/", env!("CARGO_PKG_VERSION")))
        .timeout_resolve(Some(PATIENCE))
        .timeout_connect(Some(PATIENCE))
        .timeout_recv_response(Some(PATIENCE))
        .timeout_per_read(Some(PATIENCE));
    Ok(config.build().new_agent())
}

/// Whether the server spoke TLS, but with a certificate that we do not accept.
pub(super) fn is_untrusted(error: &ureq::Error) -> bool {
    let tls = match error {
        ureq::Error::Rustls(error) => Some(error),
        ureq::Error::Io(error) => error.get_ref().and_then(|inner| inner.downcast_ref()),
        _ => None,
    };
    matches!(tls, Some(rustls::Error::InvalidCertificate(_)))
}

/// The system's authorities, the given ones, and those that Docker trusts for this registry.
fn roots(registry: &str, given: &[PathBuf]) -> Result<RootCerts> {
    let system = rustls_native_certs::load_native_certs().certs;
    let mut roots: Vec<_> =
        system.iter().map(|der| Certificate::from_der(der).to_owned()).collect();
    let dockers = fs::read_dir(Path::new(DOCKER_CERTS).join(registry)).into_iter().flatten();
    let dockers = dockers.flatten().map(|entry| entry.path());
    let dockers = dockers.filter(|path| path.extension() == Some("crt".as_ref()));
    for path in dockers.chain(given.iter().cloned()) {
        let step = format_args!("read the authority {}", path.display());
        let before = roots.len();
        for item in parse_pem(&fs::read(&path).during(step)?) {
            if let PemItem::Certificate(certificate) = item.during(step)? {
                roots.push(certificate);
            }
        }
        if roots.len() == before {
            return Err(invalid(format_args!("{} holds no PEM certificate", path.display())));
        }
    }
    Ok(RootCerts::new_with_certs(&roots))
}

const DOCKER_CERTS: &str = "/etc/docker/certs.d";
/// The longest silence. A whole layer may take any time.
const PATIENCE: Duration = Duration::from_secs(60);
