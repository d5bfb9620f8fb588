//! The network driver, under a private dockerd. One engine serves all the cases, as it is slow to start.

use std::fs;
use std::net::{Ipv6Addr, UdpSocket};

use outgate_lab::{Daemon, Origin, PATIENCE};

use crate::support::engine::{Engine, private_mounts, tool};
use crate::support::guests::{cli, cli_json, name_policy};
use crate::support::*;

const SIX: &str = "six.example.test";

#[test]
fn a_container_is_guarded_from_its_first_packet() -> Result<()> {
    private_mounts()?;
    let lab = lab_with_ipv6()?;
    let (good, bad) = (lab.site(GOOD)?, lab.site(BAD)?);
    name_policy(&lab, "agents", &format!("allow: [{GOOD}, {SIX}]"))?;
    let mut daemon = start_daemon(&lab)?;
    a_second_daemon_leaves_the_socket_alone(&lab)?;
    let engine = Engine::start(&lab)?;

    networks_are_checked(&engine)?;
    containers_follow_the_policy(&lab, &engine, &bad)?;
    ipv6_follows_it_too(&lab, &engine)?;
    lab.take_over(&mut daemon, lab.outgate().env("OUTGATE_DOCKER", "required"))?;
    a_restart_keeps_quarantine_and_spending(&lab, &engine, &good)?;
    second_networks_are_refused_or_cut(&lab, &engine)?;
    let daemon = nothing_starts_without_the_daemon(&lab, &engine, daemon, &bad)?;
    let always = format!("{}; {}; sleep 600", fetch(bad.address()), fetch(GOOD));
    let flags = "run -d --name always --restart always --label job=8 --network a box sh -c";
    tool(&lab, "docker").args(flags.split(' ')).arg(always).read()?;
    wait_for_greetings(&engine, 1)?;
    no_query_leaves_from_the_host(&lab, &engine)?;

    // A reboot, after which dockerd has a `dns` of its own.
    drop((engine, daemon));
    let _daemon = start_daemon(&lab)?;
    let engine = Engine::boot(&lab, &json!({"dns": [GATEWAY]}))?;
    wait_for_greetings(&engine, 2)?;
    engine.refuses(&format!("exec always {}", fetch(format!("after.{BAD}"))), "bad address");
    let record = lab.journal().wait_for(&json!({"host": format!("after.{BAD}")}))?;
    let labels = ["container", "image", "docker.label.job"].map(|it| &record["labels"][it]);
    assert_eq!(json!(labels), json!(["always", "box", "8"]));
    compose_works(&lab)?;

    assert_eq!(bad.visits().len(), 0);
    assert!(!lab.resolver().names_asked().iter().any(|name| name.contains(BAD)));
    Ok(())
}

/// The cases after it show that the first daemon still has the socket.
fn a_second_daemon_leaves_the_socket_alone(lab: &Lab) -> Result<()> {
    let second = (lab.outgate().args(["daemon", "--docker", "required"]))
        .env("OUTGATE_STATE_DIR", lab.path("state2"))
        .env("OUTGATE_RUNTIME_DIR", lab.path("run2"));
    let output = second.output()?;
    assert!(!output.status.success());
    assert_contains(&String::from_utf8(output.stderr)?, "/run/docker/plugins");
    Ok(())
}

fn networks_are_checked(engine: &Engine) -> Result<()> {
    engine.refuses("network create -d outgate a", "name one with -o policy=NAME");
    engine.refuses("network create -d outgate -o policy=absent a", "absent.yaml");
    engine.refuses("network create -d outgate -o policy=agents -o mtu=1 a", "is unknown");
    let options = "-o policy=agents -o label.team=data --ipv6 --subnet fd00:1::/64";
    engine.docker(&format!("network create -d outgate {options} a")).map(drop)
}

