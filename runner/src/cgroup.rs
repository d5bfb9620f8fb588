//! A sandbox's cgroup, under version 1 or 2. runc makes it; we read it, and remove it if runc dies.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::process::{Pid, Signal, kill_process};

use crate::Error;
use crate::error::During;
use crate::scope::{Scope, is_under_systemd};

const ROOT: &str = "/sys/fs/cgroup";
const LEAF: &str = "sandbox";
const CONTROLLERS: [&str; 3] = ["memory", "cpu", "pids"];
/// The hierarchies by which systemd tells a process's unit, beside the controllers of version 1.
const TRACKING: [&str; 2] = ["systemd", "unified"];
const FREEZER: &str = "freezer";
const ACCOUNTING: &str = "cpuacct";
/// A process stops at once, unless it is waiting for a disk.
const FREEZE_DEADLINE: Duration = Duration::from_secs(30);
/// Killed processes leave within milliseconds, unless they hang in the kernel; a later run retries.
const REMOVAL_DEADLINE: Duration = Duration::from_secs(2);

/// Checks that the controllers behind the memory, CPU and process limits are there.
pub fn check_cgroups() -> Result<(), Error> {
    let unified = fs::read_to_string(Path::new(ROOT).join("cgroup.controllers"));
    let present = |controller: &str| match &unified {
        Ok(list) => list.split_whitespace().any(|name| name == controller),
        Err(_) => is_mounted(controller),
    };
    let missing = CONTROLLERS.into_iter().find(|controller| !present(controller));
    missing.map_or(Ok(()), |controller| Err(Error::NoController(controller)))
}

/// Checks that systemd delegates a cgroup to us, if it manages this machine's. It needs root.
pub fn check_delegation() -> Result<(), Error> {
    let mut cgroup = Cgroup::named(&format!("outgate-probe-{}", std::process::id()));
    let delegated = cgroup.delegate();
    let _ = cgroup.remove();
    delegated
}

/// Whether a limit on swap can be set. Under version 2, runc copes where it cannot.
pub(crate) fn limits_swap() -> bool {
    is_unified() || Path::new(ROOT).join("memory/memory.memsw.limit_in_bytes").exists()
}

/// A sandbox's cgroup, `sandbox` below a parent of its own in every hierarchy.
///
/// Under systemd the parent is a [`Scope`]. Elsewhere it is at the top, where it guards the limits
/// from a systemd that we cannot see, as from a container: the kernel lets nobody switch off a
/// controller that a cgroup passes on to its children.
pub(crate) struct Cgroup {
    name: String,
    scope: Option<Scope>,
}

impl Cgroup {
    pub(crate) fn named(name: &str) -> Self {
        Self { name: name.to_owned(), scope: None }
    }

    /// Has systemd make the parent, if it manages this machine's cgroups.
    pub(crate) fn delegate(&mut self) -> Result<(), Error> {
        if !is_under_systemd() {
            return Ok(());
        }
        self.start_scope().during("get the sandbox's cgroup from systemd")
    }

    fn start_scope(&mut self) -> io::Result<()> {
        let pid = self.scope.insert(Scope::start(&self.name)?).pid();
        if is_unified() {
            // A cgroup that passes controllers on may hold no process itself.
            let leaf = Path::new(ROOT).join(self.parent()).join("idle");
            fs::create_dir(&leaf)?;
            fs::write(leaf.join("cgroup.procs"), pid.to_string())?;
        }
        Ok(())
    }

    /// From the top of a hierarchy.
    pub(crate) fn path(&self) -> String {
        format!("{}/{LEAF}", self.parent())
    }

    /// Makes the cgroup with these limits, and opens the files through which a process joins it.
    pub(crate) fn create(&self, memory: u64, pids: u32) -> io::Result<Vec<fs::File>> {
        let mut hierarchies = CONTROLLERS.to_vec();
        if is_unified() {
            let pass_on = |folder: &Path| {
                fs::write(folder.join("cgroup.subtree_control"), "+cpu +memory +pids")
            };
            let parent = Path::new(ROOT).join(self.parent());
            if self.scope.is_none() {
                pass_on(Path::new(ROOT))?;
                fs::create_dir_all(&parent)?;
            }
            pass_on(&parent)?;
            hierarchies.truncate(1);
        } else {
            // systemd would move a process that it tracks elsewhere out of the limits.
            hierarchies.extend(
                TRACKING.iter().chain(&[FREEZER, ACCOUNTING]).filter(|name| is_mounted(name)),
            );
        }
        let open = |hierarchy| {
            fs::create_dir_all(self.folder(hierarchy))?;
            fs::File::options().write(true).open(self.folder(hierarchy).join("cgroup.procs"))
        };
        let doors = hierarchies.into_iter().map(open).collect::<io::Result<_>>()?;
        let limit = if is_unified() { "memory.max" } else { "memory.limit_in_bytes" };
        fs::write(self.folder("memory").join(limit), memory.to_string())?;
        self.limit_pids(pids)?;
        Ok(doors)
    }

    pub(crate) fn limit_cpu(&self, cores: f64) -> io::Result<()> {
        let file = if is_unified() { "cpu.max" } else { "cpu.cfs_quota_us" };
        // Microseconds in each of the default periods.
        fs::write(self.folder("cpu").join(file), format!("{:.0}", cores * 100_000.0))
    }

    pub(crate) fn limit_pids(&self, limit: u32) -> io::Result<()> {
        fs::write(self.folder("pids").join("pids.max"), limit.to_string())
    }

