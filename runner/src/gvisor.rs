//! What sets runsc apart from runc. The bundle and the driver are the same for both.

use std::io;
use std::path::PathBuf;

use crate::cgroup::Cgroup;
use crate::programs::find_on_path;
use crate::spec::GvisorNetwork;
use crate::spec::MAX_PIDS;
use crate::{Error, SandboxSpec};

/// Looks for runsc on `PATH`.
pub fn find_runsc() -> Result<PathBuf, Error> {
    find_on_path("runsc").ok_or(Error::NoRunsc)
}

/// runsc's flags, before its subcommand.
pub(crate) fn flags(spec: &SandboxSpec, network: GvisorNetwork) -> [&'static str; 4] {
    [
        match network {
            GvisorNetwork::Sandbox => "--network=sandbox",
            GvisorNetwork::Host => "--network=host",
        },
        // Its default overlay would keep writes from reaching a writable mount.
        "--overlay2=none",
        // Mounts are part of the root, which runsc caches unless told that the host may change it.
        if spec.mounts.is_empty() { "--file-access=exclusive" } else { "--file-access=shared" },
        if spec.has_socket_mount() { "--host-uds=open" } else { "--host-uds=none" },
    ]
}

/// Makes the sandbox's cgroup, which runsc then uses as it finds it.
///
/// At the memory limit the whole sandbox may die, and runsc would remove a cgroup of its own making
/// before we could read why. gVisor enforces `--pids` itself, and crashes if refused a thread.
pub(crate) fn make_cgroup(spec: &SandboxSpec, cgroup: &Cgroup) -> io::Result<()> {
    let threads = spec.pids.saturating_mul(THREADS_PER_TASK).saturating_add(OWN_THREADS);
    cgroup.create(spec.memory, threads.min(MAX_PIDS))?;
    cgroup.forbid_swap(spec.memory)
}

/// Whether runsc's last words are its refusal to start its own network stack.
///
/// It takes a namespace that has `net.core.rmem_default` for the host's, and recent kernels show
/// that setting in all of them: <https://github.com/google/gvisor/issues/10704>.
pub(crate) fn refused_own_stack(said: &str) -> bool {
    said.contains("cannot run with network enabled in root network namespace")
}

/// A process inside is a stub and its worker on the host, and may block a thread of the kernel's.
const THREADS_PER_TASK: u32 = 4;
/// For the kernel and the file server, whose Go runtimes start threads for each processor.
const OWN_THREADS: u32 = 512;