fn containers_follow_the_policy(lab: &Lab, engine: &Engine, bad: &Origin) -> Result<()> {
    let first = fetch(bad.address());
    engine.refuses(&format!("run --name first --label job=7 --network a box {first}"), "wget: ");
    let record = lab.journal().wait_for(&json!({"sandbox": "first", "verdict": "deny"}))?;
    let labels = ["container", "image", "team", "docker.label.job"].map(|it| &record["labels"][it]);
    assert_eq!(json!(labels), json!(["first", "box", "data", "7"]));
    assert_eq!(record["process"], json!({"pid": 1, "exe": "/bin/busybox"}));

    engine.docker(&format!("run -d --name long --dns {GATEWAY} --network a box sleep 600"))?;
    reaches(engine, "exec long", GOOD)?;
    engine.refuses(&format!("exec long {}", fetch(BAD)), "bad address");
    engine.docker("restart -t 0 long")?;
    reaches(engine, "exec long", GOOD)?;
    let routes = lab.host().command("ip").args(["-o", "route", "show", "table", "all"]).read()?;
    assert!(!routes.contains("ogd"), "{routes}");
    Ok(())
}

fn ipv6_follows_it_too(lab: &Lab, engine: &Engine) -> Result<()> {
    let address = |last| Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, last);
    lab.site_at(SIX, address(0x10))?;
    let bad = lab.site_at("bad6.example.test", address(0x11))?;
    reaches(engine, "exec long", SIX)?;
    engine.refuses(&format!("exec long {}", fetch(format!("[{}]", bad.address()))), "wget: ");
    assert!(bad.visits().is_empty());
    Ok(())
}

fn a_restart_keeps_quarantine_and_spending(
    lab: &Lab,
    engine: &Engine,
    good: &Origin,
) -> Result<()> {
    let sandbox = || cli_json(lab, "ps").map(|all| all[0].clone());
    cli(lab, "quarantine long")?;
    let (before, visits) = (sandbox()?, good.visits().len());
    assert!(before["name"] == "long" && before["usage"]["bytes_out"] != 0, "{before}");

    engine.docker("restart -t 0 long")?;

    engine.refuses(&format!("exec long {}", fetch(GOOD)), "wget: ");
    assert_eq!(good.visits().len(), visits);
    assert_eq!(sandbox()?["usage"], before["usage"]);
    lab.journal().wait_for(&json!({"action": "quarantine", "sandbox_id": sandbox()?["id"]}))?;
    cli(lab, "release long")?;
    reaches(engine, "exec long", GOOD)
}

fn second_networks_are_refused_or_cut(lab: &Lab, engine: &Engine) -> Result<()> {
    engine.docker("network create open")?;
    engine.docker("network connect open long")?;
    let record = lab.journal().wait_for(&json!({"sandbox": "long", "action": "tamper"}))?;
    assert_contains(&record["detail"].to_string(), "disconnected");
    engine.docker("network connect open first")?;
    engine.refuses("start first", "unguarded way out");
    Ok(())
}

fn nothing_starts_without_the_daemon(
    lab: &Lab,
    engine: &Engine,
    daemon: Daemon,
    bad: &Origin,
) -> Result<Daemon> {
    engine.docker(&format!("create --name early --network a box {}", fetch(bad.address())))?;
    drop(daemon);
    let tries = || engine.log().matches("Unable to connect to plugin").count();
    let before = tries();
    let mut start = tool(lab, "docker").args(["start", "-a", "early"]).spawn()?;
    wait_until("Docker try the driver twice", || tries() >= before + 2)?;
    assert_eq!(engine.docker("ps -a --filter name=early --format {{.State}}")?, "created\n");
    assert!(bad.visits().is_empty());

    // Whether Docker has given up by now, or starts the container and wget is denied, it fails.
    let daemon = start_daemon(lab)?;
    assert!(!start.wait()?.success());
    reaches(engine, "exec long", GOOD)?;
    engine.docker("network disconnect a long")?;
    engine.docker("network connect a long")?;
    reaches(engine, "exec long", GOOD)?;
    Ok(daemon)
}

