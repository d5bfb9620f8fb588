use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

type Read = Result<Option<(Option<Vec<u8>>, bool)>, Malformed>;

fn prefixed(width: usize, content: &[u8]) -> Vec<u8> {
    [&content.len().to_be_bytes()[size_of::<usize>() - width..], content].concat()
}

fn server_name(names: &[&[u8]]) -> (u16, Vec<u8>) {
    let entries: Vec<u8> =
        names.iter().flat_map(|name| [vec![0], prefixed(2, name)].concat()).collect();
    (0, prefixed(2, &entries))
}

fn message(extensions: &[(u16, Vec<u8>)]) -> Vec<u8> {
    let encode = |(kind, content): &(u16, Vec<u8>)| {
        [kind.to_be_bytes().to_vec(), prefixed(2, content)].concat()
    };
    let extensions: Vec<u8> = extensions.iter().flat_map(encode).collect();
    let fixed = [&[3, 3][..], &[7; 32], &[0], &[0, 2, 0x13, 1], &[1, 0]].concat();
    [vec![1], prefixed(3, &[fixed, prefixed(2, &extensions)].concat())].concat()
}

fn records(message: &[u8], size: usize) -> Vec<u8> {
    message.chunks(size).flat_map(|chunk| [vec![22, 3, 1], prefixed(2, chunk)].concat()).collect()
}

/// Reads `stream` as it would arrive in segments of `segment` bytes.
fn read(stream: &[u8], segment: usize) -> Read {
    let mut reader = HelloReader::default();
    for end in (segment..stream.len()).step_by(segment).chain([stream.len()]) {
        if let Some(hello) = reader.read(&stream[..end])? {
            return Ok(Some((hello.name.map(<[u8]>::to_vec), hello.ech)));
        }
    }
    Ok(None)
}

fn rustls_hello(name: &str) -> Vec<u8> {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, and none is needed here")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let config = rustls::ClientConfig::builder_with_provider(provider);
    let config = config
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(rustls::RootCertStore::empty());
    let name = name.to_owned().try_into().unwrap();
    let mut client =
        rustls::ClientConnection::new(Arc::new(config.with_no_client_auth()), name).unwrap();
    let mut stream = Vec::new();
    client.write_tls(&mut stream).unwrap();
    stream
}

fn other_extensions() -> impl Strategy<Value = Vec<(u16, Vec<u8>)>> {
    vec((1..0xfe0du16, (0..2000usize).prop_map(|size| vec![0; size])), 0..8)
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_name_is_the_same_however_the_hello_is_cut(
        name in vec(any::<u8>(), 1..300),
        mut extensions in other_extensions(),
        position: prop::sample::Index,
        ech: bool,
        record in prop_oneof![1..8usize, 8..=MAX_RECORD_BYTES],
        segment in prop_oneof![1..8usize, 8..4000usize],
    ) {
        extensions.extend(ech.then(|| (0xfe0d, vec![1; 200])));
        extensions.insert(position.index(extensions.len() + 1), server_name(&[&name]));
        let stream = records(&message(&extensions), record);
        prop_assert_eq!(read(&stream, segment), Ok(Some((Some(name), ech))));
        prop_assert_eq!(read(&stream[..stream.len() - 1], segment), Ok(None));
    }

    #[test]
    fn a_second_name_is_refused_wherever_it_stands(mut extensions in other_extensions(), first: prop::sample::Index) {
        extensions.insert(first.index(extensions.len() + 1), server_name(&[b"a.test"]));
        extensions.push(server_name(&[b"b.test"]));
        prop_assert_eq!(read(&records(&message(&extensions), 1000), 1000), Err(Malformed));
    }

    /// Whenever both accept a damaged hello, they see the same name.
    #[test]
    fn rustls_never_sees_another_name(damage in vec(any::<(prop::sample::Index, u8)>(), 0..4)) {
        let mut stream = rustls_hello("name.example.test");
        for (position, byte) in &damage {
            *position.get_mut(&mut stream) = *byte;
        }
        let mut acceptor = rustls::server::Acceptor::default();
        acceptor.read_tls(&mut stream.as_slice()).unwrap();
        let ours = read(&stream, 100);
        prop_assert!(!damage.is_empty() || matches!(ours, Ok(Some((Some(_), false)))));
        if let (Ok(Some(theirs)), Ok(Some((ours, _)))) = (acceptor.accept(), ours)
            && let Some(theirs) = theirs.client_hello().server_name()
        {
            prop_assert_eq!(ours.map(|name| name.to_ascii_lowercase()), Some(theirs.into()));
        }
    }

    #[test]
    fn noise_gives_the_same_result_whole_or_in_pieces(noise in vec(prop_oneof![0..4u8, any::<u8>()], 0..200)) {
        let stream = records(&[vec![1], prefixed(3, &noise)].concat(), 50);
        prop_assert_ne!(read(&stream, 1), Ok(None));
        prop_assert_eq!(read(&stream, 1), read(&stream, stream.len()));
    }
}

#[test]
fn ambiguous_and_oversized_hellos_are_refused() {
    let good = message(&[server_name(&[b"a.test"])]);
    let interrupted =
        [records(&good[..10], 10), vec![21, 3, 3, 0, 2, 1, 0], records(&good[10..], 99)];
    for (case, stream) in [
        ("two names in one list", records(&message(&[server_name(&[b"a.test", b"b.test"])]), 999)),
        ("two hellos in one record", records(&good.repeat(2), 999)),
        ("an alert between its records", interrupted.concat()),
        ("an empty record", vec![22, 3, 1, 0, 0]),
        ("another message", records(&[2, 0, 0, 0], 4)),
        ("too long a message", records(&[1, 1, 0, 1], 4)),
        ("too many records", records(&message(&[(21, vec![0; 30_000])]), 1)),
    ] {
        assert_eq!(read(&stream, 512), Err(Malformed), "{case}");
    }
}

#[test]
fn a_hello_may_have_no_name_and_be_followed_by_early_data() {
    let stream = [records(&message(&[]), 999), vec![23, 3, 3, 0, 1, 0]].concat();
    assert_eq!(read(&stream, 999), Ok(Some((None, false))));
}
