//! Memory, processes, processor time and the clock.

use crate::harness::{Expect, Host, Running};

/// Prints the memory limit, the process limit and the CPU quota, under either version of cgroups.
const SHOW_LIMITS: &str = "cd /sys/fs/cgroup; cat memory.max memory/memory.limit_in_bytes pids.max \
                           pids/pids.max cpu.max cpu/cpu.cfs_quota_us 2>/dev/null | cut -d' ' -f1";

#[test]
fn every_limit_has_its_default_and_can_be_set() {
    let host = Host::new();
    assert_eq!(host.shell("", SHOW_LIMITS).prints(), "2147483648\n1024\n200000\n");
    assert_eq!(
        host.shell("--memory 64MiB --pids 9 --cpus 0.5", SHOW_LIMITS).prints(),
        "67108864\n9\n50000\n"
    );
}

#[test]
fn open_files_are_limited_within_our_own_limit() {
    let host = Host::new();
    let script = "ulimit -Sn; ulimit -Hn; ulimit -Hc";
    assert_eq!(host.shell_after("ulimit -n 500", "", script).prints(), "500\n500\n0\n");
    assert!(host.shell("", "ulimit -Hn").prints().trim().parse::<u32>().unwrap() <= 16_384);
}

#[test]
fn running_out_of_memory_is_told_from_a_kill() {
    let host = Host::new();
    let grow = "b'x' * (200 << 20)";
    host.command("--memory 512MiB", &["python3", "-c", grow]).exits(0);
    host.command("--memory 64MiB", &["python3", "-c", grow]).complains(137, "out of memory");
    host.shell("--memory 64MiB", &format!("python3 -c \"{grow}\"; exit $?"))
        .complains(137, "out of memory");
    assert_eq!(host.shell("--memory 64MiB", "kill -KILL $$").exits(137).1, "");
}

#[test]
fn the_folders_of_a_read_only_sandbox_fill_up_before_the_memory_does() {
    let host = Host::new();
    for folder in ["/tmp", "~", "/dev/shm"] {
        let script = format!("head -c 100M /dev/zero >{folder}/big");
        host.shell("--memory 64MiB --read-only", &script).complains(1, "No space left");
    }
}

#[test]
fn forks_stop_at_the_limit() {
    let script = "import os, signal\ntry:\n for n in range(50): os.fork() or signal.pause()\n\
                  except BlockingIOError: print(n)";
    assert_eq!(Host::new().command("--pids 5", &["python3", "-c", script]).prints(), "3\n");
}

#[test]
fn a_timeout_ends_even_a_command_that_ignores_it() {
    let host = Host::new();
    host.shell("--timeout 100ms", "sleep 999").complains(124, "past --timeout");
    host.shell("--timeout 500ms", "trap '' TERM; sleep 999").complains(124, "past --timeout");
    host.shell("--timeout 999000ms", "exit 3").exits(3);
    assert!(host.slots().is_empty());
}

#[test]
fn a_timeout_holds_when_no_one_reads_the_output() {
    let host = Host::new();
    let mut running = Running(host.command("--timeout 300ms", &["yes"]).spawn().unwrap());
    assert_eq!(running.status(), Some(124));
}
