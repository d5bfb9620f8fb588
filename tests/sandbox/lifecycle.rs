//! Exit statuses, signals, failures, and what is left afterwards.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{Expect, Host, Running, cgroups, eventually, names_in};

/// Says `ready` only once the shell, which has signal handlers of its own, is gone.
const WAIT: &str = "echo ready >line; exec tail -f line";

#[test]
fn the_status_is_a_shells() {
    let host = Host::new();
    for status in [0, 1, 42, 125, 255] {
        assert_eq!(host.shell("", &format!("exit {status}")).exits(status).1, "");
    }
    host.shell("", "kill -SEGV $$").exits(139);
    host.command("", &["no-such-program"]).complains(127, "no-such-program: command not found");
    host.command("", &["/etc/passwd"]).complains(126, "Permission denied");
    host.command("", &["/usr"]).exits(126);
}

#[test]
fn signals_reach_handlers_and_end_commands_without_one() {
    use Signal as S;

    let host = Host::new();
    for signal in [S::HUP, S::INT, S::QUIT, S::TERM, S::USR1, S::USR2, S::WINCH] {
        let number = signal.as_raw();
        let script = format!("trap 'exit 9' {number}; echo ready; while :; do sleep 0.01; done");
        let mut handling = host.shell("", &script).start();
        handling.signal(signal);
        assert_eq!(handling.status(), Some(9), "{signal:?}");
        if signal != S::WINCH {
            let mut plain = host.shell("", WAIT).start();
            plain.signal(signal);
            assert_eq!(plain.status(), Some(128 + number), "{signal:?}");
        }
    }
}

#[test]
fn nohup_is_honoured() {
    let host = Host::new();
    let mut running = host.shell_after("trap '' HUP", "", WAIT).start();
    running.signal(Signal::HUP);
    running.signal(Signal::TERM);
    assert_eq!(running.status(), Some(143));
}

#[test]
fn orphans_are_reaped_and_do_not_outlive_the_command() {
    let script = "pid=$(sh -c 'true & echo $!'); while test -e /proc/$pid; do sleep 0.01; done; \
                  setsid sleep 999 &";
    Host::new().shell("--timeout 60000ms", script).exits(0);
}

#[test]
fn failures_name_their_cause() {
    let host = Host::new();
    for (flags, complaint) in [
        ("--read-only --workdir /nowhere", "cannot enter /nowhere in the sandbox: No such file"),
        ("--workdir here", "absolute path"),
        ("--rootfs missing", "cannot use missing as the root: No such file"),
        ("--mount missing:/work", "cannot mount missing: No such file"),
        ("--mount .:/etc/passwd", "Not a directory"),
        ("--mount .:/proc/x", "the sandbox's own"),
        ("--mount .:/a/../proc", "without `..`"),
        ("--mount .:/a --mount .:/a/:rw", "more than one mount"),
        ("--memory 1MiB", "at least 8 MiB"),
        ("--cpus NaN", "CPU limit"),
        ("--pids 0", "process limit"),
    ] {
        host.shell(flags, "true").complains(125, complaint);
        assert!(host.slots().is_empty(), "{flags}");
    }
    let without_runc = ["env", "PATH=/nowhere"];
    host.command_under(&without_runc, "", &["true"]).complains(125, "apt-get install runc");
    host.shell_after("mount -t tmpfs t /sys/fs/cgroup", "", "true").complains(125, "controller");
    let bin = fake_runc(&host, "#!/bin/sh\necho no such luck >&2; exit 1");
    let (stdout, stderr) = host.shell("", "echo started").env("PATH", search_path(&bin)).exits(125);
    assert!(stdout.is_empty() && stderr.contains("did not start; runc said"), "{stderr}");
}

#[test]
fn a_finished_run_leaves_nothing() {
    let host = Host::new();
    let mut running = host.shell("", "echo ready; cat").stdin(Stdio::piped()).start();
    let [name] = host.slots().try_into().unwrap();
    assert!(!cgroups(&name).is_empty());
    drop(running.0.stdin.take());
    assert_eq!(running.status(), Some(0));
    assert!(cgroups(&name).is_empty() && host.slots().is_empty());
}

#[test]
fn a_killed_run_leaves_nothing() {
    let host = Host::new();
    let running = host.shell("", &format!("setsid sleep 999 & {WAIT}")).start();
    let [name] = host.slots().try_into().unwrap();
    drop(running);
    eventually("the shim has cleaned up", || cgroups(&name).is_empty() && host.slots().is_empty());
}

