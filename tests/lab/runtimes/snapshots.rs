//! Pausing a sandbox, and starting others from its files.

use std::fs;
use std::process::Command;

use serde_json::Value;

use super::persistent::assert_ends;
use super::{Persistent, Rig};
use crate::support::*;

pub(super) fn a_paused_sandbox_stands_still_and_its_snapshot_has_only_its_files(
    rig: &Rig,
) -> Result<()> {
    let (lab, good) = (&rig.lab, rig.lab.site(GOOD)?);
    fs::write(lab.path("mounted"), "PRIVATE-in-a-mount")?;
    let first = Persistent::create_with(rig, "first", |create| {
        let mount = format!("--mount={}:/mnt/file", lab.path("mounted").display());
        let flags =
            ["--allow", GOOD, "--disk", "64m", "--env", "PLAIN=PRIVATE-in-a-variable", &mount];
        create.args(flags).arg(format!("--secret=KEY@{GOOD}")).env("KEY", "PRIVATE-in-a-secret")
    })?;
    first.sh("echo one >one; echo $KEY >key; sync")?;
    // It fills the disk, so that the blocks which ext4 sets aside for the next files once held it.
    first.sh("! yes PRIVATE-and-deleted >gone; sync gone; rm gone; echo >next; sync next")?;
    first.as_root("rm /usr/bin/yes; mv /usr/share/misc /usr/share/moved; useradd dev")?;
    let busy = first.serve("echo up; while :; do :; done")?;

    first.outgate("pause", &[]).read()?;
    let (listed, before) = (first.listed()?, processor_time(rig)?);
    assert_eq!((&listed["paused"], &listed["runtime"]), (&json!(true), &json!(rig.runtime[1])));
    assert_ends(&first.exec(&[], "true").output()?, 125, "outgate resume first");
    assert_eq!(processor_time(rig)?, before);
    first.outgate("snapshot", &["one"]).read()?;
    assert_eq!(first.listed()?["paused"], true);
    assert_ends(&first.outgate("snapshot", &["one"]).output()?, 1, "already a snapshot");
    first.outgate("resume", &[]).read()?;
    first.outgate("kill", &[&busy]).read()?;
    first.sh("echo later >>one")?;
    // A paused sandbox can be removed too.
    first.outgate("pause", &[]).read()?;
    first.outgate("rm", &[]).read()?;
    let search = Command::new("grep")
        .args(["-rlE", &format!("PRIVATE-|{GOOD}")])
        .arg(lab.path("state/snapshots"))
        .output()?;
    assert_eq!(search.status.code(), Some(1), "{search:?}");

    let second = Persistent::create(rig, "second", &["--image", "snapshot:one"])?;
    assert_eq!(second.listed()?["image"], "snapshot:one");
    let look = format!(
        "cat one /mnt/file /etc/hostname; id -un dev; ls -d /usr/share/moved; ! ls /usr/bin/yes
         echo ${{KEY-no}} ${{PLAIN-no}}; curl -s https://{GOOD}/ || echo denied; echo two >two"
    );
    assert_eq!(second.sh(&look)?, "one\nsecond\ndev\n/usr/share/moved\nno no\ndenied\n");
    assert_eq!(good.visits().len(), 0);

    lab.outgate().args(["snapshots", "rm", "one"]).read()?;
    second.outgate("snapshot", &["two"]).read()?;
    assert_eq!(rig.shell(&["--image", "snapshot:two"], "cat one two").read()?, "one\ntwo\n");
    let all: Value = serde_json::from_str(&lab.outgate().args(["snapshots", "--json"]).read()?)?;
    assert_eq!(
        (&all[0]["tag"], &all[0]["layers"], &all[1]),
        (&json!("two"), &json!(2), &Value::Null)
    );
    let other_kind = if all[0]["kind"] == "microvm" { "container" } else { "qemu" };
    let elsewhere =
        lab.run().args(["--runtime", other_kind, "--image", "snapshot:two", "--", "true"]);
    assert_ends(&elsewhere.output()?, 125, "needs --runtime");
    lab.journal().wait_for(
        &json!({"event": "command", "command": "snapshot", "detail": "as two", "exit_status": 0}),
    )?;
    Ok(())
}

#[test]
fn a_paused_container_that_is_removed_never_runs_again() -> Result<()> {
    for runtime in [&["--runtime", "container"][..], &["--runtime=gvisor", "--gvisor-network=host"]]
    {
        let rig = Rig::new(runtime)?;
        let file = rig.lab.path("lines");
        fs::write(&file, "")?;
        let sandbox =
            Persistent::create(&rig, "box", &["-v", &format!("{}:/lines", file.display())])?;
        for _ in 0..4 {
            sandbox.serve("echo up; while :; do echo line >>/lines; done")?;
        }
        sandbox.outgate("pause", &[]).read()?;
        let before = fs::metadata(&file)?.len();
        sandbox.outgate("rm", &[]).read()?;
        assert!(before > 0 && fs::metadata(&file)?.len() == before);
    }
    Ok(())
}

/// How long each thread of the one sandbox has run, in ticks.
fn processor_time(rig: &Rig) -> Result<Vec<String>> {
    let mut times = Vec::new();
    for process in rig.traces()?.processes {
        for task in fs::read_dir(format!("/proc/{}/task", process.0))? {
            let statistics = fs::read_to_string(task?.path().join("stat"))?;
            times.extend(
                statistics
                    .rsplit(") ")
                    .take(1)
                    .flat_map(|it| it.split(' ').skip(11).take(2))
                    .map(String::from),
            );
        }
    }
    Ok(times)
}
