//! A sandbox on its runtime: its root is built, it boots, it runs commands, and it is stopped.

use std::ffi::OsString;
use std::path::Path;

use outgate_guest::protocol::{CHUNK, Kind, Launch, Report};
use tokio::sync::OnceCell;
use tokio::time::timeout;

use crate::cgroup::check_cgroups;
use crate::container::Container;
use crate::driver::{Driver, Network};
use crate::error::{During, Error};
use crate::mux::Connection;
use crate::process::Init;
use crate::slot::Slot;
use crate::spec::{Runtime, SandboxSpec};
use crate::trust;
use crate::vm::{Firecracker, Qemu};

/// Dropping it kills what is inside and removes every trace.
pub(crate) struct Instance {
    pub(crate) spec: SandboxSpec,
    driver: Box<dyn Driver>,
    /// Kept from the start, so that a boot that fails or is cancelled can be hung up on.
    connection: Option<Connection>,
    /// The environment of new commands, once the gateway inspects some host.
    inspected_env: OnceCell<Vec<(OsString, OsString)>>,
}

/// Checks that the default root can be built, in `runtime_dir`. It blocks.
pub fn check_root(runtime_dir: &Path) -> Result<(), Error> {
    Instance::prepare(SandboxSpec::new("check".into()), runtime_dir).map(drop)
}

impl Instance {
    /// Sweeps up after dead sandboxes in `runtime_dir`, and builds the root. It blocks.
    pub(crate) fn prepare(mut spec: SandboxSpec, runtime_dir: &Path) -> Result<Self, Error> {
        spec.image.iter_mut().try_for_each(|image| image.keep()).during("use the image")?;
        let mut slot = Slot::create(runtime_dir)
            .during(format_args!("use the runtime folder {}", runtime_dir.display()))?;
        check_cgroups()?;
        slot.cgroup_mut().delegate()?;
        let driver = match spec.runtime {
            Runtime::Container | Runtime::Gvisor(_) => Box::new(Container::prepare(&spec, slot)?),
            Runtime::Firecracker => Firecracker::prepare(&spec, slot)?,
            Runtime::Qemu => Qemu::prepare(&spec, slot)?,
        };
        Ok(Self { spec, driver, connection: None, inspected_env: OnceCell::new() })
    }

    /// Starts the runtime, and waits until the init can take commands.
    pub(crate) async fn boot(&mut self, network: &Network) -> Result<Init, Error> {
        let (limit, Self { driver, connection, spec, .. }) = (self.driver.start_deadline(), self);
        let start = async {
            let stream = driver.start(network).await?;
            let (first, mut messages) =
                Connection::open(stream, CHUNK).during("listen to the init")?;
            let connection = connection.insert(first.connection.clone());
            Ok(matches!(messages.recv().await, Some((Kind::Ready, _))).then(|| connection.clone()))
        };
        let started: Result<Result<_, Error>, _> = timeout(limit, start).await;
        let started = started.map_err(|_| driver.failure("took too long to start"))??;
        let connection = started.ok_or_else(|| driver.failure("did not start"))?;

        let (user, env) = (Some((spec.user.uid, spec.user.gid)), trust::environment(spec, false));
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

    /// Waits for a command's `report`, and tells a kill for want of memory from any other.
    pub(crate) async fn explain(&self, report: impl Future<Output = Report>) -> Report {
        let before = self.driver.memory_kills();
        let report = report.await;
        if report.is_kill() && self.driver.memory_kills() > before {
            Report::Starved
        } else {
            report
        }
    }

    /// Copies a virtual machine's writable mounts back. If the init is gone, says why that is wrong.
    pub(crate) async fn finish(&mut self, init: &Init) -> Result<(), Error> {
        if !init.is_gone() {
            return self.driver.before_stop(init).await;
        }
        // SIGKILL is no fault of the runtime's, and the commands' statuses show it.
        if self.stop().await { Ok(()) } else { Err(self.driver.failure("ended early")) }
    }

    /// Ends the sandbox, and tells whether SIGKILL had done so before.
    pub(crate) async fn stop(&mut self) -> bool {
        self.connection.iter().for_each(Connection::hang_up);
        self.driver.stop().await
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        self.connection.iter().for_each(Connection::hang_up);
    }
}
