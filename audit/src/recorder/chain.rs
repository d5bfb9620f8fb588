//! Turns entries into numbered, hash-chained lines of printable ASCII.
//!
//! A line is the JSON of an [`outgate_api::record::Record`], put together from parts because most
//! of it repeats.

use std::io::Write;

use jiff::Timestamp;
use outgate_api::record::{Entry, VERSION};
use ring::digest::{SHA256, digest};
use serde::Serialize;

use crate::printable;

pub(super) struct HashChain {
    /// The fields `node` and `stream`.
    origin: Vec<u8>,
    /// A line up to the value of `seq`.
    head: Vec<u8>,
    seq: u64,
    /// The hash of the last line, in hex.
    prev: [u8; 64],
}

impl HashChain {
    pub(super) fn new(node: &str, stream: &str) -> Self {
        let mut origin = Vec::from(r#""node":"#);
        encode(&node, &mut origin);
        origin.extend_from_slice(br#","stream":"#);
        encode(&stream, &mut origin);
        Self { origin, head: Vec::new(), seq: 0, prev: [b'0'; 64] }
    }

    pub(super) fn set_time(&mut self, now: Timestamp) {
        self.head.clear();
        write!(self.head, r#"{{"v":{VERSION},"time":"{now:.6}","#).expect(IN_MEMORY);
        self.head.extend_from_slice(&self.origin);
        self.head.extend_from_slice(br#","seq":"#);
    }

    pub(super) fn append(&mut self, entry: &Entry, out: &mut Vec<u8>) {
        let start = out.len();
        self.seq += 1;
        out.extend_from_slice(&self.head);
        encode(&self.seq, out);
        out.push(b',');
        let fields = out.len();
        entry.write_fields(out).expect(IN_MEMORY);
        make_printable(out, fields);

        out.extend_from_slice(br#","prev":""#);
        out.extend_from_slice(&self.prev);
        out.extend_from_slice(br#""}"#);
        // ring's is twice as fast as sha2's on processors without the SHA extensions.
        hex::encode_to_slice(digest(&SHA256, &out[start..]), &mut self.prev)
            .expect("32 bytes are 64 digits");
        out.push(b'\n');
    }
}

fn encode(value: &impl Serialize, out: &mut Vec<u8>) {
    let start = out.len();
    serde_json::to_writer(&mut *out, value).expect(IN_MEMORY);
    make_printable(out, start);
}

/// Escapes the JSON from `start` on.
fn make_printable(out: &mut Vec<u8>, start: usize) {
    if let Some(escaped) = printable::escape(&out[start..]) {
        out.splice(start.., escaped.into_bytes());
    }
}

const IN_MEMORY: &str = "plain data can always be written to memory";
