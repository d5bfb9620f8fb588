//! Sandboxes for many commands: `create`, `exec`, `cp` and `rm`.

use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;

use outgate_lab::{Command, Process};
use rustix::net::sockopt::socket_peercred;
use rustix::process::Signal;

use crate::support::guests::{cli, cli_json, refusal};
use crate::support::*;

#[test]
fn files_and_background_processes_last_from_step_to_step() -> Result<()> {
    for runtime in RUNTIMES {
        let lab = lab()?;
        let sandbox = Created::create(&lab, &format!("--env A=1 --env B=2 {runtime}"))?;
        sandbox
            .shell("echo kept >note; mkfifo ask; (read x <ask; echo lost; echo $x >ask) &")
            .read()?;
        assert_eq!(sandbox.shell("cat note; echo alive >ask; cat ask").read()?, "kept\nalive\n");

        let output =
            sandbox.exec("--env B=3 --workdir /tmp", "echo $A $B; pwd >&2; exit 7").output()?;
        assert_eq!(output.status.code(), Some(7));
        assert_eq!((output.stdout, output.stderr), (b"1 3\n".into(), b"/tmp\n".into()));
        assert_eq!(
            sandbox.exec("-t", "stty size; echo $TERM").read()?,
            "24 80\r\nxterm-256color\r\n"
        );
        assert_contains(&fails(sandbox.exec("--workdir /nowhere", "true"), 125)?, "enter /nowhere");
        assert_contains(&fails(sandbox.exec("--timeout 100ms", "sleep 999"), 124)?, "--timeout");
        assert_contains(&fails(lab.outgate().args(["exec", "a", "nope"]), 127)?, "not found");

        cli(&lab, "rm a")?;
        assert!(sandbox.has_left_nothing());
        assert_contains(&fails(sandbox.shell("true"), 125)?, "no sandbox named a");
    }
    Ok(())
}

#[test]
fn a_stalled_command_holds_up_no_other_and_loses_nothing() -> Result<()> {
    let lab = lab()?;
    let sandbox = Created::create(&lab, "")?;
    let bytes = payload(8 << 20);
    fs::write(lab.path("in"), &bytes)?;
    let input = fs::File::open(lab.path("in"))?;
    let stalled = sandbox.shell("cat").with(|it| it.stdin(input)).spawn()?;

    let mut talker = ready(sandbox.shell("echo ready; read line; echo got $line"))?;
    assert_eq!(sandbox.shell("echo third").read()?, "third\n");
    talker.stdin.as_mut().context("no stdin")?.write_all(b"this\n")?;
    assert_eq!(talker.wait_with_output()?.stdout, b"got this\n");
    assert!(stalled.wait_with_output()?.stdout == bytes);
    Ok(())
}

#[test]
fn signals_reach_a_command_and_it_ends_with_its_client_or_its_sandbox() -> Result<()> {
    let lab = lab()?;
    let sandbox = Created::create(&lab, "")?;
    let mut client =
        ready(sandbox.shell("trap 'exit 9' TERM; echo ready; while sleep 0.01; do :; done"))?;
    Process(client.id()).signal(Signal::TERM)?;
    assert_eq!(client.wait()?.code(), Some(9));

    let mut client = ready(sandbox.shell("sleep 999 & echo $! >pid; echo ready; wait"))?;
    client.kill().and_then(|()| client.wait())?;
    lab.journal().wait_for(&json!({"step": 2, "exit_status": 137}))?;
    sandbox.exec("--timeout 60s", "while test -e /proc/$(cat pid); do sleep 0.01; done").read()?;

    let mut client = ready(sandbox.shell("echo ready; sleep 999"))?;
    cli(&lab, "rm a")?;
    assert_eq!(client.wait()?.code(), Some(137));
    lab.journal().wait_for(&json!({"step": 4, "exit_status": 137}))?;
    Ok(())
}

#[test]
fn the_log_shows_which_step_made_which_connection_with_or_without_a_daemon() -> Result<()> {
    for with_daemon in [false, true] {
        let lab = lab()?;
        let (_good, bad) = (lab.site(GOOD)?, lab.site(BAD)?);
        let _daemon = with_daemon.then(|| lab.daemon(&[])).transpose()?;
        let sandbox = Created::create(&lab, &format!("--allow {GOOD}"))?;
        let fetch = |name| sandbox.shell(&format!("curl -s http://{name}/"));
        assert_eq!(fetch(GOOD).read()?, greeting(GOOD));
        let line = format!(
            "outgate: denied {BAD}: no rule allows it; allow it with outgate grant a {BAD} --for 1h\n"
        );
        assert_eq!(fails(fetch(BAD), 6)?, line);
        assert!(bad.visits().is_empty());

        let seq = |pattern| anyhow::Ok(lab.journal().wait_for(&pattern)?["seq"].as_u64());
        let order = [
            seq(json!({"step": 1, "action": "start", "command": "sh"}))?,
            seq(json!({"event": "connect", "host": GOOD}))?,
            seq(json!({"step": 1, "exit_status": 0}))?,
            seq(json!({"step": 2, "action": "start"}))?,
            seq(json!({"verdict": "deny", "host": BAD}))?,
            seq(json!({"step": 2, "exit_status": 6}))?,
        ];
        assert!(order.is_sorted(), "{order:?}");

        let listed = cli_json(&lab, "ps")?;
        assert_eq!((&listed[0]["name"], listed.get(1)), (&json!("a"), None));
        cli(&lab, &format!("grant a {BAD} --for 10m"))?;
        assert_eq!(fetch(BAD).read()?, greeting(BAD));
        cli(&lab, "quarantine --all")?;
        fails(fetch(BAD), 6)?;
        assert_eq!(bad.visits().len(), 1);
    }
    Ok(())
}

