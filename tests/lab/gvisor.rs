//! What is particular to gVisor. `runtimes.rs` has what it shares with the others.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use outgate_lab::Command;
use serde_json::Value;

use crate::support::*;

#[test]
fn it_is_gvisors_kernel_with_a_terminal_a_filter_and_a_limit_on_processes() -> Result<()> {
    let lab = lab()?;
    let script = "tty; grep ' / ' /proc/mounts
        touch /usr/new || touch /new || echo read-only
        python3 -c 'import socket; socket.socket(socket.AF_PACKET)'; sudo id
        for n in $(seq 30); do sleep 600 & done; echo unlimited";
    let flags = ["-t", "--pids", "20", "--", "sh", "-c", script];
    let transcript = String::from_utf8(on_the_hosts_stack(&lab).args(flags).output()?.stdout)?;

    for part in [
        "/dev/pts/0",
        "none / 9p",
        "read-only\r\n",
        "not permitted",
        "sudo cannot work",
        "Cannot fork",
    ] {
        assert_contains(&transcript, part);
    }
    assert!(!transcript.contains("unlimited"), "{transcript}");
    Ok(())
}

#[test]
fn writes_reach_a_writable_mount_as_its_owners_and_no_other() -> Result<()> {
    let lab = lab()?;
    let work = lab.path("work");
    fs::create_dir(&work)?;
    std::os::unix::fs::chown(&work, Some(1234), Some(1234))?;
    let script = format!("echo made >/work/file; touch {}/new || echo refused", Lab::MOUNT);

    let run = on_the_hosts_stack(&lab).env("SUDO_UID", "1234").env("SUDO_GID", "1234");
    let run = run.arg(format!("--mount={}:/work:rw", work.display()));
    assert_eq!(run.args(["--", "sh", "-ec", &script]).read()?, "refused\n");
    assert_eq!(fs::read_to_string(work.join("file"))?, "made\n");
    assert_eq!(fs::metadata(work.join("file"))?.uid(), 1234);
    assert!(!lab.shared().join("new").exists());
    Ok(())
}

/// Whether the real runsc refuses depends on its version and the kernel's, so its words are replayed.
#[test]
fn a_refusal_of_its_own_stack_is_explained_and_never_worked_round() -> Result<()> {
    let lab = lab()?;
    let refusal = "running container: starting container: setting up network: \
                   cannot run with network enabled in root network namespace";
    let script = format!("echo \"$@\" >>calls; echo '{refusal}' >&2; exit 128");
    let output = with_runsc(&lab, &script)?.args(["--", "echo", "started"]).output()?;

    assert_eq!((output.status.code(), &output.stdout[..]), (Some(125), &b""[..]), "{output:?}");
    assert_contains(&String::from_utf8(output.stderr)?, "--gvisor-network host");
    let calls = fs::read_to_string(lab.shared().join("calls"))?;
    assert!(calls.lines().count() == 1 && calls.contains("--network=sandbox"), "{calls}");
    Ok(())
}

#[test]
fn a_missing_runsc_says_how_to_get_it() -> Result<()> {
    let lab = lab()?;
    let output = on_the_hosts_stack(&lab).env("PATH", "/nowhere").args(["--", "true"]).output()?;
    assert_eq!(output.status.code(), Some(125));
    assert_contains(&String::from_utf8(output.stderr)?, "scripts/setup vm");
    Ok(())
}

/// runsc starts its own stack on the guest's kernel, which is too old for the gateway. So the flags
/// and the configuration that the driver wrote are carried into a guest, whose link runsc takes over.
#[test]
fn its_own_stack_works_behind_the_firewall() -> Result<()> {
    let lab = lab()?;
    share_vm_cache(&lab)?;
    let (good, bad) = (lab.site(GOOD)?, lab.site(BAD)?);
    let record = r#"
        while [ "$1" != run ]; do case $1 in --*=*) echo "$1" >>flags; esac; shift; done
        while [ "$1" != --bundle ]; do shift; done
        cp "$2/config.json" "$2/init" ."#;
    with_runsc(&lab, record)?.args(["--", "true"]).output()?;

    let fetch = format!(
        "curl -fsS --cacert /tmp/bundle/ca.pem https://{GOOD}/
         curl -s --resolve {BAD}:443:{} https://{BAD}/ || echo alert: $?",
        bad.address()
    );
    let file = lab.shared().join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&file)?)?;
    config["process"]["args"] = json!(["/bin/sh", "-ec", fetch]);
    let mut namespaces = config["linux"]["namespaces"].as_array_mut().into_iter().flatten();
    namespaces.find(|it| it["type"] == "network").context("no network")?["path"] =
        json!("/run/netns/box");
    fs::write(&file, config.to_string())?;
    fs::set_permissions(&file, fs::Permissions::from_mode(0o644))?;

    // runsc takes the addresses away from the kernel, which then cannot have made the connections.
    let script = format!(
        "mkdir -p /run; ip netns add box; ip link set eth0 netns box
         ip -n box link set lo up; ip -n box link set eth0 up
         ip -n box address add 192.0.0.2/29 dev eth0; ip -n box route add default via {GATEWAY}
         ip -n box address add fd6f:7574::2/64 dev eth0 nodad
         ip -n box route add default via {GATEWAY_V6}
         cp -r {} /tmp/bundle; cd /tmp/bundle; mkdir root; mount --bind / root
         mount -t tmpfs dev root/dev; touch root/dev/init
         runsc --root /tmp/state --ignore-cgroups $(cat flags) run box
         echo addresses left: $(ip -n box -4 address show eth0)",
        Lab::MOUNT
    );
    let guest = lab.run().args(["--runtime", "qemu", "--user", "0", "--allow", GOOD]);
    let transcript = guest.args(["--timeout", "5m", "--", "sh", "-ec", &script]).read()?;

    assert_eq!(transcript, greeting(GOOD) + "alert: 35\naddresses left:\n");
    assert_eq!((good.visits().len(), bad.visits().len()), (1, 0));
    Ok(())
}

fn on_the_hosts_stack(lab: &Lab) -> Command {
    lab.run().args(["--runtime", "gvisor", "--gvisor-network", "host"])
}

/// `outgate run --runtime gvisor`, with a script for its runsc that starts in the shared folder.
fn with_runsc(lab: &Lab, script: &str) -> Result<Command> {
    let (folder, shared) = (lab.path("bin"), lab.shared());
    fs::create_dir(&folder)?;
    programs::script(lab, folder.join("runsc"), &format!("cd {}\n{script}", shared.display()))?;
    let path = format!("{}:/usr/bin:/bin", folder.display());
    Ok(lab.run().args(["--runtime", "gvisor"]).env("PATH", path))
}
