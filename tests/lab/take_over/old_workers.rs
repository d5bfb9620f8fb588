//! The workers that a take-over leaves with open connections.

use outgate_lab::Daemon;
use rustix::process::Signal;

use super::*;

#[test]
fn every_kind_of_revocation_reaches_them_before_its_command_returns() -> Result<()> {
    let lab = lab()?;
    let (good, other, mut daemon) = (echo(&lab, GOOD)?, echo(&lab, OTHER)?, lab.daemon(&[])?);
    let (mut guests, both) = (Vec::new(), echoes(&[GOOD, OTHER]));
    for (subnet, name) in (0..).zip(["edited", "jailed", "gone"]) {
        guests.push(guarded(&lab, name, subnet, &both)?);
    }
    let kept = open(&guests[0], OTHER)?;
    let mut streams = Vec::new();
    for _ in 0..2 {
        streams.push(guests.iter().map(|it| open(it, GOOD)).collect::<Result<Vec<_>>>()?);
        take_over(&lab, &mut daemon)?;
    }

    name_policy(&lab, "edited", &echoes(&[OTHER]))?;
    for (index, line) in ["reload", "quarantine jailed", "detach gone"].into_iter().enumerate() {
        cli(&lab, line)?;
        streams.iter().for_each(|of_one_worker| assert_reset(&of_one_worker[index], &good));
    }
    assert_echoes(&kept, "still here\n")?;
    let closed = || lab.journal().count(&json!({"event": "close", "host": GOOD}));
    wait_until("their records", || closed() == 6)?;
    assert_eq!(other.visits().len(), 1);
    wait_for_old_workers(&daemon, 1)
}

#[test]
fn the_oldest_makes_room_for_the_seventeenth() -> Result<()> {
    let lab = lab()?;
    let (good, mut daemon) = (echo(&lab, GOOD)?, lab.daemon(&[])?);
    let (guest, mut streams) = (guarded(&lab, "box", 0, &echoes(&[GOOD]))?, Vec::new());
    for _ in 0..17 {
        streams.push(open(&guest, GOOD)?);
        take_over(&lab, &mut daemon)?;
    }

    wait_for_old_workers(&daemon, 16)?;
    lab.journal().wait_for(&json!({"event": "close", "ended": "aborted", "bytes_out": 6}))?;
    assert_reset(&streams[0], &good);
    streams[1..].iter().try_for_each(|stream| assert_echoes(stream, "still here\n"))
}

#[test]
fn one_that_is_too_old_is_ended_and_its_connections_are_recorded() -> Result<()> {
    let lab = lab()?;
    let (good, mut daemon) = (echo(&lab, GOOD)?, lab.daemon(&[])?);
    let guest = guarded(&lab, "box", 0, &echoes(&[GOOD]))?;
    let (old, worker) = (open(&guest, GOOD)?, daemon.process().child("__worker")?);
    take_over(&lab, &mut daemon)?;
    let new = open(&guest, GOOD)?;

    write_config(&lab, "old_worker_timeout: 1s")?;
    cli(&lab, "reload")?;

    wait_until("it exit", || !worker.is_alive())?;
    assert_reset(&old, &good);
    lab.journal().wait_for(&json!({"event": "close", "ended": "aborted", "bytes_out": 6}))?;
    assert_echoes(&new, "still here\n")
}

#[test]
fn one_that_is_killed_takes_only_its_own_connections_and_they_are_recorded() -> Result<()> {
    let lab = lab()?;
    let (good, mut daemon) = (echo(&lab, GOOD)?, lab.daemon(&[])?);
    let guest = guarded(&lab, "box", 0, &echoes(&[GOOD]))?;
    let (old, worker) = (open(&guest, GOOD)?, daemon.process().child("__worker")?);
    take_over(&lab, &mut daemon)?;
    let new = open(&guest, GOOD)?;

    signals::kill(&[worker])?;

    assert_reset(&old, &good);
    lab.journal().wait_for(&json!({"event": "close", "host": GOOD}))?;
    wait_for_old_workers(&daemon, 0)?;
    assert_echoes(&new, "still here\n")
}

#[test]
fn none_outlives_a_stop_or_a_crash_of_the_daemon() -> Result<()> {
    for signal in [Signal::TERM, Signal::KILL] {
        let lab = lab()?;
        write_config(&lab, "drain: 1s")?;
        let (good, mut daemon) = (echo(&lab, GOOD)?, lab.daemon(&[])?);
        let guest = guarded(&lab, "box", 0, &echoes(&[GOOD]))?;
        let (old, worker) = (open(&guest, GOOD)?, daemon.process().child("__worker")?);
        take_over(&lab, &mut daemon)?;

        daemon.process().signal(signal)?;
        daemon.wait()?;
        wait_until("it exit", || !worker.is_alive())?;

        let _daemon = lab.daemon(&[])?;
        assert_reset(&old, &good);
        lab.journal().wait_for(&json!({"event": "close", "host": GOOD}))?;
        open(&guest, GOOD)?;
    }
    Ok(())
}

fn wait_for_old_workers(daemon: &Daemon, count: u64) -> Result<()> {
    let has_them = || metric(daemon, "outgate_old_workers").is_ok_and(|it| it == count);
    Ok(wait_until(&format!("{count} old workers"), has_them)?)
}
