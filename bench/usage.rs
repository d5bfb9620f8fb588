//! What processes have used, and what machine this is, from `/proc`.

use std::fs;

use anyhow::{Context, Result};
use outgate_lab::Process;

/// The CPU seconds of these processes and of the children they have waited for, user and system.
pub(crate) fn cpu_seconds(processes: &[Process]) -> Result<f64> {
    let mut ticks = 0.0;
    for Process(id) in processes {
        let stat = read(&format!("/proc/{id}/stat"))?;
        // The name may hold spaces, so fields are counted from its end: utime to cstime.
        let (_, fields) = stat.rsplit_once(')').context("a process has no name")?;
        for field in fields.split_whitespace().skip(11).take(4) {
            ticks += field.parse::<f64>()?;
        }
    }
    Ok(ticks / TICKS_PER_SECOND)
}

/// How long the living threads of these processes have run, to the nanosecond.
pub(crate) fn running_seconds(processes: &[Process]) -> Result<f64> {
    let mut nanoseconds = 0.0;
    for Process(id) in processes {
        for thread in fs::read_dir(format!("/proc/{id}/task"))? {
            let times = fs::read_to_string(thread?.path().join("schedstat"))?;
            nanoseconds += times.split(' ').next().unwrap_or_default().parse::<f64>()?;
        }
    }
    Ok(nanoseconds / 1e9)
}

/// The proportional set size of these processes, in KiB.
pub(crate) fn memory_kib(processes: &[Process]) -> Result<f64> {
    let pss = |Process(id): &Process| {
        let size = field(&format!("/proc/{id}/smaps_rollup"), "Pss")?;
        Ok(size.trim_end_matches(" kB").parse::<f64>()?)
    };
    processes.iter().map(pss).sum()
}

/// The largest resident size that a running process has had, in KiB.
pub(crate) fn peak_memory_kib(id: u32) -> Result<f64> {
    Ok(field(&format!("/proc/{id}/status"), "VmHWM")?.trim_end_matches(" kB").parse()?)
}

/// Over the last minute.
pub(crate) fn load_average() -> Result<String> {
    Ok(read("/proc/loadavg")?.split(' ').take(1).collect())
}

/// What a new namespace's TCP sockets use.
pub(crate) fn congestion_control() -> Result<String> {
    Ok(read("/proc/sys/net/ipv4/tcp_congestion_control")?.trim().to_owned())
}

pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

pub(crate) fn machine() -> Result<String> {
    let cores = cores();
    // Arm's cpuinfo names no model.
    let model = field("/proc/cpuinfo", "model name").unwrap_or(std::env::consts::ARCH.into());
    Ok(format!("{cores} cores of {model}, Linux {}", read("/proc/sys/kernel/osrelease")?.trim()))
}

fn field(path: &str, key: &str) -> Result<String> {
    let text = read(path)?;
    let found = text.lines().filter_map(|line| line.split_once(':')).find(|it| it.0.trim() == key);
    Ok(found.with_context(|| format!("{path} has no {key}"))?.1.trim().to_owned())
}

fn read(path: &str) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {path}"))
}

/// `USER_HZ`, which is part of the kernel's ABI.
const TICKS_PER_SECOND: f64 = 100.0;
