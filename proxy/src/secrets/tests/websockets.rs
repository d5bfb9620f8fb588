//! Frames from the host, as the sandbox reads them.

use proptest::prelude::*;
use tokio::io::AsyncReadExt;

use super::*;
use crate::secrets::coding::Encoder;
use crate::secrets::mask_stream::MAX_GATHERED_BYTES;

const DEFLATE: Pairs = &[("sec-websocket-extensions", "permessage-deflate; a=1")];

fn frame(first: u8, payload: impl AsRef<[u8]>) -> Vec<u8> {
    let length = match (payload.as_ref().len() as u64).to_be_bytes() {
        [0, 0, 0, 0, 0, 0, 0, short @ ..126] => vec![short],
        [0, 0, 0, 0, 0, 0, high, low] => vec![126, high, low],
        long => [&[127][..], &long].concat(),
    };
    [&[first][..], &length, payload.as_ref()].concat()
}

fn upgrade(fixture: &SecretFixture, pairs: Pairs) -> Result<WebSocketMasker, Withheld> {
    fixture.masker().upgrade(&mut response(pairs, whole("")).into_parts().0)
}

/// Reads `sent` in pieces of `size` bytes.
fn read(pairs: Pairs, sent: &[u8], size: usize) -> Vec<u8> {
    let frames = upgrade(&SecretFixture::new(), pairs).unwrap();
    let (mut masked, mut all) = (MaskedReader::new(sent, Some(Box::new(frames))), Vec::new());
    let mut piece = vec![0; size];
    while let length @ 1.. = masked.read(&mut piece).now_or_never().unwrap().unwrap() {
        all.extend(piece.iter().take(length));
    }
    all
}

#[test]
fn messages_fragments_and_control_frames_are_masked() {
    let (start, end) = VALUE.split_at(9);
    let (sent, expected): (Vec<_>, Vec<_>) = [
        (frame(0x81, "ends in k3y"), frame(0x81, "ends in k3y")),
        (frame(0x81, ""), frame(0x81, "")),
        (frame(0x81, VALUE), frame(0x81, PLACEHOLDER)),
        (frame(0x82, VALUE), frame(0x82, PADDED)),
        (frame(0x01, format!("a {start}")), frame(0x01, "a ")),
        (frame(0x89, VALUE), frame(0x89, PADDED)),
        (frame(0x80, end), frame(0x80, PLACEHOLDER)),
        (frame(0x88, format!("\x03\x7f{VALUE}")), frame(0x88, format!("\x03\x7f{PADDED}"))),
    ]
    .into_iter()
    .unzip();
    for size in [1, 3, 1000] {
        assert_eq!(read(&[], &sent.concat(), size), expected.concat());
    }
}

#[test]
fn a_long_frame_stays_one_frame() {
    let ((start, end), long) = (VALUE.split_at(9), " ".repeat(MAX_GATHERED_BYTES));
    let sent =
        [frame(0x01, start), frame(0x80, format!("{end}{long}{VALUE}")), frame(0x81, "next")];
    let masked =
        [frame(0x01, ""), frame(0x80, format!("{PADDED}{long}{PADDED}")), frame(0x81, "next")];
    assert!(read(&[], &sent.concat(), 8192) == masked.concat());
}

#[test]
fn compressed_messages_are_masked_with_the_context_that_they_share() {
    let mut encoder = Encoder::new(Coding::Raw);
    let mut deflate = |text: &str| {
        encoder.pass(text.as_bytes()).unwrap().strip_suffix(b"\0\0\xff\xff").unwrap().to_vec()
    };
    let (first, second) = (deflate(VALUE), deflate(&format!("again {VALUE}")));
    let finished = [&Coding::Raw.encode(VALUE.as_bytes()).unwrap()[..], &[0]].concat();
    let sent = [frame(0xc1, first), frame(0x41, ""), frame(0x80, second)];
    let masked = [frame(0x81, PLACEHOLDER), frame(0x01, ""), frame(0x80, "again stand-in")];
    assert_eq!(read(DEFLATE, &sent.concat(), 5), masked.concat());
    let twice = read(DEFLATE, &frame(0xc1, finished).repeat(2), 5);
    assert_eq!(twice, frame(0x81, PLACEHOLDER).repeat(2));
}

#[test]
fn what_cannot_be_read_ends_the_connection_and_says_why() {
    for unknown in [("sec-websocket-extensions", "x-zip"), ("upgrade", "x-other")] {
        assert!(matches!(upgrade(&SecretFixture::new(), &[unknown]), Err(Withheld::Unknown(..))));
    }
    let reason = "outgate withheld a message: it is not valid WebSocket framing, and so cannot be \
        searched for secrets";
    let close = frame(0x88, [b"\x03\xea", reason.as_bytes()].concat());
    for bad in [frame(0xc1, VALUE), frame(0xa1, VALUE), frame(0x80, VALUE), b"\x81\x81maskx".into()]
    {
        let sent = [frame(0x81, "good"), bad, frame(0x81, "lost")].concat();
        assert_eq!(read(&[], &sent, 1000), [frame(0x81, "good"), close.clone()].concat());
    }
}

proptest! {
    #[test]
    fn any_frames_are_read_alike_however_they_are_cut(
        frames in prop::collection::vec((
            prop::sample::select(&[0x00, 0x01, 0x41, 0x80, 0x81, 0x82, 0x89, 0xc1][..]),
            prop::collection::vec(any::<u8>(), 0..9),
        ), 0..6),
    ) {
        let sent: Vec<_> = frames.into_iter().flat_map(|(first, data)| frame(first, data)).collect();
        prop_assert_eq!(read(DEFLATE, &sent, 1), read(DEFLATE, &sent, 1000));
    }
}