    /// How many processes the kernel has killed for want of memory.
    pub(crate) fn memory_kills(&self) -> u64 {
        let file = if is_unified() { "memory.events" } else { "memory.oom_control" };
        self.counter("memory", file, "oom_kill ")
    }

    /// The processor time that it has used.
    pub(crate) fn cpu_time(&self) -> Duration {
        match is_unified() {
            true => Duration::from_micros(self.counter("cpu", "cpu.stat", "usage_usec ")),
            false => Duration::from_nanos(self.counter(ACCOUNTING, "cpuacct.usage", "")),
        }
    }

    /// The bytes of memory that it holds, and those of them that cache files.
    pub(crate) fn memory(&self) -> (u64, u64) {
        let (file, cache) = if is_unified() {
            ("memory.current", "file ")
        } else {
            ("memory.usage_in_bytes", "total_cache ")
        };
        (self.counter("memory", file, ""), self.counter("memory", "memory.stat", cache))
    }

    /// The number after `key` on some line of a file.
    fn counter(&self, hierarchy: &str, file: &str, key: &str) -> u64 {
        let text = fs::read_to_string(self.folder(hierarchy).join(file)).unwrap_or_default();
        text.lines().find_map(|line| line.strip_prefix(key)?.parse().ok()).unwrap_or(0)
    }

    /// Stops every process in it, or lets them go on. It returns once they have stopped.
    pub(crate) async fn freeze(&self, frozen: bool) -> io::Result<()> {
        let folder = self.folder(FREEZER);
        set_frozen(&folder, frozen)?;
        let (file, done) =
            if is_unified() { ("cgroup.events", "frozen 1") } else { ("freezer.state", "FROZEN") };
        let deadline = Instant::now() + FREEZE_DEADLINE;
        while frozen && !fs::read_to_string(folder.join(file))?.contains(done) {
            if Instant::now() > deadline {
                return set_frozen(&folder, false).and(Err(io::ErrorKind::TimedOut.into()));
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
            // Under version 1, a process that was busy may have to be asked again.
            set_frozen(&folder, true)?;
        }
        Ok(())
    }

    /// Leaves it no swap, if the kernel counts swap. `memory` is its limit.
    pub(crate) fn forbid_swap(&self, memory: u64) -> io::Result<()> {
        let (file, most) = if is_unified() {
            ("memory.swap.max", 0)
        } else {
            ("memory.memsw.limit_in_bytes", memory)
        };
        let file = self.folder("memory").join(file);
        if file.exists() { fs::write(file, most.to_string()) } else { Ok(()) }
    }

    /// Sends every process SIGKILL. They must be frozen, so that none can fork meanwhile.
    pub(crate) fn kill_frozen(&self) {
        kill_members(&self.folder(FREEZER));
    }

    /// Kills whatever is inside and removes the cgroup, wherever a run of this name has made it.
    pub(crate) fn remove(&mut self) -> io::Result<()> {
        self.scope = None;
        for parent in [self.name.clone(), Scope::path(&self.name)].iter().filter(|_| !is_unified())
        {
            // Under version 1 a frozen process does not die.
            let _ = set_frozen(&Path::new(ROOT).join(FREEZER).join(parent).join(LEAF), false);
        }
        let hierarchies = if is_unified() {
            vec![PathBuf::from(ROOT)]
        } else {
            fs::read_dir(ROOT)?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?
        };
        for hierarchy in hierarchies {
            let (top, scope) =
                (hierarchy.join(&self.name), hierarchy.join(Scope::path(&self.name)));
            [top.join(LEAF), top, scope.join(LEAF)].iter().try_for_each(|it| remove_folder(it))?;
            // Where systemd tracks the scope, it must find it empty, and then removes it.
            if !is_unified() && !TRACKING.iter().any(|name| hierarchy.ends_with(name)) {
                remove_folder(&scope)?;
            }
        }
        Ok(())
    }

    fn parent(&self) -> String {
        if self.scope.is_some() { Scope::path(&self.name) } else { self.name.clone() }
    }

    fn folder(&self, hierarchy: &str) -> PathBuf {
        Path::new(ROOT).join(if is_unified() { "" } else { hierarchy }).join(self.path())
    }
}

fn set_frozen(folder: &Path, frozen: bool) -> io::Result<()> {
    let (file, values) = if is_unified() {
        ("cgroup.freeze", ["0", "1"])
    } else {
        ("freezer.state", ["THAWED", "FROZEN"])
    };
    fs::write(folder.join(file), values[usize::from(frozen)])
}

fn remove_folder(folder: &Path) -> io::Result<()> {
    let deadline = Instant::now() + REMOVAL_DEADLINE;
    loop {
        match fs::remove_dir(folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            // systemd was removing it at the same moment.
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => return Ok(()),
            Err(error)
                if error.kind() == io::ErrorKind::ResourceBusy && Instant::now() < deadline =>
            {
                kill_members(folder);
                thread::sleep(Duration::from_millis(2));
            }
            outcome => return outcome,
        }
    }
}

fn kill_members(folder: &Path) {
    let members = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
    for pid in members.lines().filter_map(|line| Pid::from_raw(line.parse().ok()?)) {
        // It may have died since the list was read.
        let _ = kill_process(pid, Signal::KILL);
    }
}

fn is_mounted(hierarchy: &str) -> bool {
    Path::new(ROOT).join(hierarchy).join("cgroup.procs").exists()
}

fn is_unified() -> bool {
    Path::new(ROOT).join("cgroup.controllers").exists()
}
