//! The driver of a microVM. Its VMMs differ only in how they boot it.

use std::os::unix::net::UnixStream;
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::guest::Guest;
use super::vmm::Vmm;
use crate::driver::{Driver, Network};
use crate::error::During;
use crate::files::Mounts;
use crate::process::Init;
use crate::slot::Slot;
use crate::{Error, SandboxSpec};

/// One guest, under the VMM that `L` starts.
pub(super) struct MicroVm<L> {
    /// First, so that it is killed before its cgroup is removed.
    vmm: Option<Vmm>,
    launcher: L,
    mounts: Mounts,
    spec: SandboxSpec,
    machine: Machine,
}

/// What a VMM is to boot, and its place on the host.
pub(super) struct Machine {
    pub(super) guest: Guest,
    pub(super) slot: Slot,
}

/// Starts one kind of VMM.
pub(super) trait Launcher: Send + Sync {
    /// Gives the stream to the init. The VMM goes into `vmm` as soon as it runs, so that its console
    /// can be shown if this is cancelled.
    fn boot<'a>(
        &'a self,
        machine: &'a Machine,
        network: &'a Network,
        vmm: &'a mut Option<Vmm>,
    ) -> BoxFuture<'a, Result<UnixStream, Error>>;
}

impl<L> MicroVm<L> {
    pub(super) fn new(launcher: L, machine: Machine, spec: &SandboxSpec) -> Self {
        Self { vmm: None, launcher, mounts: Mounts::default(), spec: spec.clone(), machine }
    }
}

impl<L: Launcher> Driver for MicroVm<L> {
    fn start<'a>(&'a mut self, network: &'a Network) -> BoxFuture<'a, Result<UnixStream, Error>> {
        self.launcher.boot(&self.machine, network, &mut self.vmm)
    }

    fn start_deadline(&self) -> Duration {
        self.spec.boot_timeout.unwrap_or(BOOT_DEADLINE)
    }

    fn after_boot<'a>(&'a mut self, init: &'a Init) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(async {
            self.mounts = Mounts::copy_in(init, &self.spec).await?;
            // Only now, or a small share would not be enough to boot in time.
            self.machine.slot.cgroup().limit_cpu(self.spec.cpus).during("set the CPU limit")
        })
    }

    fn before_stop<'a>(&'a mut self, init: &'a Init) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(self.mounts.copy_back(init))
    }

    fn failure(&self, what: &'static str) -> Error {
        Error::Guest { what, console: self.vmm.as_ref().map(Vmm::console).unwrap_or_default() }
    }

    fn memory_kills(&self) -> u64 {
        self.machine.slot.cgroup().memory_kills()
    }

    fn stop(&mut self) -> BoxFuture<'_, bool> {
        Box::pin(async { self.vmm.as_ref().is_some_and(Vmm::stop) })
    }
}

/// An emulated boot takes seconds, and many times that on a busy host.
const BOOT_DEADLINE: Duration = Duration::from_secs(120);
