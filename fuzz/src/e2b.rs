//! What `outgate serve` reads from its callers, and from the tools in a sandbox.

use flate2::Compression;
use outgate_integrations::e2b::fuzz;
use outgate_policy::Mode;
use serde_json::json;

use crate::{Target, block_on, gzip, piece_size, texts};

pub(crate) const STREAMS: Target = Target {
    name: "e2b-streams",
    check: streams,
    seeds: stream_seeds,
    max_bytes: 4096,
    uses_files: false,
};
pub(crate) const REQUESTS: Target = Target {
    name: "e2b-requests",
    check: requests,
    seeds: request_seeds,
    max_bytes: 8192,
    uses_files: false,
};

/// The messages do not depend on how the bytes arrive, and can be framed again.
fn streams(input: &[u8]) -> Option<()> {
    let read = |bytes, size| block_on(fuzz::messages(bytes, size));
    let (messages, is_whole) = read(input, input.len());
    assert_eq!(read(input, piece_size(input)), (messages.clone(), is_whole));
    if messages.iter().all(|it| it.to_string().len() <= 1024) {
        let framed = fuzz::stream(&messages);
        let (again, is_whole) = block_on(fuzz::messages(&framed, 7));
        assert_eq!((again.len(), is_whole), (messages.len(), true));
        let cut = framed.split_last().map(|(_, cut)| block_on(fuzz::messages(cut, 7)).1);
        assert_ne!(cut, Some(true), "a stream that was cut passes for whole");
    }
    is_whole.then_some(())
}

fn requests(input: &[u8]) -> Option<()> {
    assert!(!fuzz::is_signed(input));
    assert!(fuzz::inflate(input) <= 5 << 20, "gzip expands in one step");
    block_on(fuzz::records(input));
    let files = [input.len(), piece_size(input)].map(|size| block_on(fuzz::files(input, size)));
    if let [Some(whole), Some(pieced)] = &files {
        assert_eq!(whole, pieced);
    }
    if let Some(policy) = fuzz::narrowing(input) {
        let opens = (policy.rule_counts().0, policy.ask_count(), policy.mode());
        assert_eq!(opens, (0, 0, Mode::Enforce), "a caller's options allow something");
    }
    Some(())
}

fn stream_seeds() -> Vec<Vec<u8>> {
    let start =
        json!({ "process": { "cmd": "/bin/bash", "args": ["-l", "-c", "id"] }, "stdin": false });
    let input = [json!({ "start": { "process": { "pid": 7 } } }), json!({ "keepalive": {} })];
    vec![fuzz::stream(&[start]), [fuzz::stream(&input), b"\x02\0\0\0\x02{}".into()].concat()]
}

fn request_seeds() -> Vec<Vec<u8>> {
    let part =
        "--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"/a%22\"\r\n\r\ntext\r\n";
    let mut seeds = texts(&[
        &format!("{part}{part}--b--\r\n"),
        "path=a&username=root&signature=v1_AAAA&signature_expiration=99999999999",
        "3000-e2b00112233445566778899.sandboxes.test:8443",
        "\x22\0\0\0/a\x0033188\x004\x00user\x00user\x001000000\x00/b\0\x03\0\0\x001\0a",
        r#"{"allowOut": ["*.a.test", "192.0.2.0/25"], "denyOut": ["0.0.0.0/0"]}"#,
        r#"{"allowOut": ["192.0.2.7"], "denyOut": ["192.0.2.0/24", "2001:db8::/32"]}"#,
        r#"{"rules": {"a.test": [{"transform": {"headers": {"Authorization": "Bearer hunter2"}}}]}}"#,
    ]);
    seeds.push(gzip(&[0; 6 << 20], Compression::best()));
    seeds
}
