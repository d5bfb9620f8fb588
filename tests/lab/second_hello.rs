//! A second ClientHello, which an origin may ask for, must name what the first did.

use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use outgate_lab::Origin;
use rustls::crypto::ring::DEFAULT_KX_GROUPS;
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, ClientConnection, HandshakeKind, ServerConnection, Stream};
use sha2::{Digest, Sha256};

use crate::support::*;

#[test]
fn a_second_hello_cannot_change_the_name() -> Result<()> {
    let lab = lab()?;
    let (origin, sandbox) = (Scripted::start(&lab, retry_request())?, allowing(&lab, &RULES)?);
    let (first, mut twins) = (hello::naming(GOOD), Vec::new());
    let preludes = [&[][..], CHANGE, EARLY_DATA, WARNING, &[CHANGE, EARLY_DATA].concat()];

    for (port, prelude) in PORTS.iter().flat_map(|&port| preludes.map(|it| (port, it))) {
        for (is_asked_for, record_size) in [(true, 999), (true, 7), (false, 999), (false, 7)] {
            let send = |name: &str| {
                let message = hello::message(&[hello::server_names(&[name.as_bytes()])]);
                let second: Vec<_> = message.chunks(record_size).flat_map(hello::record).collect();
                let stream = [&first, prelude, &second].concat();
                let pause = if is_asked_for { first.len() } else { stream.len() };
                anyhow::Ok((origin.send(&sandbox, port, &stream, pause)?, stream))
            };
            assert_reset(send(BAD)?.0);
            let (_open, bytes) = send(GOOD)?;
            let earlier = twins.iter().filter(|it| **it == bytes).count();
            wait_until("the twin arrive", || origin.count(&bytes) > earlier)?;
            twins.push(bytes);
        }
    }

    let journal = lab.journal();
    let mismatch = json!({"event": "connect", "host": BAD, "reason": "name-mismatch"});
    let closed = json!({"event": "close", "host": GOOD, "ended": "revoked"});
    wait_until("a denial and a close for each", || {
        [journal.count(&mismatch), journal.count(&closed)] == [twins.len() as u64; 2]
    })?;
    // Of a refused hello, not even the first record is sent.
    let allowed = preludes.map(|prelude| [&first, prelude].concat());
    for bytes in origin.received().iter().filter(|bytes| !twins.contains(bytes)) {
        assert!(allowed.iter().any(|it| it.starts_with(bytes)), "the origin got {bytes:?}");
    }
    Ok(())
}

#[test]
fn a_second_hello_cannot_hide_or_drop_the_name() -> Result<()> {
    let lab = lab()?;
    let (origin, sandbox) = (Scripted::start(&lab, retry_request())?, allowing(&lab, &RULES)?);
    let message = |name: &str| hello::message(&[hello::server_names(&[name.as_bytes()])]);
    let (first, bad) = (hello::naming(GOOD), hello::naming(BAD));
    let [head, tail] = [&message(BAD)[..9], &message(BAD)[9..]].map(hello::record);

    let second_flights = [
        ("name-mismatch", hello::record(&hello::message(&[]))),
        ("malformed-hello", hello::record(&[message(GOOD), message(BAD)].concat())),
        ("malformed-hello", hello::record(&[&[11, 0, 0, 0][..], &message(BAD)].concat())),
        ("malformed-hello", [&head, CHANGE, &tail].concat()),
        ("malformed-hello", [&first[..], &bad].concat()),
    ];
    for port in PORTS {
        for (reason, flight) in &second_flights {
            let denial = json!({"event": "connect", "verdict": "deny", "reason": reason});
            let before = lab.journal().count(&denial);
            assert_reset(origin.send(
                &sandbox,
                port,
                &[&first[..], flight].concat(),
                first.len(),
            )?);
            wait_until(reason, || lab.journal().count(&denial) == before + 1)?;
        }
        // In the first hello's own record, which is refused as a whole.
        let both = hello::record(&[message(GOOD), message(BAD)].concat());
        hello::assert_access_denied(&sandbox.offer((sandbox.resolve(GOOD)?, port), both)?);
    }

    let honest = first.repeat(2);
    assert!(origin.received().iter().all(|bytes| honest.starts_with(bytes)));
    let twin = [&first, CHANGE, &first].concat();
    let _open = origin.send(&sandbox, 443, &twin, first.len())?;
    Ok(wait_until("the twin arrive", || origin.count(&twin) == 1)?)
}

#[test]
fn the_watch_lasts_until_the_client_encrypts() -> Result<()> {
    let lab = lab()?;
    let origin = Scripted::start(&lab, server_hello(&[7; 32]))?;
    let sandbox = allowing(&lab, &RULES)?;
    let (first, bad) = (hello::naming(GOOD), hello::naming(BAD));
    let key_exchange = hello::record(&[16, 0, 0, 1, 1]);

    for port in PORTS {
        for between in [&key_exchange[..], &[], UNKNOWN_RECORD] {
            let stream = [&first, between, &bad].concat();
            assert_reset(origin.send(&sandbox, port, &stream, first.len())?);
        }
    }
    let honest = [&first[..], &key_exchange].concat();
    assert!(origin.received().iter().all(|bytes| honest.starts_with(bytes)));

    // From here on, any bytes are ciphertext to the origin.
    let stream = [&honest, CHANGE, &hello::record(&[1; 40]), &payload(40_000)].concat();
    let _open = origin.send(&sandbox, 443, &stream, first.len())?;
    Ok(wait_until("it all arrive", || origin.count(&stream) == 1)?)
}

