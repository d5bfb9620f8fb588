//! The process and the step that records name, and the denials that each step is shown.

use std::io::Write;
use std::net::Ipv6Addr;
use std::process::Child;

use outgate_lab::Command;
use serde_json::Value;

use crate::support::guests::cli;
use crate::support::live::{guarded, take_over};
use crate::support::*;

const CURL: &str = "/usr/bin/curl";

#[test]
fn every_kind_of_record_names_the_process_and_its_step() -> Result<()> {
    const SIX: &str = "six.example.test";
    let lab = lab_with_ipv6()?;
    let (good, bad) = (lab.site(GOOD)?.address(), lab.site(BAD)?.address());
    let _six = lab.site_at(SIX, Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 0x10))?;
    lab.echo_udp((good, 123))?;
    let policy = format!("allow: [{GOOD}, {SIX}, {{host: {GOOD}, ports: [123], protocol: udp}}]");
    live::write_policy(&lab, lab.path("policy.yaml"), policy)?;
    let sandbox = Created::new(&lab, &format!("--policy {}", lab.path("policy.yaml").display()))?;

    let query = r"\0\25\0\1\1\0\0\1\0\0\0\0\0\0\3tcp\0\0\1\0\1";
    let cases = [
        (
            format!("curl http://{GOOD}/"),
            vec![
                json!({"event": "dns", "host": GOOD, "query_type": "A"}),
                json!({"event": "connect", "host": GOOD}),
                json!({"event": "request", "host": GOOD}),
                json!({"event": "close", "host": GOOD}),
            ],
        ),
        (format!("curl -6 http://{SIX}/"), vec![json!({"event": "connect", "host": SIX})]),
        (format!("getent hosts {BAD}"), vec![json!({"event": "dns", "verdict": "deny"})]),
        (format!("curl http://{bad}/"), vec![json!({"address": bad, "verdict": "deny"})]),
        (format!("bash -c 'echo >/dev/udp/{GATEWAY_V6}/53'"), vec![json!({"rcode": "FORMERR"})]),
        (
            format!(
                "bash -c 'exec 3<>/dev/tcp/{GATEWAY}/53; printf \"{query}\" >&3; read -n1 <&3'"
            ),
            vec![json!({"event": "dns", "host": "tcp"})],
        ),
        (
            format!("bash -c 'echo >/dev/udp/{GOOD}/123'"),
            vec![json!({"event": "connect", "protocol": "udp"})],
        ),
        (format!("bash -c 'echo >/dev/udp/{bad}/9'"), vec![json!({"event": "packet", "port": 9})]),
    ];
    for (step, (command, patterns)) in (1..).zip(cases) {
        let output = sandbox.exec("", &format!("echo $$; exec {command} >/dev/null")).output()?;
        let pid: u32 = String::from_utf8(output.stdout)?.trim().parse()?;
        let exe = format!("/usr/bin/{}", command.split(' ').next().context("no program")?);
        for mut pattern in patterns {
            (pattern["step"], pattern["process"]) = (json!(step), json!({"pid": pid, "exe": exe}));
            lab.journal().wait_for(&pattern)?;
        }
    }
    Ok(())
}

#[test]
fn a_step_is_shown_its_own_denials_and_not_those_of_a_daemon_a_job_or_another_step() -> Result<()> {
    let lab = lab()?;
    let sandbox = Created::new(&lab, "")?;
    let when =
        |name: &str| format!("read x <{name}; getent hosts {name}.test || echo >{name}-done");
    let orphan = format!("(setsid env -i sh -c '{}' >/dev/null 2>&1 &)", when("orphan"));
    sandbox.exec("", &format!("mkfifo orphan orphan-done job job-done; {orphan}")).read()?;
    assert_eq!(sandbox.exec("--detach", &when("job")).read()?, "2\n");
    let waits = |name| format!("echo ready; read x; getent hosts {name}.test || true");
    let (mut third, mut fourth) =
        (ready(sandbox.exec("", &waits("third")))?, ready(sandbox.exec("", &waits("fourth")))?);

    let wake = "for it in orphan job; do echo >$it; read x <$it-done; done";
    let report = sandbox.exec("--json", &format!("{wake}; sudo getent hosts fifth.test || true"));
    let report: Value = serde_json::from_str(&report.read()?)?;
    let denials = report["denials"].as_array().context("no denials")?;
    let hosts = Vec::from_iter(denials.iter().map(|it| &it["record"]["host"]));
    assert_eq!(hosts, ["fifth.test"], "{report}");

    go_on(&mut third).and(go_on(&mut fourth))?;
    for (name, client) in [("third", third), ("fourth", fourth)] {
        let stderr = String::from_utf8(client.wait_with_output()?.stderr)?;
        assert_contains(&stderr, &format!("denied {name}.test"));
        assert_eq!(stderr.lines().count(), 1, "{stderr}");
    }
    for (step, name) in (1..).zip(["orphan", "job", "third", "fourth", "fifth"]) {
        lab.journal().wait_for(&json!({"host": format!("{name}.test"), "step": step}))?;
    }
    Ok(())
}

