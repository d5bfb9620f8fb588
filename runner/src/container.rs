//! The driver for containers: an OCI bundle, and runc or runsc to start our init in it.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use outgate_guest::accounts::Accounts;
use tokio::process::Child;
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::cgroup::Cgroup;
use crate::driver::{Driver, Network};
use crate::error::During;
use crate::ids::IdRange;
use crate::process::Init;
use crate::root::Bundle;
use crate::seccomp::{Notifications, OtherUsers};
use crate::slot::Slot;
use crate::spec::MAX_CPUS;
use crate::thread::on_new_thread;
use crate::{Error, Exit, SandboxSpec, find_runc, find_runsc};
use crate::{accounts, config, disk, gvisor, runc, seccomp};

pub(crate) struct Container {
    spec: SandboxSpec,
    program: PathBuf,
    filters: Vec<Vec<u8>>,
    runc: Option<Child>,
    bundle: Arc<Bundle>,
    /// The file behind the writable disk, unless the root is read-only.
    disk: Option<Arc<File>>,
    other_users: OtherUsers,
    has_booted: bool,
    slot: Slot,
    /// Last, so that the ids are not given to another sandbox while a process has them.
    ids: IdRange,
}

impl Container {
    pub(crate) fn prepare(
        spec: &SandboxSpec,
        slot: Slot,
        runtime_dir: &Path,
    ) -> Result<Self, Error> {
        let program = if spec.gvisor().is_some() { find_runsc()? } else { find_runc()? };
        if spec.gvisor().is_some() {
            gvisor::make_cgroup(spec, slot.cgroup()).during("make the sandbox's cgroup")?;
        }
        let mut ids =
            IdRange::reserve(runtime_dir, spec.user).during("find ids for the sandbox")?;
        ids.is_unprivileged = spec.unprivileged.is_some();
        let disk =
            (!spec.read_only).then(|| disk::blank(spec.disk, &spec.state_dir)).transpose()?;
        let bundle = Bundle::build(spec, &mut ids, disk.as_ref())?.into();
        let filters =
            seccomp::filters(spec).map_err(io::Error::other).during("build the seccomp filter")?;
        let (spec, disk, other_users) = (spec.clone(), disk.map(Arc::new), OtherUsers::default());
        Ok(Self {
            spec,
            program,
            filters,
            runc: None,
            bundle,
            disk,
            other_users,
            has_booted: false,
            slot,
            ids,
        })
    }

    fn spawn(&self, network: &Network, stream: UnixStream) -> io::Result<Child> {
        let Self { spec, slot, bundle, ids, .. } = self;
        let namespace = bundle.user_namespace.as_raw_fd();
        let user_namespace = &format!("/proc/{}/fd/{namespace}", std::process::id());
        let (cgroup, network) = (&slot.cgroup().path(), &network.namespace);
        let config = config::render(spec, &config::Place { cgroup, network, user_namespace, ids });
        bundle.create("config.json")?.write_all(config.as_bytes())?;
        let spawn = || runc::spawn(&self.program, spec, slot, bundle, network, stream.into());
        if !spec.has_writable_mount() {
            return spawn();
        }
        let filters = seccomp::supervising_filters(spec.user.uid).map_err(io::Error::other)?;
        let runtime = Handle::current();
        let (calls, runc) = on_new_thread(|| {
            let _runtime = runtime.enter();
            io::Result::Ok((Notifications::install(&filters)?, spawn()?))
        })??;
        calls.serve(ids.clone(), self.other_users.clone(), spec.gvisor().is_some()).map(|()| runc)
    }

    /// Gives the person the files in writable mounts that have one of the sandbox's ids, or only
    /// its root's.
    async fn reclaim(&self, only_roots: bool) {
        let (bundle, ids) = (Arc::clone(&self.bundle), self.ids.clone());
        let is_wanted = move |id| if only_roots { id == ids.root() } else { ids.contains(id) };
        let reclaim = move || bundle.writable_mounts.iter().for_each(|it| it.reclaim(&is_wanted));
        let _ = spawn_blocking(reclaim).await;
    }
}