#[test]
fn copies_go_both_ways_into_a_folder_or_under_a_new_name() -> Result<()> {
    for runtime in RUNTIMES {
        let lab = lab()?;
        let sandbox = Created::create(&lab, runtime)?;
        let (bytes, folder) = (payload(3 << 20), lab.path("tree"));
        fs::create_dir(&folder)?;
        fs::write(folder.join("data"), &bytes)?;
        let host = folder.display();

        for line in [format!("{host} a:/tmp"), format!("{host} a:new"), format!("{host}/. a:.")] {
            cli(&lab, &format!("cp {line}"))?;
        }
        sandbox.shell("cmp data new/data; cmp data /tmp/tree/data; echo made >new/more").read()?;
        cli(&lab, &format!("cp a:new {host}"))?;
        assert!(fs::read(folder.join("new/data"))? == bytes);
        assert_eq!(fs::read(folder.join("new/more"))?, b"made\n");
        let copied = json!({"command": "cp", "exit_status": 0});
        wait_until("every copy is recorded", || lab.journal().count(&copied) == 4)?;

        assert_contains(&refusal(&lab, &format!("cp a:missing {host}"))?, "No such file");
        assert_contains(&refusal(&lab, &format!("cp {host} a:/usr"))?, "/usr");
        assert_contains(&refusal(&lab, "cp a:x a:y")?, "exactly one");
    }
    Ok(())
}

#[test]
fn a_sandbox_ends_at_its_ttl_or_when_idle() -> Result<()> {
    for flags in ["--ttl 50ms", "--idle 50ms"] {
        let lab = lab()?;
        assert!(cli(&lab, &format!("create {flags}"))?.starts_with("box-"));
        lab.journal().wait_for(&json!({"action": "detach"}))?;
        wait_until("nothing is left", || is_tidy(&lab))?;
    }
    Ok(())
}

#[test]
fn a_killed_shim_leaves_nothing_and_its_socket_is_roots_alone() -> Result<()> {
    let lab = lab()?;
    let sandbox = Created::create(&lab, "")?;
    for (path, mode) in [("run/lasting", 0o700), ("run/lasting/a/socket", 0o600)] {
        let found = lab.path(path).metadata()?;
        assert_eq!((found.uid(), found.mode() & 0o777), (0, mode));
    }
    let mut client = ready(sandbox.shell("echo ready; sleep 999"))?;
    let slot = fs::read_dir(lab.path("run/sandboxes"))?.next().context("no slot")??.file_name();
    let has_cgroup = || !cgroups::of_slot(&slot).is_empty();
    let family = descendants(sandbox.shim);
    assert!(has_cgroup() && family.len() > 4);

    sandbox.shim.signal(Signal::KILL)?;
    assert_eq!(client.wait()?.code(), Some(125));
    wait_until("every process ends", || !family.iter().any(|it| it.is_alive()))?;
    assert_contains(&refusal(&lab, "rm a")?, "no sandbox named a");
    assert!(sandbox.has_left_nothing() && !has_cgroup());
    assert_eq!(Created::create(&lab, "")?.shell("echo again").read()?, "again\n");
    Ok(())
}

#[test]
fn bad_requests_name_their_cause_and_harm_nothing() -> Result<()> {
    let lab = lab()?;
    let sandbox = Created::create(&lab, "")?;
    for (flags, cause) in [
        ("--name a", "already a sandbox named a"),
        ("--name ../b", "letters, digits"),
        ("-- true", "outgate exec"),
        ("--idle 0", "longer than zero"),
        ("--rootfs /no/such/root", "/no/such/root"),
        ("--state-dir /dev/null", "/dev/null"),
    ] {
        assert_contains(&fails(lab.outgate().arg("create").args(flags.split(' ')), 125)?, cause);
    }
    assert_eq!(sandbox.shell("echo fine").read()?, "fine\n");
    assert_contains(&refusal(&lab, "rm b a")?, "no sandbox named b");
    assert!(sandbox.has_left_nothing());
    Ok(())
}

/// The sandbox `a`, which is removed even if the test fails.
struct Created<'a> {
    lab: &'a Lab,
    shim: Process,
}

