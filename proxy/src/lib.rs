//! The unprivileged worker: DNS, TLS, HTTP and the relay.
//!
//! The main thread obeys the supervisor (`control`). Each other thread is a `shard` with its own
//! sockets, pipes and line to the recorder; threads share only the `shared` and each `sandbox`.
//! A connection is a `flow` from its first moment, finds a `route`, and is `dial`led and `relay`ed.
#![warn(clippy::indexing_slicing)]

mod control;
mod datagrams;
mod dial;
mod dns;
mod flow;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod git;
mod http;
mod identity;
mod inspect;
mod inspection;
mod metrics;
mod pace;
mod relay;
mod route;
mod sandbox;
mod secrets;
mod shard;
mod shared;
mod tcp;
mod udp;

pub use control::{Error, serve};
