//! A sealed network for tests, benchmarks and the demo.
//!
//! A [`Lab`] is two network namespaces joined by one veth: a *host*, where Outgate runs, and an
//! *internet*, where a resolver, origins and canaries record what reaches them. Neither has a link
//! to the machine's own network, and both are held by descriptor only, so they vanish with the
//! process however it ends. Everything blocks, and everything needs root.

mod authority;
mod command;
mod daemon;
mod error;
mod http;
mod journal;
mod lab;
mod links;
mod namespace;
mod origin;
mod packets;
mod resolver;
mod sandbox;
mod server;
mod tap;
mod wait;

pub use crate::authority::Authority;
pub use crate::command::Command;
pub use crate::daemon::Daemon;
pub use crate::error::{Error, Result};
pub use crate::http::{Request, Response};
pub use crate::journal::Journal;
pub use crate::lab::{Builder, Lab};
pub use crate::namespace::Namespace;
pub use crate::origin::{Connection, Origin, Visit};
pub use crate::packets::{Injector, Packet, Watcher};
pub use crate::resolver::{Fault, Query, Resolver};
pub use crate::sandbox::{Process, Sandbox};
pub use crate::tap::Cable;
pub use crate::wait::{PATIENCE, wait_for, wait_until};