impl<'a> Created<'a> {
    fn create(lab: &'a Lab, flags: &str) -> Result<Self> {
        share_vm_cache(lab)?;
        assert_eq!(cli(lab, format!("create --name a --ttl 10m {flags}").trim())?, "a\n");
        let peer = socket_peercred(UnixStream::connect(lab.path("run/lasting/a/socket"))?)?;
        Ok(Self { lab, shim: Process(peer.pid.as_raw_pid().cast_unsigned()) })
    }

    fn exec(&self, flags: &str, script: &str) -> Command {
        let exec = self.lab.outgate().args(["exec", "a"]).args(flags.split_whitespace());
        exec.args(["--", "sh", "-ec", script])
    }

    fn shell(&self, script: &str) -> Command {
        self.exec("", script)
    }

    fn has_left_nothing(&self) -> bool {
        is_tidy(self.lab)
    }
}

impl Drop for Created<'_> {
    fn drop(&mut self) {
        let _ = cli(self.lab, "rm a");
    }
}

fn is_tidy(lab: &Lab) -> bool {
    let is_empty = |path| fs::read_dir(lab.path(path)).is_ok_and(|mut it| it.next().is_none());
    is_empty("run/lasting") && is_empty("run/sandboxes")
}

/// The stderr of a command that must exit with `status`.
fn fails(command: Command, status: i32) -> Result<String> {
    let output = command.output()?;
    assert_eq!(output.status.code(), Some(status), "{output:?}");
    Ok(String::from_utf8(output.stderr)?)
}

fn descendants(process: Process) -> Vec<Process> {
    process.children().into_iter().flat_map(descendants).chain([process]).collect()
}

const RUNTIMES: [&str; 3] =
    ["--runtime qemu", "--runtime container", "--runtime gvisor --gvisor-network host"];

#[test]
fn cp_out_works_while_the_daemon_is_down_and_is_recorded_even_after_rm() -> Result<()> {
    let lab = lab()?;
    let mut daemon = lab.daemon(&[])?;
    let cli = |line: &str| guests::cli(&lab, line);
    cli("create --name box --ttl 2m --label team=data")?;
    lab.outgate().args(["exec", "box", "--", "sh", "-c", "echo a day >/tmp/work"]).read()?;
    let copy = lab.path("work").display().to_string();

    crate::survival::kill(&mut daemon)?;
    cli(&format!("cp box:/tmp/work {copy}"))?;
    assert_eq!(fs::read_to_string(&copy)?, "a day\n");
    // As on a full disk, the state folder takes no more.
    let (folder, aside) = (lab.path("state/late-records"), lab.path("aside"));
    fs::rename(&folder, &aside).and_then(|()| fs::write(&folder, ""))?;
    cli(&format!("cp box:/tmp/work {copy}"))?;
    fs::remove_file(&folder).and_then(|()| fs::rename(aside, &folder))?;
    assert_fails(cli(&format!("cp {copy} box:/tmp/more")), "cannot record");
    cli("rm box")?;

    let _daemon = lab.daemon(&[])?;
    let find = || lab.journal().find(&json!({"command": "cp", "labels": {"team": "data"}}));
    wait_until("their records", || find().len() == 4)?;
    let records = find();
    assert_eq!(
        json!(Vec::from_iter(records.iter().map(|it| &it["action"]))),
        json!(["start", "exit", "start", "exit"])
    );
    assert!(records.iter().all(|it| it["occurred"].is_string()));
    Ok(wait_until("the files go", || fs::read_dir(&folder).is_ok_and(|it| it.count() == 0))?)
}

#[test]
fn an_ingress_rule_that_would_open_nothing_gets_a_warning() -> Result<()> {
    let lab = lab()?;
    fs::write(lab.path("policy.yaml"), "ingress: [{from: host, ports: [8000]}]")?;
    let run = lab.run().arg("--policy").arg(lab.path("policy.yaml")).args(["--", "true"]);
    assert_contains(&String::from_utf8(run.output()?.stderr)?, "use --publish");
    Ok(())
}

#[test]
fn a_port_that_the_ceiling_forbids_is_not_published() -> Result<()> {
    let lab = lab()?;
    fs::write(lab.path("ceiling.yaml"), "ingress: [{from: host, ports: [8000]}]")?;
    let run = |route| {
        lab.run().arg("--ceiling").arg(lab.path("ceiling.yaml")).args(["-p", route, "--", "true"])
    };
    run("0:8000").read()?;
    assert_fails(run("0:8001").read(), "ceiling");
    Ok(())
}

#[test]
fn a_network_is_not_split_between_gateways() -> Result<()> {
    let lab = lab()?;
    lab.outgate().args(["create", "--name", "db", "--network", "task", "--ttl", "5m"]).read()?;
    let apart = lab.run().args(["--network", "task", "--node", "other", "--", "true"]).read();
    lab.outgate().args(["rm", "db"]).read()?;
    assert_fails(apart, "has another gateway");
    Ok(())
}
