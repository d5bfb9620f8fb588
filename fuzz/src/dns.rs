//! A sandbox's queries, and our replies.

use hickory_proto::op::{Message, MessageType, ResponseCode};
use outgate_policy::Hostname;
use outgate_proxy::fuzz::reply;

use crate::Target;

pub(crate) const TARGET: Target =
    Target { name: "dns", check, seeds, max_bytes: 600, uses_files: false };

/// The input is the number of addresses that the name has, and the query.
fn check(input: &[u8]) -> Option<()> {
    let (&addresses, bytes) = input.split_first()?;
    let is_query = bytes.len() >= 12 && bytes[2] & 0x80 == 0;
    let sent = reply(bytes, addresses % 100);
    assert_eq!(sent.is_some(), is_query, "a query gets a reply, and nothing else does");
    let sent = sent?;
    let reply = Message::from_vec(&sent).expect("our reply is a message");
    assert_eq!((&sent[..2], reply.metadata.message_type), (&bytes[..2], MessageType::Response));

    let query = Message::from_vec(bytes).ok();
    let room = query.as_ref().map_or(512, Message::max_payload).min(1232);
    assert!(sent.len() <= room.into(), "{} bytes exceed {room}", sent.len());
    if !matches!(reply.metadata.response_code, ResponseCode::NoError | ResponseCode::NXDomain) {
        assert_eq!(reply.answers, []);
        return None;
    }
    assert_eq!(reply.queries, query.expect("it was understood").queries);
    assert_eq!(reply.metadata.truncation, reply.answers.len() < usize::from(addresses % 100));

    // A dot within a label must not make two labels of it.
    let asked = &reply.queries[0].name;
    let name = Hostname::from_labels(asked.iter()).ok()?;
    let labels = name.as_str().split('.').map(Vec::from);
    assert!(labels.eq(asked.iter().map(<[u8]>::to_ascii_lowercase)));
    Some(())
}

fn seeds() -> Vec<Vec<u8>> {
    let query = |addresses: u8, options: &[u8]| {
        let header =
            [addresses, 0x12, 0x34, 1, 0, 0, 1, 0, 0, 0, 0, 0, (!options.is_empty()).into()];
        [&header, &b"\x03Api\x07example\x04test\0\0\x01\0\x01"[..], options].concat()
    };
    let cookie = b"\0\0\x29\x10\0\0\0\0\0\0\x0c\0\x0a\0\x0812345678";
    vec![query(1, b""), query(40, b""), query(0, cookie), query(90, cookie)]
}
