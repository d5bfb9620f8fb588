//! The sockets that the worker asks the supervisor for, because it cannot enter another namespace.
//!
//! Each [`SocketRequest`] on their [channel](crate::channel) gets one [`SocketReply`], in order.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

/// From the worker. Every socket is TCP, does not block, and resets its connection when it is closed.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum SocketRequest {
    /// Asks for one socket of the gateway namespace that is bound to this address, to dial a sandbox.
    From(Ipv4Addr),
    /// Asks for two sockets that are connected to each other.
    Pair,
}

/// It comes with the sockets, or says why there are none.
pub type SocketReply = Result<(), String>;

/// The most bytes in either message.
pub const MAX_MESSAGE_BYTES: usize = 4096;
