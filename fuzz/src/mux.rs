//! A guest's stream of frames, beside a plain reading of the protocol.

use outgate_runner::fuzz::{Heard, hear, recode};

use crate::Target;

pub(crate) const TARGET: Target =
    Target { name: "mux", check, seeds, max_bytes: 1024, uses_files: false };

/// Each channel gets its own bytes in order, and nothing that follows a broken frame.
fn check(stream: &[u8]) -> Option<()> {
    let mut expected = <[Heard; 2]>::default();
    let mut rest = stream;
    while let Some((channel, kind, stdio, body)) = frame(&mut rest) {
        let Some(channel) = expected.get_mut(channel) else { continue };
        match kind {
            DATA => channel.streams[stdio].extend(body),
            CREDIT if body.len() < 4 => break,
            CREDIT | END => {}
            _ if channel.messages.len() == MAX_MESSAGES => {}
            _ => channel.messages.push((kind, body.to_vec())),
        }
    }
    assert_eq!(hear(stream).expect("a socket holds the stream"), expected);

    for (_, body) in expected.iter().flat_map(|channel| &channel.messages) {
        let [launch, order, report] = recode(body);
        assert!(order.iter().chain(&report).all(|written| written == body));
        assert!(launch.iter().all(|written| recode(written)[0] == launch));
    }
    (expected != <[Heard; 2]>::default()).then_some(())
}

fn frame<'a>(rest: &mut &'a [u8]) -> Option<(usize, u8, usize, &'a [u8])> {
    let &[a, b, c, d, kind @ ..=7, stdio @ ..=2, e, f, g, h] = rest.split_off(..10)? else {
        return None;
    };
    let [channel, length] = [[a, b, c, d], [e, f, g, h]].map(|it| u32::from_le_bytes(it) as usize);
    Some((channel, kind, stdio.into(), rest.split_off(..length)?))
}

fn seeds() -> Vec<Vec<u8>> {
    let frame = |channel, kind, stdio, body: &[u8]| {
        let length = u8::try_from(body.len()).expect("the body is short");
        [&[channel, 0, 0, 0, kind, stdio, length, 0, 0, 0], body].concat()
    };
    let list = b"\x01\0\0\0\x02\0\0\0sh".repeat(3);
    let launch = [&list[..], b"\x01\0\0\0/\x08\0\0\0uid.gid.T\x18\0\x50\0"].concat();
    assert_eq!(recode(&launch)[0].as_ref(), Some(&launch));
    let output = [frame(1, DATA, 1, b"out"), frame(1, DATA, 2, b"err"), frame(1, END, 1, b"")];
    vec![
        [frame(0, 0, 0, b""), output.concat(), frame(1, 7, 0, b"E\x01")].concat(),
        [frame(0, 2, 0, &launch), frame(0, CREDIT, 0, &[0, 0, 1, 0]), frame(0, 6, 0, &[9])]
            .concat(),
    ]
}

const DATA: u8 = 3;
const CREDIT: u8 = 4;
const END: u8 = 5;
const MAX_MESSAGES: usize = 32;
