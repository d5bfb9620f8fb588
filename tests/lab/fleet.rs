//! Several hosts with nothing in common but their files and their SIEM.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::symlink;
use std::path::Path;

use outgate_lab::{Daemon, Origin};
use rustix::process::Signal;
use serde_json::Value;

use crate::support::guests::{cli, name_policy};
use crate::support::live::*;
use crate::support::*;

#[test]
fn two_hosts_take_one_change_and_lose_no_record_when_one_is_killed() -> Result<()> {
    let (east, west) = (lab()?, lab()?);
    let siem = shared_receiver(&east, &west)?;
    let folder = east.path("fleet");
    publish(&east, &folder, "1", &echoes(&[GOOD]))?;
    let mut hosts = Vec::new();
    for (lab, node) in [(&east, "east"), (&west, "west")] {
        let export = json!({"to": format!("http://{SIEM}/in"), "no_gzip": true});
        fs::write(lab.path("config.yaml"), json!({"node": node, "export": [export]}).to_string())?;
        let (old, _new) = (echo(lab, GOOD)?, echo(lab, BAD)?);
        let (daemon, guest) = (start(lab, &folder)?, lab.guest("veth0", 0)?);
        cli(lab, "attach --name job --interface veth0 --policy agent")?;
        open(&guest, GOOD)?;
        assert_eq!(reported(&daemon)?, expected(lab, &folder)?);
        hosts.push((lab, daemon, guest, old));
    }

    // One host is down while the change goes out, with records that it has yet to deliver.
    let (_, dying, guest, _) = &mut hosts[1];
    let children = ["__exporter", "__worker", "__recorder"].map(|it| dying.process().child(it));
    let [exporter, worker, recorder] = children.map(|it| it.expect("a child"));
    exporter.signal(Signal::STOP)?;
    (0..20).try_for_each(|_| open(guest, GOOD).map(drop))?;
    dying.process().signal(Signal::KILL)?;
    for child in [exporter, worker, recorder] {
        // It may have gone with its parent.
        let _ = child.signal(Signal::KILL);
    }
    dying.wait()?;
    let before = expected(&east, &folder)?;
    publish(&east, &folder, "2", &echoes(&[BAD]))?;
    let after = expected(&east, &folder)?;
    assert_ne!(before, after);
    hosts[1].1 = start(&west, &folder)?;

    for (lab, daemon, guest, old) in &hosts {
        wait_until("it report the change", || reported(daemon).is_ok_and(|it| it == after))?;
        assert_refused(guest, old)?;
        open(guest, BAD)?;
        assert_eq!(metric(daemon, &format!(r#"outgate_policies_info{{hash="{after}"}}"#))?, 1);
        cli(lab, "detach job")?;
        let written: BTreeSet<_> = lab.journal().lines().into_iter().collect();
        wait_until("the SIEM have every record", || written.is_subset(&received(&siem)))?;
    }
    let records = received(&siem).into_iter().map(|line| serde_json::from_str::<Value>(&line));
    let records = records.collect::<Result<Vec<_>, _>>()?;
    for ((.., old), node) in hosts.iter().zip(["east", "west"]) {
        let is_visit = |it: &&Value| {
            (it["node"] == node && it["event"] == "connect")
                && (it["verdict"] == "allow" && it["host"] == GOOD)
        };
        assert_eq!(records.iter().filter(is_visit).count(), old.visits().len());
    }
    Ok(())
}

#[test]
fn the_hash_follows_meaning_and_never_claims_a_file_that_is_not_in_force() -> Result<()> {
    let lab = lab()?;
    let folder = lab.path("policies");
    name_policy(&lab, "agent", "allow: [a.test, b.test]\n")?;
    let (daemon, _guest) = (lab.daemon(&[])?, lab.guest("veth0", 0)?);
    cli(&lab, "attach --name job --interface veth0 --policy agent")?;
    let first = expected(&lab, &folder)?;
    assert_eq!(reported(&daemon)?, first);

    name_policy(&lab, "agent", "# The same.\nallow:\n  - A.test\n  - b.test\n")?;
    assert_eq!(expected(&lab, &folder)?, first);

    name_policy(&lab, "unused", "allow: [c.test]\n")?;
    let second = expected(&lab, &folder)?;
    assert_ne!(second, first);
    wait_until("it report the new file", || reported(&daemon).is_ok_and(|it| it == second))?;

    name_policy(&lab, "unused", "alow: [c.test]\n")?;
    assert_contains(&format!("{:#}", expected(&lab, &folder).unwrap_err()), "unused.yaml");
    wait_until("it disown the hash", || reported(&daemon).is_ok_and(|it| it != second))?;
    fs::remove_file(folder.join("unused.yaml"))?;
    wait_until("it forget the file", || reported(&daemon).is_ok_and(|it| it == first))?;

    // The sandbox keeps the policy, so the host does not run what the folder says.
    fs::remove_file(folder.join("agent.yaml"))?;
    wait_until("it notice", || reported(&daemon).is_ok_and(|it| it != first))?;
    assert_ne!(reported(&daemon)?, expected(&lab, &folder)?);
    cli(&lab, "detach job")?;
    assert_eq!(reported(&daemon)?, expected(&lab, &folder)?);
    Ok(())
}

/// A receiver in the first lab's internet, to which the second's host gets a link.
fn shared_receiver(east: &Lab, west: &Lab) -> Result<Origin> {
    west.host().veth("siem", east.internet(), "west")?;
    east.internet().add_address("west", "10.99.0.1/30")?;
    west.host().add_address("siem", "10.99.0.2/30")?;
    west.host().add_route(&format!("{SIEM}/32"), Ipv4Addr::new(10, 99, 0, 1))?;
    Ok(east.web(IpAddr::V4(SIEM), |_| Response::new(200, ""))?)
}

fn received(siem: &Origin) -> BTreeSet<String> {
    let bodies = siem.requests().into_iter().map(|request| request.body);
    let lines = |body: Vec<u8>| -> Vec<_> {
        String::from_utf8_lossy(&body).lines().map(str::to_owned).collect()
    };
    bodies.flat_map(lines).collect()
}

/// Swaps the folder's content as the kubelet does for a ConfigMap.
fn publish(lab: &Lab, folder: &Path, version: &str, policy: &str) -> Result<()> {
    let data = format!("..{version}");
    fs::create_dir_all(folder.join(&data))?;
    write_policy(lab, folder.join(&data).join("agent.yaml"), policy)?;
    symlink(data, folder.join("..data_tmp"))?;
    fs::rename(folder.join("..data_tmp"), folder.join("..data"))?;
    if !folder.join("agent.yaml").exists() {
        symlink("..data/agent.yaml", folder.join("agent.yaml"))?;
    }
    Ok(())
}

fn start(lab: &Lab, folder: &Path) -> Result<Daemon> {
    Ok(lab.daemon_with(|daemon| daemon.env("OUTGATE_POLICY_DIR", folder))?)
}

fn expected(lab: &Lab, folder: &Path) -> Result<String> {
    Ok(lab.outgate().args(["policy", "hash", "--policy-dir"]).arg(folder).read()?.trim().into())
}

fn reported(daemon: &Daemon) -> Result<String> {
    let gateway: Value = serde_json::from_str(&daemon.call("GET", "/v1/gateway", "")?.text())?;
    Ok(gateway["policies"].as_str().context("no hash")?.into())
}

const SIEM: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 200);
