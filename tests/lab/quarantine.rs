//! The kill switch: it waits for nothing, and it lasts.

use std::net::{IpAddr, Ipv4Addr};
use std::{fs, thread};

use outgate_lab::{Connection, Daemon, Namespace};

use crate::support::guests::{cli, cli_json};
use crate::support::live::*;
use crate::support::*;
use crate::survival::kill;

#[test]
fn it_cuts_the_flows_while_the_worker_and_the_thread_that_makes_changes_are_stuck() -> Result<()> {
    let lab = lab()?;
    let (daemon, guest) = (lab.daemon(&[])?, lab.guest("box", 0)?);
    let host = Ipv4Addr::new(10, 200, 0, 1);
    let service = lab.serve_in(lab.host(), (host, ECHO), Connection::echo)?;
    cli(&lab, &format!("attach --name box --interface box --passthrough {host}:{ECHO}"))?;
    let stream = open_at(&guest, host.into())?;

    signals::stop(daemon.process().child("__worker")?)?;
    thread::scope(|scope| {
        let stuck = signals::StoppedThread::stop(daemon.process(), "state")?;
        let command = scope.spawn(|| cli(&lab, "quarantine box"));
        wait_for_cut(&guest, host.into())?;
        assert_reset(&stream, &service);
        drop(stuck);
        command.join().ok().context("a panic")?
    })?;
    assert_eq!(show(&daemon, "box")?["quarantined"], true);
    Ok(())
}

#[test]
fn a_container_is_cut_on_each_network_at_once_and_does_not_shed_it_by_exiting() -> Result<()> {
    let lab = lab()?;
    let (good, daemon) = (echo(&lab, GOOD)?, lab.daemon(&[])?);
    let start = |name: &str, subnet| {
        let guest = lab.guest(name, subnet)?;
        let labels = format!("--label docker.id=5e1c --label docker.network={subnet}");
        cli(&lab, &format!("attach --name {name} --interface {name} --allow {RAW} {labels}"))?;
        anyhow::Ok(guest)
    };
    let (_first, second) = (start("job", 0)?, start("job.2", 1)?);
    open(&second, GOOD)?;

    thread::scope(|scope| {
        let stuck = signals::StoppedThread::stop(daemon.process(), "state")?;
        let command = scope.spawn(|| cli(&lab, "quarantine job"));
        wait_for_cut(&second, good.address())?;
        lab.host().command("ip").args(["link", "delete", "job"]).read()?;
        drop(stuck);
        command.join().ok().context("a panic")?
    })?;
    lab.journal().wait_for(&json!({"action": "detach", "sandbox": "job"}))?;
    assert_refused(&start("job", 0)?, &good)
}

#[test]
fn an_image_does_not_dodge_one_by_crowding_the_label_out() -> Result<()> {
    let lab = lab()?;
    let (good, _daemon) = (echo(&lab, GOOD)?, lab.daemon(&[])?);
    let (crowded, plain) = (lab.guest("a", 0)?, of_team(&lab, "b", 1, "any")?);
    cli(
        &lab,
        &format!("attach --name a --interface a --allow {RAW} --label docker.labels_omitted=1"),
    )?;
    cli(&lab, "quarantine --label docker.label.team=data")?;
    assert_refused(&crowded, &good)?;
    open(&plain, GOOD).map(drop)
}

#[test]
fn one_by_label_covers_later_sandboxes_and_no_others_until_it_is_released() -> Result<()> {
    let lab = lab()?;
    let (good, daemon) = (echo(&lab, GOOD)?, lab.daemon(&[])?);
    let (early, bystander) = (of_team(&lab, "a", 0, "red")?, of_team(&lab, "b", 1, "blue")?);
    let (doomed, kept) = (open(&early, GOOD)?, open(&bystander, GOOD)?);

    assert_contains(&cli(&lab, "quarantine --label team=red")?, "quarantined: 1 ");
    let late = of_team(&lab, "c", 2, "red")?;

    assert_reset(&doomed, &good);
    assert_refused(&late, &good)?;
    assert_echoes(&kept, "still here\n")?;
    lab.journal().wait_for(&json!({"action": "quarantine", "sandbox": "c", "uid": 0}))?;
    assert_contains(&cli(&lab, "ps")?, "`quarantine --label team=red` stands");
    assert_eq!(metric(&daemon, STANDING)?, 1);
    assert_eq!(gateway(&daemon)?["quarantines"][0]["labels"], json!({"team": "red"}));

    // One is let go by name, and another is held by name too.
    cli(&lab, "release a")?;
    open(&early, GOOD)?;
    assert_refused(&late, &good)?;
    cli(&lab, "quarantine c")?;
    let typo = lab.outgate().args(["release", "--label", "team=rde"]).output()?;
    assert_contains(&String::from_utf8(typo.stderr)?, "no `quarantine --label team=rde` stands");
    cli(&lab, "release --label team=red")?;
    assert_refused(&late, &good)?;
    assert_eq!(metric(&daemon, STANDING)?, 0);
    open(&of_team(&lab, "d", 3, "red")?, GOOD).map(drop)
}

