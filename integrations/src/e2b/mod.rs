//! `outgate serve`: E2B's API, over the runner.
//!
//! It is two processes. The *server* speaks HTTP, with no privilege and no files. The *broker* has the
//! rights of whoever started it: it makes sandboxes from the operator's templates and policy, and
//! connects the server to their shims. A shim keeps all that is known of its sandbox, so either process
//! can end at any time.

mod broker;
mod keys;
mod messages;
mod problem;
mod server;
mod snapshot_name;

pub use self::broker::{Options, SERVER, serve};
pub use self::messages::{Domain, Limits, Resources};
#[cfg(feature = "fuzz")]
pub use self::server::fuzz;
pub use self::server::run_server;
