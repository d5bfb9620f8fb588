//! The runner against real runc. Every container is in a fresh, empty network namespace.

#![allow(clippy::unwrap_used, reason = "the helpers of tests fail the same way as tests")]

mod confinement;
#[allow(unsafe_code)]
mod driver;
mod harness;
mod lifecycle;
mod limits;
mod mounts;
mod root;
mod stdio;
mod terminal;
