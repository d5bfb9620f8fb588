//! The official MCP SDKs, on each transport and on the oldest and newest revisions that they speak.

use super::*;

const RULE: &str = "{host: good.example.test, mcp: {path: [/mcp, /sse, /messages/], \
    tools: [search_*, {name: create_issue, arguments: {/repo: acme/app}}], \
    resources: 'file:///docs/*', prompts: review}}";
const ALLOWED: [&str; 4] = ["search_code", "create_issue acme/app", "guide", "review"];

/// `modes` are the clients' modes, each with the revision that it settles on.
fn only_what_is_allowed_is_listed_and_runs(
    kind: &str,
    path: &str,
    modes: &[(&str, &str)],
) -> Result<()> {
    let lab = lab()?;
    let server = Server::of_script(&lab, "mcp_server.py", &[kind])?;
    let url = format!("https://{GOOD}{path}");
    let arguments = Vec::from_iter([&*url].into_iter().chain(modes.iter().map(|it| it.0)));
    let place = format!("at {GOOD}:443{}", if kind == "sse" { "/messages/" } else { path });
    let unlisted = "the host's mcp and graphql rules do not list the call; allow it with --allow";
    for script in ["mcp_client.py", "mcp_client.js"] {
        let said = client(lab.run_inspected().args(["--allow", RULE]), script, &arguments)?;
        let mut lines = said.lines();
        for (_, revision) in modes {
            for start in [
                &format!("revision: {revision}$"),
                "tools: search_code create_issue$",
                "resources: file:///docs/guide$",
                "prompts: review$",
                &format!("delete: outgate: denied tool:delete_repository {place}: {unlisted}"),
                &format!(
                    "other repo: outgate: denied tool:create_issue {place}: it fails the rule's condition on /repo"
                ),
                "shadow: outgate: denied resource:file:///etc/shadow",
                "jailbreak: outgate: denied prompt:jailbreak",
                "search: done$",
                "issue: done$",
                "guide: done$",
                "review: done$",
            ] {
                let line = format!("{}$", lines.next().unwrap_or_default());
                assert!(line.starts_with(start), "{script} lacks {start:?}:\n{said}");
            }
        }
        assert_eq!(server.take_calls(), ALLOWED.repeat(modes.len()), "{script}");
    }
    let (journal, runs) = (lab.journal(), 2 * modes.len() as u64);
    for record in [
        json!({"verdict": "allow", "calls": ["tool:search_code"]}),
        json!({"reason": "unlisted-call", "calls": ["tool:delete_repository"], "pointer": null}),
        json!({"reason": "unlisted-value", "calls": ["tool:create_issue"], "pointer": "/repo"}),
    ] {
        assert_eq!(journal.count(&record), runs, "{record}");
    }
    assert_eq!(journal.count(&json!({"verdict": "deny"})), 4 * runs);
    assert_no_value_is_recorded(&lab);
    Ok(())
}

#[test]
fn with_responses_in_event_streams() -> Result<()> {
    only_what_is_allowed_is_listed_and_runs(
        "events",
        "/mcp",
        &[("legacy", "2025-11-25"), ("auto", "2026-07-28")],
    )
}

#[test]
fn with_responses_in_json() -> Result<()> {
    only_what_is_allowed_is_listed_and_runs(
        "json",
        "/mcp",
        &[("legacy", "2025-11-25"), ("auto", "2026-07-28")],
    )
}

#[test]
fn with_the_transport_of_2024() -> Result<()> {
    only_what_is_allowed_is_listed_and_runs("sse", "/sse", &[("legacy", "2025-11-25")])
}

#[test]
fn a_learned_policy_allows_the_same_run_and_replays_it() -> Result<()> {
    let lab = lab()?;
    let server = Server::of_script(&lab, "mcp_server.py", &["events"])?;
    let (file, url) = (lab.path("learned.yaml"), format!("https://{GOOD}/mcp"));
    let learn = lab.run_inspected().args(["--inspect", GOOD, "--learn"]).arg(&file);
    let first = client(learn, "mcp_client.js", &[&url, "legacy"])?;
    let (calls, learned) = (server.take_calls(), fs::read_to_string(&file)?);
    assert_contains(&learned, "tools: [create_issue, delete_repository, search_code]");

    let replay = |policy: &str| {
        live::write_policy(&lab, lab.path("new.yaml"), policy)?;
        live::outgate(&lab, &["policy", "replay", &lab.path("new.yaml").to_string_lossy()])
    };
    assert!(!replay(&learned)?.contains("-> deny"));
    let narrower = replay(RULE.replace("{host", "allow: {host").as_str())?;
    assert_contains(&narrower, "/mcp tool:delete_repository");
    assert_contains(&narrower, "the new policy judges values of the body");

    let again =
        client(lab.run_inspected().arg("--policy").arg(&file), "mcp_client.js", &[&url, "legacy"])?;
    assert_eq!((again, server.take_calls()), (first, calls));
    assert_no_value_is_recorded(&lab);
    Ok(())
}

#[test]
fn a_policy_learned_on_the_transport_of_2024_filters_its_stream() -> Result<()> {
    let lab = lab()?;
    let server = Server::of_script(&lab, "mcp_server.py", &["sse"])?;
    let (file, url) = (lab.path("learned.yaml"), format!("https://{GOOD}/sse"));
    let learn = lab.run_inspected().args(["--inspect", GOOD, "--learn"]).arg(&file);
    client(learn, "mcp_client.js", &[&url, "legacy"])?;
    assert_contains(&server.take_calls().join(" "), "delete_repository");

    fs::write(&file, fs::read_to_string(&file)?.replace("delete_repository, ", ""))?;
    let said =
        client(lab.run_inspected().arg("--policy").arg(&file), "mcp_client.js", &[&url, "legacy"])?;
    assert_contains(&said, "tools: search_code create_issue\n");
    assert!(!server.take_calls().join(" ").contains("delete_repository"));
    Ok(())
}

#[test]
fn replay_decides_a_call_unless_its_own_conditions_changed() -> Result<()> {
    let lab = lab()?;
    let _server = Server::of_script(&lab, "mcp_server.py", &["json"])?;
    let url = format!("https://{GOOD}/mcp");
    client(lab.run_inspected().args(["--allow", RULE]), "mcp_client.js", &[&url, "legacy"])?;
    for (from, to, is_undecided) in [
        ("search_*,", "search_*, {name: another, arguments: {/a: b}},", false),
        ("acme/app", "acme/site", true),
    ] {
        let file = lab.path("new.yaml");
        live::write_policy(&lab, &file, format!("allow: {}", RULE.replace(from, to)))?;
        let said = live::outgate(&lab, &["policy", "replay", &file.to_string_lossy()])?;
        assert_eq!(said.contains("judges values of the body"), is_undecided, "{said}");
    }
    Ok(())
}
