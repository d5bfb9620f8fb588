//! The settings of both handshakes of an inspected connection, and the messages for their failures.
//!
//! Neither side resumes sessions: a ticket would be state that one sandbox leaves for another.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use outgate_api::tls::{Flaw, PROVIDER, Rejection, Verifier, cause, describe};
use outgate_policy::Hostname;
use rustls::client::{ResolvesClientCert, Resumption};
use rustls::crypto::CryptoProvider;
use rustls::server::{ClientHello, NoServerSessionStorage};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{AlertDescription, ClientConfig, ServerConfig, SignatureScheme};

pub(super) const H2: &[u8] = b"h2";

/// The versions of HTTP that are offered to an origin.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum AlpnOffer {
    /// The client cannot speak HTTP/2, and may want an upgrade, which only HTTP/1.1 has.
    Http1,
    Both,
}

impl AlpnOffer {
    pub(super) fn of(hello: &ClientHello) -> Self {
        let has_h2 = hello.alpn().is_some_and(|mut protocols| protocols.any(|it| it == H2));
        if has_h2 { Self::Both } else { Self::Http1 }
    }
}

/// Presents no certificate, since only the client has the key, and notes if the origin asks for one.
#[derive(Debug, Default)]
pub(super) struct NoClientCertificate {
    was_asked_for: AtomicBool,
    /// The origin has answered a request, so it does not insist on a certificate.
    was_accepted: AtomicBool,
}

impl NoClientCertificate {
    pub(super) fn note_accepted(&self) {
        self.was_accepted.store(true, Ordering::Relaxed);
    }

    /// Returns the likely reason why the origin ended the connection, if it wanted a certificate.
    pub(super) fn likely_cause(&self, name: &Hostname) -> Option<String> {
        let why = "asked for a client certificate, which cannot pass an inspected connection";
        let insists = self.was_asked_for.load(Ordering::Relaxed)
            && !self.was_accepted.load(Ordering::Relaxed);
        insists.then(|| format!("{name} {why}"))
    }
}

impl ResolvesClientCert for NoClientCertificate {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.was_asked_for.store(true, Ordering::Relaxed);
        None
    }

    fn has_certs(&self) -> bool {
        false
    }
}

pub(super) fn for_origin(
    roots: Arc<Verifier>,
    offer: AlpnOffer,
    certificate: Arc<NoClientCertificate>,
) -> Arc<ClientConfig> {
    let mut config = roots.client().with_client_cert_resolver(certificate);
    config.resumption = Resumption::disabled();
    config.alpn_protocols = match offer {
        AlpnOffer::Http1 => vec![HTTP_11.into()],
        AlpnOffer::Both => vec![H2.into(), HTTP_11.into()],
    };
    Arc::new(config)
}

pub(super) fn for_client(
    hello: &ClientHello,
    key: Arc<CertifiedKey>,
    prefers_h2: bool,
) -> io::Result<Arc<ServerConfig>> {
    let mut config = ServerConfig::builder_with_provider(with_preferred_group(hello))
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(key)));
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    let protocols = if prefers_h2 { [H2, HTTP_11, HTTP_10] } else { [HTTP_11, HTTP_10, H2] };
    config.alpn_protocols = protocols.map(Vec::from).into();
    Ok(Arc::new(config))
}

/// Leaves only the key exchange that the client prefers, and so has most likely sent a share for.
/// rustls would choose by a ranking of its own, and spend a round trip on asking for another share.
fn with_preferred_group(hello: &ClientHello) -> Arc<CryptoProvider> {
    let ours = |name| PROVIDER.kx_groups.iter().find(|group| group.name() == name);
    match hello.named_groups().into_iter().flatten().copied().find_map(ours) {
        Some(&group) => Arc::new(CryptoProvider { kx_groups: vec![group], ..(**PROVIDER).clone() }),
        None => Arc::clone(&PROVIDER),
    }
}

/// Whether the origin speaks none of the versions that it was offered.
pub(super) fn wants_another_protocol(error: &io::Error) -> bool {
    matches!(
        cause(error),
        Some(rustls::Error::AlertReceived(AlertDescription::NoApplicationProtocol))
    )
}

/// Whether it was the origin that ended the handshake.
pub(super) fn is_refusal(error: &io::Error) -> bool {
    matches!(cause(error), None | Some(rustls::Error::AlertReceived(_)))
}

/// Says why the handshake with the origin failed.
pub(super) fn describe_origin_error(name: &Hostname, error: &io::Error) -> String {
    match cause(error).and_then(Rejection::behind) {
        Some(rejection @ Rejection { flaw: Flaw::Untrusted | Flaw::CommonNameOnly, .. }) => {
            format!("{rejection}; the gateway's operator can add its issuer with --upstream-ca")
        }
        Some(rejection) => rejection.to_string(),
        None => format!("the TLS handshake with {name} failed: {}", describe(error)),
    }
}

/// Says why the handshake with the client failed.
pub(super) fn describe_client_error(error: &io::Error) -> String {
    use AlertDescription::{BadCertificate, CertificateUnknown, UnknownCA};
    match cause(error) {
        Some(rustls::Error::AlertReceived(UnknownCA | BadCertificate | CertificateUnknown)) => {
            "the client does not trust the gateway's CA, which `outgate ca` prints".into()
        }
        Some(_) | None => format!("the TLS handshake with the client failed: {}", describe(error)),
    }
}

const HTTP_11: &[u8] = b"http/1.1";
const HTTP_10: &[u8] = b"http/1.0";
