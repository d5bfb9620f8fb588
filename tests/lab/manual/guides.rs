//! The guides, followed from top to bottom. Each test supplies what its guide supposes, and then
//! checks that the commands had their effect.

use outgate_lab::Origin;

use super::page::Page;
use super::project::{LOGIN, Project};
use super::references::has_test;
use super::stage::{follow_guide, machine, read, write};
use super::{GUIDES, REPOSITORY, assert_no_faults};
use crate::support::engine::Engine;
use crate::support::*;

#[test]
fn first_policy() -> Result<()> {
    let lab = machine()?;
    let (api, cdn) = (lab.site(API)?, lab.site("cdn.example.com")?);
    let paste = lab.site(PASTE)?;

    follow_guide(&lab, "first-policy.md")?;

    assert!(!api.requests().is_empty() && !cdn.requests().is_empty());
    assert!(paste.visits().is_empty());
    Ok(())
}

#[test]
fn coding_agent() -> Result<()> {
    let lab = machine()?;
    let (api, docs) = (lab.site(API)?, lab.site("docs.example.com")?);
    let Project { forge, mirror } = Project::publish(&lab)?;

    let _reader = follow_guide(&lab, "coding-agent.md")?;

    assert_eq!(api.requests()[0].header("authorization"), Some("Bearer your-key"));
    assert_eq!(docs.requests().len(), 1, "only the request after the grant may arrive");
    assert_eq!(mirror.downloads("greeter.deb"), 1, "the second sandbox installs nothing");
    let query = json!({"event": "close", "sandbox": "agent", "peer": "db", "verdict": "allow"});
    lab.journal().wait_for(&query)?;

    let push = forge.requests().into_iter().find(|it| it.target().ends_with("/git-receive-pack"));
    assert_eq!(push.context("nothing was pushed")?.header("authorization"), Some(LOGIN));
    let git = || lab.internet().command("git").arg("-C").arg(lab.path("www/acme/app.git"));
    assert_eq!(git().args(["show", "agent/fix:NOTES.md"]).read()?, "done\n");
    assert_eq!(git().args(["rev-list", "--count", "main"]).read()?, "1\n");
    lab.journal().wait_for(&json!({"sandbox": "fix", "method": "POST", "verdict": "allow"}))?;
    Ok(())
}

#[test]
fn docker() -> Result<()> {
    let lab = machine()?;
    let (api, paste) = (lab.site(API)?, lab.site(PASTE)?);
    let cdn = lab.site("cdn.example.com")?;
    let engine = Engine::start(&lab)?;
    engine.docker("tag box busybox")?;

    let _reader = follow_guide(&lab, "docker.md")?;

    assert_eq!([api.requests().len(), cdn.requests().len(), paste.visits().len()], [1, 1, 0]);
    lab.journal().wait_for(&json!({"sandbox": "job", "host": PASTE, "verdict": "deny"}))?;
    Ok(())
}

#[test]
fn e2b() -> Result<()> {
    let lab = machine()?;
    let (api, docs, paste) = (lab.site(API)?, lab.site("docs.example.com")?, lab.site(PASTE)?);
    let python = format!(r#"exec {REPOSITORY}/target/tools/e2b-newest/bin/python "$@""#);
    programs::script(&lab, "/run/bin/python3", &python)?;

    let _reader = follow_guide(&lab, "e2b.md")?;

    assert_eq!([api.requests().len(), docs.visits().len(), paste.visits().len()], [1, 0, 0]);
    Ok(())
}

#[test]
fn rollout() -> Result<()> {
    let lab = machine()?;
    let (cdn, splunk) = (lab.site("cdn.example.com")?, splunk(&lab)?);
    write(&lab, "hec.token", "a-token\n")?;

    let _reader = follow_guide(&lab, "rollout.md")?;

    assert_eq!(cdn.requests().len(), 1, "audit mode lets it pass");
    assert_eq!(read("outgate.crt")?, read("cert.pem")?);
    wait_until("the exporter deliver", || !splunk.requests().is_empty())?;
    Ok(())
}

#[test]
fn incident() -> Result<()> {
    let lab = machine()?;
    let (api, paste) = (lab.site(API)?, lab.site(PASTE)?);

    follow_guide(&lab, "incident.md")?;

    assert_eq!(paste.requests().len(), 1, "only the upload before the quarantine may arrive");
    assert_eq!(api.requests().len(), 1, "the released sandbox works again");
    assert_eq!(read("evidence/home/notes.txt")?, "private\n");
    assert_contains(&read("evidence/policy.yaml")?, "*.example.com");
    for file in ["evidence/report.html", "evidence/records.jsonl"] {
        assert_contains(&read(file)?, PASTE);
    }
    lab.journal().wait_for(&json!({"event": "close", "host": PASTE, "verdict": "allow"}))?;
    Ok(())
}

/// [`follow_guide`] runs all of a guide's commands, so one could only escape it in a guide that has no
/// test, or in a block whose fence it does not take for commands.
#[test]
fn no_command_of_a_guide_goes_unrun_unless_it_is_marked() -> Result<()> {
    let (source, mut faults) = (include_str!("guides.rs"), Vec::new());
    let guides = Vec::from_iter(Page::all()?.into_iter().filter(|it| it.path.starts_with(GUIDES)));
    assert!(!guides.is_empty());
    for Page { path, blocks, .. } in guides {
        let file = path.trim_start_matches(GUIDES);
        let test = file.trim_end_matches(".md").replace('-', "_");
        if !has_test(source, &test) || !source.contains(&format!("follow_guide(&lab, {file:?})")) {
            faults.push(format!("{path}: no test `manual::guides::{test}` follows it"));
        }
        for block in blocks {
            let is_known =
                matches!(&*block.language, "sh" | "console" | "yaml" | "yaml other" | "python");
            if !is_known && !block.is_not_in_lab() {
                faults.push(format!("{}: open it with ```sh, or ```sh not-in-lab", block.place));
            }
        }
    }
    assert_no_faults(&faults);
    Ok(())
}

fn splunk(lab: &Lab) -> Result<Origin> {
    let tls = lab.authority().server(rustls::crypto::ring::ALL_KX_GROUPS)?;
    Ok(lab.serve((lab.name("splunk.example.com"), 8088), move |client| {
        client.tls(tls.clone())?.answer(|_| Response::new(200, r#"{"text":"Success","code":0}"#))
    })?)
}

const API: &str = "api.example.com";
const PASTE: &str = "paste.example.com";