#[test]
fn follow_shows_the_denials_of_its_job_alone() -> Result<()> {
    let lab = lab()?;
    let sandbox = Created::new(&lab, "")?;
    let job = "mkfifo go; echo ready; read x <go; getent hosts job.test";
    sandbox.exec("--detach", job).read()?;
    let follower = ready(lab.outgate().args(["follow", "a", "1"]))?;
    sandbox.exec("", "getent hosts other.test || echo >go").read()?;

    let stderr = String::from_utf8(follower.wait_with_output()?.stderr)?;
    assert_contains(&stderr, "denied job.test");
    assert_eq!(stderr.lines().count(), 1, "{stderr}");
    Ok(())
}

#[test]
fn run_is_not_shown_the_denials_of_a_step_in_its_sandbox() -> Result<()> {
    let lab = lab()?;
    let script = "echo ready; read x; getent hosts own.test";
    let mut run = ready(lab.run().args(["--name", "a", "--", "sh", "-c", script]))?;
    let step = lab.outgate().args(["exec", "a", "getent", "hosts", "step.test"]).output()?;
    assert_contains(&String::from_utf8(step.stderr)?, "denied step.test");
    go_on(&mut run)?;

    let stderr = String::from_utf8(run.wait_with_output()?.stderr)?;
    assert!(stderr.contains("own.test") && !stderr.contains("step.test"), "{stderr}");
    let record = lab.journal().wait_for(&json!({"host": "own.test", "step": null}))?;
    assert_eq!(record["process"]["exe"], "/usr/bin/getent");
    Ok(())
}

#[test]
fn a_step_is_known_after_a_take_over_and_after_a_restart() -> Result<()> {
    let lab = lab()?;
    let mut daemon = lab.daemon(&[])?;
    let sandbox = Created::new(&lab, "")?;
    let script = "echo ready; for it in 1 2; do read x; curl -s http://$it.test/ || true; done";
    let mut client = ready(sandbox.exec("", script))?;
    let mut is_named = |host: &str| {
        go_on(&mut client)?;
        let record = lab.journal().wait_for(&json!({"host": host, "step": 1}))?;
        anyhow::Ok(record["process"]["exe"] == CURL)
    };

    take_over(&lab, &mut daemon)?;
    assert!(is_named("1.test")?);
    crate::survival::kill(&mut daemon)?;
    let _daemon = lab.daemon(&[])?;
    assert!(is_named("2.test")?);
    Ok(client.wait().map(drop)?)
}

#[test]
fn a_udp_flow_keeps_its_process_in_a_new_worker() -> Result<()> {
    let lab = lab()?;
    let (address, mut daemon) = (lab.name(GOOD), lab.daemon(&[])?);
    lab.echo_udp((address, 123))?;
    let rule = format!("allow: [{{host: {GOOD}, ports: [123], protocol: udp}}]");
    let guest = guarded(&lab, "box", 0, &rule)?;
    let socket = guest.udp((guest.resolve(GOOD)?, 123))?;
    socket.send(b"tick").and_then(|_| socket.recv(&mut [0; 8]))?;

    take_over(&lab, &mut daemon)?;
    let pattern = json!({"event": "connect", "protocol": "udp", "process": this_process()?});
    Ok(wait_until("both workers' records", || lab.journal().count(&pattern) == 2)?)
}

#[test]
fn on_an_attached_veth_a_passthrough_names_its_process_and_no_step_can_be_claimed() -> Result<()> {
    let lab = lab()?;
    let (service, _daemon) = (lab.site(GOOD)?.address(), lab.daemon(&[])?);
    let guest = lab.guest("box", 0)?;
    cli(&lab, &format!("attach --name box --interface box --passthrough {service}:80"))?;

    let limit = format!("--locks={}", outgate_ebpf::step_limit(7));
    let fetch =
        guest.command("prlimit").args([&limit, "curl", "-m1", &format!("http://{service}/")]);
    let child = fetch.spawn()?;
    let process = json!({"pid": child.id(), "exe": CURL});
    child.wait_with_output()?;
    let pattern = json!({"reason": "passthrough", "process": process, "step": null});
    Ok(lab.journal().wait_for(&pattern).map(drop)?)
}

#[test]
fn sandboxes_with_the_same_pids_and_steps_each_get_their_own_program() -> Result<()> {
    let lab = lab()?;
    let _daemon = lab.daemon(&[])?;
    let start = |name: &str| {
        let script = format!(
            "cp /usr/bin/getent /tmp/{name}; echo ready; read x
             for it in $(seq 40); do /tmp/{name} hosts $it.test & done; wait"
        );
        ready(lab.run().args(["--name", name, "--", "sh", "-c", &script]))
    };
    let mut clients = [start("left")?, start("right")?];
    clients.iter_mut().try_for_each(go_on)?;
    for (client, name) in clients.into_iter().zip(["left", "right"]) {
        client.wait_with_output()?;
        let records = lab.journal().find(&json!({"event": "dns", "sandbox": name}));
        assert!(records.len() >= 40, "{records:?}");
        let exe = format!("/tmp/{name}");
        assert!(records.iter().all(|it| it["process"]["exe"] == exe), "{records:?}");
    }
    Ok(())
}

