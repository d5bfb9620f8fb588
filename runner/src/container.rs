//! The driver for containers: an OCI bundle, and runc or runsc to start our init in it.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::process::Child;
use tokio::time::timeout;

use crate::driver::Driver;
use crate::driver::Network;
use crate::error::During;
use crate::process::Init;
use crate::root::Bundle;
use crate::slot::Slot;
use crate::{Error, Exit, SandboxSpec, find_runc, find_runsc};
use crate::{config, gvisor, runc, seccomp};

pub(crate) struct Container {
    spec: SandboxSpec,
    program: PathBuf,
    filters: Vec<Vec<u8>>,
    runc: Option<Child>,
    bundle: Bundle,
    slot: Slot,
}

impl Container {
    pub(crate) fn prepare(spec: &SandboxSpec, slot: Slot) -> Result<Self, Error> {
        let program = if spec.gvisor().is_some() { find_runsc()? } else { find_runc()? };
        if spec.gvisor().is_some() {
            gvisor::make_cgroup(spec, slot.cgroup()).during("make the sandbox's cgroup")?;
        }
        let bundle = Bundle::build(spec, slot.path())?;
        let filters =
            seccomp::filters().map_err(io::Error::other).during("build the seccomp filter")?;
        Ok(Self { spec: spec.clone(), program, filters, runc: None, bundle, slot })
    }
}

impl Driver for Container {
    fn start<'a>(&'a mut self, network: &'a Network) -> BoxFuture<'a, Result<UnixStream, Error>> {
        Box::pin(async {
            let config = config::render(&self.spec, &self.slot.cgroup().path(), &network.namespace);
            self.bundle.complete(&config, network.resolver).during("write the bundle")?;
            let (ours, theirs) = UnixStream::pair().during("make the init's socket")?;
            let runc =
                runc::spawn(&self.program, &self.spec, &self.slot, &self.bundle, theirs.into());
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
            Ok(())
        })
    }

    fn failure(&self, what: &'static str) -> Error {
        runc::failure(what, &self.spec, &self.bundle)
    }

    fn memory_kills(&self) -> u64 {
        self.slot.cgroup().memory_kills()
    }

    fn stop(&mut self) -> BoxFuture<'_, bool> {
        Box::pin(async {
            let Some(runc) = &mut self.runc else { return false };
            let Ok(status) = timeout(STOP_DEADLINE, runc.wait()).await else {
                // The slot kills whatever runc leaves in the cgroup.
                let _ = runc.kill().await;
                return false;
            };
            status.is_ok_and(|status| status.code() == Some(Exit::KILLED.into()))
        })
    }
}

/// runc needs some 50 ms, or seconds under the lowest CPU limit.
const START_DEADLINE: Duration = Duration::from_secs(60);
/// How long runc has to end the container before we do.
const STOP_DEADLINE: Duration = Duration::from_secs(5);
