//! The driver of a microVM. Its VMMs differ only in how they boot it.

use std::fs::File;
use std::future::pending;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use futures_util::future::BoxFuture;
use outgate_guest::accounts::{self, Accounts};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::guest::Guest;
use super::vmm::Vmm;
use crate::cgroup::Cgroup;
use crate::driver::{Driver, Network};
use crate::error::During;
use crate::files::Mounts;
use crate::process::{Init, Process, deadline};
use crate::slot::Slot;
use crate::{Error, SandboxSpec, disk};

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
            if self.spec.read_only {
                init.bound_capabilities(0);
            }
            self.mounts = Mounts::copy_in(init, &self.spec).await?;
            // Only now, or a small share would not be enough to boot in time.
            self.machine.slot.cgroup().limit_cpu(self.spec.cpus).during("set the CPU limit")
        })
    }

    fn before_stop<'a>(&'a mut self, init: &'a Init) -> BoxFuture<'a, Result<(), Error>> {
        // Only root can read what every user has made, unless it has no capabilities.
        let init = if self.spec.read_only { init.clone() } else { init.as_root() };
        Box::pin(async move { self.mounts.copy_back(&init).await })
    }

    fn failure(&self, what: &'static str) -> Error {
        Error::Guest { what, console: self.vmm.as_ref().map(Vmm::console).unwrap_or_default() }
    }

    fn cgroup(&self) -> &Cgroup {
        self.machine.slot.cgroup()
    }

    /// The host sees only what the guest has written out, and counts what it has since deleted.
    fn disk_used(&self) -> Option<u64> {
        Some(self.machine.guest.scratch().metadata().ok()?.blocks() * 512)
    }

    fn save_disk<'a>(&'a self, init: &'a Init, to: File) -> BoxFuture<'a, Result<Accounts, Error>> {
        Box::pin(async move {
            // Only the guest's own kernel can write its files out.
            self.cgroup().freeze(false).await.during("resume the sandbox")?;
            let launch = init.as_root().launch(["/dev/init", "freeze"]);
            let Process { stdin, stdout, control, .. } = init.spawn(&launch);
            let save = async {
                let accounts = timeout(FREEZE_DEADLINE, spawn_blocking(|| read_accounts(stdout)));
                let (accounts, from) =
                    (accounts.await???, self.machine.guest.scratch().try_clone()?);
                self.cgroup().freeze(true).await?;
                spawn_blocking(move || disk::save(&from, &to)).await?.map(|()| accounts)
            };
            let saved = save.await;
            self.cgroup().freeze(false).await.during("resume the sandbox")?;
            drop(stdin);
            control.supervise(pending(), deadline(Some(FREEZE_DEADLINE))).await;
            saved.during("copy the guest's disk")
        })
    }

    fn stop(&mut self) -> BoxFuture<'_, bool> {
        Box::pin(async { self.vmm.as_ref().is_some_and(Vmm::stop) })
    }
}

/// What `/dev/init freeze` writes once the disk stands still.
fn read_accounts(from: impl Read) -> io::Result<Accounts> {
    let mut from = BufReader::new(from.take(8 * accounts::MAX_BYTES));
    let mut table = || {
        let mut bytes = Vec::new();
        from.read_until(0, &mut bytes)?;
        let table = bytes.strip_suffix(&[0]).map(|it| String::from_utf8_lossy(it).into_owned());
        table.ok_or_else(|| io::Error::other("the guest did not freeze it"))
    };
    Ok(Accounts { passwd: table()?, group: table()? })
}

/// A guest may have all of its memory to write out.
const FREEZE_DEADLINE: Duration = Duration::from_secs(120);
/// An emulated boot takes seconds, and many times that on a busy host.
const BOOT_DEADLINE: Duration = Duration::from_secs(120);
