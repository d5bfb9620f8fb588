//! Parses a sandbox's DNS query, and encodes the reply.

use hickory_proto::op::{Edns, Message, MessageType, Metadata, OpCode, Query, ResponseCode};
use hickory_proto::rr::rdata::opt::EdnsOption;
use hickory_proto::rr::{DNSClass, RData, Record};
use outgate_policy::Reason;

use crate::resolver::{HEADER_BYTES, IS_RESPONSE, MAX_UDP_BYTES};

#[derive(Clone, Copy)]
pub(super) enum DnsTransport {
    Udp,
    Tcp,
}

/// A reply that is being built.
pub(super) struct DnsReply {
    message: Message,
    /// The size of the largest reply that the client can take.
    room: usize,
}

impl DnsReply {
    /// Parses a query, and starts its reply. Also returns the one question, or the code to refuse it
    /// with. Returns `None` if the bytes do not even begin like a query.
    pub(super) fn to(
        bytes: &[u8],
        transport: DnsTransport,
    ) -> Option<(Self, Result<Query, ResponseCode>)> {
        let &[high, low, flags, ..] = bytes.first_chunk::<HEADER_BYTES>()?;
        if flags & IS_RESPONSE != 0 {
            return None;
        }
        let query = Message::from_vec(bytes).ok();
        let unread =
            Metadata::new(u16::from_be_bytes([high, low]), MessageType::Query, OpCode::Query);
        let mut message = Message::response(unread.id, OpCode::Query);
        message.metadata =
            Metadata::response_from_request(query.as_ref().map_or(&unread, |q| &q.metadata));
        message.metadata.recursion_available = true;
        if query.as_ref().is_some_and(|query| query.edns.is_some()) {
            message.edns.insert(Edns::new()).set_max_payload(MAX_UDP_BYTES);
        }
        let room = match transport {
            DnsTransport::Udp => {
                query.as_ref().map_or(512, Message::max_payload).min(MAX_UDP_BYTES)
            }
            DnsTransport::Tcp => u16::MAX,
        };
        let question = query.ok_or(ResponseCode::FormErr).and_then(|query| {
            let [question] =
                <[Query; 1]>::try_from(query.queries).map_err(|_| ResponseCode::FormErr)?;
            message.queries.push(question.clone());
            let ordinary =
                query.metadata.op_code == OpCode::Query && question.query_class == DNSClass::IN;
            if ordinary { Ok(question) } else { Err(ResponseCode::NotImp) }
        });
        Some((Self { message, room: room.into() }, question))
    }

    /// Adds an answer under the name that was asked for, so that the sandbox never sees an alias.
    pub(super) fn add(&mut self, question: &Query, ttl: u32, data: RData) {
        self.message.answers.push(Record::from_rdata(question.name.clone(), ttl, data));
    }

    /// Adds the reason as the extended error "Blocked" of RFC 8914, if the client speaks EDNS.
    pub(super) fn explain(&mut self, reason: Reason) {
        const EXTENDED_ERROR: u16 = 15;
        const BLOCKED: [u8; 2] = 15u16.to_be_bytes();
        if let Some(edns) = &mut self.message.edns {
            let text = [&BLOCKED[..], b"outgate: ", reason.message().as_bytes()].concat();
            edns.options_mut().insert(EdnsOption::Unknown(EXTENDED_ERROR, text));
        }
    }

    /// Encodes the reply. If it is too large, it keeps the answers that fit and is marked truncated.
    pub(super) fn encode(mut self, code: ResponseCode) -> Option<Vec<u8>> {
        self.message.metadata.response_code = code;
        loop {
            let bytes = self.message.to_vec().ok()?;
            let (count, excess) =
                (self.message.answers.len(), bytes.len().saturating_sub(self.room));
            if excess == 0 || count == 0 {
                return Some(bytes);
            }
            self.message
                .answers
                .truncate(count.saturating_sub(excess.div_ceil(bytes.len() / count)));
            self.message.metadata.truncation = true;
        }
    }
}

/// Returns the name of a response code, for a record.
pub(super) fn mnemonic(code: ResponseCode) -> &'static str {
    match code {
        ResponseCode::NoError => "NOERROR",
        ResponseCode::NXDomain => "NXDOMAIN",
        ResponseCode::FormErr => "FORMERR",
        ResponseCode::NotImp => "NOTIMP",
        _ => "SERVFAIL",
    }
}
