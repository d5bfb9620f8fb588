//! Keeping the gateway true: interfaces change and vanish, and others attach programs.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rtnetlink::LinkUnspec;
use rustix::event::{Timespec, epoll};
use tracing::warn;

use crate::entry::HOOKS;
use crate::error::{Error, Step};
use crate::gateway::{Gateway, Guarded};
use crate::guarded_namespace::{GuardedNamespace, remove_gateway_veth};
use crate::interface::Link;
use crate::netlink::Netlink;
use crate::sandbox_id::SandboxId;
use crate::sys;

/// Something amiss with a guarded interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InterfaceFault {
    /// It is gone, or its namespace is, or nothing of ours is left on it. Remove the sandbox.
    Vanished,
    /// A program had got in front of ours, and ours is first again.
    Restored,
    /// Ours could not be put first again, so the link was taken down. Remove the sandbox.
    TakenDown,
}

impl Gateway {
    /// Readable when [`Self::follow_links`] has work.
    pub fn links_fd(&self) -> BorrowedFd<'_> {
        self.monitors.as_fd()
    }

    /// Catches up with the interfaces that changed or went.
    pub fn follow_links(&mut self) -> Vec<(SandboxId, InterfaceFault)> {
        let mut ready = Vec::with_capacity(self.namespaces.len().max(1));
        let buffer = rustix::buffer::spare_capacity(&mut ready);
        let _ = epoll::wait(&self.monitors, buffer, Some(&Timespec::default()));
        let mut changed = Vec::new();
        for key in ready.iter().map(|event| event.data.u64()) {
            let Some(netns) = self.namespaces.get(&key) else { continue };
            let indexes = netns.monitor.drain();
            let is_changed = |guarded: &Guarded| {
                let (namespace, index) = guarded.interface.key();
                namespace == key && indexes.as_ref().is_none_or(|all| all.contains(&index))
            };
            changed.extend(self.guarded.iter().filter(|(_, g)| is_changed(g)).map(|(&id, _)| id));
        }
        changed.into_iter().filter_map(|id| Some((id, self.inspect(id)?))).collect()
    }

    /// Checks that our programs run first on every interface, since the kernel sends no news of
    /// that, and lets go of namespaces that only we keep alive. To be called about once a second.
    pub fn check_attachments(&mut self) -> Vec<(SandboxId, InterfaceFault)> {
        self.remove_idle_gateway_veths();
        let abandoned = self.abandoned_namespaces();
        let mut by_namespace = HashMap::<_, Vec<_>>::new();
        for (&id, guarded) in &self.guarded {
            by_namespace.entry(guarded.interface.namespace.id).or_default().push((id, guarded));
        }
        let (mut findings, mut suspects) = (Vec::new(), Vec::new());
        for (key, members) in by_namespace {
            if abandoned.contains(&key) {
                findings.extend(members.iter().map(|&(id, _)| (id, InterfaceFault::Vanished)));
            } else if let Some(netns) = self.namespaces.get(&key) {
                let displaced = members.iter().filter(|(_, g)| positions(g) != [Some(0); 2]);
                let displaced =
                    netns.namespace.enter(|| Ok(displaced.map(|&(id, _)| id).collect::<Vec<_>>()));
                suspects.extend(displaced.unwrap_or_default());
            }
        }
        findings.extend(suspects.into_iter().filter_map(|id| Some((id, self.inspect(id)?))));
        findings
    }

    /// Looks closely at one interface, and fixes what can be fixed.
    pub fn inspect(&mut self, id: SandboxId) -> Option<InterfaceFault> {
        let guarded = self.guarded.get(&id)?;
        let interface = &guarded.interface;
        let netlink = Netlink::open(&interface.namespace).ok()?;
        let link = match netlink.link(LinkUnspec::new_with_index(interface.link.index).build()) {
            Ok(link) => Link::from(link),
            Err(error) => {
                return (error.raw_os_error() == Some(libc::ENODEV))
                    .then_some(InterfaceFault::Vanished);
            }
        };
        let positions = interface.namespace.enter(|| Ok(positions(guarded))).ok()?;
        if positions == [None; 2] {
            // Either a new device has the index, or ours was stripped. What looks like ours is
            // closed, and in neither case does the old policy carry over.
            let alike = link.name == interface.link.name || link.mac == interface.link.mac;
            if alike && self.block(interface).is_err() {
                let _ = netlink.set_up(link.index, false);
            }
            return Some(InterfaceFault::Vanished);
        }
        let displaced = positions != [Some(0); 2];
        match self.repair(id, link, displaced) {
            Ok(()) => displaced.then_some(InterfaceFault::Restored),
            Err(error) => {
                warn!(error = &error as &dyn std::error::Error, "cannot keep an interface guarded");
                let _ = netlink.set_up(self.guarded.get(&id)?.interface.link.index, false);
                Some(InterfaceFault::TakenDown)
            }
        }
    }

    fn repair(&mut self, id: SandboxId, link: Link, displaced: bool) -> Result<(), Error> {
        let reattached = match self.guarded.get(&id) {
            Some(guarded) if displaced => Some(self.attach_entry_programs(&guarded.interface, id)?),
            _ => None,
        };
        let Some(guarded) = self.guarded.get_mut(&id) else { return Ok(()) };
        guarded.entry_programs = reattached.unwrap_or(guarded.entry_programs);
        let is_same = std::mem::replace(&mut guarded.interface.link, link.clone()) == link;
        if displaced {
            self.keep_flow_maps(id)?;
        }
        if is_same {
            return Ok(());
        }
        self.route(id)?;
        self.write(id)
    }

    /// Our own descriptor would keep a namespace, and a tap in it, alive for ever.
    fn abandoned_namespaces(&self) -> HashSet<u64> {
        let names = |path: &Path, id| fs::metadata(path).is_ok_and(|found| found.ino() == id);
        let is_unnamed = |netns: &&GuardedNamespace| {
            netns.path.as_ref().is_some_and(|path| !names(path, netns.namespace.id))
        };
        let mut unnamed: HashSet<_> =
            self.namespaces.values().filter(is_unnamed).map(|netns| netns.namespace.id).collect();
        if !unnamed.is_empty() {
            for process in fs::read_dir("/proc").into_iter().flatten().flatten() {
                if let Ok(namespace) = fs::metadata(process.path().join("ns/net")) {
                    unnamed.remove(&namespace.ino());
                }
            }
        }
        unnamed
    }

    fn remove_idle_gateway_veths(&mut self) {
        let used: HashSet<_> = self.guarded.values().map(|g| g.interface.namespace.id).collect();
        let idle = self.namespaces.extract_if(|key, _| !used.contains(key));
        let gateway_veths: Vec<_> = idle.map(|(_, netns)| netns.gateway_end).collect();
        if gateway_veths.is_empty() {
            return;
        }
        let remove = Netlink::open(&self.namespace).and_then(|netlink| {
            let work = move || {
                gateway_veths.into_iter().for_each(|end| remove_gateway_veth(&netlink, end))
            };
            std::thread::Builder::new().spawn(work).step("start a thread")
        });
        if let Err(error) = remove {
            warn!(error = &error as &dyn std::error::Error, "cannot remove idle gateway veths");
        }
    }
}

/// Where each of the interface's entry programs stands on its hook. To be called in its namespace.
fn positions(guarded: &Guarded) -> [Option<usize>; 2] {
    let position = |side: usize| {
        let chain = sys::query(guarded.interface.link.index, HOOKS[side]).ok()?;
        chain.programs.iter().position(|&id| id == guarded.entry_programs[side])
    };
    [position(0), position(1)]
}
