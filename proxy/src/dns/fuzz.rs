//! Replies without a resolver, for `fuzz/`.

use hickory_proto::op::ResponseCode;
use hickory_proto::rr::RData;
use hickory_proto::rr::rdata::A;
use outgate_policy::Reason;

use super::message::{DnsReply, DnsTransport};

/// Returns the UDP reply to a query for a name with this many addresses. Zero means a denied name.
pub fn reply(query: &[u8], addresses: u8) -> Option<Vec<u8>> {
    let (mut reply, question) = DnsReply::to(query, DnsTransport::Udp)?;
    let code = match question {
        Err(code) => code,
        Ok(_) if addresses == 0 => {
            reply.explain(Reason::NoRule);
            ResponseCode::NXDomain
        }
        Ok(question) => {
            (0..addresses).for_each(|n| reply.add(&question, 60, RData::A(A::new(203, 0, 113, n))));
            ResponseCode::NoError
        }
    };
    reply.encode(code)
}
