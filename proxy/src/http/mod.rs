//! HTTP through the gateway, plain or inside inspected TLS, judged request by request.
//!
//! hyper parses each message and frames it anew, so the origin cannot see a request that the proxy
//! did not. Bodies stream, and headers keep their case and order.
//!
//! One `session` serves a client over either `transport`. It passes each request through an
//! `exchange`, which judges and records it, and sends it to the `origin`.

mod abandoned;
mod caller;
mod exchange;
pub(crate) mod filter;
mod h1;
pub(crate) mod h2;
pub(crate) mod layer;
mod origin;
mod plain;
mod push_record;
mod refusal;
pub(crate) mod request;
mod request_line;
mod session;
pub(crate) mod socket;
mod tasks;
mod translate;
pub(crate) mod transport;
mod tunnel;
mod upload;

pub(crate) use self::plain::serve_plain;
pub(crate) use self::refusal::refusal_bytes;
pub(crate) use self::session::HttpSession;
