//! The kernel datapath: eBPF programs, namespaces and interfaces.
//!
//! [`Gateway`] is the way in. Everything here is synchronous and needs root.

mod cgroup;
mod container;
mod datapath;
mod error;
mod event;
mod fence;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod gateway;
mod host;
mod interface;
mod latch;
mod layout;
mod listeners;
mod namespace;
mod netlink;
mod pair;
mod patrol;
mod routes;
mod settings;
mod site;
mod sys;
#[cfg(test)]
mod tests;
mod wire;

pub use cgroup::Enclosure;
pub use container::{Container, Exit, HostEnd};
pub use datapath::SandboxId;
pub use error::Error;
pub use event::{Event, Flow, FlowEnd, FlowTotals, Refusal, Refused};
pub use fence::{Bounds, Fence};
pub use gateway::Gateway;
pub use host::{Host, HostWatch};
pub use interface::Interface;
pub use listeners::Listeners;
pub use pair::Pair;
pub use patrol::Finding;
pub use settings::{Rule, Settings};
pub use wire::Wire;

/// Checks that this kernel and this process can guard an interface, on a throwaway one.
pub fn probe() -> Result<(), Error> {
    let wire = Wire::new()?;
    let mut gateway = Gateway::new(1)?;
    let id = gateway.latch(Interface::find(Some(&wire.outside()), Wire::INTERFACE)?)?;
    gateway.configure(id, Settings::default())
}

/// Checks that this process can fence a worker, on an empty cgroup.
pub fn probe_fence() -> Result<(), Error> {
    Fence::raise(&mut Gateway::new(1)?, Enclosure::begin(None)).map(drop)
}
