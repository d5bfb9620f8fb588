//! How commands end, and those that run without a client.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::persistent::{assert_ends, first_line};
use super::{Persistent, Rig};
use crate::support::*;

pub(super) fn a_command_ends_with_all_its_output_and_all_its_children(rig: &Rig) -> Result<()> {
    let (lab, sandbox) = (&rig.lab, Persistent::create(rig, "box", &[])?);
    assert_eq!(sandbox.exec(&["--user", "1000"], "id -u; pwd").read()?, "1000\n/home/sandbox\n");
    assert_eq!(rig.shell(&["-w", "/new/folder"], "touch file && pwd").read()?, "/new/folder\n");
    // The filter writes only once the shell has gone.
    let late = "exec > >(while kill -0 $$ 2>/dev/null; do :; done; cat); echo done";
    assert_eq!(sandbox.outgate("exec", &["--", "bash", "-c", late]).read()?, "done\n");

    sandbox.sh("sleep 600 >/dev/null 2>&1 &")?;
    let spread =
        "trap '' TERM; timeout 900 sleep 601 & setsid sh -c 'sleep 601 & wait' & echo up; wait";
    assert_eq!(sandbox.exec(&["--timeout", "1s"], spread).output()?.status.code(), Some(124));
    // This one is killed while its children are still opening sessions.
    let spreading = "for n in $(seq 40); do setsid sh -c 'setsid sleep 601 & wait' &
        [ $n != 20 ] || echo up; done; wait";
    // gVisor hangs up on a stopped parent whose child does so, which makes that child a daemon.
    let times = if rig.runtime[1] == "gvisor" { 0 } else { 3 };
    for script in [spread].into_iter().chain(std::iter::repeat_n(spreading, times)) {
        let mut client = sandbox.exec(&[], script).spawn()?;
        first_line(&mut client)?;
        client.kill().and_then(|()| client.wait())?;
    }
    let mut client = sandbox.exec(&[], "sleep 602 & echo up; wait").spawn()?;
    first_line(&mut client)?;
    kill_process(Pid::from_raw(client.id().try_into()?).context("no pid")?, Signal::TERM)?;
    assert_eq!(client.wait()?.code(), Some(143));
    let sleepers = || sandbox.sh("ps -eo args | grep '^sleep'");
    wait_until("only the first sleeps", || sleepers().is_ok_and(|it| it == "sleep 600\n"))?;

    let script = format!("echo out; echo err >&2; getent hosts {BAD} || exit 3");
    let output = sandbox.exec(&["--json"], &script).output()?;
    let report: Value = serde_json::from_slice(&output.stdout)?;
    assert_eq!((output.status.code(), &report["exit_status"]), (Some(3), &json!(3)));
    assert_eq!((&report["stdout"], &report["stderr"]), (&json!("out\n"), &json!("err\n")));
    assert_eq!(report["denials"][0]["record"]["host"], BAD);
    lab.journal()
        .wait_for(&json!({"event": "command", "step": report["step"], "exit_status": 3}))?;

    fs::write(lab.path("file"), "text")?;
    lab.outgate().arg("cp").arg(lab.path("file")).arg("box:new/folder/").read()?;
    lab.outgate().args(["cp", "box:new/folder/file"]).arg(lab.path("back/again/copy")).read()?;
    assert_eq!(fs::read_to_string(lab.path("back/again/copy"))?, "text");
    assert!(lab.outgate().args(["cp", "box:missing"]).arg(lab.path("no/copy")).read().is_err());
    assert!(!lab.path("no").exists());
    Ok(())
}

pub(super) fn a_job_is_listed_followed_and_killed(rig: &Rig) -> Result<()> {
    let sandbox = Persistent::create(rig, "box", &["--label", "task=7"])?;
    let polite = sandbox.serve("trap 'echo bye >&2; exit 5' TERM; echo hello; sleep 600 & wait")?;
    let stubborn =
        sandbox.serve("trap '' TERM; setsid sleep 601 & head -c 3M /dev/zero; echo; wait")?;
    assert_ends(
        &sandbox.outgate("exec", &["--detach", "--", "missing"]).output()?,
        127,
        "not found",
    );
    let statuses = || {
        let jobs: Vec<Value> = serde_json::from_str(&sandbox.outgate("jobs", &["--json"]).read()?)?;
        anyhow::Ok(Value::from_iter(jobs.iter().map(|job| job["exit_status"].clone())))
    };
    assert_eq!(statuses()?, json!([null, null]));

    sandbox.outgate("kill", &[&polite, "--signal", "TERM"]).read()?;
    let followed = sandbox.outgate("follow", &[&polite]).output()?;
    assert_ends(&followed, 5, "bye");
    assert_eq!(followed.stdout, b"hello\n");
    sandbox.outgate("kill", &[&stubborn]).read()?;
    let followed = sandbox.outgate("follow", &[&stubborn]).output()?;
    assert_ends(&followed, 137, "left out");
    assert!(followed.stdout.len() <= 1 << 20);
    assert_eq!(statuses()?, json!([5, 137]));
    wait_until("nothing sleeps", || sandbox.sh("! ps -eo args | grep '^sleep'").is_ok())?;
    assert_ends(&sandbox.outgate("kill", &[&polite]).output()?, 1, "already ended");
    assert_ends(&sandbox.outgate("kill", &["99"]).output()?, 1, "no job 99");

    let remove = |label| rig.lab.outgate().args(["rm", "--label", label]).output();
    assert_ends(&remove("task=8")?, 0, "no sandbox");
    sandbox.listed()?;
    let mut client = sandbox.exec(&[], "echo up; sleep 600").spawn()?;
    first_line(&mut client)?;
    assert!(remove("task=7")?.status.success() && rig.slots()?.is_empty());
    assert_ends(&client.wait_with_output()?, 137, "the sandbox has ended");
    Ok(())
}

pub(super) fn a_limit_that_ends_a_command_is_named_and_memory_costs_no_file(
    rig: &Rig,
) -> Result<()> {
    let sandbox = Persistent::create(rig, "box", &["--memory", "256m"])?;
    sandbox.sh("echo work | tee kept /tmp/kept")?;
    for _ in 0..2 {
        let greedy = "dd if=/dev/zero of=/dev/null bs=300M count=1 iflag=fullblock";
        assert_ends(&sandbox.exec(&[], greedy).output()?, 137, "--memory");
        assert_eq!(sandbox.sh("cat kept /tmp/kept")?, "work\nwork\n");
    }

    let expires = || {
        anyhow::Ok(serde_json::from_value::<jiff::Timestamp>(sandbox.listed()?["expires"].take())?)
    };
    let before = expires()?;
    sandbox.outgate("extend", &["--ttl", "20m"]).read()?;
    assert!(expires()?.duration_since(before).as_mins() >= 10);
    let mut client = sandbox.exec(&[], "echo up; sleep 600").spawn()?;
    first_line(&mut client)?;
    sandbox.outgate("extend", &["--ttl", "1s"]).read()?;
    assert_ends(&client.wait_with_output()?, 137, "--ttl");
    rig.lab.journal().wait_for(&json!({"event": "command", "detail": "--ttl ended it"}))?;
    Ok(())
}