/// On a host whose resolver is on loopback, as systemd-resolved is.
fn no_query_leaves_from_the_host(lab: &Lab, engine: &Engine) -> Result<()> {
    fs::write("/etc/resolv.conf", "nameserver 127.0.0.53\n")?;
    let stub = lab.host().enter(|| UdpSocket::bind("127.0.0.53:53"))??;
    stub.set_read_timeout(Some(PATIENCE))?;
    let hears = |label: &str| {
        let mut bytes = [0; 512];
        std::iter::from_fn(|| {
            let length = stub.recv(&mut bytes).ok()?;
            Some(String::from_utf8_lossy(&bytes[..length]).contains(label))
        })
        .any(|is_it| is_it)
    };
    let ask = |label: &str| format!("busybox nslookup {label}.example.test 127.0.0.11");

    engine.docker("run -d --name both --network open box sleep 600")?;
    engine.docker(&format!("exec -d both {}", ask("leaked")))?;
    assert!(hears("leaked"), "an ordinary network does not leak");
    engine.refuses("network connect a both", "unguarded way out");
    engine.docker("network disconnect open both")?;

    let mut admitted = vec!["own"];
    engine.docker(&format!("run -d --name own --dns {GATEWAY} --network a box sleep 600"))?;
    let plain = "run -d --name plain --network a box sleep 600";
    engine.docker("network create -d outgate -o policy=agents --internal inner")?;
    let shut = "run -d --name shut --network inner box sleep 600";
    if engine.major()? < 26 {
        engine.refuses(shut, "add --dns");
        engine.refuses(plain, "add --dns");
        engine.refuses("network connect a both", "add --dns");
    } else {
        engine.docker(plain)?;
        engine.docker("network connect a both")?;
        for name in ["plain", "both"] {
            reaches(engine, &format!("exec {name}"), SIX)?;
            engine
                .refuses(&format!("network connect open {name}"), "conflicts with existing route");
            admitted.push(name);
        }
        engine.docker(shut)?;
        engine.refuses(&format!("exec shut {}", ask("secret")), "can't find");
        engine.refuses("network connect inner plain", "before the container starts");
        engine.docker("network connect a shut")?;
        admitted.push("shut");
    }
    for name in admitted {
        reaches(engine, &format!("exec {name}"), GOOD)?;
        engine.refuses(&format!("exec {name} {}", ask("secret")), "can't find");
    }
    stub.set_nonblocking(true)?;
    assert!(!hears("secret"));
    Ok(())
}

fn compose_works(lab: &Lab) -> Result<()> {
    let file = json!({
        "services": {"job": {"image": "box", "command": fetch(GOOD)}},
        "networks": {"default": {"driver": "outgate", "driver_opts": {"policy": "agents"}}},
    });
    fs::write("/run/compose.yaml", file.to_string())?;
    // `up` may miss the output of a container that ends at once.
    let compose = tool(lab, "docker-compose").args(["-f", "/run/compose.yaml", "run", "-T", "job"]);
    assert_contains(&compose.env("COMPOSE_HTTP_TIMEOUT", "300").read()?, "hello from");
    Ok(())
}

fn start_daemon(lab: &Lab) -> Result<Daemon> {
    Ok(lab.daemon(&["--docker", "required"])?)
}

fn fetch(host: impl std::fmt::Display) -> String {
    format!("busybox wget -qO- http://{host}/")
}

fn reaches(engine: &Engine, prefix: &str, host: &str) -> Result<()> {
    assert_eq!(engine.docker(&format!("{prefix} {}", fetch(host)))?, greeting(host));
    Ok(())
}

/// The container `always` prints one at each start.
fn wait_for_greetings(engine: &Engine, count: usize) -> Result<()> {
    let has_them =
        || engine.docker("logs always").is_ok_and(|it| it == greeting(GOOD).repeat(count));
    wait_until("the container's greeting", has_them).with_context(|| engine.log())
}