#[test]
fn the_sandbox_dies_with_its_shim_and_the_next_run_sweeps_up() {
    for runc_dies_too in [false, true] {
        let host = Host::new();
        let mut running = host.shell("", &format!("setsid sleep 999 & {WAIT}")).start();
        let [name] = host.slots().try_into().unwrap();
        let members = fs::read_to_string(cgroups(&name)[0].join("cgroup.procs")).unwrap();
        assert_eq!(members.lines().count(), 3);

        // A `run` that saw its shim die would sweep up at once.
        let shim = child_of(Pid::from_child(&running.0), "outgate-shim");
        let runc = child_of(shim, "runc");
        running.signal(Signal::STOP);
        kill_process(shim, Signal::STOP).unwrap();
        if runc_dies_too {
            kill_process(runc, Signal::KILL).unwrap();
        }
        kill_process(shim, Signal::KILL).unwrap();
        running.signal(Signal::KILL);
        running.status();
        eventually("the sandbox is dead", || !members.lines().any(is_alive));
        assert_eq!(host.slots(), std::slice::from_ref(&name));
        // systemd removes an empty scope by itself.
        let is_left = runc_dies_too && !outgate_runner::is_under_systemd();
        assert!(!is_left || !cgroups(&name).is_empty());

        host.shell("", "true").exits(0);
        assert!(cgroups(&name).is_empty() && host.slots().is_empty());
    }
}

#[test]
fn a_kill_during_the_start_leaves_nothing() {
    let host = Host::new();
    let mut names = Vec::new();
    for millis in (0..60).step_by(3) {
        let running = Running(host.shell("", WAIT).spawn().unwrap());
        eventually("a slot is claimed", || host.slots().iter().any(|name| !names.contains(name)));
        names.extend(host.slots());
        // Any moment must do; the pause only spreads the moments over the start.
        std::thread::sleep(std::time::Duration::from_millis(millis));
        drop(running);
    }
    let mentions_a_slot = |pid: &String| {
        let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        names.iter().any(|name| line.contains(name))
    };
    eventually("every runc has left", || !names_in(Path::new("/proc")).iter().any(mentions_a_slot));
    eventually("a run has swept up", || {
        host.shell("", "true").exits(0);
        host.slots().is_empty()
    });
    assert!(names.iter().all(|name| cgroups(name).is_empty()));
}

#[test]
fn a_runtime_that_outlives_a_sweep_leaves_no_cgroup() {
    let host = Host::new();
    // Like runc, it makes the cgroup's parent when it gets that far, and does not remove it.
    let late_runc = "#!/bin/sh
        for name; do :; done
        echo > \"${0%/*}/started\"
        for _ in $(seq 6000); do [ -e \"${0%/*}/swept\" ] && break; sleep 0.01; done
        mkdir /sys/fs/cgroup/pids/$name || mkdir /sys/fs/cgroup/$name
        echo > \"${0%/*}/done\"";
    let bin = fake_runc(&host, late_runc);
    let running = Running(host.shell("", WAIT).env("PATH", search_path(&bin)).spawn().unwrap());
    eventually("the runtime starts", || bin.join("started").exists());
    let name = host.slots().remove(0);
    kill_process(child_of(Pid::from_child(&running.0), "outgate-shim"), Signal::KILL).unwrap();
    drop(running);

    host.shell("", "true").exits(0);
    fs::write(bin.join("swept"), "").unwrap();
    eventually("the runtime ends", || bin.join("done").exists());
    assert_eq!(cgroups(&name).len(), 1);
    host.shell("", "true").exits(0);
    assert_eq!((cgroups(&name), host.slots()), (vec![], vec![]));
}

#[test]
fn concurrent_runs_never_sweep_each_other() {
    let host = Host::new();
    let mut patient = host.shell("", WAIT).start();
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| assert_eq!(host.shell("", "echo done").prints(), "done\n"));
        }
    });
    assert_eq!(host.slots().len(), 1);
    patient.signal(Signal::TERM);
    assert_eq!(patient.status(), Some(143));
}

#[test]
fn killing_the_callers_sudo_ends_the_sandbox() {
    let host = Host::new();
    let mut sudo = host
        .command_under(&["sudo", "--preserve-env"], "", &["sh", "-c", "echo ready; sleep 99"])
        .start();
    sudo.signal(Signal::KILL);
    sudo.status();
    eventually("the sandbox has gone", || host.slots().is_empty());
}

#[test]
fn a_strict_umask_changes_nothing_inside() {
    let host = Host::new();
    let script = "cat /etc/passwd /etc/resolv.conf >/dev/null && umask";
    assert_eq!(host.shell_after("umask 077", "", script).prints(), "0022\n");
    assert_eq!(host.path("run/sandboxes").metadata().unwrap().permissions().mode() & 0o777, 0o700);
}

/// A folder that has `script` as `runc`.
fn fake_runc(host: &Host, script: &str) -> PathBuf {
    let bin = host.folder("bin");
    fs::write(host.path("script"), script).unwrap();
    Command::new("install").args([host.path("script"), bin.join("runc")]).exits(0);
    bin
}

fn search_path(first: &Path) -> String {
    format!("{}:/usr/bin:/bin", first.display())
}

/// The child of `parent` whose command line has `word`.
fn child_of(parent: Pid, word: &str) -> Pid {
    let is_it = |pid: &String| {
        let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
        read("status").contains(&format!("\nPPid:\t{parent}\n")) && read("cmdline").contains(word)
    };
    let pid = names_in(Path::new("/proc")).into_iter().find(is_it).unwrap();
    Pid::from_raw(pid.parse().unwrap()).unwrap()
}

fn is_alive(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|it| !it.contains("(zombie)"))
}
