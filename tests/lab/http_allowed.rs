//! Plain HTTP in all its forms passes as it was sent.

use std::io::{BufRead, BufReader, Read, Write};

use outgate_lab::Origin;

use crate::support::*;

#[test]
fn a_websocket_keeps_a_frame_that_came_with_the_101() -> Result<()> {
    const FRAME: &[u8; 7] = b"\x81\x05hello";
    const UPGRADE: &str = "Connection: Upgrade\r\nUpgrade: websocket\r\n";
    let lab = lab()?;
    let origin = lab.serve((lab.name(GOOD), 80), |mut client| {
        client.request()?;
        let head = format!("HTTP/1.1 101 Switching Protocols\r\n{UPGRADE}\r\n");
        client.write_all(&[head.as_bytes(), FRAME].concat())?;
        client.echo()
    })?;
    let sandbox = allowing(&lab, &[GOOD])?;

    let stream = sandbox.connect((sandbox.resolve(GOOD)?, 80))?;
    let key = "Sec-WebSocket-Key: c2l4dGVlbiBieXRlcyEhIQ==\r\nSec-WebSocket-Version: 13\r\n";
    write!(&stream, "GET /chat HTTP/1.1\r\nHost: {GOOD}\r\n{UPGRADE}{key}\r\n")?;
    let mut reader = BufReader::new(&stream);
    let response = Response::read(&mut reader)?;
    assert_eq!((response.status(), response.header("upgrade")), (101, Some("websocket")));
    let mut frame = [0; FRAME.len()];
    reader.read_exact(&mut frame)?;

    assert_eq!(&frame, FRAME);
    assert_echoes(&stream, b"\x81\x82\0\0\0\0hi")?;
    assert_eq!(origin.requests()[0].header("upgrade"), Some("websocket"));
    Ok(())
}

#[test]
fn a_client_that_expects_100_continue_gets_it() -> Result<()> {
    let (_lab, origin, sandbox) = mirror()?;
    let stream = sandbox.connect((origin.address(), 80))?;
    let mut reader = BufReader::new(&stream);

    let expect = "Expect: 100-continue\r\nContent-Length: 4";
    write!(&stream, "PUT / HTTP/1.1\r\nHost: {GOOD}\r\n{expect}\r\n\r\n")?;
    assert_eq!(Response::read(&mut reader)?.status(), 100);
    write!(&stream, "body")?;
    assert_eq!(Response::read(&mut reader)?.text(), "body");
    Ok(())
}

#[test]
fn an_origin_that_answers_and_closes_during_an_upload_is_heard() -> Result<()> {
    let lab = lab()?;
    lab.serve((lab.name(GOOD), 80), |mut client| {
        let mut line = String::new();
        client.read_line(&mut line)?;
        let length = if line.contains("/length") { "Content-Length: 9\r\n" } else { "" };
        write!(client, "HTTP/1.1 413 No\r\n{length}\r\ntoo large")?;
        client.socket().shutdown(std::net::Shutdown::Write)
    })?;
    let uploads = format!(
        "head -c 20000000 /dev/zero > /tmp/file
         for path in $(yes length close | head -10); do
             curl -s -m 50 -H Expect: -T /tmp/file -w ' %{{http_code}}\n' http://{GOOD}/$path
         done"
    );
    assert_eq!(script(&lab, &uploads).read()?, "too large 413\n".repeat(20));
    Ok(())
}

