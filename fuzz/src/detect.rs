//! A client's first bytes: hellos beside rustls, and the heads of requests.

use std::net::IpAddr;
use std::sync::Arc;

use hyper::Request;
use hyper::header::{CONTENT_LENGTH, HOST, TRANSFER_ENCODING, UPGRADE};
use outgate_policy::{Protocol, Reason};
use outgate_proxy::fuzz::{ParsedHost, escape_target, sniff, validate};

use crate::{Target, assert_printable, piece_size, prefixed, take, texts};

pub(crate) const HELLO: Target =
    Target { name: "hello", check: hello, seeds: hellos, max_bytes: 1024, uses_files: false };

pub(crate) const SNIFFER: Target =
    Target { name: "sniffer", check: sniffer, seeds: streams, max_bytes: 1024, uses_files: false };

/// The input is a hello's parts, so that its lengths add up and rustls reads on.
fn hello(input: &[u8]) -> Option<()> {
    let (&[record_size, major, minor], mut parts) = input.split_first_chunk()?;
    let mut body = [&[major, minor][..], &[7; 32]].concat();
    for width in [1, 2, 1] {
        body.extend(prefixed(width, take(&mut parts)?));
    }
    let (mut extensions, mut lists) = (Vec::new(), Vec::new());
    while let Some(kind) = parts.split_off(..2) {
        let content = take(&mut parts)?;
        // The last number stands for a well-formed list of one name.
        let (kind, content) = match kind {
            [0xff, 0xff] => (&[0, 0][..], name_list(content)),
            _ => (kind, content.to_vec()),
        };
        extensions.extend([kind, &prefixed(2, &content)].concat());
        lists.extend((kind == [0, 0]).then_some(content));
    }
    body.extend(prefixed(2, &extensions));
    let message = [vec![1], prefixed(3, &body)].concat();
    let records = message.chunks(usize::from(record_size) + 1);
    let stream: Vec<_> =
        records.flat_map(|it| [vec![22, 3, 1], prefixed(2, it)].concat()).collect();

    let (protocol, ours) = sniff(&stream, piece_size(input)).expect("the hello is whole");
    assert_eq!(protocol, Protocol::Tls);
    // rustls passes over a list's entries of unknown types, which another server might read.
    match &lists[..] {
        [] => assert_eq!(ours, Ok(None)),
        [list] if list.get(5..).is_some_and(|name| name_list(name) == *list) => {
            assert_names(&ours, &list[5..]);
        }
        _ => {
            assert_eq!(ours, Err((Reason::MalformedHello, None)));
            return None;
        }
    }
    assert_agrees(&ours, rustls_name(&stream)?);
    Some(())
}

/// The input is the stream.
fn sniffer(stream: &[u8]) -> Option<()> {
    let whole = sniff(stream, usize::MAX);
    assert_eq!(sniff(stream, piece_size(stream)), whole, "it depends on the segments");
    if let Some((_, Ok(Some(text)) | Err((_, Some(text))))) = &whole {
        assert_printable(text);
    }
    if request(stream, whole.as_ref()).is_some() {
        return Some(());
    }
    let theirs = rustls_name(stream)?;
    match whole? {
        (Protocol::Tls, Err((Reason::MalformedHello, _))) | (Protocol::Tcp, _) => return None,
        (protocol, ours) => {
            assert_eq!(protocol, Protocol::Tls);
            assert_agrees(&ours, theirs);
        }
    }
    Some(())
}

/// A head that a server would parse is seen as one, and passes only if all of it names one host.
fn request(stream: &[u8], sniffed: Option<&(Protocol, ParsedHost)>) -> Option<()> {
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut head = httparse::Request::new(&mut headers);
    head.parse(stream).ok().filter(httparse::Status::is_complete)?;
    let Some((Protocol::Http, sniffed)) = sniffed else { panic!("a request is {sniffed:?}") };

    let request = Request::builder().method(head.method?).uri(escape_target(head.path?));
    let request = head.headers.iter().fold(request, |it, field| it.header(field.name, field.value));
    let mut request = request.body(()).ok()?;
    let name = validate(&mut request).ok()??;
    assert_eq!(sniffed, &Ok(Some(name.clone())));

    let headers = request.headers();
    let hosts = headers.get_all(HOST).iter().map(|host| host.to_str().expect("a host is text"));
    assert!(headers.get_all(HOST).iter().count() <= 1);
    for authority in hosts.chain(request.uri().authority().map(|it| it.as_str())) {
        let (host, port) = match authority.strip_prefix('[') {
            Some(rest) => rest.split_once(']').expect("the bracket is closed"),
            None => authority.split_at(authority.find(':').unwrap_or(authority.len())),
        };
        assert_names(&Ok(Some(name.clone())), host.as_bytes());
        assert!(port.len() <= 1 || port[1..].trim_start_matches('0') == "80", "{authority}");
    }
    assert!(!(headers.contains_key(CONTENT_LENGTH) && headers.contains_key(TRANSFER_ENCODING)));
    assert!(headers.get_all(UPGRADE).iter().all(|it| !it.as_bytes().eq_ignore_ascii_case(b"h2c")));
    Some(())
}

