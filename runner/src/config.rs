//! The OCI configuration. The root arrives whole, so only the kernel's file systems are listed.

use std::path::Path;

use outgate_guest::OPEN_FILES;
use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;
use serde_json::{Value, json};

use crate::ids::{Extent, IdRange};
use crate::root::{INIT, PTS, ROOT};
use crate::{SandboxSpec, cgroup};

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

/// What root can do in its own user namespace: enough to own every file and to become any user.
///
/// Without `SETFCAP`, it cannot give a file in a mount capabilities that would count on the host.
pub(crate) const ROOT_CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::SETUID);

/// What a container joins.
pub(crate) struct Place<'a> {
    pub(crate) cgroup: &'a str,
    pub(crate) network: &'a Path,
    pub(crate) user_namespace: &'a str,
    pub(crate) ids: &'a IdRange,
}

/// The contents of `config.json`.
pub(crate) fn render(spec: &SandboxSpec, place: &Place) -> String {
    let Place { cgroup, network, user_namespace, ids } = place;
    let mut namespaces =
        Vec::from(["cgroup", "ipc", "mount", "pid", "uts"].map(|it| json!({ "type": it })));
    match spec.gvisor() {
        // runsc can join no user namespace, and runc no network once it has joined one. So the first
        // makes its own, and the second is started in the network.
        Some(_) => namespaces.extend([
            json!({ "type": "user" }),
            json!({ "type": "network", "path": network.to_string_lossy() }),
        ]),
        None => namespaces.push(json!({ "type": "user", "path": user_namespace })),
    }
    let extent = |(inside, host, size): Extent| json!({ "containerID": inside, "hostID": host, "size": size });
    let [uids, gids] = ids.maps().map(|map| Value::from_iter(map.into_iter().map(extent)));
    json!({
        "ociVersion": "1.0.2",
        "hostname": spec.hostname(),
        "root": { "path": ROOT },
        "process": process(spec),
        "mounts": mounts(spec),
        "linux": {
            "cgroupsPath": format!("/{cgroup}"),
            "resources": resources(spec),
            "namespaces": namespaces,
            "uidMappings": uids,
            "gidMappings": gids,
            "maskedPaths": MASKED,
            "readonlyPaths": READ_ONLY,
        },
    })
    .to_string()
}

fn process(spec: &SandboxSpec) -> Value {
    let limit = |kind, most: u64| json!({ "type": kind, "soft": most, "hard": most });
    // gVisor counts the sandbox's own tasks, and has limits of its own. runc may not set any for a
    // process of another user unless it has CAP_SYS_RESOURCE, so the init lowers them itself.
    let files = getrlimit(Resource::Nofile).maximum.unwrap_or(OPEN_FILES).min(OPEN_FILES);
    let limits = [limit("RLIMIT_NOFILE", files), limit("RLIMIT_NPROC", spec.pids.into())];
    let limits = spec.gvisor().map(|_| limits);
    // The init needs one more to install the seccomp filters, and passes it on to no command.
    let names = (ROOT_CAPABILITIES | CapabilitySet::SYS_ADMIN).iter_names();
    let capabilities = Vec::from_iter(names.map(|(name, _)| format!("CAP_{name}")));
    json!({
        "args": ["/dev/init"],
        "cwd": "/",
        // Without a HOME, runc would parse the root's /etc/passwd to find one.
        "env": ["HOME=/"],
        "user": { "uid": 0, "gid": 0 },
        "capabilities": {
            "bounding": capabilities, "effective": capabilities, "permitted": capabilities,
        },
        "rlimits": limits,
    })
}

fn mounts(spec: &SandboxSpec) -> Value {
    let mount = |destination, kind, source: &str, options: &str| {
        let options: Vec<_> = options.split(',').collect();
        json!({ "destination": destination, "type": kind, "source": source, "options": options })
    };
    let shm = format!("nosuid,nodev,noexec,mode=1777,size={}", spec.memory / 4);
    let mut mounts = vec![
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
    ];
    // gVisor would put a /tmp of its own, in memory, on one that is no mount.
    let keeps_tmp = spec.gvisor().is_some() && !spec.read_only;
    let tmp = format!("{ROOT}/tmp");
    mounts.extend(keeps_tmp.then(|| mount("/tmp", "bind", &tmp, "rbind,rw")));
    mounts.into()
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
