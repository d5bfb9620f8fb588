//! `outgate doctor` on this machine, whole and with parts taken away.

#![allow(clippy::unwrap_used, reason = "the helpers of tests fail the same way as tests")]

use std::fs;
use std::process::{Command, Output};

use serde_json::Value;

/// Runs `script` in mount and network namespaces of its own, with `$OUTGATE` naming the binary and a
/// resolver configured. It starts in a new folder that holds the state and runtime folders.
fn sealed(script: &str) -> Output {
    assert!(rustix::process::geteuid().is_root(), "these tests need root");
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("resolv.conf"), "nameserver 192.0.2.53\n").unwrap();
    Command::new("unshare")
        .args(["--mount", "--net", "sh", "-ec"])
        .arg(format!("mount --bind resolv.conf /etc/resolv.conf; {script}"))
        .current_dir(folder.path())
        .env("OUTGATE", env!("CARGO_BIN_EXE_outgate"))
        .env("OUTGATE_STATE_DIR", folder.path().join("state"))
        .env("OUTGATE_RUNTIME_DIR", folder.path().join("run"))
        .env_remove("OUTGATE_RESOLVER")
        .output()
        .unwrap()
}

/// The name and the fix of each check that fails when `doctor` ends `script`.
fn failures(script: &str) -> Vec<(String, String)> {
    let output = sealed(&format!("{script} doctor --json"));
    let report: Value =
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let failed = report["checks"].as_array().unwrap().iter().filter(|it| it["status"] == "failed");
    let failed: Vec<_> = failed.map(|check| (text(&check["name"]), text(&check["fix"]))).collect();
    assert_eq!(report["ready"], failed.is_empty());
    assert_eq!(output.status.code(), Some((!failed.is_empty()).into()));
    failed
}

#[test]
fn a_sound_machine_passes_and_is_left_alone() {
    assert_eq!(failures("$OUTGATE"), []);
    let output = sealed("TMPDIR=$PWD $OUTGATE doctor; ls");
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(text.ends_with("This machine is ready.\nresolv.conf\n"), "{text}");
    assert!(text.contains("the eBPF programs load and attach") && !text.contains('\x1b'), "{text}");
}

#[test]
fn each_missing_part_is_named_with_its_fix() {
    for (script, name, fix) in [
        ("PATH=/nowhere $OUTGATE", "runc", "apt-get install runc"),
        ("cp /bin/false runc; PATH=$PWD $OUTGATE", "runc", "install runc again"),
        ("mount -t tmpfs t /sys/fs/cgroup; $OUTGATE", "cgroups", "mount the cgroups"),
        ("setpriv --bounding-set -net_admin $OUTGATE", "privileges", "--privileged"),
        ("touch state; $OUTGATE", "state-dir", "--state-dir"),
        ("mkdir run; mount -t tmpfs -o ro t run; $OUTGATE", "runtime-dir", "--runtime-dir"),
        (": >resolv.conf; $OUTGATE", "resolver", "--resolver"),
    ] {
        let failed = failures(script);
        assert!(
            matches!(&failed[..], [it] if it.0 == name && it.1.contains(fix)),
            "{script}: {failed:?}"
        );
    }
}

#[test]
fn an_unprivileged_user_is_told_to_use_sudo() {
    // The build folder may be closed to other users; an open descriptor is not.
    let as_nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups /proc/self/fd/3 3<$OUTGATE";
    let failed = failures(as_nobody);
    let names: Vec<_> = failed.iter().map(|(name, _)| name.as_str()).collect();
    assert_eq!(names, ["privileges", "state-dir", "runtime-dir"]);

    let text = String::from_utf8(sealed(&format!("{as_nobody} doctor")).stdout).unwrap();
    assert!(text.contains("fix: run outgate with sudo") && text.contains("skipped"), "{text}");
}

#[test]
fn a_missing_runtime_is_a_warning_with_its_fix() {
    let script = "ln -s \"$(command -v runc)\" .; mount -t tmpfs t /usr/local/lib/outgate
        PATH=$PWD $OUTGATE doctor --json";
    let report: Value = serde_json::from_slice(&sealed(script).stdout).unwrap();
    assert_eq!(report["ready"], true, "{report}");
    for name in ["runsc", "qemu", "guest-kernel"] {
        let check = report["checks"].as_array().unwrap().iter().find(|it| it["name"] == name);
        let (status, fix) = (&check.unwrap()["status"], check.unwrap()["fix"].to_string());
        assert!(status == "warning" && fix.contains("setup"), "{check:?}");
    }
}
