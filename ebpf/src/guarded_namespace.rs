//! A namespace that holds guarded interfaces. A redirect cannot leave its namespace, so each has a
//! gateway veth: a veth whose other end is in the gateway.

use std::path::PathBuf;
use std::sync::Arc;

use rtnetlink::LinkUnspec;
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::link::{AfSpecInet6, AfSpecUnspec, In6AddrGenMode, LinkAttribute};
use tracing::warn;

use crate::datapath::Datapath;
use crate::entry::{self, Target};
use crate::error::{Error, Step};
use crate::hooks::{HOOKS, Hooks};
use crate::interface::{Interface, Link};
use crate::namespace::{self, Namespace};
use crate::netlink::{Monitor, Netlink};
use crate::routes::Routes;
use crate::sandbox_id::SandboxId;
use crate::sandbox_network::SandboxNetwork;
use crate::tc::TrafficControl;

pub(crate) struct GuardedNamespace {
    pub(crate) namespace: Arc<Namespace>,
    /// The name that it was last reached by, unless it is our own.
    pub(crate) path: Option<PathBuf>,
    pub(crate) monitor: Monitor,
    /// The gateway veth's index here.
    pub(crate) gateway_veth: u32,
    /// The gateway veth's index in the gateway.
    pub(crate) gateway_end: u32,
}

impl GuardedNamespace {
    /// Creates a gateway veth to the namespace of `interface`. `serial` makes its name unique in the
    /// gateway.
    pub(crate) fn new(
        interface: &Interface,
        serial: SandboxId,
        routes: &Routes,
        datapath: &Datapath,
    ) -> Result<Self, Error> {
        let namespace = Arc::clone(&interface.namespace);
        let monitor = Monitor::open(&namespace, libc::RTMGRP_LINK | libc::RTMGRP_TC)?;
        let name = format!("veth{}", serial.0);
        let link = routes.netlink.add_veth(&name, "outgate%d", &namespace, GATEWAY_VETH_MTU);
        let link = Link::from(link.step("create the gateway veth")?);
        let gateway_veth = link.peer.unwrap_or_default();
        let path = interface.path.clone();
        let netns = Self { namespace, path, monitor, gateway_veth, gateway_end: link.index };
        match netns.connect(routes, datapath, SandboxNetwork::has(interface)) {
            Ok(()) => Ok(netns),
            Err(error) => {
                remove_gateway_veth(&routes.netlink, netns.gateway_end);
                Err(error)
            }
        }
    }

    /// Attaches the gateway veth's classic filters again if they were deleted. Call it in the namespace.
    pub(crate) fn restore_programs(&self, hooks: &Hooks, datapath: &Datapath) {
        let is_gone =
            |hook| hooks.named(self.gateway_veth, hook, entry::NAME).is_ok_and(|it| it.is_empty());
        if matches!(hooks, Hooks::Classic(_)) && HOOKS.into_iter().any(is_gone) {
            let error = self.attach_programs(hooks, datapath).err().map(|error| error.to_string());
            warn!(error, "the gateway veth had lost its filters, which are attached again");
        }
    }

    fn attach_programs(&self, hooks: &Hooks, datapath: &Datapath) -> Result<(), Error> {
        let attach =
            |to| entry::attach(hooks, self.gateway_veth, to, SandboxId::NOBODY, datapath.entries());
        attach(Target::FromGateway)?;
        // Our redirects skip this hook. Nothing else may reach the gateway and pose as an alias.
        attach(Target::ToSandbox).map(drop)
    }

    /// A namespace that `is_private` has no other agent, and goes with its sandbox.
    fn connect(&self, routes: &Routes, datapath: &Datapath, is_private: bool) -> Result<(), Error> {
        self.namespace.enter(|| {
            // For each TCX hook that goes, the kernel holds up link changes in every namespace for
            // some 10 ms, and with them the next sandbox's start. Classic filters go at once.
            let classic =
                || self.attach_programs(&Hooks::Classic(TrafficControl::here()?), datapath);
            if is_private && classic().is_ok() {
                return Ok(());
            }
            self.attach_programs(&Hooks::here()?, datapath)
        })?;
        let here = Netlink::open(&self.namespace)?;
        let bring_up = || {
            if namespace::has_ipv6() {
                // A link-local address would bring routes into a namespace that is not ours.
                let none = AfSpecInet6::AddrGenMode(In6AddrGenMode::None);
                let none = LinkAttribute::AfSpecUnspec(vec![AfSpecUnspec::Inet6(vec![none])]);
                let link =
                    LinkUnspec::new_with_index(self.gateway_veth).append_extra_attribute(none);
                here.change(Message::SetLink(link.build()))?;
            }
            here.set_up(self.gateway_veth, true)?;
            // The end that transmits comes up last: with a carrier, its queue starts at once.
            routes.netlink.set_up(self.gateway_end, true)?;
            routes.add_gateway_veth(self.gateway_end)
        };
        bring_up().step("bring the gateway veth up")
    }
}

/// Takes tens of milliseconds, and holds up link changes in every namespace meanwhile.
pub(crate) fn remove_gateway_veth(gateway: &Netlink, gateway_end: u32) {
    // It is gone already if its other namespace is.
    let _ = gateway.change(Message::DelLink(LinkUnspec::new_with_index(gateway_end).build()));
}

/// The largest there is; each sandbox's route has its own link's.
const GATEWAY_VETH_MTU: u32 = 65_535;
