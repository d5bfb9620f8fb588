//! Allowed streams behave as if nothing stood in between.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, TcpStream};
use std::thread;
use std::time::Duration;

use outgate_lab::{Connection, Process};

use crate::support::*;

#[test]
fn the_next_address_is_tried_when_the_first_is_down() -> Result<()> {
    let lab = lab()?;
    let live = lab.site(GOOD)?.address();
    lab.serve((live, 7000), Connection::echo)?;
    let refusing = lab.serve(([203, 0, 113, 200], 9), Connection::echo)?.address();
    let silent = Lab::SILENT.into();
    lab.resolver().set(GOOD, [silent, refusing, live]);
    let sandbox = allowing(&lab, &[GOOD, RAW])?;
    sandbox.resolve(GOOD)?;

    // The kernel would wait two minutes on the silent address, and the clients here wait one.
    for down in [silent, refusing] {
        assert_eq!(sandbox.https(&lab, GOOD, down)?, greeting(GOOD));
        assert_eq!(sandbox.http(GOOD, down)?.text(), greeting(GOOD));
        assert_echoes(&sandbox.connect((down, 7000))?, "anyone?")?;
    }
    Ok(())
}

#[test]
fn a_name_with_no_live_address_fails_visibly() -> Result<()> {
    let lab = lab()?;
    lab.serve((lab.name(GOOD), 9), Connection::echo)?;
    let sandbox = allowing(&lab, &[GOOD, RAW])?;
    let address = sandbox.resolve(GOOD)?;

    assert_eq!(sandbox.http(GOOD, address)?.status(), 502);
    sandbox.assert_cut((address, 7000))?;
    lab.journal().wait_for(&json!({"event": "close", "port": 7000, "ended": "unreachable"}))?;
    Ok(())
}

#[test]
fn a_client_that_half_closes_gets_its_reply() -> Result<()> {
    let lab = lab()?;
    let address = lab.site(GOOD)?.address();
    lab.serve((address, 7000), |mut client| {
        let length = io::copy(&mut client, &mut io::sink())?;
        write!(client, "got {length} bytes")
    })?;
    let sandbox = allowing(&lab, &[GOOD, RAW])?;
    sandbox.resolve(GOOD)?;
    let half_close = |port, bytes: &[u8]| -> Result<String> {
        let mut stream = sandbox.connect((address, port))?;
        stream.write_all(bytes)?;
        stream.shutdown(Shutdown::Write)?;
        Ok(io::read_to_string(stream)?)
    };

    for length in [0, 1, 3_000_000] {
        assert_eq!(half_close(7000, &payload(length))?, format!("got {length} bytes"));
    }
    assert_contains(&half_close(80, get(GOOD, "/").as_bytes())?, &greeting(GOOD));
    Ok(())
}

#[test]
fn a_slow_reader_gets_every_byte_of_an_origin_that_has_closed() -> Result<()> {
    const SIZE: usize = 10_000_000;
    let lab = lab()?;
    let address = lab.name(GOOD);
    lab.serve((address, 7000), |mut client| client.write_all(&payload(SIZE)))?;
    lab.serve((address, 80), |mut client| {
        client.request()?;
        client.write_all(&Response::new(200, payload(SIZE)).with("Connection", "close").to_bytes())
    })?;
    let sandbox = allowing(&lab, &[GOOD, RAW])?;
    sandbox.resolve(GOOD)?;

    for (port, request) in [(7000, String::new()), (80, get(GOOD, "/"))] {
        let mut stream = sandbox.connect((address, port))?;
        stream.write_all(request.as_bytes())?;
        let mut received = Vec::new();
        while (&stream).take(50_000).read_to_end(&mut received)? > 0 {
            thread::sleep(Duration::from_millis(2));
        }
        assert!(received.ends_with(&payload(SIZE)), "port {port} gave {} bytes", received.len());
    }
    Ok(())
}

