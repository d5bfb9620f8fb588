//! A host that reports the folder's hash runs what the folder says.

use outgate_lab::Daemon;

use super::*;

#[test]
fn sandboxes_follow_a_policy_of_the_folder_whether_by_name_or_by_path() -> Result<()> {
    let lab = lab()?;
    let (good, daemon) = (echo(&lab, GOOD)?, lab.daemon(&[])?);
    name_policy(&lab, "agent", &echoes(&[GOOD]))?;
    let by_name = Sandbox::start(lab.run().args(["--policy", "agent"]))?;
    let by_path = Sandbox::start(lab.run().arg("--policy").arg(lab.path("policies/agent.yaml")))?;
    cli(&lab, "create --name kept --ttl 2m --policy agent")?;
    let streams = [open(by_name.network(), GOOD)?, open(by_path.network(), GOOD)?];
    let before = show(&daemon, "kept")?["policy"].clone();

    name_policy(&lab, "agent", &echoes(&[OTHER]))?;
    wait_until("the rollout", || is_complete(&lab, &daemon))?;

    streams.iter().for_each(|stream| assert_reset(stream, &good));
    assert_ne!(show(&daemon, "kept")?["policy"], before);
    cli(&lab, "rm kept").map(drop)
}

#[test]
fn a_run_without_a_daemon_takes_a_name_too() -> Result<()> {
    let lab = lab()?;
    let (_good, bad) = (echo(&lab, GOOD)?, echo(&lab, BAD)?);
    name_policy(&lab, "agent", &echoes(&[GOOD]))?;
    write_config(&lab, "policy_dir: policies")?;
    let job = Sandbox::start(lab.run().args(["--policy", "agent"]))?;
    open(job.network(), GOOD)?;
    assert_refused(job.network(), &bad)?;
    assert_fails(lab.run().args(["--policy", "absent", "--", "true"]).read(), "absent");
    Ok(())
}

#[test]
fn moving_a_namespace_to_another_policy_changes_the_hash() -> Result<()> {
    let lab = lab()?;
    ["agent", "wide"].into_iter().try_for_each(|name| name_policy(&lab, name, "allow: []"))?;
    write_config(&lab, "kubernetes: {namespaces: {agents: agent}}")?;
    let daemon = lab.daemon(&[])?;
    let before = gateway(&daemon)?["policies"].clone();
    assert!(is_complete(&lab, &daemon));

    write_config(&lab, "kubernetes: {namespaces: {agents: wide}}")?;
    wait_until("the rollout", || is_complete(&lab, &daemon))?;
    assert_ne!(gateway(&daemon)?["policies"], before);
    Ok(())
}

#[test]
fn a_broken_or_deleted_policy_is_reported_although_nothing_uses_it() -> Result<()> {
    let lab = lab()?;
    name_policy(&lab, "spare", "allow: []")?;
    let daemon = lab.daemon(&[])?;

    name_policy(&lab, "spare", "alow: []")?;
    assert_contains(&refusal(&lab, "reload")?, "alow");
    assert_contains(&gateway(&daemon)?["policy_errors"]["spare"].to_string(), "alow");
    assert_contains(&cli(&lab, "ps")?, "spare");
    assert_eq!(metric(&daemon, "outgate_rejected_policies")?, 1);

    fs::remove_file(lab.path("policies/spare.yaml"))?;
    cli(&lab, "reload")?;
    let records = lab.journal().find(&json!({"event": "policy"}));
    assert_contains(&json!(records.last()).to_string(), "deleted");
    assert_eq!(metric(&daemon, "outgate_rejected_policies")?, 0);
    Ok(())
}

fn is_complete(lab: &Lab, daemon: &Daemon) -> bool {
    let hash = lab.outgate().args(["policy", "hash", "--policy-dir"]).arg(lab.path("policies"));
    hash.read().is_ok_and(|hash| gateway(daemon).is_ok_and(|it| it["policies"] == hash.trim()))
}
