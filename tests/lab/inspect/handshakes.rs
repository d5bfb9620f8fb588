//! The key exchanges of an inspected connection cost neither side a second round trip.

use std::sync::mpsc;

use outgate_lab::PATIENCE;
use rustls::HandshakeKind;
use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::kx_group::{SECP256R1, SECP384R1, X25519};

use super::*;

#[test]
fn a_client_gets_the_key_exchange_that_it_has_sent_a_share_for() -> Result<()> {
    let rig = Rig::new(OPEN)?;
    rig.lab.site(GOOD)?;
    let usual = rig.client_config()?;
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(rig.lab.path("gateway.pem"))?)?;

    for groups in [[X25519, SECP384R1], [SECP256R1, X25519], [SECP384R1, X25519]] {
        let provider =
            CryptoProvider { kx_groups: groups.into(), ..(**usual.crypto_provider()).clone() };
        let config = ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots.clone())
            .with_no_client_auth();
        let mut stream = rig.connect_with(443, config)?;
        assert_eq!(ask(&mut stream, get(GOOD, "/open/a"))?.status(), 200);

        let session = &stream.get_ref().conn;
        let chosen = session.negotiated_key_exchange_group().map(|it| it.name());
        assert_eq!(chosen, Some(groups[0].name()));
        assert_eq!(session.handshake_kind(), Some(HandshakeKind::Full));
    }
    Ok(())
}

#[test]
fn an_origin_is_sent_a_share_for_x25519() -> Result<()> {
    let rig = Rig::new(OPEN)?;
    let (config, (report, kinds)) = (rig.lab.authority().server(&[X25519])?, mpsc::channel());
    rig.lab.serve((rig.lab.name(GOOD), 443), move |client| {
        let mut session =
            rustls::ServerConnection::new(config.clone()).map_err(io::Error::other)?;
        session.complete_io(&mut client.socket())?;
        report.send(session.handshake_kind()).map_err(io::Error::other)
    })?;

    let mut stream = rig.connect(443)?;
    let StreamOwned { conn, sock } = stream.get_mut();
    conn.complete_io(sock)?;

    assert_eq!(kinds.recv_timeout(PATIENCE)?, Some(HandshakeKind::Full));
    Ok(())
}
