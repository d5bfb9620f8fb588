//! Grants, quarantine, and who asked for them.

use std::io::Write;
use std::thread;

use rustix::process::{Gid, Signal, Uid};
use rustix::thread::{set_thread_gid, set_thread_uid};

use crate::support::live::*;
use crate::support::*;

#[test]
fn a_grant_opens_one_sandbox_until_it_is_revoked_or_runs_out() -> Result<()> {
    let lab = lab()?;
    let (_good, other) = (echo(&lab, GOOD)?, echo(&lab, OTHER)?);
    let daemon = lab.daemon(&[])?;
    let guest = guarded(&lab, "box", 0, &echoes(&[GOOD]))?;
    let neighbour = guarded(&lab, "next", 1, &echoes(&[GOOD]))?;
    let (kept, rule) = (open(&guest, GOOD)?, format!("{OTHER}:{ECHO}"));
    assert_refused(&guest, &other)?;

    outgate(&lab, &["grant", "box", &rule, "--for=1h"])?;
    let granted = open(&guest, OTHER)?;
    assert_refused(&neighbour, &other)?;
    outgate(&lab, &["revoke", "box", &rule])?;
    assert_reset(&granted, &other);
    assert_refused(&guest, &other)?;

    outgate(&lab, &["grant", "box", &rule, "--for=1h"])?;
    let granted = open(&guest, OTHER)?;
    outgate(&lab, &["grant", "box", &rule, "--for=1s"])?;
    lab.journal().wait_for(&json!({"action": "expire", "detail": rule, "uid": null}))?;
    assert_reset(&granted, &other);
    assert_refused(&guest, &other)?;
    assert_eq!(show(&daemon, "box")?["grants"], json!([]));
    assert_echoes(&kept, "still here\n")
}

#[test]
fn a_grant_beats_neither_a_denial_nor_the_ceiling() -> Result<()> {
    let lab = lab()?;
    let (_good, other, bad) = (echo(&lab, GOOD)?, echo(&lab, OTHER)?, echo(&lab, BAD)?);
    let ceiling = lab.path("ceiling.yaml");
    write_policy(&lab, &ceiling, echoes(&[GOOD, BAD]))?;
    let _daemon = lab.daemon(&["--ceiling", &ceiling.to_string_lossy()])?;
    let guest = guarded(&lab, "box", 0, &format!("deny: [{BAD}]"))?;

    for name in [GOOD, OTHER, BAD] {
        outgate(&lab, &["grant", "box", &format!("{name}:{ECHO}"), "--for=1h"])?;
    }

    open(&guest, GOOD)?;
    assert_refused(&guest, &other)?;
    assert_refused(&guest, &bad)?;
    assert_eq!(lab.resolver().names_asked(), [GOOD]);
    Ok(())
}

#[test]
fn quarantine_cuts_off_one_sandbox_or_all_until_they_are_released() -> Result<()> {
    let lab = lab()?;
    let good = echo(&lab, GOOD)?;
    let _daemon = lab.daemon(&[])?;
    let policy = echoes(&[GOOD]);
    let guests = [guarded(&lab, "box", 0, &policy)?, guarded(&lab, "next", 1, &policy)?];
    let streams = [open(&guests[0], GOOD)?, open(&guests[1], GOOD)?];

    outgate(&lab, &["quarantine", "box"])?;
    assert_reset(&streams[0], &good);
    assert_refused(&guests[0], &good)?;
    assert_fails(guests[0].resolve(GOOD), "Connection refused");
    assert_echoes(&streams[1], "still here\n")?;
    outgate(&lab, &["release", "box"])?;
    let [_, second] = streams;
    let streams = [open(&guests[0], GOOD)?, second];

    outgate(&lab, &["quarantine", "--all"])?;
    for (guest, stream) in guests.iter().zip(&streams) {
        assert_reset(stream, &good);
        assert_refused(guest, &good)?;
    }
    assert_eq!(good.visits().len(), 3);
    outgate(&lab, &["release", "--all"])?;
    guests.iter().try_for_each(|guest| open(guest, GOOD).map(drop))
}

#[test]
fn quarantine_is_in_force_in_the_kernel_while_the_worker_is_stuck() -> Result<()> {
    let lab = lab()?;
    let good = echo(&lab, GOOD)?;
    let daemon = lab.daemon(&[])?;
    let guest = guarded(&lab, "box", 0, &echoes(&[GOOD]))?;
    let neighbour = guarded(&lab, "next", 1, &echoes(&[GOOD]))?;
    let mut stream = open(&guest, GOOD)?;
    let worker = daemon.process().child("__worker")?;
    worker.signal(Signal::STOP)?;
    wait_until("the worker stop", || worker.status("State").is_some_and(|it| it.starts_with('T')))?;
    stream.write_all(b"queued\n")?;

    thread::scope(|scope| {
        let request = scope.spawn(|| outgate(&lab, &["quarantine", "box"]));
        // Only the kernel refuses a handshake; the listener completes it, worker or no worker.
        wait_until("a refusal", || guest.connect((good.address(), ECHO)).is_err())?;
        request.join().expect("the request panicked")
    })?;

    wait_until("the late worker is replaced", || !worker.is_alive())?;
    assert_eq!(read_rest(&mut stream)?, b"");
    assert_refused(&guest, &good)?;
    lab.journal()
        .wait_for(&json!({"event": "packet", "reason": "quarantine", "sandbox": "box"}))?;
    assert_eq!(good.visits().iter().map(|it| &it.received[..]).collect::<Vec<_>>(), [b"hello\n"]);
    open(&neighbour, GOOD).map(drop)
}

#[test]
fn each_change_is_recorded_with_the_uid_of_its_caller() -> Result<()> {
    const CALLER: u32 = 60_801;
    let lab = lab()?;
    let daemon = lab.daemon(&["--group", &CALLER.to_string()])?;
    let _guest = lab.guest("box", 0)?;
    let changes = [
        ("attach", "PUT", "", json!({"interface": "box"}).to_string()),
        ("update", "PUT", "/policy", json!({"policy": [{"allow": GOOD}]}).to_string()),
        ("grant", "POST", "/grants", json!({"rule": OTHER, "seconds": 3600}).to_string()),
        ("revoke", "DELETE", "/grants", String::new()),
        ("quarantine", "PUT", "/quarantine", String::new()),
        ("release", "DELETE", "/quarantine", String::new()),
        ("detach", "DELETE", "", String::new()),
    ];

    // Credentials belong to a thread, and the socket reports those of the one that connects.
    let as_the_caller = || {
        set_thread_gid(Gid::from_raw(CALLER))?;
        set_thread_uid(Uid::from_raw(CALLER))?;
        for (action, method, path, body) in &changes {
            let response = daemon.call(method, &format!("/v1/sandboxes/box{path}"), body)?;
            assert_eq!(response.status(), 200, "{action}: {}", response.text());
        }
        anyhow::Ok(())
    };
    thread::scope(|scope| scope.spawn(as_the_caller).join().expect("the caller panicked"))?;

    for (action, ..) in changes {
        lab.journal().wait_for(&json!({"action": action, "sandbox": "box", "uid": CALLER}))?;
    }
    Ok(())
}
