//! Sandboxes without sudo.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;

use rustix::process::Signal;

use super::*;

#[test]
fn a_user_runs_a_sandbox_under_the_ceiling() -> Result<()> {
    let lab = lab()?;
    let (_good, bad) = (lab.site(GOOD)?, lab.site(BAD)?);
    live::write_policy(&lab, lab.path("ceiling.yaml"), format!("allow: [{GOOD}]"))?;
    let host = Host::of(lab, "ceiling: ceiling.yaml\n")?;
    let script = format!("curl -s http://{GOOD}/; curl -s http://{BAD}/ || exit 7");
    for flags in [
        "--allow *.example.test",
        "--mode audit",
        "--allow * --runtime gvisor --gvisor-network host",
    ] {
        let output = host.shell(DEV_1, &format!("run {flags}"), &script).output()?;
        assert_eq!(output.status.code(), Some(7), "{output:?}");
        assert_eq!(output.stdout, format!("hello from {GOOD}\n").as_bytes());
        assert_contains(&String::from_utf8(output.stderr)?, "ceiling");
    }
    assert!(bad.visits().is_empty());

    // Options of a gateway have no gateway of their own to go to.
    refused(host.cli(DEV_1, "run --ceiling /dev/null true"), "--ceiling");
    refused(host.cli(DEV_1, "run --runtime-dir shared true"), "needs root");
    refused(host.cli(STRANGER, "run true"), "needs the role");
    Ok(())
}

#[test]
fn a_users_sandbox_takes_every_command_and_outlives_the_daemon() -> Result<()> {
    let mut host = Host::new("")?;
    let home = host.home(DEV_1)?;
    make_file(&home.join("in"), (DEV_1.0, DEV_1.0), 0o600, "text\n")?;
    host.cli(DEV_1, "create --name own --ttl 1h --label team=a").read()?;
    host.cli(DEV_1, "cp").arg(home.join("in")).arg("own:note").read()?;
    assert_eq!(host.shell(DEV_1, "exec own --user root", "id -u").read()?, "0\n");
    let job = host.shell(DEV_1, "exec own --detach", "cat note; exec sleep 999").read()?;
    assert_eq!(host.json(DEV_1, "jobs own")?[0]["id"].to_string(), job.trim());
    host.cli(DEV_1, "pause own").read()?;
    assert_eq!(host.json(DEV_1, "ps")?[0]["paused"], true);
    host.cli(DEV_1, "resume own").read()?;
    host.cli(DEV_1, "extend own --ttl 2h").read()?;

    live::take_over(&host.lab, &mut host.daemon)?;
    host.cli(DEV_1, &format!("kill own {job}")).read()?;
    assert_eq!(host.cli(DEV_1, &format!("follow own {job}")).output()?.status.code(), Some(137));
    host.daemon.process().signal(Signal::KILL)?;
    host.daemon.wait()?;
    refused(host.cli(DEV_1, "run true"), "needs root");
    host.daemon = host.lab.daemon(&[])?;

    host.cli(DEV_1, "cp own:note").arg(home.join("out")).read()?;
    assert_eq!(fs::read_to_string(home.join("out"))?, "text\n");
    assert_eq!(fs::metadata(home.join("out"))?.uid(), DEV_1.0);
    refused(host.cli(DEV_1, "cp own:note shared/note"), "Permission denied");
    make_file(&host.lab.path("private"), (0, 0), 0o600, "root's")?;
    refused(host.cli(DEV_1, "cp private own:."), "private");
    host.shell(DEV_1, "exec own", "test ! -s private").read()?;

    host.cli(DEV_1, "rm --label team=a").read()?;
    assert_eq!(host.json(ADMIN, "ps")?, json!([]));
    Ok(())
}

#[test]
fn nobody_enters_a_sandbox_that_is_not_theirs() -> Result<()> {
    let host = Host::new("")?;
    host.cli(DEV_2, "create --name theirs").read()?;
    host.root("create --name roots").read()?;
    host.root(&format!("create --name labelled --label outgate.owner={}", DEV_1.0)).read()?;
    for name in ["theirs", "roots"] {
        for line in ["exec N true", "cp N:/etc .", "jobs N", "pause N", "forward N 0:80", "rm N"] {
            refused(host.cli(DEV_1, &line.replace('N', name)), "there is no sandbox named");
        }
        refused(host.cli(ADMIN, &format!("exec {name} true")), "is not yours");
    }
    // The shim knows whom it was started for, whatever the labels say.
    refused(host.cli(DEV_1, "exec labelled true"), "labelled");
    assert!(host.lab.journal().find(&json!({"event": "command"})).is_empty());

    host.cli(DEV_2, "exec theirs true").read()?;
    host.root("exec theirs true").read()?;
    host.cli(ADMIN, "pause roots").read()?;
    host.cli(ADMIN, "rm theirs roots").read()?;
    Ok(())
}