/// We read `sent` as what it spells, or refuse it as a name.
fn assert_names(ours: &ParsedHost, sent: &[u8]) {
    let sent = String::from_utf8_lossy(sent).to_ascii_lowercase();
    match (ours, sent.parse::<IpAddr>()) {
        (Ok(Some(name)), Ok(address)) => assert_eq!(name.parse(), Ok(address)),
        (Ok(Some(name)), Err(_)) => assert_eq!(name, sent.strip_suffix('.').unwrap_or(&sent)),
        (Err((Reason::MalformedName, Some(shown))), _) => assert_printable(shown),
        _ => panic!("{sent:?} is read as {ours:?}"),
    }
}

/// The one name that rustls takes and we do not ends in a hexadecimal number, as an address may.
fn assert_agrees(ours: &ParsedHost, theirs: Option<String>) {
    let Some(theirs) = theirs else {
        let name = ours.clone().ok().flatten();
        return assert!(name.is_none_or(|it| it.parse::<IpAddr>().is_ok()), "only we see {ours:?}");
    };
    assert_names(ours, theirs.as_bytes());
    let last = theirs.trim_end_matches('.').rsplit('.').next().unwrap_or_default();
    assert!(ours.is_ok() || last.starts_with("0x"), "only rustls takes {theirs}");
}

/// The name in a hello that rustls accepts.
fn rustls_name(mut stream: &[u8]) -> Option<Option<String>> {
    let mut acceptor = rustls::server::Acceptor::default();
    while acceptor.read_tls(&mut stream).ok()? > 0 {
        if let Some(accepted) = acceptor.accept().ok()? {
            return Some(accepted.client_hello().server_name().map(str::to_owned));
        }
    }
    None
}

fn name_list(name: &[u8]) -> Vec<u8> {
    prefixed(2, &[vec![0], prefixed(2, name)].concat())
}

fn hellos() -> Vec<Vec<u8>> {
    let start = b"\x40\x03\x03\0\x02\x13\x01\x01\0\0\x0d\x04\0\x02\x04\x03\0\x2b\x03\x02\x03\x04";
    let named = |name: &str| [&start[..], b"\xff\xff", &prefixed(1, name.as_bytes())].concat();
    let listed = [&start[..], b"\0\0", &prefixed(1, &name_list(b"a.test"))].concat();
    let alpn = [named("a.test"), b"\0\x10\x05\0\x03\x02h2\xfe\x0d\x01\x01".into()].concat();
    vec![start.into(), named("Api.Example.test."), named("203.0.113.1"), listed, alpn]
}

fn streams() -> Vec<Vec<u8>> {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, and none is needed here")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let config = rustls::ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .expect("ring has them")
        .with_root_certificates(rustls::RootCertStore::empty())
        .with_no_client_auth();
    let name = "a.example.test".try_into().expect("it is a name");
    let mut hello = Vec::new();
    let mut client = rustls::ClientConnection::new(Arc::new(config), name).expect("it starts");
    client.write_tls(&mut hello).expect("a vector takes it");
    let cut = hello[5..].chunks(100).flat_map(|it| [vec![22, 3, 1], prefixed(2, it)].concat());
    let requests = texts(&[
        "GET /a?b HTTP/1.1\r\nHost: A.test.:80\r\nUpgrade: h2c\r\nConnection: upgrade\r\n\r\n",
        "\r\nPOST http://a.test/ HTTP/1.0\nhost: a.test\nTransfer-Encoding: chunked\n\n",
        "OPTIONS * HTTP/1.1\r\nHost: [2001:db8::1]:80\r\nContent-Length: 0\r\n\r\n",
    ]);
    [vec![cut.collect(), hello.clone()], requests].concat()
}
