//! The kernel datapath: eBPF programs, namespaces and interfaces.
//!
//! [`Gateway`] is the way in. Everything here is synchronous and needs root.

mod attachment_check;
mod cgroup;
mod collect;
mod connect_filter;
mod container;
mod datapath;
mod entry;
mod error;
mod event;
mod flow_maps;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod gateway;
mod gateway_sockets;
mod guarded_namespace;
mod hooks;
mod host;
mod interface;
mod kernel_features;
mod kernel_types;
mod layout;
mod listeners;
mod namespace;
mod netlink;
mod object;
mod other_programs;
mod process;
mod refusal;
mod routes;
mod sandbox_id;
mod sandbox_network;
mod sandbox_table;
mod settings;
mod socket_hook;
mod sys;
mod take_over;
mod tc;
#[cfg(test)]
mod tests;
mod veth_pair;

pub use attachment_check::InterfaceFault;
pub use cgroup::{PendingCgroup, prepare_cgroup_move};
pub use connect_filter::{ConnectFilter, FilterRules, FilterState};
pub use container::{ContainerNetwork, ExitInterface, HostEnd};
pub use error::Error;
pub use event::{Event, EventHandler, Flow, FlowEnd, FlowTotals, Refused};
pub use flow_maps::{FlowMapIds, OrphanedFlows};
pub use gateway::Gateway;
pub use gateway_sockets::GatewaySockets;
pub use hooks::has_tcx;
pub use host::{Host, HostWatch};
pub use interface::Interface;
pub use listeners::Listeners;
pub use process::{Attribution, Process, ProcessTable, step_limit};
pub use refusal::Refusal;
pub use sandbox_id::SandboxId;
pub use sandbox_network::SandboxNetwork;
pub use sandbox_table::{QuarantineGuard, SandboxTable};
pub use settings::{DirectRule, Settings};
pub use take_over::{GatewayState, SharedDatapath};
pub use veth_pair::VethPair;

/// Checks that this kernel can run the datapath, by guarding a throwaway interface. The error names
/// what is missing. It takes the daemon's privileges, sends no packet and leaves nothing behind.
pub fn probe_kernel() -> Result<(), Error> {
    let mut gateway = Gateway::new(1)?;
    let network = SandboxNetwork::new()?;
    let id =
        gateway.attach(Interface::find(Some(&network.outside()), SandboxNetwork::INTERFACE)?)?;
    gateway.configure(id, Settings::default())
}

/// Checks that the process behind a packet can be named.
pub fn probe_attribution() -> Result<(), Error> {
    Gateway::new(1)?.datapath.socket_hook.map(drop)
}

/// Checks that this process can attach the worker's connect filter, to an empty cgroup.
pub fn probe_connect_filter() -> Result<(), Error> {
    ConnectFilter::attach(&mut Gateway::new(1)?, PendingCgroup::begin(None)).map(drop)
}