#[test]
fn what_would_use_roots_rights_is_refused_by_name() -> Result<()> {
    let lab = lab()?;
    make_file(&lab.path("key"), (0, 0), 0o600, "the-operators-key")?;
    let host = Host::of(lab, &format!("secrets: [{{name: KEY, host: {GOOD}, file: key}}]\n"))?;
    make_file(&host.lab.path("closed.yaml"), (0, 0), 0o600, "root's words")?;
    host.cli(DEV_1, "create --name own").read()?;
    for (line, complaint) in [
        ("run --rootfs / true", "--rootfs needs root"),
        ("run --image snapshot:base true", "a snapshot needs root"),
        ("snapshot own base", "a snapshot needs root"),
        ("run --runtime qemu true", "a microVM needs root"),
        ("run --runtime firecracker --kernel key true", "a microVM needs root"),
        ("run --secret KEY true", "a secret of the config needs root"),
        ("run --policy closed.yaml true", "Permission denied"),
        ("run --learn shared/learned.yaml true", "Permission denied"),
        ("run --publish 0.0.0.0:8080:80 true", "a port beyond loopback needs root"),
        ("forward own 0.0.0.0:8080:80", "a port beyond loopback needs root"),
        ("run --publish 80:80 true", "Permission denied"),
        ("run --label outgate.owner=61004 true", "that Outgate sets itself"),
        ("run --label outgate_owner=61004 true", "that Outgate sets itself"),
        ("run --label docker.id=abc true", "that Outgate sets itself"),
        ("run --label namespace=agents true", "that Outgate sets itself"),
    ] {
        refused(host.cli(DEV_1, line), complaint);
    }
    assert_eq!(host.lab.journal().find(&json!({"action": "attach"})).len(), 1);

    // Their own secret is theirs to give, and their own folder theirs to learn into.
    let run = host.shell(DEV_1, &format!("run --secret OWN@{GOOD}"), "echo $OWN");
    assert_contains(&run.env("OWN", "their-own-key").read()?, "placeholder");
    host.lab.site(GOOD)?;
    let learned = host.home(DEV_1)?.join("learned.yaml");
    host.cli(DEV_1, "run --learn").arg(&learned).args(["curl", "-s", GOOD]).read()?;
    assert_contains(&fs::read_to_string(learned)?, GOOD);
    Ok(())
}

/// The start of a Python program that speaks to the broker.
const BROKER_CLIENT: &str = "
import json, socket, struct, sys
def send(to, text):
    to.sendall(struct.pack('<IB', len(text), 0) + text.encode())
def hear(of):
    header, passed, _, _ = socket.recv_fds(of, 5, 2)
    return (of.recv(struct.unpack('<IB', header)[0], socket.MSG_WAITALL), passed) if header else (b'hung up', [])";

/// The command line checks much by itself, so these orders are sent without it.
#[test]
fn the_launcher_does_not_rely_on_the_command_line() -> Result<()> {
    const CLIENT: &str = "
daemon = socket.socket(socket.AF_UNIX)
daemon.connect(sys.argv[1])
send(daemon, json.dumps({'Launcher': {}}))
launcher = socket.socket(fileno=hear(daemon)[1][0])
launcher.setblocking(True)
send(launcher, sys.argv[2])
hear(launcher)
print(hear(launcher)[0].decode())";
    let host = Host::new("preset_dir: presets\n")?;
    make_folder(&host.lab.path("presets"), (0, 0), 0o755)?;
    for (name, mode, text) in
        [("closed", 0o600, "hidden-words: 1"), ("open", 0o644, "allow: [a.test]")]
    {
        let file = host.lab.path(format!("presets/{name}.yaml"));
        live::write_policy(&host.lab, &file, text)?;
        set_mode(&file, mode)?;
    }
    let closed = host.lab.path("policies/closed.yaml");
    live::write_policy(&host.lab, &closed, "hidden-words: 1")?;
    set_mode(&closed, 0o600)?;
    let secret = |key: &str, source| json!([{"name": "K", "host": GOOD, key: source}]);
    for (key, value, answer) in [
        ("policy", json!([{"file": closed}]), "needs root"),
        ("policy", json!([{"name": "closed"}]), "Permission denied"),
        ("policy", json!([{"name": "../config"}]), "needs root"),
        ("policy", json!([{"allow": "preset:closed"}]), "Permission denied"),
        (
            "policy",
            json!([{"text": "deny: [{preset: open}, {preset: closed}]"}]),
            "Permission denied",
        ),
        ("secrets", secret("file", json!(closed)), "needs root"),
        ("secrets", secret("command", json!(["echo", "value"])), "needs root"),
        ("image", json!("example.com/absent:1"), "is not in your cache"),
        ("name", json!("../escape"), "is not letters"),
        ("rootfs", json!("/"), "hung up"),
        ("passthrough", json!(["198.51.100.2:22"]), "hung up"),
        ("policy", json!([{"allow": "preset:open"}]), "Ready"),
    ] {
        let mut order = json!({
            "name": "own", "policy": [], "labels": {}, "secrets": [], "one_command": false,
            "runtime": "Container", "read_only": true, "mounts": [], "publish": [], "env": [],
            "given": {"workdir": null},
        });
        order[key] = value;
        let python = host.program(DEV_1, "/usr/bin/python3").arg("-c");
        let python =
            python.arg([BROKER_CLIENT, CLIENT].concat()).arg(host.lab.path("run/broker.sock"));
        let said = python.arg(json!({"Create": order}).to_string()).read()?;
        assert!(said.contains(answer) && !said.contains("hidden-words"), "{order}: {said}");
    }
    assert_eq!(names(&host.json(ADMIN, "ps")?, "name"), ["own"]);
    Ok(())
}

