//! `outgate config check` and the daemon agree.

use super::*;

#[test]
fn whatever_stops_the_daemon_is_found_by_the_check_and_by_doctor() -> Result<()> {
    let lab = lab()?;
    let _taken = lab.host().enter(|| std::net::TcpListener::bind("127.0.0.1:9464"))??;
    write_policy(&lab, lab.path("typo.yaml"), "alow: []")?;
    for (config, cause) in [
        ("resolvr: []", "resolvr"),
        ("version: 99", "99"),
        ("export: [{to: 'https://siem.example.test', token_file: absent}]", "absent"),
        ("export: [{to: 'https://siem.example.test', ca: typo.yaml}]", "no PEM certificate"),
        ("ceiling: typo.yaml", "alow"),
        ("upstream_ca: absent.pem", "absent.pem"),
        ("{ca_cert: absent.pem, ca_key: absent.key}", "absent"),
        ("{upstream_proxy: 'http://192.0.2.1:3128', upstream_proxy_credentials: absent}", "absent"),
        (
            "secrets: [{name: KEY, host: '*.a.test', file: key}]",
            "only AWS keys may have a wildcard",
        ),
        ("group: no-such-group", "no-such-group"),
        ("metrics: '127.0.0.1:9464'", "Address already in use"),
    ] {
        write_config(&lab, config)?;
        assert_fails(lab.daemon(&[]), cause);
        fs::remove_file(lab.path("daemon.log"))?;
        for command in [&["config", "check"][..], &["doctor"]] {
            let output = lab.outgate().args(command).output()?;
            assert_eq!(output.status.code(), Some(1), "{command:?} of {config}");
            assert_contains(&String::from_utf8(output.stdout)?, cause);
        }
    }
    Ok(())
}

#[test]
fn a_metrics_port_that_another_program_has_is_an_error_beside_a_daemon_too() -> Result<()> {
    let lab = lab()?;
    let _taken = lab.host().enter(|| std::net::TcpListener::bind("127.0.0.1:9465"))??;
    let _daemon = lab.daemon(&["--metrics", "127.0.0.1:9464"])?;
    cli(&lab, "config check --metrics 127.0.0.1:9464")?;
    refusal(&lab, "config check --metrics 127.0.0.1:9465").map(drop)
}

#[test]
fn it_lists_every_error_warns_of_what_the_daemon_runs_without_and_changes_nothing() -> Result<()> {
    let lab = lab()?;
    name_policy(&lab, "broken", "alow: []")?;
    let draft = lab.path("draft.yaml");
    let check = |config: &str| {
        write_policy(&lab, &draft, format!("policy_dir: policies\n{config}"))?;
        let output = lab.outgate().args(["config", "check", "--json"]).arg(&draft).output()?;
        let findings: serde_json::Value = serde_json::from_slice(&output.stdout)?;
        let count = |kind: &str| findings[kind].as_array().map(Vec::len);
        anyhow::Ok((output.status.code(), count("errors"), count("warnings")))
    };

    let secret = format!("secrets: [{{name: KEY, host: {GOOD}, file: absent}}]");
    assert_eq!(check(&secret)?, (Some(0), Some(0), Some(2)));
    assert_eq!(check("ceiling: absent\ngroup: no-such-group")?, (Some(1), Some(2), Some(1)));
    fs::remove_file(&draft)?;
    let absent = lab.outgate().args(["config", "check"]).arg(&draft).output()?;
    assert_eq!(absent.status.code(), Some(1));
    assert!(!lab.path("state").exists() && !lab.path("run").exists());
    Ok(())
}