impl Driver for Container {
    fn start<'a>(&'a mut self, network: &'a Network) -> BoxFuture<'a, Result<UnixStream, Error>> {
        Box::pin(async {
            if self.has_booted {
                self.cgroup().limit_cpu(MAX_CPUS).during("lift the CPU limit")?;
            }
            let (ours, theirs) = UnixStream::pair().during("make the init's socket")?;
            let runc = self.spawn(network, theirs);
            self.runc = Some(runc.during(format_args!("start {}", self.program.display()))?);
            Ok(ours)
        })
    }

    fn start_deadline(&self) -> Duration {
        START_DEADLINE
    }

    fn after_boot<'a>(&'a mut self, init: &'a Init) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(async {
            if self.spec.gvisor().is_some() {
                // Only now, or a small share would not be enough to start in time.
                self.slot.cgroup().limit_cpu(self.spec.cpus).during("set the CPU limit")?;
            } else if self.spec.pids < config::PIDS_WHILE_STARTING {
                self.slot.cgroup().limit_pids(self.spec.pids).during("set the process limit")?;
            }
            init.confine(&self.filters);
            init.bound_capabilities(if self.spec.read_only {
                0
            } else {
                config::ROOT_CAPABILITIES.bits()
            });
            if !self.has_booted {
                // The only one so far was the runtime.
                self.other_users.clear();
            }
            self.has_booted = true;
            Ok(())
        })
    }

    fn after_command(&self, as_another_user: bool) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            if as_another_user {
                self.other_users.note();
            }
            // Root does not mind losing its files, but a server that runs as another user would.
            if self.spec.user.uid != 0 && self.other_users.lately() {
                self.reclaim(true).await;
            }
        })
    }

    fn failure(&self, what: &'static str) -> Error {
        runc::failure(what, &self.spec, &self.bundle)
    }

    fn cgroup(&self) -> &Cgroup {
        self.slot.cgroup()
    }

    fn disk_used(&self) -> Option<u64> {
        let found = rustix::fs::fstatvfs(self.bundle.disk.as_ref()?).ok()?;
        Some(found.f_blocks.saturating_sub(found.f_bfree).saturating_mul(found.f_frsize))
    }

    fn keep_disk(&self) -> Option<File> {
        self.bundle.disk.as_ref()?.try_clone().ok()
    }

    fn save_disk<'a>(&'a self, _: &'a Init, to: File) -> BoxFuture<'a, Result<Accounts, Error>> {
        Box::pin(async move {
            self.cgroup().freeze(true).await.during("pause the sandbox")?;
            let (bundle, image) = (Arc::clone(&self.bundle), self.disk.clone());
            let save = move || {
                let (top, image) =
                    bundle.disk.as_ref().zip(image).ok_or(io::ErrorKind::NotFound)?;
                // Only blocks that have been written out can be discarded.
                rustix::fs::syncfs(top)?;
                outgate_guest::trim(top);
                disk::save(&image, &to).map(|()| accounts::of_tree(&bundle.root))
            };
            spawn_blocking(save).await.during("copy the disk")?.during("copy the disk")
        })
    }

    fn stop(&mut self) -> BoxFuture<'_, bool> {
        Box::pin(async {
            let Some(runc) = &mut self.runc else { return false };
            let status = timeout(STOP_DEADLINE, runc.wait()).await;
            if status.is_err() {
                // The slot kills whatever runc leaves in the cgroup.
                let _ = runc.kill().await;
            }
            matches!(status, Ok(Ok(status)) if status.code() == Some(Exit::KILLED.into()))
        })
    }

    fn after_stop(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            // Root can give a file to any user without becoming that user.
            if self.spec.user.uid == 0 || self.other_users.ever() {
                self.reclaim(false).await;
            }
        })
    }
}

/// runc needs some 50 ms, or seconds under the lowest CPU limit.
const START_DEADLINE: Duration = Duration::from_secs(60);
/// How long runc has to end the container before we do.
const STOP_DEADLINE: Duration = Duration::from_secs(5);