#[test]
fn an_odd_or_long_path_is_escaped_and_cut() -> Result<()> {
    let lab = lab()?;
    let name = "n".repeat(100);
    let script = format!(
        r#"try() {{ mkdir -p "$(dirname "$1")"; cp /usr/bin/getent "$1"; "$1" hosts $2 || true; }}
           try "/tmp/$(printf 'a\033[2J\n\377\\b')" odd.test
           try /tmp/{name}/{name}/{name}/tool long.test"#
    );
    lab.run().args(["--", "sh", "-ec", &script]).read()?;
    let exe =
        |host| anyhow::Ok(lab.journal().wait_for(&json!({"host": host}))?["process"]["exe"].take());
    assert_eq!(exe("odd.test")?, r"/tmp/a\x1b[2J\x0a\xff\x5cb");
    assert_eq!(exe("long.test")?, format!(".../{name}/{name}/tool"));
    Ok(())
}

#[test]
fn a_folded_denial_names_only_what_all_that_it_counts_have_in_common() -> Result<()> {
    let lab = lab()?;
    let sandbox = Created::new(&lab, "")?;
    // Each datagram is too short for a query, and so is one denial.
    let flood = format!("for it in $(seq 300); do echo >/dev/udp/{GATEWAY}/53; done");
    let script = format!("echo ready; read x; for it in 1 2; do bash -c '{flood}' & done; wait");
    let mut clients = [ready(sandbox.exec("", &script))?, ready(sandbox.exec("", &script))?];
    clients.iter_mut().try_for_each(go_on)?;

    for (step, client) in (1..).zip(clients) {
        client.wait_with_output()?;
        let denials = json!({"event": "dns", "step": step});
        wait_until("each step's count", || lab.journal().count(&denials) == 600)?;
        for record in lab.journal().find(&denials).iter().filter(|it| it["process"].is_object()) {
            let own = lab.journal().count(&json!({"event": "dns", "process": record["process"]}));
            assert!(own <= 300, "{own} are put down to {}", record["process"]);
        }
    }
    assert!(lab.journal().find(&json!({"event": "dns"})).len() < 1200, "none was folded");
    Ok(())
}

#[test]
fn without_the_kernels_types_traffic_passes_unnamed_and_doctor_says_why() -> Result<()> {
    let lab = lab()?;
    let _site = lab.site(GOOD)?;
    let check = || {
        let report = lab.outgate().args(["doctor", "--json"]).output()?.stdout;
        let checks = serde_json::from_slice::<Value>(&report)?["checks"].take();
        let mut checks = checks.as_array().context("no checks")?.iter();
        checks.find(|it| it["name"] == "processes").cloned().context("no such check")
    };
    assert_eq!(check()?["status"], "ok");

    engine::private_mounts()?;
    rustix::mount::mount(
        "tmpfs",
        "/sys/kernel/btf",
        "tmpfs",
        rustix::mount::MountFlags::empty(),
        c"",
    )?;
    let finding = check()?;
    assert_eq!(finding["status"], "warning");
    assert_contains(&finding["detail"].to_string(), "/sys/kernel/btf/vmlinux");

    let daemon = lab.daemon(&[])?;
    assert_contains(&daemon.log(), "records will name no process");
    let sandbox = Created::new(&lab, &format!("--allow {GOOD}"))?;
    let output = sandbox.exec("", &format!("curl -s http://{GOOD}/ http://{BAD}/")).output()?;
    assert_eq!(String::from_utf8(output.stdout)?, greeting(GOOD));
    assert_contains(&String::from_utf8(output.stderr)?, &format!("denied {BAD}"));
    let unnamed = json!({"event": "connect", "process": null, "step": null});
    Ok(lab.journal().wait_for(&unnamed).map(drop)?)
}

fn this_process() -> Result<Value> {
    Ok(json!({"pid": std::process::id(), "exe": std::env::current_exe()?}))
}

/// The sandbox `a`, on runc.
struct Created<'a>(&'a Lab);

impl<'a> Created<'a> {
    fn new(lab: &'a Lab, flags: &str) -> Result<Self> {
        cli(lab, format!("create --name a --ttl 10m {flags}").trim()).map(|_| Self(lab))
    }

    fn exec(&self, flags: &str, script: &str) -> Command {
        let exec = self.0.outgate().args(["exec", "a"]).args(flags.split_whitespace());
        exec.args(["--", "sh", "-ec", script])
    }
}

impl Drop for Created<'_> {
    fn drop(&mut self) {
        let _ = cli(self.0, "rm a");
    }
}

fn go_on(client: &mut Child) -> Result<()> {
    Ok(client.stdin.as_mut().context("no stdin")?.write_all(b"\n")?)
}