#[test]
fn one_of_all_outlasts_a_take_over_a_crash_and_a_reboot() -> Result<()> {
    let lab = lab()?;
    let (good, mut daemon) = (echo(&lab, GOOD)?, lab.daemon(&[])?);
    cli(&lab, "quarantine --all")?;
    let stands = |daemon: &Daemon, name: &str, subnet| {
        let guest = of_team(&lab, name, subnet, "any")?;
        assert_refused(&guest, &good)?;
        assert_eq!(metric(daemon, STANDING)?, 1);
        anyhow::Ok(guest)
    };

    take_over(&lab, &mut daemon)?;
    let _first = stands(&daemon, "a", 0)?;
    kill(&mut daemon)?;
    daemon = lab.daemon(&[])?;
    let _second = stands(&daemon, "b", 1)?;
    kill(&mut daemon)?;
    fs::remove_dir_all(lab.path("run"))?;
    daemon = lab.daemon(&[])?;
    let guest = stands(&daemon, "c", 2)?;

    assert!(good.visits().is_empty());
    cli(&lab, "release --all")?;
    open(&guest, GOOD).map(drop)
}

#[test]
fn one_given_while_no_gateway_runs_covers_a_run_and_the_next_daemon() -> Result<()> {
    let lab = lab()?;
    let good = echo(&lab, GOOD)?;
    cli(&lab, "quarantine --all")?;

    let mut job = allowing(&lab, &[RAW])?;
    assert_refused(job.network(), &good)?;
    job.finish()?;
    assert_contains(&job.stderr(), "quarantine");
    let daemon = lab.daemon(&[])?;
    assert_refused(&of_team(&lab, "a", 0, "any")?, &good)?;
    drop(daemon);

    cli(&lab, "release --all")?;
    open(allowing(&lab, &[RAW])?.network(), GOOD).map(drop)
}

#[test]
fn it_and_ps_and_log_work_with_a_typo_in_the_config() -> Result<()> {
    let lab = lab()?;
    let (good, _daemon) = (echo(&lab, GOOD)?, lab.daemon(&[])?);
    let guest = of_team(&lab, "box", 0, "any")?;
    let folders = format!("state_dir: state\nruntime_dir: {}\n", lab.path("run").display());

    for typo in ["resolvr: []", "ceiling: [unclosed", "\tmetrics: 1", "journal_size: lots"] {
        let stream = open(&guest, GOOD)?;
        write_config(&lab, format!("{folders}{typo}\n"))?;
        let run = |line: &str| {
            let outgate = lab
                .outgate()
                .with(|it| it.env_remove("OUTGATE_STATE_DIR").env_remove("OUTGATE_RUNTIME_DIR"));
            outgate.args(line.split(' ')).read().with_context(|| typo)
        };
        run("quarantine box")?;
        assert_reset(&stream, &good);
        assert_contains(&run("ps")?, "quarantined");
        assert_contains(&run("log")?, "quarantine");
        run("release box")?;
    }
    assert_eq!(cli_json(&lab, "ps")?[0]["quarantined"], false);
    Ok(())
}

/// Only the kernel refuses a connection. A slow machine makes it time out.
fn wait_for_cut(guest: &Namespace, address: IpAddr) -> Result<()> {
    let is_cut = || knock(guest, address).is_err_and(|it| it.to_string().contains("refused"));
    Ok(wait_until("the cut", is_cut)?)
}

/// An attached sandbox that may reach [`GOOD`]'s echo server.
fn of_team(lab: &Lab, name: &str, subnet: u8, team: &str) -> Result<Namespace> {
    let guest = lab.guest(name, subnet)?;
    cli(
        lab,
        &format!("attach --name {name} --interface {name} --allow {RAW} --label team={team}"),
    )?;
    Ok(guest)
}

const STANDING: &str = "outgate_standing_quarantines";
