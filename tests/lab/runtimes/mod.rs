//! One suite for every runtime: the flag changes the isolation and nothing else.
//!
//! A guest takes seconds to boot, so each test starts one sandbox and asks it all that it can.

mod commands;
mod persistent;
mod ports;
mod root;
mod snapshots;

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::{Child, Stdio};

use outgate_lab::{Command, Process};

use self::commands::*;
use self::persistent::Persistent;
use self::ports::*;
use self::root::*;
use self::snapshots::*;
use crate::support::*;

macro_rules! suite {
    ($runtime:ident: $flags:expr) => {
        suite!($runtime: $flags;
            only_the_allowed_name_is_reached,
            the_status_and_both_outputs_pass_through_and_nothing_is_left,
            killing_outgate_kills_the_sandbox,
            a_timeout_ends_a_command_that_ignores_sigterm,
            the_memory_limit_kills_only_above_it,
            a_created_sandbox_keeps_its_files_and_its_policy_between_steps,
            root_changes_its_own_disk_and_nothing_of_the_host,
            root_cannot_get_round_the_firewall,
            a_command_ends_with_all_its_output_and_all_its_children,
            a_job_is_listed_followed_and_killed,
            a_limit_that_ends_a_command_is_named_and_memory_costs_no_file,
            ports_lead_to_the_loopback_until_a_quarantine,
            a_neighbour_is_reached_by_name_on_the_port_of_its_rule,
            a_paused_sandbox_stands_still_and_its_snapshot_has_only_its_files
        );
    };
    ($runtime:ident: $flags:expr; $($test:ident),*) => {
        mod $runtime {
            $(#[test]
            fn $test() -> anyhow::Result<()> {
                super::$test(&super::Rig::new($flags)?)
            })*
        }
    };
}

suite!(container: &["--runtime", "container"]);
// Debian's runsc refuses its own network stack on recent kernels; `gvisor.rs` tests that stack.
suite!(gvisor: &["--runtime", "gvisor", "--gvisor-network", "host"]);
// `make test-kvm` sets the variable to `firecracker`.
suite!(microvm: &["--runtime", &std::env::var("TEST_VMM").unwrap_or("qemu".into())]);

fn only_the_allowed_name_is_reached(rig: &Rig) -> Result<()> {
    const TRAP: &str = "trap.example.test";
    let lab = &rig.lab;
    let (good, bad) = (lab.site(GOOD)?, lab.site(BAD)?);
    let private = lab.site_at(TRAP, "10.77.0.7".parse::<IpAddr>()?)?;
    let [at_good, at_bad, at_private] = [&good, &bad, &private].map(|site| site.address());

    let script = format!(
        "curl -fsS https://{GOOD}/
         curl -s https://{BAD}/ || echo unlisted name: $?
         curl -s --resolve {BAD}:443:{at_good} https://{BAD}/ || echo unlisted SNI: $?
         curl -fsS --resolve {GOOD}:443:{at_bad} https://{GOOD}/
         curl -s https://{TRAP}/ || echo private name: $?
         curl -fs http://{at_private}/ || echo private address"
    );
    let transcript = rig.shell(&["--allow", GOOD, "--allow", TRAP], &script).read()?;

    let page = greeting(GOOD);
    let expected = format!(
        "{page}unlisted name: 6\nunlisted SNI: 35\n{page}private name: 6\nprivate address\n"
    );
    assert_eq!(transcript, expected);
    assert_eq!([&good, &bad, &private].map(|site| site.visits().len()), [2, 0, 0]);
    for record in [
        json!({"event": "connect", "host": GOOD, "verdict": "allow"}),
        json!({"event": "dns", "host": BAD, "verdict": "deny"}),
        json!({"event": "connect", "host": BAD, "verdict": "deny"}),
        json!({"event": "dns", "host": TRAP, "withheld": [at_private]}),
    ] {
        lab.journal().wait_for(&record)?;
    }
    Ok(())
}

fn the_status_and_both_outputs_pass_through_and_nothing_is_left(rig: &Rig) -> Result<()> {
    let (mut run, traces) = rig.start("sleep 600 & echo up; cat; echo err >&2; exit 42")?;
    drop(run.stdin.take());
    let output = run.wait_with_output()?;

    assert_eq!(output.status.code(), Some(42), "{output:?}");
    assert!(output.stderr.ends_with(b"err\n"), "{output:?}");
    rig.lab.journal().wait_for(&json!({"event": "command", "exit_status": 42}))?;
    traces.assert_gone()
}

fn killing_outgate_kills_the_sandbox(rig: &Rig) -> Result<()> {
    let (mut run, traces) = rig.start("echo up; sleep 600")?;
    run.kill()?;
    run.wait()?;

    traces.wait_for_processes()?;
    // Any next run sweeps up the folder and the cgroup.
    script(&rig.lab, "true").read()?;
    traces.assert_gone()
}

fn a_timeout_ends_a_command_that_ignores_sigterm(rig: &Rig) -> Result<()> {
    let output = rig.shell(&["--timeout", "1s"], "trap '' TERM; sleep 600").output()?;
    assert_eq!(output.status.code(), Some(124), "{output:?}");
    assert_eq!(rig.slots()?, [] as [PathBuf; 0]);
    Ok(())
}