#[test]
fn no_socket_outlives_its_connection_however_that_ends() -> Result<()> {
    let lab = lab()?;
    let address = lab.site(GOOD)?.address();
    lab.serve((address, 7000), Connection::echo)?;
    lab.serve((address, 7001), Connection::reset)?;
    let sandbox = allowing(&lab, &[GOOD, RAW, &format!("{GOOD}:7001")])?;
    let worker = sandbox.supervisor(&lab)?.child("__worker")?;
    sandbox.resolve(GOOD)?;
    let (sockets, pipes) = (count(worker, "socket:"), count(worker, "pipe:"));

    const ROUNDS: usize = 50;
    for _ in 0..ROUNDS {
        sandbox.https(&lab, GOOD, address)?;
        sandbox.http(GOOD, address)?;
        sandbox.http(BAD, address)?;
        sandbox.offer((address, 443), hello::naming(BAD))?;
        sandbox.assert_cut((address, 7001))?;
        assert_echoes(&sandbox.connect((address, 7000))?, payload(20_000))?;
        // Closing with the echo unread makes a reset.
        sandbox.connect((address, 7000))?.write_all(&payload(20_000))?;
        drop(sandbox.connect((address, 443))?);
    }

    // Each thread, of which there is one for each core, keeps a socket ready for its next dial.
    let spare = std::thread::available_parallelism()?.get();
    wait_until("the worker's sockets close", || count(worker, "socket:") <= sockets + spare)?;
    assert!(count(worker, "pipe:") < pipes + ROUNDS, "pipes are pooled, but these grow with use");
    Ok(())
}

#[test]
fn a_server_may_speak_first() -> Result<()> {
    const BANNER: &[u8; 21] = b"220 mail.test ready\r\n";
    let lab = lab()?;
    lab.serve((lab.name(GOOD), 25), |mut client| {
        client.write_all(BANNER)?;
        client.echo()
    })?;
    let sandbox = allowing(&lab, &[&format!("{GOOD}:25")])?;

    let mut stream = sandbox.connect((sandbox.resolve(GOOD)?, 25))?;
    // A proxy that waited for the client would hold the banner until its deadline.
    stream.set_read_timeout(Some(HELLO_DEADLINE - Duration::from_secs(1)))?;
    let mut banner = [0; BANNER.len()];
    stream.read_exact(&mut banner)?;
    assert_eq!(&banner, BANNER);
    assert_echoes(&stream, "EHLO sandbox.test\r\n")
}

#[test]
fn an_event_stream_is_neither_buffered_nor_cut_by_a_silence() -> Result<()> {
    let lab = lab()?;
    let address = lab.name(GOOD);
    // The origins speak only when the test writes to its copy of their socket.
    let (hand_over, far_ends) = std::sync::mpsc::channel();
    for port in [80, 443, 7000] {
        let hand_over = hand_over.clone();
        lab.serve((address, port), move |client| {
            hand_over.send(client.socket().try_clone()?).map_err(io::Error::other)
        })?;
    }
    let sandbox = allowing(&lab, &[GOOD, RAW])?;
    sandbox.resolve(GOOD)?;

    let mut streams = Vec::new();
    for (port, opening) in openings() {
        let mut near = sandbox.connect((address, port))?;
        near.write_all(&opening)?;
        let mut far = far_ends.recv_timeout(outgate_lab::PATIENCE)?;
        assert_ne!(far.read(&mut [0; 4096])?, 0);
        far.write_all(
            b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n9\r\ndata: 1\n\n\r\n",
        )?;
        read_past(&mut near, "data: 1\n\n")?;
        streams.push((near, far));
    }
    thread::sleep(HELLO_DEADLINE + Duration::from_secs(2));
    for (mut near, mut far) in streams {
        far.write_all(b"9\r\ndata: 2\n\n\r\n")?;
        read_past(&mut near, "data: 2\n\n")?;
    }
    Ok(())
}

