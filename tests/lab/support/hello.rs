//! ClientHellos made byte by byte.

/// A whole hello for `name`, in one record.
pub(crate) fn naming(name: impl AsRef<[u8]>) -> Vec<u8> {
    record(&message(&[server_names(&[name.as_ref()])]))
}

/// The handshake message with these extensions, after those that every TLS 1.3 client sends.
pub(crate) fn message(extensions: &[Vec<u8>]) -> Vec<u8> {
    let usual = [
        extension(10, &[0, 2, 0, 0x1d]), // groups: x25519
        extension(13, &[0, 2, 4, 3]),    // signatures: ECDSA with P-256
        extension(43, &[2, 3, 4]),       // versions: 1.3
    ];
    let body = [
        &[3, 3][..],         // legacy version
        &[0x5a; 32],         // random
        &[0],                // no session
        &[0, 2, 0x13, 0x01], // TLS_AES_128_GCM_SHA256
        &[1, 0],             // no compression
        &sized(&[usual.concat(), extensions.concat()].concat()),
    ];
    [&[1, 0][..], &sized(&body.concat())].concat()
}

pub(crate) fn server_names(names: &[&[u8]]) -> Vec<u8> {
    let list: Vec<u8> = names.iter().flat_map(|name| [vec![0], sized(name)].concat()).collect();
    extension(0, &sized(&list))
}

/// A hybrid post-quantum key share of any size.
pub(crate) fn key_share(size: usize) -> Vec<u8> {
    extension(51, &sized(&[&[0x11, 0xec][..], &sized(&super::payload(size))].concat()))
}

/// An outer ECH extension with meaningless content, as browsers send when they have no key.
pub(crate) fn grease_ech() -> Vec<u8> {
    extension(0xfe0d, &[&[0, 0, 1, 0, 1, 42][..], &sized(&[7; 32]), &sized(&[9; 176])].concat())
}

/// A handshake record around any part of a message.
pub(crate) fn record(fragment: &[u8]) -> Vec<u8> {
    [&[22, 3, 1][..], &sized(fragment)].concat()
}

/// The reply is the fatal alert `access_denied` and nothing else.
#[track_caller]
pub(crate) fn assert_access_denied(reply: &[u8]) {
    assert!(matches!(reply, [21, 3, _, 0, 2, 2, 49]), "the reply was {reply:?}");
}

fn extension(kind: u16, data: &[u8]) -> Vec<u8> {
    [&kind.to_be_bytes()[..], &sized(data)].concat()
}

fn sized(bytes: &[u8]) -> Vec<u8> {
    let length = u16::try_from(bytes.len()).expect("a hello's parts fit a 16-bit length");
    [&length.to_be_bytes()[..], bytes].concat()
}