fn the_memory_limit_kills_only_above_it(rig: &Rig) -> Result<()> {
    let fill = |size| format!("dd if=/dev/zero of=/dev/null bs={size} count=1 iflag=fullblock");
    let script = format!("{}; echo fits; {}; echo too much fits", fill("32M"), fill("300M"));
    let output = rig.shell(&["--memory", "256m"], &script).output()?;

    assert_eq!(
        (output.status.code(), &output.stdout[..]),
        (Some(137), &b"fits\n"[..]),
        "{output:?}"
    );
    assert_contains(&String::from_utf8(output.stderr)?, "memory");
    Ok(())
}

fn a_created_sandbox_keeps_its_files_and_its_policy_between_steps(rig: &Rig) -> Result<()> {
    let lab = &rig.lab;
    let (_, bad) = (lab.site(GOOD)?, lab.site(BAD)?);
    let (sent, received) = (lab.path("sent"), lab.path("received"));
    fs::write(&sent, payload(300_000))?;
    let outgate = |words: &[&str]| lab.outgate().args(words);
    let exec = |script: &str| outgate(&["exec", "box", "--", "sh", "-ec", script]);

    // The lifetime ends it should this test fail.
    let create = outgate(&["create", "--name", "box", "--ttl", "5m", "--allow", GOOD]);
    create.args(&rig.runtime).read()?;
    let traces = rig.traces()?;
    outgate(&["cp"]).arg(&sent).arg("box:/tmp/file").read()?;
    exec(&format!("curl -fsS http://{GOOD}/ >>/tmp/file")).read()?;
    let denied = exec(&format!("curl -s http://{BAD}/")).output()?;
    assert_eq!(denied.status.code(), Some(6));
    assert_contains(&String::from_utf8(denied.stderr)?, &format!("denied {BAD}"));
    outgate(&["cp", "box:/tmp/file"]).arg(&received).read()?;
    outgate(&["rm", "box"]).read()?;

    assert!(fs::read(received)? == [payload(300_000), greeting(GOOD).into()].concat());
    assert_eq!(bad.visits().len(), 0);
    lab.journal().wait_for(&json!({"event": "command", "sandbox": "box", "exit_status": 6}))?;
    // Under another kernel, the only process that the host knows is the runtime.
    let denial = lab.journal().wait_for(&json!({"event": "dns", "host": BAD}))?;
    let is_container = rig.runtime.iter().any(|it| it == "container");
    let expected = if is_container { json!(["/usr/bin/curl", 3]) } else { json!([null, null]) };
    assert_eq!(json!([denial["process"]["exe"], denial["step"]]), expected);
    traces.assert_gone()
}

/// A lab, and the flags that choose a runtime.
struct Rig {
    lab: Lab,
    runtime: Vec<String>,
}

impl Rig {
    fn new(runtime: &[&str]) -> Result<Self> {
        let lab = lab()?;
        share_vm_cache(&lab)?;
        Ok(Self { lab, runtime: runtime.iter().map(ToString::to_string).collect() })
    }

    fn shell(&self, flags: &[&str], script: &str) -> Command {
        self.lab.run().args(&self.runtime).args(flags).args(["--", "sh", "-ec", script])
    }

    /// Starts a script, and waits for it to print `up`.
    fn start(&self, script: &str) -> Result<(Child, Traces)> {
        let mut run = self.shell(&[], script).with(|run| run.stdin(Stdio::piped())).spawn()?;
        let mut line = String::new();
        BufReader::new(run.stdout.as_mut().context("no stdout")?).read_line(&mut line)?;
        anyhow::ensure!(line == "up\n", "it printed {line:?}: {:?}", run.wait_with_output()?);
        Ok((run, self.traces()?))
    }

    fn slots(&self) -> Result<Vec<PathBuf>> {
        fs::read_dir(self.lab.path("run/sandboxes"))?.map(|entry| Ok(entry?.path())).collect()
    }

    /// Those of the one sandbox that is running.
    fn traces(&self) -> Result<Traces> {
        let slot = self.slots()?.pop().context("no sandbox is running")?;
        let name = slot.file_name().context("a slot has a name")?;
        let mut paths = cgroups::of_slot(name);

        let mut processes = Vec::new();
        for cgroup in &paths {
            let members = fs::read_to_string(cgroup.join("cgroup.procs"))?;
            processes.extend(members.lines().flat_map(str::parse).map(Process));
        }
        assert!(!processes.is_empty(), "nothing runs in {paths:?}");
        paths.push(slot);
        Ok(Traces { processes, paths })
    }
}

/// What a running sandbox has on the host: its processes, cgroups and folder.
struct Traces {
    processes: Vec<Process>,
    paths: Vec<PathBuf>,
}

impl Traces {
    fn wait_for_processes(&self) -> Result<()> {
        Ok(wait_until("the sandbox die", || !self.processes.iter().any(|it| it.is_alive()))?)
    }

    fn assert_gone(&self) -> Result<()> {
        self.wait_for_processes()?;
        assert!(!self.paths.iter().any(|path| path.exists()), "some of {:?} remain", self.paths);
        Ok(())
    }
}
