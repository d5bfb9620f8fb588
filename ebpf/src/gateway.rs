//! The gateway: its namespace, its programs and the interfaces that they guard.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::epoll;
use tracing::warn;

use crate::datapath::Datapath;
use crate::entry::{self, Target};
use crate::error::{Error, Step};
use crate::event::EventHandler;
use crate::flow_maps::FlowMapIds;
use crate::guarded_namespace::{GuardedNamespace, remove_gateway_veth};
use crate::hooks::{Hooks, has_tcx};
use crate::interface::Interface;
use crate::kernel_features;
use crate::layout;
use crate::listeners::{self, Listeners};
use crate::namespace::Namespace;
use crate::netlink::Netlink;
use crate::other_programs::OtherPrograms;
use crate::routes::Routes;
use crate::sandbox_id::SandboxId;
use crate::sandbox_table::SandboxTable;
use crate::settings::Settings;
use crate::sys::Hook;

/// Dropping it, like dying, closes every sandbox.
pub struct Gateway {
    pub(crate) datapath: Datapath,
    pub(crate) namespace: Namespace,
    pub(crate) routes: Routes,
    /// By the id of their namespace.
    pub(crate) namespaces: HashMap<u64, GuardedNamespace>,
    /// An epoll set of the namespaces' monitors.
    pub(crate) monitors: OwnedFd,
    pub(crate) guarded: BTreeMap<SandboxId, Guarded>,
    pub(crate) next_id: SandboxId,
    /// The sandbox whose interface was last searched for other agents' programs.
    pub(crate) last_reviewed: SandboxId,
}

pub(crate) struct Guarded {
    pub(crate) interface: Interface,
    /// The program ids of its entry programs, in the order of `HOOKS`.
    pub(crate) entry_programs: [u32; 2],
    /// Those that were last found to do no harm.
    pub(crate) other_programs: OtherPrograms,
    /// A fault has been reported that ends the sandbox, so the interface is checked no more.
    pub(crate) is_lost: bool,
    /// Absent while it is closed.
    pub(crate) settings: Option<Settings>,
    pub(crate) flows_retired: u32,
    /// The part of the kernel's `unreported` counters that we have since reported.
    pub(crate) reported: Vec<u64>,
}

impl Gateway {
    /// Makes a gateway for at most `capacity` sandboxes.
    pub fn new(capacity: u32) -> Result<Self, Error> {
        let namespace = Namespace::new()?;
        let start = || {
            // Now, so that a daemon never looks ready where it could guard nothing.
            namespace.enter(kernel_features::check_hooks)?;
            let routes = Routes::new(&namespace)?;
            Self::with(Datapath::load(capacity)?, namespace, routes)
        };
        start().map_err(kernel_features::explain)
    }

    pub(crate) fn with(
        mut datapath: Datapath,
        namespace: Namespace,
        routes: Routes,
    ) -> Result<Self, Error> {
        datapath.steer(namespace.as_fd())?;
        Ok(Self {
            datapath,
            namespace,
            routes,
            namespaces: HashMap::new(),
            monitors: epoll::create(epoll::CreateFlags::CLOEXEC).step("create an epoll set")?,
            guarded: BTreeMap::new(),
            next_id: SandboxId::FIRST,
            last_reviewed: SandboxId::NOBODY,
        })
    }

    /// Opens the sockets that all traffic arrives on: for each thread, a set for each family.
    pub fn listen(&mut self, threads: usize) -> Result<Vec<Vec<Listeners>>, Error> {
        self.namespace.enter(|| listeners::open(threads, &mut self.datapath.listeners))
    }

    /// Closes `interface` and gives it a new identity, taking it over from any earlier process
    /// without a gap. It stays closed until it is configured, and for good if this fails part-way.
    pub fn attach(&mut self, mut interface: Interface) -> Result<SandboxId, Error> {
        let other_programs = OtherPrograms::of(&interface)?;
        other_programs.check(&interface)?;
        while self.guarded.contains_key(&self.next_id) {
            self.next_id = self.next_id.next();
        }
        let id = self.next_id;
        self.next_id = id.next();
        let entry_programs = self.attach_entry_programs(&interface, id)?;

        let key = interface.namespace.id;
        if let Some(netns) = self.namespaces.get_mut(&key) {
            interface.namespace = Arc::clone(&netns.namespace);
            netns.path.clone_from(&interface.path);
        } else {
            let netns = GuardedNamespace::new(&interface, id, &self.routes, &self.datapath)?;
            self.add_namespace(netns)?;
        }
        let guarded = Guarded {
            interface,
            entry_programs,
            other_programs,
            is_lost: false,
            settings: None,
            flows_retired: 0,
            reported: Vec::new(),
        };
        self.guarded.insert(id, guarded);
        Ok(id)
    }

