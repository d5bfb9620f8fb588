//! A request that does not pass has a record, however odd it is, and its client is told why.

use std::io::Read;

use rustls::server::WebPkiClientVerifier;

use super::*;

#[test]
fn an_odd_target_is_judged_as_the_origin_will_read_it() -> Result<()> {
    let denied = r#"[{path: "/open/%3Cadmin%3E"}, {path: /open/key}, {methods: [DELETE]}]"#;
    let rig = Rig::new(&format!("{OPEN}deny: [{{host: {GOOD}, http: {denied}}}]\n"))?;
    let origin = rig.lab.site(GOOD)?;
    let journal = rig.lab.journal();

    for (target, status, path, reason) in [
        (&b"/open/<a>?q=\">"[..], 200, "/open/<a>", "rule"),
        (b"/open/<admin>", 403, "/open/<admin>", "rule"),
        (b"/shut>/caf\xe9", 403, r"/shut>/caf\xe9", "unlisted-request"),
        (b"/open/`/../../shut", 403, "/shut", "unlisted-request"),
        (b"/open/key#private", 400, "/open/key", "malformed-request"),
        (b"/open/key\xa0", 400, r"/open/key\xa0", "malformed-request"),
        (b"/open/b?_method=DELETE#", 400, "/open/b", "malformed-request"),
    ] {
        let request =
            [b"GET ", target, format!(" HTTP/1.1\r\nHost: {GOOD}\r\n\r\n").as_bytes()].concat();
        assert_eq!(ask(&mut rig.connect(443)?, request)?.status(), status, "{path}");
        let block = [b"\x82\x87", &*literal(1, GOOD.as_bytes()), &literal(4, target)].concat();
        exchange_http2(&rig, &block)?;
        let record = json!({"event": "request", "path": path, "status": status, "reason": reason});
        wait_until("a record of each", || journal.count(&record) == 2)?;
    }
    assert_eq!(targets(&origin), ["/open/<a>?q=\">"; 2]);
    assert!(!journal.lines().concat().contains("private"));
    Ok(())
}

#[test]
fn what_http_2_itself_refuses_is_recorded() -> Result<()> {
    let rig = Rig::new(OPEN)?;
    let origin = rig.lab.site(GOOD)?;
    let head = |path: &str, fields: &[u8]| {
        [b"\x82\x87", &*literal(1, GOOD.as_bytes()), &literal(4, path.as_bytes()), fields].concat()
    };
    // One entry of the dynamic table, and so many references to it that the head is too large.
    let huge = [&b"\x40\x01x\x64"[..], &[b'y'; 100], &[0xbe; 600]].concat();

    for (block, path) in [
        (head("/open/a space", b""), json!("/open/a space")),
        (head("/open/hop", b"\0\x0aconnection\x05close"), json!("/open/hop")),
        (head("/open/twice", &literal(4, b"/shut")), json!("/open/twice")),
        (head("/open/huge", &huge), json!("/open/huge")),
        (head("/open/no-such-entry", b"\xfe"), json!(null)),
    ] {
        let _open = exchange_http2(&rig, &block)?;
        let record = json!({"verdict": "deny", "reason": "malformed-request", "path": path});
        rig.lab.journal().wait_for(&record)?;
    }
    exchange_http2(&rig, &head("/open/twin", b""))?;
    assert_eq!(targets(&origin), ["/open/twin"]);
    assert_eq!(rig.lab.journal().count(&json!({"verdict": "deny"})), 5);
    Ok(())
}

#[test]
fn an_origin_that_wants_a_client_certificate_is_explained() -> Result<()> {
    for version in [&rustls::version::TLS12, &rustls::version::TLS13] {
        let rig = Rig::new(OPEN)?;
        let (usual, mut roots) = (rig.origin_config()?, RootCertStore::empty());
        roots.add(CertificateDer::from_pem_file(rig.lab.path("shared/ca.pem"))?)?;
        let provider = || Arc::clone(usual.crypto_provider());
        let clients =
            WebPkiClientVerifier::builder_with_provider(roots.into(), provider()).build()?;
        let config = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[version])?
            .with_client_cert_verifier(clients)
            .with_cert_resolver(Arc::clone(&usual.cert_resolver));
        let (config, address) = (Arc::new(config), (rig.lab.name(GOOD), 443));
        rig.lab.serve(address, move |client| client.tls(Arc::clone(&config))?.echo())?;

        let answer = rig.curl(&[], "/open/a")?.read()?;
        assert_contains(&answer, "asked for a client certificate");
        assert!(answer.ends_with("502 1.1"), "{answer}");
    }
    Ok(())
}

/// A field whose name has this index in HPACK's static table.
fn literal(index: u8, value: &[u8]) -> Vec<u8> {
    [&[index, u8::try_from(value.len()).expect("it is short")], value].concat()
}

/// Sends one header block on a new connection, and reads until it is answered or refused.
fn exchange_http2(rig: &Rig, block: &[u8]) -> Result<Tls> {
    const ANSWERS: [u8; 3] = [1, 3, 7]; // HEADERS, RST_STREAM, GOAWAY
    let mut stream = rig.connect_offering(443, &[b"h2"])?;
    let [_, a, b, c] = u32::try_from(block.len())?.to_be_bytes();
    let (settings, headers) = ([0, 0, 0, 4, 0, 0, 0, 0, 0], [a, b, c, 1, 5, 0, 0, 0, 1]);
    send(
        &mut stream,
        [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", &settings[..], &headers, block].concat(),
    )?;
    let mut frame = [0; 9];
    while stream.read_exact(&mut frame).is_ok() && !ANSWERS.contains(&frame[3]) {
        let length = u32::from_be_bytes([0, frame[0], frame[1], frame[2]]);
        io::copy(&mut (&mut stream).take(length.into()), &mut io::sink())?;
    }
    Ok(stream)
}
