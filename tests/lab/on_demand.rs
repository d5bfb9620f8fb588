//! Sandboxes that run while no daemon does.

use std::fs;
use std::io::{Read, Write};
use std::process::Stdio;

use outgate_lab::Process;
use rustix::process::Signal;

use crate::support::guests::{cli, cli_json, refusal};
use crate::support::live::*;
use crate::support::*;

#[test]
fn a_run_is_listed_granted_quarantined_and_removed_like_any_sandbox() -> Result<()> {
    let lab = lab()?;
    let good = echo(&lab, GOOD)?;
    let mut job = named(&lab, "job", &[])?;
    assert_eq!(names(&lab)?, ["job"]);
    assert_eq!(lab.outgate().args(["exec", "job", "--", "echo", "in"]).read()?, "in\n");

    job.assert_unresolved(GOOD)?;
    cli(&lab, &format!("grant job {RAW} --for 10m"))?;
    let stream = open(job.network(), GOOD)?;
    cli(&lab, "quarantine job")?;
    assert_reset(&stream, &good);

    cli(&lab, "rm job")?;
    assert_eq!(job.finish()?.code(), Some(137));
    assert_contains(&refusal(&lab, "rm job")?, "no sandbox named job");
    Ok(())
}

#[test]
fn runs_share_a_gateway_only_if_their_options_agree() -> Result<()> {
    let lab = lab()?;
    let (good, bad) = (echo(&lab, GOOD)?, lab.site(BAD)?);
    let ceiling = lab.path("ceiling.yaml");
    write_policy(&lab, &ceiling, echoes(&[GOOD]))?;
    let (flags, ceiling) =
        (["--allow", RAW, "--allow", BAD], format!("--ceiling={}", ceiling.display()));
    let gateways = || anyhow::Ok(fs::read_dir(lab.path("run/gateways"))?.count());

    let (mut first, second) = (named(&lab, "a", &flags)?, named(&lab, "b", &flags)?);
    assert_eq!(gateways()?, 1);
    let capped = named(&lab, "c", &[&flags[..], &[&ceiling]].concat())?;
    assert_eq!((gateways()?, names(&lab)?), (2, ["a", "b", "c"].map(String::from).into()));
    capped.assert_tls_denied(&lab, BAD, bad.address());
    assert!(bad.visits().is_empty());

    // The gateway outlives the run that started it.
    let streams = [open(second.network(), GOOD)?, open(capped.network(), GOOD)?];
    assert!(first.finish()?.success());
    second.assert_reaches(&lab, BAD)?;
    assert_echoes(&streams[0], "still here\n")?;

    cli(&lab, "quarantine --all")?;
    streams.iter().for_each(|stream| assert_reset(stream, &good));
    drop((second, capped));
    assert_eq!(gateways()?, 0);
    Ok(())
}

#[test]
fn a_gateway_that_dies_ends_its_runs_and_the_next_run_starts_another() -> Result<()> {
    let lab = lab()?;
    lab.site(GOOD)?;
    let (first, second) = (named(&lab, "a", &[])?, named(&lab, "b", &[])?);
    first.supervisor(&lab)?.signal(Signal::KILL)?;

    for mut run in [first, second] {
        wait_until("the run ends", || !run.client().is_alive())?;
        assert_eq!(run.finish()?.code(), Some(125));
        assert_contains(&run.stderr(), "gateway has died");
    }
    named(&lab, "a", &["--allow", GOOD])?.assert_reaches(&lab, GOOD)
}

#[test]
fn a_gateway_has_nothing_of_the_run_that_started_it() -> Result<()> {
    let lab = lab()?;
    let job = Sandbox::start(lab.run().env("BUILD_ID", "7"))?;
    let gateway = job.supervisor(&lab)?;
    assert!(!job.shim()?.children().contains(&gateway));
    assert_eq!(fs::read_to_string(format!("/proc/{}/environ", gateway.0))?.find("BUILD_ID"), None);
    Ok(())
}

#[test]
fn a_run_is_recorded_after_the_state_folder_was_deleted() -> Result<()> {
    let lab = lab()?;
    let _first = named(&lab, "a", &[])?;
    fs::remove_dir_all(lab.path("state"))?;
    named(&lab, "b", &[])?.assert_unresolved(BAD)?;
    Ok(lab.journal().wait_for(&json!({"sandbox": "b", "host": BAD})).map(drop)?)
}

#[test]
fn stopping_the_service_lets_a_runs_command_end_in_its_own_way() -> Result<()> {
    let lab = lab()?;
    let handler = "trap 'read line; exit $line' TERM; echo ready; while sleep 0.01; do :; done";
    let mut run = script(&lab, handler).with(|it| it.stdin(Stdio::piped())).spawn()?;
    run.stdout.as_mut().context("no stdout")?.read_exact(&mut [0; 6])?;

    let client = Process(run.id());
    client.children().into_iter().chain([client]).try_for_each(|it| it.signal(Signal::TERM))?;
    // The shim has had its signal, and still serves.
    let name = names(&lab)?.remove(0);
    lab.outgate().args(["exec", &name, "--", "true"]).read()?;
    run.stdin.take().context("no stdin")?.write_all(b"9\n")?;
    assert_eq!(run.wait()?.code(), Some(9));
    Ok(())
}

fn named(lab: &Lab, name: &str, flags: &[&str]) -> Result<Sandbox> {
    Ok(Sandbox::start(lab.run().args(["--name", name]).args(flags))?)
}

fn names(lab: &Lab) -> Result<Vec<String>> {
    let listed = cli_json(lab, "ps")?;
    let all = listed.as_array().context("no list")?.iter();
    Ok(all.filter_map(|it| Some(it["name"].as_str()?.to_owned())).collect())
}
