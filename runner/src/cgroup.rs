//! A sandbox's cgroup, under version 1 or 2. runc makes it; we read it, and remove it if runc dies.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::process::{Pid, Signal, kill_process};

use crate::Error;

const ROOT: &str = "/sys/fs/cgroup";
/// Killed processes leave within milliseconds, unless they hang in the kernel; a later run retries.
const REMOVAL_DEADLINE: Duration = Duration::from_secs(2);

/// Checks that the controllers behind the memory, CPU and process limits are there.
pub fn check_cgroups() -> Result<(), Error> {
    let unified = fs::read_to_string(Path::new(ROOT).join("cgroup.controllers"));
    let present = |controller: &str| match &unified {
        Ok(list) => list.split_whitespace().any(|name| name == controller),
        Err(_) => Path::new(ROOT).join(controller).join("cgroup.procs").exists(),
    };
    let missing = ["memory", "cpu", "pids"].into_iter().find(|controller| !present(controller));
    missing.map_or(Ok(()), |controller| Err(Error::NoController(controller)))
}

/// Whether a limit on swap can be set. Under version 2, runc copes where it cannot.
pub(crate) fn limits_swap() -> bool {
    is_unified() || Path::new(ROOT).join("memory/memory.memsw.limit_in_bytes").exists()
}

/// The cgroup of one name, at the top of every hierarchy.
pub(crate) struct Cgroup<'a>(pub(crate) &'a str);

impl Cgroup<'_> {
    /// Makes the cgroup with these limits, and opens the files through which a process joins it.
    pub(crate) fn create(&self, memory: u64, pids: u32) -> io::Result<Vec<fs::File>> {
        if is_unified() {
            fs::write(Path::new(ROOT).join("cgroup.subtree_control"), "+cpu +memory +pids")?;
        }
        let open = |controller| {
            fs::create_dir_all(self.folder(controller))?;
            fs::File::options().write(true).open(self.folder(controller).join("cgroup.procs"))
        };
        let doors = ["memory", "cpu", "pids"].into_iter().map(open).collect::<io::Result<_>>()?;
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
        let events = fs::read_to_string(self.folder("memory").join(file)).unwrap_or_default();
        events.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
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

    /// Kills whatever is inside and removes the cgroup, if it exists.
    pub(crate) fn remove(&self) -> io::Result<()> {
        if is_unified() {
            return remove_folder(&Path::new(ROOT).join(self.0));
        }
        fs::read_dir(ROOT)?.try_for_each(|hierarchy| remove_folder(&hierarchy?.path().join(self.0)))
    }

    fn folder(&self, controller: &str) -> PathBuf {
        Path::new(ROOT).join(if is_unified() { "" } else { controller }).join(self.0)
    }
}

fn remove_folder(folder: &Path) -> io::Result<()> {
    let deadline = Instant::now() + REMOVAL_DEADLINE;
    loop {
        match fs::remove_dir(folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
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

fn is_unified() -> bool {
    Path::new(ROOT).join("cgroup.controllers").exists()
}
