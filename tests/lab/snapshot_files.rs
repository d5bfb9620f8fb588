//! What a stored snapshot may hold, and that its format is still read.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::support::guests::cli;
use crate::support::*;

#[test]
fn a_snapshot_of_version_1_still_starts() -> Result<()> {
    let lab = lab()?;
    fs::create_dir_all(lab.path("state"))?;
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/snapshot-v1.tar.gz");
    assert!(
        Command::new("tar").args(["-xf", fixture, "-C"]).arg(lab.path("state")).status()?.success()
    );
    share_vm_cache(&lab)?;

    let script = "id -un; stat -c '%U %a' note; cat note /usr/local/bin/tool; ! ls /usr/bin/yes";
    for (tag, runtime) in [("container", "container"), ("microvm", "qemu")] {
        let run = lab.run().args(["--runtime", runtime, "--image", &format!("snapshot:{tag}")]);
        assert_eq!(
            run.args(["--", "sh", "-ec", script]).read()?,
            "sandbox\nsandbox 640\nfirst layer\nsecond layer\n"
        );
    }
    Ok(())
}

#[test]
fn a_link_cannot_bring_a_file_of_the_host_into_a_snapshot() -> Result<()> {
    let lab = lab()?;
    let private = lab.shared().join("private");
    fs::write(&private, "PRIVATE")?;
    fs::set_permissions(&private, fs::Permissions::from_mode(0o600))?;
    cli(
        &lab,
        &format!(
            "create --name box --ttl 5m --user root --mount {}:/host:rw",
            lab.shared().display()
        ),
    )?;
    cli(&lab, "exec box -- ln -sf /host/private /etc/group")?;
    cli(&lab, "snapshot box linked")?;
    cli(&lab, "rm box")?;
    assert_eq!(cli(&lab, "run --image snapshot:linked -- cat /etc/group")?, "root:x:0:\n");
    Ok(())
}

#[test]
fn a_chain_of_snapshots_ends_at_its_limit() -> Result<()> {
    let lab = lab()?;
    let _daemon = lab.daemon(&[])?;
    let mut image = String::new();
    for number in 1..=13 {
        cli(&lab, &format!("create --name box --ttl 5m --disk 16m{image}"))?;
        cli(&lab, &format!("exec box -- touch {number}"))?;
        let taken = cli(&lab, &format!("snapshot box s{number}"));
        if number == 13 {
            assert_fails(taken, "12 snapshots in a row");
            assert_eq!(cli(&lab, "exec box -- ls")?.lines().count(), 13);
        }
        cli(&lab, "rm box")?;
        image = format!(" --image snapshot:s{number}");
    }
    Ok(())
}
