//! The TLS records that follow a ClientHello, from the client and from the origin.

use outgate_proxy::fuzz::follow;

use crate::{Target, piece_size, prefixed, take};

pub(crate) const TARGET: Target =
    Target { name: "records", check, seeds, max_bytes: 600, uses_files: false };

/// The input is the origin's bytes, after their length, and then the client's.
fn check(input: &[u8]) -> Option<()> {
    let mut client = input;
    let origin = take(&mut client)?;
    let (is_answered, passed) = follow(origin, client, usize::MAX);
    assert_eq!(follow(origin, client, piece_size(input)), (is_answered, passed), "cuts matter");

    // What a server would make of it: whole records, and in them no message that is a hello.
    let (mut records, mut messages) = (&client[..passed], Vec::new());
    while let Some((&[kind, _, _, high, low], rest)) = records.split_first_chunk() {
        let (content, rest) = rest.split_at(u16::from_be_bytes([high, low]).into());
        assert!(is_answered || kind != HANDSHAKE, "a handshake record came before the answer");
        messages.extend(content.iter().filter(|_| kind == HANDSHAKE));
        records = rest;
    }
    assert_eq!(records, [0_u8; 0]);
    let mut start = 0;
    while let Some(&kind) = messages.get(start) {
        assert_ne!(kind, CLIENT_HELLO);
        let Some(size) = messages.get(start + 1..start + 4) else { break };
        start += 4 + size.iter().fold(0, |sum, &byte: &u8| sum << 8 | usize::from(byte));
    }
    (passed > 0).then_some(())
}

fn seeds() -> Vec<Vec<u8>> {
    let record = |kind, content: &[u8]| [vec![kind, 3, 3], prefixed(2, content)].concat();
    let accepted = record(HANDSHAKE, &[&[2, 0, 0, 34, 3, 3][..], &[7; 32]].concat());
    let flight = [record(HANDSHAKE, &[11, 0, 0, 2, 1]), record(HANDSHAKE, &[1, 16, 0, 0, 0])];
    let early = [record(20, &[1]), record(23, b"early"), record(HANDSHAKE, &[CLIENT_HELLO])];
    vec![[prefixed(1, &accepted), flight.concat()].concat(), [vec![0], early.concat()].concat()]
}

const HANDSHAKE: u8 = 22;
const CLIENT_HELLO: u8 = 1;