    /// Closes an interface that is not a sandbox's, until it is guarded or opened. If its hooks cannot
    /// take our programs, or it has classic filters of a datapath that we refuse, its link is taken down.
    pub fn block(&self, interface: &Interface) -> Result<(), Error> {
        // Such a datapath may delete our filters, and nothing watches an interface that is only closed.
        let would_last = || match has_tcx()? {
            true => Ok(()),
            false => OtherPrograms::of(interface)?.check(interface),
        };
        let attached = self.attach_entry_programs(interface, SandboxId::NOBODY);
        let Err(error) = attached.and_then(|_| would_last()) else { return Ok(()) };
        let Interface { namespace, link, .. } = interface;
        Netlink::open(namespace)?.set_up(link.index, false).step("take the link down")?;
        let error = &error as &dyn std::error::Error;
        warn!(interface = link.name, error, "took a link down, as the only way to close it");
        Ok(())
    }

    /// Closes an interface whose programs were removed. What deletes classic filters once is likely to do so
    /// again, so there its link is taken down as well.
    pub fn block_stripped(&self, interface: &Interface) -> Result<(), Error> {
        self.block(interface)?;
        if has_tcx()? {
            return Ok(());
        }
        let Interface { namespace, link, .. } = interface;
        Netlink::open(namespace)?.set_up(link.index, false).step("take the link down")
    }

    /// Puts `settings` in force, for every packet from now on. If that fails, the sandbox is closed.
    pub fn configure(&mut self, id: SandboxId, settings: Settings) -> Result<(), Error> {
        let Some(guarded) = self.guarded.get_mut(&id) else { return Ok(()) };
        if guarded.settings.as_ref() == Some(&settings) {
            return Ok(());
        }
        let checked = settings.check();
        let is_opening = guarded.settings.replace(settings).is_none();
        let configured = checked.and_then(|()| {
            if is_opening {
                self.datapath
                    .states
                    .insert(id.0, layout::SandboxCounters::NEW, 0)
                    .step("add the sandbox")?;
                self.route(id)?;
            }
            self.keep_flow_maps(id)?;
            self.write(id)
        });
        if let (Err(_), Some(guarded)) = (&configured, self.guarded.get_mut(&id)) {
            (guarded.settings, guarded.flows_retired, guarded.reported) = Default::default();
            self.datapath.sandboxes.remove(id);
        }
        configured
    }

    /// The sandbox whose entry programs are on `interface`, if any.
    pub fn holder(&self, interface: &Interface) -> Option<SandboxId> {
        let same = |guarded: &Guarded| guarded.interface.key() == interface.key();
        self.guarded.iter().find(|(_, guarded)| same(guarded)).map(|(&id, _)| id)
    }

    /// Forgets a sandbox, which leaves its interface closed. Passes on its last events, and
    /// returns the interface.
    pub fn remove(&mut self, id: SandboxId, handle: EventHandler) -> Option<Interface> {
        self.datapath.sandboxes.remove(id);
        self.events(handle);
        self.unreported(id, handle);
        // A sandbox that was never configured has no entry.
        let _ = self.datapath.states.remove(&id.0);
        self.datapath.processes.forget(id);
        let guarded = self.guarded.remove(&id)?;
        if let Some(netns) = self.namespaces.get(&guarded.interface.namespace.id) {
            self.routes.remove_sandbox(id, netns.gateway_end);
        }
        if guarded.settings.is_some_and(|settings| !settings.rules.is_empty()) {
            self.sweep_flows(Some(id), handle);
        }
        Some(guarded.interface)
    }

    /// Has these interfaces, which are closed, refuse lookups until another gateway attaches them.
    pub fn refuse_lookups(&mut self, interfaces: &[Interface]) -> Result<(), Error> {
        let program = self.datapath.load_closing_program()?;
        let replace = |Interface { namespace, link, .. }: &Interface| {
            namespace.enter(|| {
                entry::put_first(&Hooks::here()?, link.index, Hook::Ingress, program.as_fd())
            })
        };
        // One that has vanished does not keep the rest from it.
        interfaces.iter().map(replace).fold(Ok(()), Result::and)
    }