#[test]
fn a_reset_in_the_middle_of_a_body_arrives_as_a_reset() -> Result<()> {
    let lab = lab()?;
    let address = lab.name(GOOD);
    let (go_on, signal) = std::sync::mpsc::channel::<()>();
    let signal = std::sync::Arc::new(std::sync::Mutex::new(signal));
    for port in [80, 443, 7000] {
        let signal = signal.clone();
        lab.serve((address, port), move |mut client| {
            assert_ne!(client.read(&mut [0; 4096])?, 0);
            // With no length given, a clean close would pass for the body's end.
            client.write_all(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nthe first half")?;
            let _ = signal.lock().unwrap().recv();
            client.reset()
        })?;
    }
    let sandbox = allowing(&lab, &[GOOD, RAW])?;
    sandbox.resolve(GOOD)?;

    for (port, opening) in openings() {
        let mut stream = sandbox.connect((address, port))?;
        stream.write_all(&opening)?;
        read_past(&mut stream, "the first half")?;
        go_on.send(())?;
        let ending = stream.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
        assert_eq!(ending, Err(ErrorKind::ConnectionReset), "on port {port}");
        lab.journal().wait_for(&json!({"event": "close", "port": port, "ended": "reset"}))?;
    }
    Ok(())
}

#[test]
fn bulk_crosses_a_narrow_uplink_with_offloads_on() -> Result<()> {
    bulk_crosses_a_narrow_uplink(true)
}

#[test]
fn bulk_crosses_a_narrow_uplink_with_offloads_off() -> Result<()> {
    bulk_crosses_a_narrow_uplink(false)
}

fn bulk_crosses_a_narrow_uplink(offloads: bool) -> Result<()> {
    let lab = Lab::builder(OUTGATE).ipv6().mtu(1280).build()?;
    let addresses: [IpAddr; 2] = [lab.name(GOOD), "2001:db8::14".parse()?];
    lab.resolver().set(GOOD, addresses);
    let sandbox = allowing(&lab, &[GOOD, RAW])?;
    sandbox.network().set_mtu("eth0", 1500)?;
    sandbox.network().set_offloads("eth0", offloads)?;
    lab.host().set_offloads(Lab::UPLINK, offloads)?;
    lab.internet().set_offloads(Lab::UPLINK, offloads)?;
    let sent = payload(50_000_000);

    for address in addresses {
        lab.serve((address, 7000), Connection::echo)?;
        let stream = sandbox.connect((address, 7000))?;
        let mut echo = Vec::new();
        thread::scope(|scope| {
            scope.spawn(|| {
                (&stream).write_all(&sent).and_then(|()| stream.shutdown(Shutdown::Write))
            });
            (&stream).read_to_end(&mut echo)
        })?;
        assert!(echo == sent, "{} bytes came back from {address}", echo.len());
    }

    lab.web(addresses[0], |request| Response::new(200, request.body.clone()))?;
    let mut stream = sandbox.connect((addresses[0], 80))?;
    write!(stream, "PUT / HTTP/1.1\r\nHost: {GOOD}\r\nContent-Length: {}\r\n\r\n", sent.len())?;
    stream.write_all(&sent)?;
    assert!(Response::read(&mut BufReader::new(stream))?.body == sent, "HTTP changed the body");
    Ok(())
}

fn read_past(stream: &mut TcpStream, text: &str) -> Result<()> {
    let (mut seen, mut byte) = (Vec::new(), [0]);
    while !seen.ends_with(text.as_bytes()) {
        stream.read_exact(&mut byte).with_context(|| format!("{text:?} did not arrive"))?;
        seen.extend(byte);
    }
    Ok(())
}

fn count(process: Process, kind: &str) -> usize {
    process.descriptors().iter().filter(|target| target.starts_with(kind)).count()
}

const HELLO_DEADLINE: Duration = Duration::from_secs(5);
