//! The OCI configuration. The root arrives whole, so only the kernel's file systems are listed.

use std::path::Path;

use rustix::process::{Resource, getrlimit};
use serde_json::{Value, json};

use crate::root::{INIT, PTS, ROOT};
use crate::{SandboxSpec, cgroup};

/// Enough for build tools and servers, and few enough for programs that close every descriptor.
const OPEN_FILES: u64 = 16_384;
/// The kernel's default period for CPU quotas, in microseconds.
const CPU_PERIOD: u32 = 100_000;
/// runc starts threads inside the cgroup, so a lower limit is set only once it has gone.
pub(crate) const PIDS_WHILE_STARTING: u32 = 64;

/// The parts of `/proc` that tell of the host's kernel, hardware or other processes.
const MASKED: [&str; 14] = [
    "/proc/acpi",
    "/proc/asound",
    "/proc/cmdline",
    "/proc/interrupts",
    "/proc/kallsyms",
    "/proc/kcore",
    "/proc/key-users",
    "/proc/keys",
    "/proc/latency_stats",
    "/proc/modules",
    "/proc/sched_debug",
    "/proc/scsi",
    "/proc/timer_list",
    "/proc/timer_stats",
];
const READ_ONLY: [&str; 5] =
    ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"];

/// The contents of `config.json` for a container in the cgroup at `cgroup`.
pub(crate) fn render(spec: &SandboxSpec, cgroup: &str, network: &Path) -> String {
    json!({
        "ociVersion": "1.0.2",
        "hostname": spec.hostname(),
        "root": { "path": ROOT },
        "process": process(spec),
        "mounts": mounts(spec),
        "linux": {
            "cgroupsPath": format!("/{cgroup}"),
            "resources": resources(spec),
            "namespaces": [
                { "type": "cgroup" },
                { "type": "ipc" },
                { "type": "mount" },
                { "type": "network", "path": network.to_string_lossy() },
                { "type": "pid" },
                { "type": "uts" },
            ],
            "maskedPaths": MASKED,
            "readonlyPaths": READ_ONLY,
        },
    })
    .to_string()
}

fn process(spec: &SandboxSpec) -> Value {
    // Raising our own hard limit would take CAP_SYS_RESOURCE, which containers often lack.
    let files = getrlimit(Resource::Nofile).maximum.map_or(OPEN_FILES, |hard| hard.min(OPEN_FILES));
    let limit = |kind, most: u64| json!({ "type": kind, "soft": most, "hard": most });
    let mut limits = vec![limit("RLIMIT_NOFILE", files), limit("RLIMIT_CORE", 0)];
    // gVisor counts the sandbox's own tasks; Linux would count all that have this uid.
    limits.extend(spec.gvisor().map(|_| limit("RLIMIT_NPROC", spec.pids.into())));
    json!({
        "args": ["/dev/init"],
        "cwd": "/",
        // Without a HOME, runc would parse the root's /etc/passwd to find one.
        "env": ["HOME=/"],
        "user": { "uid": spec.user.uid, "gid": spec.user.gid },
        "noNewPrivileges": true,
        "capabilities": {
            "ambient": [], "bounding": [], "effective": [], "inheritable": [], "permitted": [],
        },
        "rlimits": limits,
    })
}

fn mounts(spec: &SandboxSpec) -> Value {
    let mount = |destination, kind, source, options: &str| {
        let options: Vec<_> = options.split(',').collect();
        json!({ "destination": destination, "type": kind, "source": source, "options": options })
    };
    let shm = format!("nosuid,nodev,noexec,mode=1777,size={}", spec.memory / 4);
    json!([
        mount("/proc", "proc", "proc", "nosuid,nodev,noexec"),
        mount("/dev", "tmpfs", "tmpfs", "nosuid,noexec,mode=755,size=64k"),
        mount("/dev/init", "bind", INIT, "bind,ro,nosuid,nodev"),
        if spec.gvisor().is_some() {
            mount("/dev/pts", "devpts", "devpts", "nosuid,noexec")
        } else {
            mount("/dev/pts", "bind", PTS, "bind")
        },
        mount("/dev/shm", "tmpfs", "shm", &shm),
        // The JVM, Node and Go size their heaps and thread pools by what they find here.
        mount("/sys/fs/cgroup", "cgroup", "cgroup", "ro,nosuid,nodev,noexec"),
    ])
}

fn resources(spec: &SandboxSpec) -> Value {
    #[expect(clippy::cast_possible_truncation, reason = "`SandboxSpec::validate` bounds `cpus`")]
    let quota = (spec.cpus * f64::from(CPU_PERIOD)).round() as i64;
    json!({
        // `swap` is memory and swap together, so this leaves none.
        "memory": { "limit": spec.memory, "swap": cgroup::limits_swap().then_some(spec.memory) },
        "cpu": { "quota": quota, "period": CPU_PERIOD },
        "pids": { "limit": spec.pids.max(PIDS_WHILE_STARTING) },
        // runc adds null, zero, full, random, urandom and the terminals.
        "devices": [{ "allow": false, "access": "rwm" }],
    })
}
