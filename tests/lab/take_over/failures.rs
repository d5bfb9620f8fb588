//! A new daemon that cannot start leaves the running one as it was.

use std::fs;
use std::os::unix::process::CommandExt;

use outgate_lab::{Process, wait_for};
use rustix::process::Signal;

use super::*;

#[test]
fn the_command_fails_with_the_cause_and_the_old_daemon_goes_on() -> Result<()> {
    let lab = lab()?;
    write_config(&lab, "version: 1")?;
    let (_good, mut daemon) = (echo(&lab, GOOD)?, lab.daemon(&[])?);
    let guest = guarded(&lab, "box", 0, &echoes(&[GOOD]))?;
    let (stream, children) = (open(&guest, GOOD)?, daemon.process().children());
    let _taken = lab.host().enter(|| std::net::TcpListener::bind("127.0.0.1:9464"))??;

    for (config, cause) in [
        ("resolvr: []", "resolvr"),
        ("# The first line of a file that is being copied.\n", "is empty"),
        ("export: [{to: 'https://siem.example.test', token_file: absent}]", "absent"),
        ("ceiling: nowhere.yaml", "nowhere.yaml"),
        ("metrics: '127.0.0.1:9464'", "Address already in use"),
        ("group: no-such-group", "no-such-group"),
        ("upstream_ca: missing.pem", "missing.pem"),
    ] {
        write_config(&lab, config)?;
        assert_fails(take_over(&lab, &mut daemon), cause);
        assert_echoes(&stream, "still here\n")?;
        open(&guest, GOOD)?;
    }
    write_config(&lab, "version: 1")?;
    let elsewhere = lab.outgate().env("OUTGATE_STATE_DIR", lab.path("elsewhere"));
    assert_fails(lab.take_over(&mut daemon, elsewhere), "only a restart changes it");

    assert_eq!(daemon.process().children(), children);
    take_over(&lab, &mut daemon)?;
    assert_echoes(&stream, "still here\n")
}

#[test]
fn one_that_is_killed_as_it_prepares_holds_up_no_change_and_leaves_no_trace() -> Result<()> {
    let lab = lab()?;
    write_config(&lab, json!({"secrets": [stopping_secret(&lab)]}))?;
    let (good, mut daemon, guest) = (echo(&lab, GOOD)?, lab.daemon(&[])?, lab.guest("box", 0)?);
    cli(&lab, &format!("attach --name box --interface box --allow {RAW} --secret KEY"))?;
    let stream = open(&guest, GOOD)?;

    fs::write(lab.path("stop"), "")?;
    let mut new = lab.outgate().args(["daemon", "--take-over"]).spawn()?;
    stopped_daemon(&lab)?;
    cli(&lab, "quarantine box")?;
    assert_reset(&stream, &good);
    new.kill()?;
    new.wait()?;

    cli(&lab, "release box")?;
    let stream = open(&guest, GOOD)?;
    take_over(&lab, &mut daemon)?;
    assert_echoes(&stream, "still here\n")
}

#[test]
fn it_neither_forgets_a_ceiling_that_a_flag_gave_nor_undoes_a_reload() -> Result<()> {
    let lab = lab()?;
    let secret = stopping_secret(&lab);
    write_config(&lab, json!({"secrets": [secret]}))?;
    name_policy(&lab, "ceiling", "allow: []")?;
    let outgate = || lab.outgate().env("OUTGATE_CEILING", lab.path("policies/ceiling.yaml"));
    let ceiling = lab.path("policies/ceiling.yaml").display().to_string();
    let (mut daemon, _guest) = (lab.daemon(&["--ceiling", &ceiling])?, lab.guest("box", 0)?);
    cli(&lab, "attach --name box --interface box --secret KEY")?;
    assert_fails(take_over(&lab, &mut daemon), "was given --ceiling");

    fs::write(lab.path("stop"), "")?;
    std::thread::scope(|scope| {
        let attempt = scope.spawn(|| lab.take_over(&mut daemon, outgate()));
        let new = stopped_daemon(&lab)?;
        write_config(&lab, json!({"secrets": [secret], "drain": "1s"}))?;
        cli(&lab, "reload")?;
        new.signal(Signal::CONT)?;
        assert_fails(attempt.join().ok().context("a panic")?, "reloaded meanwhile");
        anyhow::Ok(())
    })?;
    Ok(lab.take_over(&mut daemon, outgate())?)
}

#[test]
fn a_daemon_that_cannot_hand_over_is_left_alone_with_status_3() -> Result<()> {
    let lab = lab()?;
    let (_good, mut daemon) = (echo(&lab, GOOD)?, lab.daemon(&["--drain=1h"])?);
    let guest = guarded(&lab, "box", 0, &echoes(&[GOOD]))?;
    let stream = open(&guest, GOOD)?;

    // That is all that a new daemon can see of a release without take-overs.
    let (socket, aside) = (lab.path("run/take-over.sock"), lab.path("run/aside"));
    fs::rename(&socket, &aside)?;
    assert_fails(take_over(&lab, &mut daemon), "exit status: 3");
    fs::rename(aside, &socket)?;

    daemon.process().signal(Signal::TERM)?;
    wait_until("the drain", || !is_ready(&daemon))?;
    assert_fails(take_over(&lab, &mut daemon), "exit status: 3");
    assert_echoes(&stream, "still here\n")
}

#[test]
fn a_member_of_the_group_reaches_the_api_but_no_socket_that_gives_out_secrets() -> Result<()> {
    let lab = lab()?;
    write_config(&lab, "group: nogroup")?;
    let mut daemon = lab.daemon(&[])?;
    cli(&lab, "create --name box --ttl 2m")?;
    take_over(&lab, &mut daemon)?;
    let connect = |socket: &str| {
        let script = "import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])";
        let python = lab.host().command("/usr/bin/python3").with(|it| it.uid(NOBODY).gid(NOBODY));
        python.args(["-c", script]).arg(lab.path("run").join(socket)).read()
    };

    connect("control.sock")?;
    assert_fails(connect("take-over.sock"), "Permission denied");
    assert_fails(connect("lasting/box/socket"), "Permission denied");
    cli(&lab, "rm box").map(drop)
}

/// A secret whose command, if it finds the file `stop`, takes that and stops the daemon that runs it.
fn stopping_secret(lab: &Lab) -> serde_json::Value {
    let script =
        r#"echo token; cd "$0"; rm stop 2>&- || exit 0; kill -STOP $PPID; echo $PPID >stopped"#;
    let command = json!(["sh", "-c", script, lab.path("")]);
    json!({"name": "KEY", "host": OTHER, "command": command, "lifetime": 3600})
}

fn stopped_daemon(lab: &Lab) -> Result<Process> {
    let id = || fs::read_to_string(lab.path("stopped")).ok()?.trim().parse().ok();
    Ok(Process(wait_for("the new daemon stop", id)?))
}

const NOBODY: u32 = 65534;
