//! Changing the policy of a running sandbox.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;

use jiff::{SignedDuration, Timestamp};
use rustix::process::Signal;

use crate::support::live::*;
use crate::support::*;

#[test]
fn a_file_is_followed_through_a_write_a_rename_and_a_configmap_swap() -> Result<()> {
    let lab = lab()?;
    let names = ["a.example.test", "b.example.test", "c.example.test", "d.example.test"];
    let _daemon = lab.daemon(&[])?;
    let guest = guarded(&lab, "box", 0, &echoes(&[GOOD]))?;
    let mut origin = echo(&lab, GOOD)?;
    let mut stream = open(&guest, GOOD)?;

    let path = |name: &str| lab.path("policies").join(name);
    // As the kubelet does it: a new folder, and then one rename of the link to it.
    let publish = |version: &str, yaml: String| {
        fs::create_dir(path(version))?;
        write_policy(&lab, path(version).join("box.yaml"), yaml)?;
        symlink(version, path("..data_tmp"))?;
        anyhow::Ok(fs::rename(path("..data_tmp"), path("..data"))?)
    };
    for (step, name) in (1..).zip(names) {
        let yaml = echoes(&[name]);
        match step {
            1 => write_policy(&lab, path("box.yaml"), yaml)?,
            2 => {
                write_policy(&lab, path("draft"), yaml)?;
                fs::rename(path("draft"), path("box.yaml"))?;
            }
            3 => {
                publish("..1", yaml)?;
                symlink("..data/box.yaml", path("draft"))?;
                fs::rename(path("draft"), path("box.yaml"))?;
            }
            _ => publish("..2", yaml)?,
        }
        let update = json!({"event": "policy", "action": "update", "uid": null});
        wait_until("the update", || lab.journal().count(&update) == step)?;
        assert_reset(&stream, &origin);
        origin = echo(&lab, name)?;
        stream = open(&guest, name)?;
    }
    Ok(())
}

#[test]
fn a_removed_rule_resets_its_streams_before_the_update_returns_and_no_others() -> Result<()> {
    let lab = lab()?;
    let (_good, other) = (echo(&lab, GOOD)?, echo(&lab, OTHER)?);
    let daemon = lab.daemon(&[])?;
    let both = echoes(&[GOOD, OTHER]);
    let (guest, neighbour) = (guarded(&lab, "box", 0, &both)?, guarded(&lab, "next", 1, &both)?);
    let untouched = [open(&guest, GOOD)?, open(&neighbour, OTHER)?];
    let set = |yaml: &str| {
        write_policy(&lab, lab.path("set.yaml"), yaml)?;
        outgate(&lab, &["policy", "set", "box", &lab.path("set.yaml").to_string_lossy()])
    };

    let doomed = open(&guest, OTHER)?;
    write_policy(&lab, lab.path("policies/box.yaml"), echoes(&[GOOD]))?;
    assert_eq!(daemon.call("POST", "/v1/reload", "")?.status(), 200);
    assert_reset(&doomed, &other);

    set(&both)?;
    let doomed = open(&guest, OTHER)?;
    set(&format!("{both}deny: [{OTHER}]"))?;
    assert_eq!(show(&daemon, "box")?["usage"]["connections"], 1);
    assert_reset(&doomed, &other);
    assert_refused(&guest, &other)?;

    untouched.iter().try_for_each(|stream| assert_echoes(stream, "still here\n"))?;
    let revoked = json!({"event": "close", "ended": "revoked", "host": OTHER, "sandbox": "box"});
    wait_until("both closes", || lab.journal().count(&revoked) == 2)?;
    lab.journal().wait_for(&json!({"action": "update", "sandbox": "box", "uid": 0}))?;
    Ok(())
}

#[test]
fn a_rule_that_expires_takes_its_streams_with_it() -> Result<()> {
    let lab = lab()?;
    let (_good, other) = (echo(&lab, GOOD)?, echo(&lab, OTHER)?);
    let daemon = lab.daemon(&[])?;
    let guest = guarded(&lab, "box", 0, &echoes(&[GOOD, OTHER]))?;
    let (kept, doomed) = (open(&guest, GOOD)?, open(&guest, OTHER)?);

    // The streams are open before the clock starts, so a slow machine cannot be too late for them.
    let end = Timestamp::now() + SignedDuration::from_secs(2);
    let rule = json!({"host": OTHER, "ports": [ECHO], "expires": format!("{end:.0}")});
    write_policy(&lab, lab.path("policies/box.yaml"), json!({"allow": [RAW, rule]}).to_string())?;

    // A reload that changes nothing, just as the rule runs out, must not make the daemon forget it.
    let revoked = json!({"event": "close", "ended": "revoked", "host": OTHER});
    wait_until("the stream end", || {
        daemon.call("POST", "/v1/reload", "").is_ok() && lab.journal().count(&revoked) == 1
    })?;
    assert!(Timestamp::now().as_second() >= end.as_second());
    assert_reset(&doomed, &other);
    assert_refused(&guest, &other)?;
    assert_echoes(&kept, "still here\n")
}

