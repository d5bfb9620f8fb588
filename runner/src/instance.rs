//! A sandbox on its runtime: its root is built, it boots, it runs commands, and it is stopped.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use jiff::Timestamp;
use outgate_guest::accounts::Accounts;
use outgate_guest::protocol::{CHUNK, Kind, Launch};
use tokio::sync::{Mutex, OnceCell};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::cgroup::check_cgroups;
use crate::container::Container;
use crate::driver::{Driver, Network};
use crate::error::{During, Error};
use crate::image::Image;
use crate::mux::Connection;
use crate::process::Init;
use crate::slot::Slot;
use crate::snapshot::{Manifest, Snapshot, Snapshots};
use crate::spec::{Runtime, SandboxSpec};
use crate::trust;
use crate::vm::{Firecracker, Qemu};

/// Dropping it kills what is inside and removes every trace.
pub(crate) struct Instance {
    pub(crate) spec: SandboxSpec,
    driver: Box<dyn Driver>,
    /// The stream of a runtime that has been started ahead of [`Self::boot`].
    early_stream: Option<UnixStream>,
    /// Kept from the start, so that a boot that fails or is cancelled can be hung up on.
    connection: Option<Connection>,
    /// The environment of new commands, once the gateway inspects some host.
    inspected_env: OnceCell<Vec<(OsString, OsString)>>,
    is_paused: AtomicBool,
    is_ending: AtomicBool,
    /// Held while the sandbox is paused, resumed or copied.
    changing: Mutex<()>,
    /// The kills for want of memory before the latest boot.
    kills_at_boot: u64,
}

/// Checks that the default root and its disk can be built, in the folder `scratch`. It blocks.
pub fn check_root(scratch: &Path) -> Result<(), Error> {
    let spec = SandboxSpec { state_dir: scratch.into(), ..SandboxSpec::new("check".into()) };
    Instance::prepare(spec, scratch).map(drop)
}

impl Instance {
    /// Sweeps up after dead sandboxes in `runtime_dir`, and builds the root. It blocks.
    pub(crate) fn prepare(mut spec: SandboxSpec, runtime_dir: &Path) -> Result<Self, Error> {
        spec.image.iter_mut().try_for_each(|image| image.keep()).during("use the image")?;
        spec.snapshot.iter_mut().try_for_each(Snapshot::keep).during("use the snapshot")?;
        let mut slot = Slot::create(runtime_dir)
            .during(format_args!("use the runtime folder {}", runtime_dir.display()))?;
        check_cgroups()?;
        slot.cgroup_mut().delegate()?;
        let driver = match spec.runtime {
            Runtime::Container | Runtime::Gvisor(_) => {
                Box::new(Container::prepare(&spec, slot, runtime_dir)?)
            }
            Runtime::Firecracker => Firecracker::prepare(&spec, slot)?,
            Runtime::Qemu => Qemu::prepare(&spec, slot)?,
        };
        Ok(Self {
            spec,
            driver,
            early_stream: None,
            connection: None,
            inspected_env: OnceCell::new(),
            is_paused: AtomicBool::new(false),
            is_ending: AtomicBool::new(false),
            changing: Mutex::new(()),
            kills_at_boot: 0,
        })
    }

    /// Starts runc on a network that is still to be attached, and so leads nowhere. The init runs
    /// nothing before [`Self::boot`]. Other runtimes wait, since they take the network's link over.
    pub(crate) async fn start_early(&mut self, network: &Network) -> Result<(), Error> {
        if matches!(self.spec.runtime, Runtime::Container) {
            self.early_stream = Some(self.driver.start(network).await?);
        }
        Ok(())
    }

    /// Starts the runtime, and waits until the init can take commands.
    pub(crate) async fn boot(&mut self, network: &Network) -> Result<Init, Error> {
        let early_stream = self.early_stream.take();
        self.kills_at_boot = self.memory_kills();
        let (limit, Self { driver, connection, spec, .. }) = (self.driver.start_deadline(), self);
        let start = async {
            let stream = match early_stream {
                Some(stream) => stream,
                None => driver.start(network).await?,
            };
            let (first, mut messages) =
                Connection::open(stream, CHUNK).during("listen to the init")?;
            let connection = connection.insert(first.connection.clone());
            Ok(matches!(messages.recv().await, Some((Kind::Ready, _))).then(|| connection.clone()))
        };
        let started: Result<Result<_, Error>, _> = timeout(limit, start).await;
        let started = started.map_err(|_| driver.failure("took too long to start"))??;
        let connection = started.ok_or_else(|| driver.failure("did not start"))?;

        let (user, env) = (spec.user.to_string().into(), trust::environment(spec, false));
        let init = Init::new(connection, Launch { env, user, ..Launch::default() });
        driver.after_boot(&init).await?;
        Ok(init)
    }

    pub(crate) fn is_inspected(&self) -> bool {
        self.inspected_env.initialized()
    }

    /// Prepares for a gateway that inspects some host. Clients that ignore the system's roots are
    /// then made to trust the CA too, by means that a program could notice.
    pub(crate) async fn expect_inspection(&self, init: &Init) {
        let prepare = async || {
            trust::link_from_home(&self.spec, init).await;
            trust::environment(&self.spec, true)
        };
        self.inspected_env.get_or_init(prepare).await;
    }

    /// The user, folder and environment that a new command starts from.
    pub(crate) fn defaults(&self, init: &Init) -> Launch {
        let launch = Launch { workdir: self.spec.workdir.clone().into(), ..init.launch([""; 0]) };
        Launch { env: self.inspected_env.get().cloned().unwrap_or(launch.env), ..launch }
    }

