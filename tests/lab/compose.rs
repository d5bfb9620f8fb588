//! Neighbours, internal networks, published ports, secrets and builds on the network driver, under a
//! private dockerd.

use std::fs;
use std::io::Write;
use std::net::Ipv4Addr;

use outgate_lab::{Command, Daemon};

use crate::support::engine::{Engine, private_mounts, tool};
use crate::support::guests::{cli, cli_json, name_policy};
use crate::support::*;

const API: &str = "api.example.com";
const KEY: &str = "tok-5f1c9a7e3b2d48c6a0e1f7b9d3c5a284";
const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/compose");

/// The images are stand-ins: web servers on the same ports, which log what they are asked.
#[test]
fn the_example_runs_an_agent_beside_its_database() -> Result<()> {
    private_mounts()?;
    let lab = lab()?;
    let (api, bad) = (lab.site(API)?, lab.site(BAD)?);
    fs::create_dir_all("/etc/outgate")?;
    fs::write("/etc/outgate/model.key", KEY)?;
    let copy =
        r#"cp -r "$0" /run/shop && cp "$0/config.yaml" "$1" && cp -rT "$0/policies" "$1/policies""#;
    tool(&lab, "sh").args(["-ec", copy, EXAMPLE]).arg(lab.path("")).read()?;
    let mut daemon = start_daemon(&lab)?;
    fs::write("/run/shop/bundle.pem", cli(&lab, "ca")?)?;
    let engine = Engine::start(&lab)?;
    engine.import_server("my-agent", &[8000])?;
    engine.import_server("postgres:17", &[5432, 5433])?;

    compose(&lab, "up -d")?;
    let [agent, db] = ["agent", "db"].map(|it| compose(&lab, &format!("ps -q {it}")));
    let (agent, db) = (agent?.trim().to_owned(), db?.trim().to_owned());
    wait_for_servers(&engine, &[&agent, &db])?;

    assert_eq!(engine.docker(&fetch(&agent, "db:5432/allowed"))?, "postgres:17\n");
    lab.journal()
        .wait_for(&json!({"rule": "peer:db:5432", "event": "connect", "verdict": "allow"}))?;
    engine.refuses(&fetch(&agent, "db:5433/denied"), "wget: ");
    lab.journal().wait_for(&json!({"port": 5433, "verdict": "deny", "reason": "no-rule"}))?;
    engine.refuses(&fetch(&db, "agent:8000/denied"), "wget: ");
    lab.journal().wait_for(&json!({"port": 8000, "verdict": "deny", "reason": "no-rule"}))?;

    let call = format!(r#"curl -sS -H "X-Api-Key: $MODEL_KEY" https://{API}/; env"#);
    let seen = tool(&lab, "docker").args(["exec", &agent, "sh", "-ec", &call]).read()?;
    assert!(seen.starts_with(&greeting(API)) && !seen.contains(KEY), "{seen}");
    engine.refuses(&fetch(&agent, BAD), "bad address");
    engine.refuses(&fetch(&db, api.address()), "unreachable");

    assert_eq!(view(&lab, Ipv4Addr::LOCALHOST, 8080)?, "my-agent\n");
    lab.journal().wait_for(&json!({"reason": "published", "port": 8000, "verdict": "allow"}))?;
    assert_fails(view(&lab, Ipv4Addr::new(127, 0, 0, 2), 8080), "refused");
    lab.take_over(&mut daemon, lab.outgate_inspecting().env("OUTGATE_DOCKER", "required"))?;
    assert_eq!(view(&lab, Ipv4Addr::LOCALHOST, 8080)?, "my-agent\n");
    drop(daemon);
    let _daemon = start_daemon(&lab)?;
    wait_until("the port come back", || view(&lab, Ipv4Addr::LOCALHOST, 8080).is_ok())?;
    assert_eq!(engine.docker(&fetch(&agent, "db:5432/allowed"))?, "postgres:17\n");

    for container in [&agent, &db] {
        let asked = engine.requests(container)?;
        assert!(asked.contains("/allowed") && !asked.contains("/denied"), "{asked}");
    }
    let keys = Vec::from_iter(api.requests().iter().map(|it| it.header("x-api-key") == Some(KEY)));
    assert_eq!((keys, bad.visits().len()), (vec![true], 0));
    compose(&lab, "down -t 0")?;
    assert_fails(view(&lab, Ipv4Addr::LOCALHOST, 8080), "refused");
    assert_eq!(cli_json(&lab, "ps")?, json!([]));
    Ok(())
}

/// One engine serves all the cases, as it is slow to start.
#[test]
fn a_network_opens_only_what_its_operator_named() -> Result<()> {
    private_mounts()?;
    let lab = lab()?;
    name_policy(&lab, "wide", "mode: audit\nallow: ['*', '0.0.0.0/0:80', 'peer:db:80']")?;
    name_policy(&lab, "narrow", &format!("allow: [{GOOD}]"))?;
    let ceiling = "allow: ['*', '0.0.0.0/0:80', 'peer:*:80']\ningress: {from: host, ports: 80}";
    live::write_policy(&lab, lab.path("ceiling.yaml"), ceiling)?;
    live::write_policy(&lab, lab.path("config.yaml"), "ceiling: ceiling.yaml")?;
    let daemon = start_daemon(&lab)?;
    let engine = Engine::start(&lab)?;
    engine.import_server("web", &[80])?;
    engine.docker("network create -d outgate -o policy=wide outer")?;
    engine.docker("network create -d outgate -o policy=wide --internal inner")?;
    let good = lab.site(GOOD)?;

    an_internal_network_has_no_way_out(&lab, &engine, &good)?;
    only_dockers_aliases_name_a_neighbour(&lab, &engine)?;
    unsupported_options_are_refused_by_name(&engine)?;
    builds_are_guarded_or_refused(&lab, &engine)?;
    ports_follow_their_container(&lab, &engine, daemon)
}

/// Even for a container that makes a route of its own, and has a grant.
fn an_internal_network_has_no_way_out(
    lab: &Lab,
    engine: &Engine,
    good: &outgate_lab::Origin,
) -> Result<()> {
    let flags = format!("--cap-add NET_ADMIN --dns {GATEWAY}");
    engine.docker(&format!("run -d --name shut {flags} --network inner box sleep 600"))?;
    engine.refuses(&fetch("shut", good.address()), "unreachable");
    let router =
        engine.docker("network inspect inner -f {{range.IPAM.Config}}{{.Gateway}}{{end}}")?;
    engine.docker(&format!("exec shut busybox ip route add default via {}", router.trim()))?;
    cli(lab, &format!("grant shut {GOOD} --for 10m"))?;

    engine.refuses(&fetch("shut", good.address()), "wget: ");
    engine.refuses(&format!("exec shut busybox nslookup {GOOD} {GATEWAY}"), "can't find");
    for (event, rule) in [("dns", "*"), ("connect", "0.0.0.0/0")] {
        let denial = json!({"sandbox": "shut", "event": event, "verdict": "deny", "rule": rule});
        lab.journal().wait_for(&denial)?;
    }
    assert!(good.visits().is_empty() && lab.resolver().names_asked().is_empty());
    let twin = format!("run --rm --network outer box busybox wget -qO- http://{GOOD}/");
    assert_eq!(engine.docker(&twin)?, greeting(GOOD));
    Ok(())
}

fn only_dockers_aliases_name_a_neighbour(lab: &Lab, engine: &Engine) -> Result<()> {
    engine.docker("run -d --name client --network outer box sleep 600")?;
    let label = "--label com.docker.compose.service=db";
    engine.docker(&format!("run -d --name posing {label} --dns {GATEWAY} --network outer web"))?;
    engine.docker("run -d --name real --network-alias db --network outer web")?;
    wait_for_servers(engine, &["posing", "real"])?;
    let address = |name: &str| {
        let format = "{{.NetworkSettings.Networks.outer.IPAddress}}";
        engine.docker(&format!("inspect -f {format} {name}")).map(|it| it.trim().to_owned())
    };

    engine.docker(&fetch("client", "db/allowed"))?;
    engine.docker(&fetch("client", format!("{}/allowed", address("real")?)))?;
    engine.refuses(&fetch("client", format!("{}/denied", address("posing")?)), "wget: ");
    lab.journal().wait_for(&json!({"sandbox": "client", "peer": "posing", "verdict": "deny"}))?;
    // The other network's `db` is no neighbour of this container's.
    engine.refuses(&fetch("shut", format!("{}/denied", address("real")?)), "wget: ");
    lab.journal().wait_for(&json!({"sandbox": "shut", "reason": "sandbox-address"}))?;
    for target in ["posing:80".into(), format!("{}:80", address("posing")?)] {
        let allow = ["--allow=posing:80", "--allow=172.16.0.0/12:80"];
        let explained = lab.outgate().args(["policy", "explain", &target]).args(allow).output()?;
        assert_contains(&String::from_utf8(explained.stdout)?, "deny peer:posing:80");
    }

    engine.docker("network connect --alias db inner posing")?;
    wait_until("the new alias count", || engine.docker(&fetch("shut", "db/allowed")).is_ok())?;
    for container in ["posing", "real"] {
        let asked = engine.requests(container)?;
        assert!(asked.contains("/allowed") && !asked.contains("/denied"), "{asked}");
    }
    Ok(())
}

fn unsupported_options_are_refused_by_name(engine: &Engine) -> Result<()> {
    let create = "network create -d outgate -o policy=narrow";
    engine.refuses(&format!("{create} -o secret=KEY@a.test x"), "give names of secrets");
    engine.refuses(&format!("{create} -o secret=KEY --internal x"), "reaches no host");
    engine.docker(&format!("{create} -o secret=ABSENT keyed"))?;
    for (flags, cause) in [
        ("--network keyed", "no secret of that name"),
        ("--network outer -p 8053:53/udp", "UDP ports cannot be published"),
        ("--network outer -p 80", "name one, as in -p 8080:80"),
        ("--network outer -P", "-P: the driver does not choose"),
        ("--network outer -p 8081:81", "ceiling"),
        ("--network inner -p 8080:80", "an internal network publishes no ports"),
    ] {
        engine.refuses(&format!("run --rm {flags} box sleep 0"), cause);
    }
    engine.docker("network create --internal foreign")?;
    engine.docker("create --name mixed --network outer box sleep 0")?;
    engine.docker("network connect foreign mixed")?;
    engine.refuses("start mixed", "create it with `-d outgate --internal");
    Ok(())
}

fn builds_are_guarded_or_refused(lab: &Lab, engine: &Engine) -> Result<()> {
    let (cdn, bad) = (lab.site("cdn.example.test")?, lab.site(BAD)?);
    engine.docker("network create -d outgate -o policy=narrow building")?;
    let build = |step: String| {
        fs::create_dir_all("/run/context")?;
        fs::write("/run/context/Dockerfile", format!("FROM box\n{step}\n"))?;
        let docker = tool(lab, "docker").env("DOCKER_BUILDKIT", "0");
        anyhow::Ok(docker.args(["build", "--network=building", "/run/context"]).read()?)
    };
    let run = |host| format!("RUN wget -qO- http://{host}/");
    assert_contains(&build(run(GOOD))?, &greeting(GOOD));
    assert_fails(build(run(BAD)), "returned a non-zero code");
    lab.journal().wait_for(&json!({"host": BAD, "verdict": "deny"}))?;
    // Docker itself fetches a URL, past the policy.
    build("ADD http://cdn.example.test/page /".into())?;
    // It also pulls base images. That fails only because this site is no registry.
    let images = lab.site("images.example.test")?;
    assert!(build("FROM images.example.test/base".into()).is_err());
    assert!(!images.visits().is_empty());
    // BuildKit is asked through the API, since Docker 20's client can hang on this refusal.
    let buildkit = "http://docker/build?version=2&networkmode=building";
    let curl = tool(lab, "curl").args(["-sS", "--unix-socket", "/run/docker.sock", "-XPOST"]);
    assert_contains(&curl.arg(buildkit).read()?, "not supported by buildkit");
    assert_eq!((cdn.requests().len(), bad.visits().len()), (1, 0));
    Ok(())
}

fn ports_follow_their_container(lab: &Lab, engine: &Engine, daemon: Daemon) -> Result<()> {
    let (other, usual) = (Ipv4Addr::new(127, 0, 0, 2), Ipv4Addr::LOCALHOST);
    engine.docker(&format!("run -d --name site -p {other}:8080:80 --network outer web"))?;
    wait_for_servers(engine, &["site"])?;
    assert_eq!(view(lab, other, 8080)?, "web\n");
    assert_fails(view(lab, usual, 8080), "refused");
    assert_eq!(engine.docker("port site")?, "");
    let rival = format!("run --rm -p {other}:8080:80 --network outer box sleep 0");
    engine.refuses(&rival, "cannot listen on 127.0.0.2:8080");

    engine.docker("restart -t 0 site")?;
    wait_for_servers(engine, &["site"])?;
    cli(lab, "quarantine site")?;
    let asked = engine.requests("site")?;
    assert!(view(lab, other, 8080).is_err());
    lab.journal().wait_for(&json!({"sandbox": "site", "reason": "quarantine", "port": 80}))?;
    assert_eq!(engine.requests("site")?, asked);
    cli(lab, "release site")?;
    assert_eq!(view(lab, other, 8080)?, "web\n");

    // The link goes while no daemon runs, and no leave follows, as when Docker is killed.
    drop(daemon);
    let link = lab.journal().find(&json!({"sandbox": "site", "action": "attach"})).pop();
    let link = link.and_then(|it| Some(it["interface"].as_str()?.to_owned())).context("no link")?;
    lab.host().command("ip").args(["link", "delete", &link]).read()?;
    let _daemon = start_daemon(lab)?;
    engine.docker(&rival).map(drop)
}

fn start_daemon(lab: &Lab) -> Result<Daemon> {
    let trust = |it: Command| it.env("OUTGATE_UPSTREAM_CA", lab.shared().join("ca.pem"));
    Ok(lab.daemon_with(|it| trust(it).args(["--docker", "required"]))?)
}

fn compose(lab: &Lab, line: &str) -> Result<String> {
    let compose = tool(lab, "docker-compose").args(["-f", "/run/shop/compose.yaml"]);
    let compose = compose.env("AGENT_IMAGE", "my-agent").env("COMPOSE_HTTP_TIMEOUT", "300");
    Ok(compose.args(line.split(' ')).read()?)
}

fn fetch(container: &str, url: impl std::fmt::Display) -> String {
    format!("exec {container} busybox wget -qO- http://{url}")
}

fn wait_for_servers(engine: &Engine, containers: &[&str]) -> Result<()> {
    let is_ready = |name| engine.docker(&format!("exec {name} busybox pidof sleep")).is_ok();
    Ok(wait_until("the servers listen", || containers.iter().all(is_ready))?)
}

/// The page that the host gets from a published port.
fn view(lab: &Lab, address: Ipv4Addr, port: u16) -> Result<String> {
    let mut stream = lab.host().connect((address, port))?;
    stream.write_all(b"GET /allowed HTTP/1.0\r\n\r\n")?;
    let response = std::io::read_to_string(stream)?;
    Ok(response.split_once("\r\n\r\n").context("no response")?.1.into())
}