#[test]
fn a_chunked_upload_streams_through() -> Result<()> {
    let (_lab, origin, sandbox) = mirror()?;
    let mut stream = sandbox.connect((origin.address(), 80))?;
    let rest = payload(1_000_000);

    write!(stream, "POST / HTTP/1.1\r\nHost: {GOOD}\r\nTransfer-Encoding: chunked\r\n\r\n")?;
    write!(stream, "5\r\nfirst\r\n")?;
    wait_until("the first chunk arrive before the last is sent", || {
        origin
            .visits()
            .iter()
            .any(|visit| String::from_utf8_lossy(&visit.received).contains("first"))
    })?;
    for chunk in rest.chunks(30_011) {
        stream
            .write_all(&[format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat())?;
    }
    write!(stream, "0\r\n\r\n")?;

    assert!(Response::read(&mut BufReader::new(stream))?.body == [b"first", &rest[..]].concat());
    Ok(())
}

#[test]
fn http_1_0_works_with_a_body_that_ends_at_the_close() -> Result<()> {
    let lab = lab()?;
    lab.serve((lab.name(GOOD), 80), |mut client| {
        client.request()?;
        client.write_all(b"HTTP/1.0 200 OK\r\n\r\nthe old way")
    })?;
    let sandbox = allowing(&lab, &[GOOD])?;
    let address = sandbox.resolve(GOOD)?;

    let response = sandbox.send_http(address, format!("GET / HTTP/1.0\r\nHost: {GOOD}\r\n\r\n"))?;
    assert_eq!(
        (response.text().as_str(), response.header("transfer-encoding")),
        ("the old way", None)
    );
    assert_eq!(sandbox.http(GOOD, address)?.text(), "the old way");
    Ok(())
}

#[test]
fn headers_keep_their_case_and_order_and_none_is_added() -> Result<()> {
    let (_lab, origin, sandbox) = mirror()?;
    let head =
        format!("GET /a%2Fb?q=1 HTTP/1.1\r\nx-ODD-case: 1\r\nHOST: {GOOD}\r\nAccept: */*\r\n");

    let response = sandbox.send_http(origin.address(), format!("{head}\r\n"))?;
    assert_eq!(origin.requests()[0].head, head);
    // hyper writes the length of an empty body last.
    assert_eq!(response.head, "HTTP/1.1 200 Lab\r\nx-MIRROR: yes\r\nContent-Length: 0\r\n");
    Ok(())
}

#[test]
fn requests_on_one_connection_each_reach_their_own_host() -> Result<()> {
    let lab = lab()?;
    let (good, other) = (lab.site(GOOD)?, lab.site("other.test")?);
    let sandbox = allowing(&lab, &[GOOD, "other.test"])?;
    let hosts = [GOOD, GOOD, "other.test", GOOD];

    let mut stream = sandbox.connect((sandbox.resolve(GOOD)?, 80))?;
    stream.write_all(hosts.map(|host| get(host, "/")).concat().as_bytes())?;
    let mut reader = BufReader::new(stream);
    for host in hosts {
        assert_eq!(Response::read(&mut reader)?.text(), greeting(host));
    }
    assert_eq!((good.requests().len(), other.requests().len()), (3, 1));
    Ok(())
}

/// An allowed origin that answers with the request's body.
fn mirror() -> Result<(Lab, Origin, Sandbox)> {
    let lab = lab()?;
    let origin = lab.web(lab.name(GOOD), |request| {
        Response::new(200, request.body.clone()).with("x-MIRROR", "yes")
    })?;
    let sandbox = allowing(&lab, &[GOOD])?;
    Ok((lab, origin, sandbox))
}

#[test]
fn a_client_that_resets_during_a_long_poll_frees_its_origin() -> Result<()> {
    let lab = lab()?;
    let origin = lab.serve((lab.name(GOOD), 80), |mut client| {
        client.request().and(client.request()).map(drop)
    })?;
    let sandbox = allowing(&lab, &[GOOD])?;

    let mut stream = sandbox.connect((sandbox.resolve(GOOD)?, 80))?;
    stream.write_all(get(GOOD, "/poll").as_bytes())?;
    wait_until("the request arrive", || !origin.requests().is_empty())?;
    rustix::net::sockopt::set_socket_linger(&stream, Some(std::time::Duration::ZERO))?;
    drop(stream);

    lab.journal().wait_for(&json!({"event": "close", "host": GOOD, "ended": "reset"}))?;
    Ok(())
}