    /// How many processes the host has killed for want of memory. A guest counts its own.
    pub(crate) fn memory_kills(&self) -> u64 {
        self.driver.cgroup().memory_kills()
    }

    /// The processor time, the memory with its cache, and the disk that it has used.
    pub(crate) fn usage(&self) -> (Duration, (u64, u64), u64) {
        let cgroup = self.driver.cgroup();
        (cgroup.cpu_time(), cgroup.memory(), self.driver.disk_used().unwrap_or(0))
    }

    /// See [`Driver::after_command`].
    pub(crate) async fn after_command(&self, as_another_user: bool) {
        self.driver.after_command(as_another_user).await;
    }

    /// Whether the memory limit has ended gVisor's kernel. The sandbox's files are outside that, so
    /// it can boot again.
    pub(crate) fn can_boot_again(&self) -> bool {
        self.spec.gvisor().is_some() && self.memory_kills() > self.kills_at_boot
    }

    /// Boots a runtime that has died, on the same files.
    pub(crate) async fn boot_again(&mut self, network: &Network) -> Result<Init, Error> {
        (self.is_paused, self.is_ending) = Default::default();
        self.boot(network).await
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.is_paused.load(Ordering::Relaxed)
    }

    /// Stops every process where it is, or lets them go on.
    pub(crate) async fn set_paused(&self, paused: bool) -> Result<(), Error> {
        let _turn = self.changing.lock().await;
        self.freeze(paused).await?;
        self.is_paused.store(paused, Ordering::Relaxed);
        Ok(())
    }

    /// Lets the processes go on at once, because the sandbox is about to end.
    pub(crate) async fn thaw(&self) {
        self.is_ending.store(true, Ordering::Relaxed);
        if self.dies_when_thawed() {
            self.driver.cgroup().kill_frozen();
        }
        // A sandbox that never started has no cgroup.
        let _ = self.driver.cgroup().freeze(false).await;
    }

    /// A paused sandbox never runs again, except for a microVM, which must copy its mounts back.
    fn dies_when_thawed(&self) -> bool {
        self.is_paused() && !self.spec.runtime.is_vm()
    }

    /// Keeps the sandbox's files as the snapshot `tag`. The sandbox stands still while they are copied.
    pub(crate) async fn snapshot(&self, init: &Init, tag: String) -> Result<(), Error> {
        let (_turn, spec) = (self.changing.lock().await, &self.spec);
        if spec.read_only {
            return Err(Error::Invalid(
                "a --read-only sandbox has no files of its own to keep".into(),
            ));
        }
        let (store, parent) = (Snapshots::new(&spec.state_dir), spec.snapshot.clone());
        let (microvm, layers) =
            (spec.runtime.is_vm(), parent.as_ref().map_or(0, |it| it.manifest.layers));
        let draft = spawn_blocking(move || store.draft(&tag, parent.as_ref(), microvm));
        let draft = draft.await.during(SNAPSHOT)??;
        let saved = self.driver.save_disk(init, draft.top.try_clone().during(SNAPSHOT)?).await;
        // If the sandbox was thawed to end it, the copy may be torn, and must never be mounted.
        self.freeze(self.is_paused()).await?;
        let Accounts { passwd, group } = saved?;
        let rootfs = spec.rootfs.as_deref().filter(|_| spec.image.is_none());
        let manifest = Manifest {
            created: Timestamp::now(),
            sandbox: spec.name.clone(),
            microvm,
            image: spec.image.as_ref().map(Image::id),
            rootfs: rootfs.map(Path::canonicalize).transpose().during("find the root")?,
            layers: layers + 1,
            user: spec.user,
            workdir: spec.workdir.clone(),
            ca: trust::digest(spec),
            passwd,
            group,
        };
        spawn_blocking(move || draft.finish(&manifest)).await.during(SNAPSHOT)?
    }

    /// Freezes or thaws the cgroup, unless the sandbox has begun to end.
    async fn freeze(&self, frozen: bool) -> Result<(), Error> {
        let outcome = self.driver.cgroup().freeze(frozen).await;
        if self.is_ending.load(Ordering::Relaxed) {
            self.thaw().await;
            return Err(Error::Reported("the sandbox has ended".into()));
        }
        outcome.during(if frozen { "pause the sandbox" } else { "resume the sandbox" })
    }

    /// Copies a virtual machine's writable mounts back. If the init is gone, says why that is wrong.
    pub(crate) async fn finish(&mut self, init: &Init) -> Result<(), Error> {
        self.thaw().await;
        if !init.is_gone() {
            return self.driver.before_stop(init).await;
        }
        // SIGKILL is no fault of the runtime's, and the commands' statuses show it.
        if self.stop().await || self.dies_when_thawed() {
            Ok(())
        } else {
            Err(self.driver.failure("ended early"))
        }
    }

    /// Ends the sandbox, and tells whether SIGKILL had done so before.
    pub(crate) async fn stop(&mut self) -> bool {
        self.thaw().await;
        self.early_stream = None;
        self.connection.iter().for_each(Connection::hang_up);
        self.driver.stop().await
    }

    /// See [`Driver::keep_disk`].
    pub(crate) fn keep_disk(&self) -> Option<File> {
        self.driver.keep_disk()
    }

    /// Ends the sandbox for good.
    pub(crate) async fn remove(mut self) {
        self.stop().await;
        self.driver.after_stop().await;
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        self.early_stream = None;
        self.connection.iter().for_each(Connection::hang_up);
    }
}

const SNAPSHOT: &str = "take the snapshot";