#[test]
fn a_half_written_empty_invalid_or_missing_file_leaves_the_old_policy_and_says_so() -> Result<()> {
    let lab = lab()?;
    let (_good, bad) = (echo(&lab, GOOD)?, echo(&lab, BAD)?);
    let daemon = lab.daemon(&[])?;
    let (wide, denial) = (echoes(&["*.example.test"]), format!("deny: [{BAD}]\n"));
    let guest = guarded(&lab, "box", 0, &format!("{wide}{denial}"))?;
    let (stream, hash) = (open(&guest, GOOD)?, show(&daemon, "box")?["policy"].clone());
    let assert_rejected = |cause: &str| {
        let response = daemon.call("POST", "/v1/reload", "")?;
        assert_eq!(response.status(), 422);
        assert_contains(&response.text(), cause);
        let shown = show(&daemon, "box")?;
        assert_eq!(shown["policy"], hash);
        assert_contains(&shown["policy_error"].to_string(), cause);
        let records = lab.journal().find(&json!({"action": "reject", "uid": 0}));
        assert_contains(&json!(records).to_string(), cause);
        assert_contains(&daemon.log(), cause);
        assert_eq!(metric(&daemon, "outgate_rejected_policies")?, 1);
        dns::assert_blocked(&guest.ask(BAD, hickory_proto::rr::RecordType::A)?);
        assert_echoes(&stream, "still here\n")
    };

    // The first half is a valid policy, and a wider one.
    let path = lab.path("policies/box.yaml");
    let mut writer = File::create(&path)?;
    writer.write_all(wide.as_bytes())?;
    assert_rejected("still being written")?;
    writer.set_len(0)?;
    drop(writer);
    // A process that another test is starting may hold a copy of the descriptor for a moment.
    let is_empty = || show(&daemon, "box").is_ok_and(|it| it.to_string().contains("is empty"));
    wait_until("the file be read unasked", is_empty)?;
    assert_rejected("is empty")?;
    write_policy(&lab, &path, "alow: []\n")?;
    assert_rejected("alow")?;
    fs::remove_file(&path)?;
    assert_rejected("No such file")?;
    assert_eq!(lab.outgate().arg("reload").output()?.status.code(), Some(1));
    assert!(bad.visits().is_empty());

    write_policy(&lab, &path, wide)?;
    lab.journal().wait_for(&json!({"action": "update", "sandbox": "box"}))?;
    assert!(show(&daemon, "box")?["policy_error"].is_null());
    open(&guest, BAD).map(drop)
}

#[test]
fn sighup_reads_the_files_again_and_a_lower_ceiling_resets_streams() -> Result<()> {
    let lab = lab()?;
    let (_good, other) = (echo(&lab, GOOD)?, echo(&lab, OTHER)?);
    let ceiling = lab.path("ceiling.yaml");
    write_policy(&lab, &ceiling, echoes(&[GOOD, OTHER]))?;
    let daemon = lab.daemon(&["--ceiling", &ceiling.to_string_lossy()])?;
    let guest = guarded(&lab, "box", 0, &echoes(&[GOOD, OTHER]))?;
    let (kept, doomed) = (open(&guest, GOOD)?, open(&guest, OTHER)?);

    // A file that stays as it is gets read once unasked, so the later readings are the signal's.
    write_policy(&lab, &ceiling, "alow: []\n")?;
    for readings in 1..=4 {
        let rejections = || lab.journal().count(&json!({"action": "reject"}));
        wait_until("a reading", || rejections() >= readings)?;
        daemon.process().signal(Signal::HUP)?;
    }
    assert_echoes(&doomed, "still here\n")?;

    write_policy(&lab, &ceiling, echoes(&[GOOD]))?;
    daemon.process().signal(Signal::HUP)?;
    lab.journal().wait_for(&json!({"action": "update", "detail": "the ceiling"}))?;
    assert_reset(&doomed, &other);
    assert_echoes(&kept, "still here\n")
}