#[test]
fn a_shim_keeps_few_silent_connections_of_one_person() -> Result<()> {
    const CLIENT: &str = "
import select
held = []
for _ in range(60):
    daemon = socket.socket(socket.AF_UNIX)
    daemon.connect(sys.argv[1])
    send(daemon, json.dumps({'Shim': {'name': 'own', 'access': 'Look'}}))
    held += hear(daemon)[1]
while len(held) > 32:
    held = [it for it in held if it not in select.select([it], [], [], 0.001)[0]]
print(len(held))";
    let host = Host::new("")?;
    host.cli(DEV_1, "create --name own").read()?;
    let python = host.program(AUDITOR, "/usr/bin/python3").arg("-c");
    let python = python.arg([BROKER_CLIENT, CLIENT].concat()).arg(host.lab.path("run/broker.sock"));
    assert_eq!(python.read()?, "32\n");
    Ok(host.cli(DEV_1, "exec own true").read().map(drop)?)
}

#[test]
fn a_network_is_one_persons_and_a_port_answers_on_loopback() -> Result<()> {
    let host = Host::new("")?;
    let created = host.json(DEV_1, "create --name db --network task --publish 0:8000")?;
    host.shell(DEV_1, "exec db --detach", "echo rows >page; python3 -m http.server").read()?;
    let fetch = |address: &str| {
        host.program(DEV_1, "curl").args(["-sf", &format!("http://{address}/page")]).read()
    };
    let address = created["published"][0]["listen"].as_str().context("no address")?;
    wait_until("the server answer", || fetch(address).is_ok_and(|page| page == "rows\n"))?;
    let mut forward = host.cli(DEV_1, "forward db 0:8000").spawn()?;
    let line = BufReader::new(forward.stdout.take().context("no stdout")?).lines().next();
    let page = fetch(line.context("no line")??.split(' ').next().unwrap_or_default());
    forward.kill().and_then(|()| forward.wait())?;
    assert_eq!(page?, "rows\n");

    make_file(&host.lab.path("peer.yaml"), (0, 0), 0o644, "allow: [{peer: db, ports: [8000]}]")?;
    let visit = |person, network: &str| {
        let run =
            format!("run --policy peer.yaml --network {network} curl -sS http://db:8000/page");
        host.cli(person, &run)
    };
    assert_eq!(visit(DEV_1, "task").read()?, "rows\n");
    refused(visit(DEV_2, "task"), "Could not resolve");
    refused(visit(DEV_2, &format!("uid-{}.task", DEV_1.0)), "Could not resolve");
    Ok(())
}

