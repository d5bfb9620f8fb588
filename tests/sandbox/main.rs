//! What a container is like from inside. Each `outgate run` is in a fresh, empty network namespace.

#![allow(clippy::unwrap_used, reason = "the helpers of tests fail the same way as tests")]

mod confinement;
mod harness;
mod lifecycle;
mod limits;
mod mounts;
mod root;
mod sockets;
mod stdio;
mod terminal;