#[test]
fn early_data_a_retry_behind_it_and_tls_1_2_work_on_either_kind_of_port() -> Result<()> {
    for (easy, picky) in [(443, 8443), (8443, 443)] {
        let lab = lab()?;
        let address = lab.name(GOOD);
        for (port, groups) in [(easy, DEFAULT_KX_GROUPS), (picky, &DEFAULT_KX_GROUPS[1..])] {
            let mut config = Arc::unwrap_or_clone(lab.authority().server(groups)?);
            config.max_early_data_size = 1 << 16;
            let config = Arc::new(config);
            lab.serve((address, port), move |mut client| {
                let mut session =
                    ServerConnection::new(config.clone()).map_err(io::Error::other)?;
                Stream::new(&mut session, &mut client).read_exact(&mut [0])?;
                let mut early = Vec::new();
                session.early_data().map(|mut data| data.read_to_end(&mut early)).transpose()?;
                Stream::new(&mut session, &mut client).write_all(&early.len().to_be_bytes())
            })?;
        }
        let sandbox = allowing(&lab, &RULES)?;
        sandbox.resolve(GOOD)?;
        // Says what was offered early, what of it the origin took, and how the handshake went.
        let visit = |config: &Arc<ClientConfig>, port: u16| {
            let mut session = ClientConnection::new(config.clone(), GOOD.try_into()?)?;
            let offered = session.early_data().map(|mut it| it.write(&payload(EARLY)));
            let (mut socket, mut taken) = (sandbox.connect((address, port))?, [0; 8]);
            let mut stream = Stream::new(&mut session, &mut socket);
            stream.write_all(b"?")?;
            stream.read_exact(&mut taken)?;
            anyhow::Ok((
                offered.transpose()?,
                usize::from_be_bytes(taken),
                session.handshake_kind(),
            ))
        };

        let mut config = lab.authority().client(&[&TLS13])?;
        config.enable_early_data = true;
        let (config, old) = (Arc::new(config), Arc::new(lab.authority().client(&[&TLS12])?));
        assert_eq!(visit(&config, easy)?, (None, 0, Some(HandshakeKind::Full)));
        assert_eq!(visit(&config, easy)?, (Some(EARLY), EARLY, Some(HandshakeKind::Resumed)));
        let retried = Some(HandshakeKind::FullWithHelloRetryRequest);
        assert_eq!(visit(&config, picky)?, (Some(EARLY), 0, retried));
        assert_eq!(visit(&old, easy)?, (None, 0, Some(HandshakeKind::Full)));
        assert_eq!(visit(&old, easy)?, (None, 0, Some(HandshakeKind::Resumed)));
    }
    Ok(())
}

/// An origin that gives one answer to the first bytes, and then only listens.
struct Scripted {
    answer: Vec<u8>,
    origins: Vec<Origin>,
}

impl Scripted {
    fn start(lab: &Lab, answer: Vec<u8>) -> Result<Self> {
        let address = lab.name(GOOD);
        let serve = |port| {
            let answer = answer.clone();
            lab.serve((address, port), move |mut client| {
                client.fill_buf()?;
                client.write_all(&answer)?;
                io::copy(&mut client, &mut io::sink()).map(drop)
            })
        };
        let origins = PORTS.into_iter().map(serve).collect::<Result<_, _>>()?;
        Ok(Self { answer, origins })
    }

    /// Sends `bytes`, of which those from `pause` on wait for the origin's answer.
    fn send(&self, sandbox: &Sandbox, port: u16, bytes: &[u8], pause: usize) -> Result<TcpStream> {
        let mut stream = sandbox.connect((sandbox.resolve(GOOD)?, port))?;
        stream.write_all(&bytes[..pause])?;
        if pause < bytes.len() {
            stream.read_exact(&mut vec![0; self.answer.len()])?;
            stream.write_all(&bytes[pause..])?;
        }
        Ok(stream)
    }

    /// How many connections brought exactly `bytes`.
    fn count(&self, bytes: &[u8]) -> usize {
        self.received().iter().filter(|received| *received == bytes).count()
    }

    fn received(&self) -> Vec<Vec<u8>> {
        self.origins.iter().flat_map(Origin::visits).map(|visit| visit.received).collect()
    }
}

#[track_caller]
fn assert_reset(mut stream: TcpStream) {
    let ending = stream.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
    assert_eq!(ending, Err(ErrorKind::ConnectionReset));
}

fn retry_request() -> Vec<u8> {
    [&server_hello(&Sha256::digest("HelloRetryRequest")), CHANGE].concat()
}

fn server_hello(random: &[u8]) -> Vec<u8> {
    hello::record(&[&[2, 0, 0, 38, 3, 3], random, &[0, 0x13, 1, 0]].concat())
}

/// A `tls` port and a `tcp` port.
const PORTS: [u16; 2] = [443, 8443];
const RULES: [&str; 2] = [GOOD, "good.example.test:8443"];
const CHANGE: &[u8] = &[20, 3, 3, 0, 1, 1];
const EARLY_DATA: &[u8] = &[23, 3, 3, 0, 3, 22, 3, 1];
const WARNING: &[u8] = &[21, 3, 3, 0, 2, 1, 90];
const UNKNOWN_RECORD: &[u8] = &[99, 3, 3, 0, 1, 0];
/// More than a record, and than a read.
const EARLY: usize = 20_000;