    /// A handle through which any thread can quarantine a sandbox.
    pub fn sandbox_table(&self) -> SandboxTable {
        self.datapath.sandboxes.clone()
    }

    /// A descriptor for a [`crate::ProcessTable`], through which nothing can be changed.
    pub fn process_table(&self) -> Result<OwnedFd, Error> {
        self.datapath.processes.open_read_only().step("open the table of processes")
    }

    /// Why no process can be named on this host, if none can.
    pub fn attribution_error(&self) -> Option<&Error> {
        self.datapath.socket_hook.as_ref().err()
    }

    /// Readable when [`Self::events`] has something.
    pub fn events_fd(&self) -> BorrowedFd<'_> {
        self.datapath.ring()
    }

    /// Passes on a batch of the events that are waiting, and returns whether there were any.
    pub fn events(&mut self, handle: EventHandler) -> bool {
        self.datapath.events(handle)
    }

    /// What a successor needs to read the direct flows, if this gateway dies.
    pub fn flow_map_ids(&self) -> FlowMapIds {
        self.datapath.flow_maps.ids
    }

    /// Removes the gateway veth in our own namespace now, where dropping leaves that to the kernel.
    pub fn remove_gateway_veths(&mut self) {
        for (_, netns) in self.namespaces.extract_if(|_, netns| netns.path.is_none()) {
            remove_gateway_veth(&self.routes.netlink, netns.gateway_end);
        }
    }

    pub(crate) fn add_namespace(&mut self, netns: GuardedNamespace) -> Result<(), Error> {
        let key = netns.namespace.id;
        let data = epoll::EventData::new_u64(key);
        epoll::add(&self.monitors, &netns.monitor, data, epoll::EventFlags::IN)
            .step("watch the namespace")?;
        self.namespaces.insert(key, netns);
        Ok(())
    }

    pub(crate) fn attach_entry_programs(
        &self,
        interface: &Interface,
        id: SandboxId,
    ) -> Result<[u32; 2], Error> {
        interface.namespace.enter(|| {
            let (hooks, entries) = (Hooks::here()?, self.datapath.entries());
            let attach = |to| entry::attach(&hooks, interface.link.index, to, id, entries);
            Ok([attach(Target::FromSandbox)?, attach(Target::ToSandbox)?])
        })
    }

    /// Has a sandbox that may have direct flows keep their maps alive.
    pub(crate) fn keep_flow_maps(&self, id: SandboxId) -> Result<(), Error> {
        let has_rules = |it: &&Guarded| it.settings.as_ref().is_some_and(|it| !it.rules.is_empty());
        let guarded = self.guarded.get(&id).filter(has_rules);
        guarded.map_or(Ok(()), |it| self.datapath.flow_maps.bind_to(it.entry_programs[0]))
    }

    pub(crate) fn route(&self, id: SandboxId) -> Result<(), Error> {
        let Some((guarded, netns)) = self.find(id) else { return Ok(()) };
        let mtu = guarded.interface.link.mtu;
        self.routes.add_sandbox(id, netns.gateway_end, mtu).step("route the sandbox's aliases")
    }

    /// Writes a sandbox's entry, unless it is closed.
    pub(crate) fn write(&mut self, id: SandboxId) -> Result<(), Error> {
        let Some((guarded, netns)) = self.find(id) else { return Ok(()) };
        let Some(settings) = &guarded.settings else { return Ok(()) };
        let link = &guarded.interface.link;
        let mut entry = layout::SandboxEntry {
            id: id.0,
            ifindex: link.index,
            gateway_veth: netns.gateway_veth,
            flags: if link.peer_namespace.is_some() { layout::HAS_PEER } else { 0 },
            flows_retired: guarded.flows_retired,
            mac: link.mac,
            ..layout::SandboxEntry::default()
        };
        settings.encode(&mut entry);
        self.datapath.sandboxes.insert(entry).step("configure the sandbox")
    }

    fn find(&self, id: SandboxId) -> Option<(&Guarded, &GuardedNamespace)> {
        let guarded = self.guarded.get(&id)?;
        Some((guarded, self.namespaces.get(&guarded.interface.namespace.id)?))
    }
}
