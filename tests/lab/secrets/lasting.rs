//! Secrets through a take-over, a restart, a crash and a reload.

use super::*;
use crate::support::guests::cli;
use crate::support::live::{take_over, write_config};
use crate::survival::kill;

#[test]
fn a_take_over_keeps_a_given_value_and_the_tokens_that_were_issued_for_it() -> Result<()> {
    let lab = lab()?;
    let origin = lab.web(lab.name(GOOD), |_| Response::new(200, r#"{"token": "issued-token"}"#))?;
    let (guest, mut daemon) = (lab.guest("a", 1)?, start_daemon(&lab, "")?);
    with_key(lab.outgate().args(["attach", "--name=a", "--interface=a"])).read()?;
    let send = |path: &str, token: &str| {
        let header = format!("Authorization: Bearer {token}");
        let curl = curl(&lab, &guest, &origin).args(["-f", "-H", &header]);
        curl.arg(format!("https://{GOOD}/{path}")).read()
    };
    send("token", PLACEHOLDER)?;

    for _ in 0..2 {
        take_over(&lab, &mut daemon)?;
    }
    send("data", PLACEHOLDER)?;
    send("data", "issued-token")?;
    assert_fails(send("data", "strangers-token"), "403");

    assert_eq!(
        credentials(&origin),
        [VALUE, VALUE, "issued-token"].map(|it| format!("Bearer {it}"))
    );
    assert_clean_below(&lab.path(""))
}

#[test]
fn a_created_sandbox_keeps_its_value_through_a_stop_and_a_crash_and_never_on_disk() -> Result<()> {
    let lab = lab()?;
    let (origin, daemon) = (mirror(&lab, GOOD)?, start_daemon(&lab, "")?);
    with_key(lab.outgate().args(["create", "--name", "a", "--ttl", "2m"])).read()?;
    let script = format!(r#"curl -fsS -H "Authorization: $KEY" https://{GOOD}/"#);
    let ask = || outgate(&lab, &["exec", "a", "--", "sh", "-c", &script]);

    drop(daemon);
    let mut daemon = lab.daemon(&[])?;
    assert_contains(&ask()?, PLACEHOLDER);
    kill(&mut daemon)?;
    assert_clean_below(&lab.path(""))?;
    daemon = lab.daemon(&[])?;
    ask()?;

    // A value that has been replaced does not come back.
    let shown = show(&daemon, "a")?;
    let secrets = json!([{"name": "KEY", "host": GOOD, "value": "rotated-token"}]);
    let (interface, netns) = (&shown["interface"], &shown["netns"]);
    let body = json!({"interface": interface, "netns": netns, "policy": [{"allow": GOOD}], "secrets": secrets});
    assert_eq!(daemon.call("PUT", "/v1/sandboxes/a", &body.to_string())?.status(), 200);
    kill(&mut daemon)?;
    let _daemon = lab.daemon(&[])?;
    assert_fails(ask(), "403");

    assert_eq!(credentials(&origin), [VALUE, VALUE]);
    cli(&lab, "rm a").map(drop)
}

#[test]
fn a_reload_adds_a_secret_of_the_config_changes_its_source_and_withdraws_it() -> Result<()> {
    let lab = lab()?;
    let (origin, guest) = (mirror(&lab, GOOD)?, lab.guest("a", 1)?);
    let mut daemon = start_daemon(&lab, "")?;
    let configure = |files: &[&str]| {
        let secrets = files.iter().map(|file| json!({"name": "KEY", "host": GOOD, "file": file}));
        let secrets = Vec::from_iter(secrets);
        write_config(&lab, json!({"upstream_ca": "shared/ca.pem", "secrets": secrets}))?;
        cli(&lab, "reload")
    };
    let tokens = ["first-token", "second-token"];
    tokens.into_iter().try_for_each(|token| write_policy(&lab, lab.path(token), token))?;

    assert_contains(&configure(&tokens[..1])?, "secrets");
    assert_eq!(put(&daemon, json!({"name": "KEY"}))?.status(), 200);
    ask(&lab, &guest, &origin)?;
    assert_fails(configure(&["mistyped"]), "KEY would have no value");
    configure(&tokens[1..])?;
    ask(&lab, &guest, &origin)?;
    configure(&[])?;
    assert_contains(&ask(&lab, &guest, &origin)?, "no value for the secret");
    assert_eq!(credentials(&origin), tokens);

    take_over(&lab, &mut daemon)?;
    kill(&mut daemon)?;
    let _daemon = lab.daemon(&[])?;
    assert_contains(&ask(&lab, &guest, &origin)?, "no value for the secret");
    let foreign = curl(&lab, &guest, &origin).args(["-f", "-H", "Authorization: strangers-token"]);
    assert_fails(foreign.arg(format!("https://{GOOD}/")).read(), "403");
    assert_eq!(credentials(&origin), tokens);
    Ok(())
}