#[test]
fn a_quarantine_is_not_escaped_by_starting_again() -> Result<()> {
    let host = Host::new("")?;
    let origin = host.lab.site(GOOD)?;
    let run = |person, name: &str| {
        host.cli(person, &format!("run --name {name} --allow {GOOD} curl -sS http://{GOOD}/"))
    };
    host.cli(DEV_1, "create --name own").read()?;
    host.cli(APPROVER, "quarantine own").read()?;
    refused(run(DEV_1, "other"), "your sandbox own was quarantined");
    host.cli(DEV_1, "rm own").read()?;
    refused(run(DEV_1, "own"), "your sandbox own was quarantined");
    refused(host.cli(DEV_1, "release own"), "needs the role `admin`");
    host.cli(ADMIN, "release own").read()?;

    host.cli(APPROVER, &format!("quarantine --label outgate.owner={}", DEV_1.0)).read()?;
    refused(run(DEV_1, "other"), "quarantine");
    assert!(origin.visits().is_empty());
    assert_contains(&run(DEV_2, "own").read()?, "hello");
    host.cli(ADMIN, "release --all").read()?;
    assert_contains(&run(DEV_1, "own").read()?, "hello");
    Ok(())
}

#[test]
fn what_one_user_holds_is_limited() -> Result<()> {
    let limits = "{sandboxes: 2, memory: 256 MiB, cpus: 0.5, pids: 100, disk: 64 MiB}";
    let mut host = Host::new(&format!("user_limits: {limits}\n"))?;
    for (flag, key) in
        [("memory 257m", "memory"), ("cpus 1", "cpus"), ("pids 101", "pids"), ("disk 1g", "disk")]
    {
        refused(host.cli(DEV_1, &format!("run --{flag} true")), &format!("`user_limits.{key}`"));
    }
    let script = "cd /sys/fs/cgroup; cat memory.max memory/memory.limit_in_bytes 2>&- || true
        head -c 65M /dev/zero 2>&- >/tmp/big || echo full";
    assert_eq!(host.shell(DEV_1, "run", script).read()?, "268435456\nfull\n");
    let mounts = (0..65).map(|number| format!("--mount=shared:/m{number}"));
    refused(host.cli(DEV_1, "run").args(mounts).arg("true"), "mounts is at most 64");

    host.cli(DEV_1, "create --name one").read()?;
    host.cli(DEV_1, "create --name two").read()?;
    live::take_over(&host.lab, &mut host.daemon)?;
    refused(host.cli(DEV_1, "run true"), "`user_limits.sandboxes`");
    host.cli(DEV_2, "run true").read()?;
    host.cli(DEV_1, "rm one").read()?;
    host.cli(DEV_1, "run true").read()?;
    Ok(())
}

#[test]
fn a_full_shim_says_so_and_can_still_be_removed() -> Result<()> {
    let host = Host::new("")?;
    host.cli(DEV_1, "create --name own").read()?;
    let mut forward = host.cli(DEV_1, "forward own").args(["0:80"; 256]).spawn()?;
    let mut lines = BufReader::new(forward.stdout.take().context("no stdout")?).lines();
    assert_eq!(lines.by_ref().take(256).count(), 256);
    for line in ["exec own true", "exec own --detach true", "forward own 0:80"] {
        refused(host.cli(DEV_1, line), "can have 256 commands");
    }
    host.root("exec own true").read()?;
    host.cli(DEV_1, "rm own").read()?;
    assert!(forward.wait()?.success());
    Ok(())
}

#[test]
fn under_systemd_the_launcher_gets_a_unit_of_its_own() -> Result<()> {
    let mut host = Host::new("")?;
    host.daemon.process().signal(Signal::KILL)?;
    host.daemon.wait()?;
    let (lab, said) = (&host.lab, host.lab.path("said"));
    let stand_in = format!(
        r#"echo "$@" >{}
        for word; do case $word in --setenv=*) export "${{word#*=}}"; shift;; --*) shift;; esac; done
        "$@" >/dev/null 2>&1 &"#,
        said.display()
    );
    programs::script(lab, lab.path("systemd-run"), &stand_in)?;
    let pretend = r#"mount -t tmpfs tmpfs /run; mkdir -p /run/systemd/system; exec "$@" daemon"#;
    let unshare =
        lab.outgate_at("unshare".as_ref()).args(["--mount", "sh", "-ec", pretend, "sh", OUTGATE]);
    let path = format!("{}:{}", lab.path("").display(), std::env::var("PATH")?);
    let unshare = unshare.env("PATH", path).env("NOTIFY_SOCKET", lab.path("notify"));
    let mut daemon = unshare.with(|it| it.stderr(std::process::Stdio::null())).spawn()?;

    let is_up = wait_until("the daemon answer", || lab.call("GET", "/healthz", "").is_ok());
    let ran = host.shell(DEV_1, "run", "echo ran").read();
    outgate_lab::Process(daemon.id()).signal(Signal::TERM)?;
    daemon.wait()?;
    assert_eq!(is_up.and(ran)?, "ran\n");
    assert_contains(&fs::read_to_string(said)?, &format!("--unit=outgate-user-{}-", DEV_1.0));
    Ok(())
}
