//! Secrets: the origin gets the value, and nobody else does.

mod echoes;
mod exclusive;
mod lasting;
mod placeholders;
mod urls;

use std::fs;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use outgate_lab::{Command, Daemon, Namespace, Origin};
use serde_json::Value;

use crate::support::live::{OTHER, outgate, show, write_policy};
use crate::support::*;

/// Longer than its placeholder, as real keys are.
const VALUE: &str = "tok-5f1c9a7e3b2d48c6a0e1f7b9d3c5a284";
const PLACEHOLDER: &str = "outgate-KEY-placeholder";

#[test]
fn the_origin_gets_the_value_and_it_is_found_nowhere_else() -> Result<()> {
    let lab = lab()?;
    let (origin, other) = (mirror(&lab, GOOD)?, mirror(&lab, OTHER)?);
    let script = format!(
        r#"echo "$KEY"
        curl -sSi -H "Authorization: Bearer $KEY" https://{GOOD}/ | tee answer
        curl -sSi -u "git:$KEY" https://{GOOD}/
        curl -sS -H "Authorization: Bearer $KEY" http://{GOOD}/
        curl -sS -H "Authorization: Bearer $KEY" --cacert /lab/ca.pem https://{OTHER}/
        env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline 2>&1 || true
        find /etc /home /tmp /run /lab -type f -readable -exec cat {{}} + 2>&1 || true"#
    );
    let run = with_key(lab.run_inspected()).args(["--allow", OTHER, "--", "sh", "-ec", &script]);
    let output = run.output()?;
    let seen = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{seen}");

    let placeholder = seen.lines().next().context("no output")?;
    let (theirs, ours) = (format!("Bearer {placeholder}"), format!("Bearer {VALUE}"));
    assert_eq!(credentials(&origin), [ours, basic(VALUE), theirs.clone()]);
    assert_eq!(credentials(&other), [theirs.as_str()]);
    for echo in [&theirs, &basic(placeholder)] {
        assert_contains(&seen.to_lowercase(), &format!("x-echo: {echo}\r\n").to_lowercase());
        assert_contains(&seen, &format!("you sent {echo}\n"));
        let length = format!("content-length: {}\r\n", format!("you sent {echo}\n").len());
        assert_contains(&seen.to_lowercase(), &length);
    }
    assert_eq!(lab.journal().count(&json!({"event": "request", "secret": "KEY"})), 2);
    assert_clean(seen + &outgate(&lab, &["log", "--json"])?);
    assert_clean_below(&lab.path(""))
}

#[test]
fn a_created_sandbox_has_its_secret_and_no_process_has_it_in_its_environment() -> Result<()> {
    let lab = lab()?;
    let origin = mirror(&lab, GOOD)?;
    let create = lab.outgate_inspecting().args(["create", "--name", "a", "--ttl", "2m"]);
    with_key(create).env("KEY", "tok-that-only-this-test-has").read()?;
    let script = format!(r#"curl -sS -H "Authorization: $KEY" https://{GOOD}/"#);
    let answer = outgate(&lab, &["exec", "a", "--", "sh", "-c", &script]);
    let marker = format!("OUTGATE_STATE_DIR={}\0", lab.path("state").display());
    let processes = fs::read_dir("/proc")?.flatten();
    let environments =
        processes.filter_map(|it| fs::read_to_string(it.path().join("environ")).ok());
    let ours: String = environments.filter(|it| it.contains(&marker)).collect();
    outgate(&lab, &["rm", "a"])?;

    assert_contains(&answer?, PLACEHOLDER);
    assert_eq!(credentials(&origin), ["tok-that-only-this-test-has"]);
    assert!(!ours.is_empty() && !ours.contains("only-this-test"));
    Ok(())
}

#[test]
fn a_secret_opens_no_host_and_goes_to_no_unverified_one() -> Result<()> {
    let lab = lab()?;
    let origin = mirror(&lab, GOOD)?;
    let script = format!(r#"curl -fsS -H "Authorization: $KEY" https://{GOOD}/"#);
    let passes = |run: Command| {
        Ok::<_, anyhow::Error>(run.args(["--", "sh", "-c", &script]).output()?.status.success())
    };
    assert!(!passes(lab.run_inspected().env("KEY", VALUE).arg(format!("--secret=KEY@{GOOD}")))?);
    assert!(origin.visits().is_empty());
    assert!(!passes(with_key(lab.outgate().arg("run")))?);
    assert!(origin.requests().is_empty());
    assert!(passes(with_key(lab.run_inspected()))?);
    Ok(())
}

#[test]
fn a_restarted_daemon_refuses_a_given_secret_until_it_is_given_again() -> Result<()> {
    let lab = lab()?;
    let (origin, guest) = (mirror(&lab, GOOD)?, lab.guest("a", 1)?);
    let daemon = start_daemon(&lab, "")?;
    let attach = || with_key(lab.outgate().args(["attach", "--name=a", "--interface=a"])).read();
    assert_contains(&attach()?, &format!("KEY={PLACEHOLDER}"));
    assert_eq!(ask(&lab, &guest, &origin)?, format!("you sent {PLACEHOLDER}\n"));
    let shown = [outgate(&lab, &["ps", "--json"])?, daemon.call("GET", "/metrics", "")?.text()];
    assert_clean(shown.concat());
    assert_clean_below(&lab.path(""))?;

    drop(daemon);
    let daemon = start_daemon(&lab, "")?;
    assert_contains(&ask(&lab, &guest, &origin)?, "no value for the secret");
    assert_contains(&show(&daemon, "a")?["secrets"].to_string(), "attach again");
    attach()?;
    ask(&lab, &guest, &origin)?;
    assert_eq!(credentials(&origin), [VALUE, VALUE]);
    assert_clean_below(&lab.path(""))
}

#[test]
fn files_are_followed_and_commands_are_run_again() -> Result<()> {
    let lab = lab()?;
    let (origin, guest) = (mirror(&lab, GOOD)?, lab.guest("a", 1)?);
    let file = lab.path("token");
    let configured = json!([{"name": "KEY", "host": GOOD, "file": "token"}]);
    let daemon = start_daemon(&lab, &format!("secrets: {configured}"))?;
    let command = json!({"name": "KEY", "host": GOOD, "command": ["cat", file], "lifetime": 2});
    let sends = |value: &str| {
        wait_until(value, || {
            ask(&lab, &guest, &origin).is_ok()
                && credentials(&origin).last().is_some_and(|last| last == value)
        })
    };
    for secret in [json!({"name": "KEY"}), command] {
        write_policy(&lab, &file, "first-token\n")?;
        let attached = put(&daemon, secret)?;
        assert_eq!(attached.status(), 200, "{}", attached.text());
        sends("first-token")?;
        write_policy(&lab, &file, "second-token\n")?;
        sends("second-token")?;
        fs::remove_file(&file)?;
        wait_until("a refusal", || {
            ask(&lab, &guest, &origin).is_ok_and(|text| text.contains("no value for the secret"))
        })?;
    }
    assert!(!daemon.log().contains("-token"), "{}", daemon.log());
    Ok(())
}

#[test]
fn a_slow_command_holds_up_only_its_own_attach() -> Result<()> {
    let lab = lab()?;
    let (_guest, daemon) = (lab.guest("a", 1)?, start_daemon(&lab, "")?);
    let script = r#"touch "$0/began"; until [ -e "$0/go" ]; do sleep 0.05; done; echo token"#;
    let command = json!(["sh", "-c", script, lab.path("")]);
    let secret = json!({"name": "KEY", "host": GOOD, "command": command, "lifetime": 60});
    std::thread::scope(|scope| {
        let attach = scope.spawn(|| put(&daemon, secret));
        wait_until("the command", || lab.path("began").exists())?;
        assert_eq!(daemon.call("GET", "/v1/sandboxes", "")?.text(), "[]");
        fs::write(lab.path("go"), "")?;
        assert_eq!(attach.join().ok().context("the attach panicked")??.status(), 200);
        Ok(())
    })
}

#[test]
fn bad_secrets_are_refused_without_being_quoted() -> Result<()> {
    let lab = lab()?;
    for (flags, cause) in [
        (format!("--secret UNSET@{GOOD}"), "not set here"),
        (format!("--secret {VALUE}@{GOOD}"), "never its value"),
        (format!("--secret KEY={VALUE}@{GOOD}"), "never its value"),
        ("--secret KEY@*.example.test".into(), "only AWS keys may have a wildcard"),
        (format!("--secret KEY@{GOOD} --env KEY"), "both name KEY"),
        ("--secret KEY".into(), "no secret of that name"),
    ] {
        let run = lab.run().env("KEY", VALUE).args(flags.split(' ')).args(["--", "true"]);
        let output = run.output()?;
        assert_eq!(output.status.code(), Some(125), "{flags}");
        assert_contains(&String::from_utf8_lossy(&output.stderr), cause);
        assert_clean(output.stderr);
    }

    let (_guest, daemon) = (lab.guest("a", 1)?, start_daemon(&lab, "")?);
    let failing = json!(["sh", "-c", format!("echo {VALUE}; echo {VALUE} >&2; exit 3")]);
    for (mut secret, cause) in [
        (json!({}), "none was given"),
        (json!({"value": format!("{VALUE}\r\nHost: x")}), "not one line"),
        (json!({"value": VALUE, "file": lab.path("token")}), "more than one source"),
        (json!({"value": VALUE, "placeholder": VALUE}), "placeholder is the value"),
        (json!({"file": lab.path("shared")}), "not a regular file"),
        (json!({"command": failing, "lifetime": 60}), "exit status: 3"),
        (json!({"command": ["true"]}), "go together"),
    ] {
        (secret["name"], secret["host"]) = ("KEY".into(), GOOD.into());
        let refusal = put(&daemon, secret)?;
        assert_eq!(refusal.status(), 400, "{cause}");
        assert_contains(&refusal.text(), cause);
        assert_clean(refusal.body);
    }
    assert_clean_below(&lab.path(""))
}

/// Allows [`GOOD`], and gives the sandbox a secret for it.
fn with_key(command: Command) -> Command {
    command.env("KEY", VALUE).args(["--allow", GOOD, "--secret", &format!("KEY@{GOOD}")])
}

/// What a shell script prints under `run`, and what Outgate and the script say on stderr.
fn shell(run: Command, script: &str) -> Result<(String, String)> {
    let output = run.args(["--", "sh", "-ec", script]).output()?;
    let [out, err] =
        [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
    anyhow::ensure!(output.status.success(), "{}:\n{out}\n{err}", output.status);
    Ok((out, err))
}

/// A site that echoes `Authorization` in a header and in the body.
fn mirror(lab: &Lab, name: &str) -> Result<Origin> {
    Ok(lab.web(lab.name(name), |request| {
        let sent = request.header("authorization").unwrap_or_default();
        Response::new(200, format!("you sent {sent}\n")).with("X-Echo", sent)
    })?)
}

fn credentials(origin: &Origin) -> Vec<String> {
    origin.requests().iter().filter_map(|it| it.header("authorization").map(Into::into)).collect()
}

fn basic(password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("git:{password}")))
}

/// Its CA goes into `gateway.pem`.
fn start_daemon(lab: &Lab, config: &str) -> Result<Daemon> {
    fs::write(lab.path("config.yaml"), format!("upstream_ca: shared/ca.pem\n{config}"))?;
    let daemon = lab.daemon(&[])?;
    fs::write(lab.path("gateway.pem"), outgate(lab, &["ca"])?)?;
    Ok(daemon)
}

fn put(daemon: &Daemon, secret: Value) -> Result<Response> {
    let body = json!({"interface": "a", "policy": [{"allow": GOOD}], "secrets": [secret]});
    Ok(daemon.call("PUT", "/v1/sandboxes/a", &body.to_string())?)
}

/// What an attached sandbox is answered when it sends the placeholder.
fn ask(lab: &Lab, guest: &Namespace, origin: &Origin) -> Result<String> {
    let header = format!("Authorization: {PLACEHOLDER}");
    Ok(curl(lab, guest, origin).args(["-H", &header, &format!("https://{GOOD}/")]).read()?)
}

/// Trusts the daemon's CA, and needs no resolver for [`GOOD`].
fn curl(lab: &Lab, guest: &Namespace, origin: &Origin) -> Command {
    let curl = guest.command("curl").args(["-sS", "--noproxy", "*", "--max-time", "60"]);
    let curl = curl.arg("--cacert").arg(lab.path("gateway.pem"));
    curl.args(["--resolve", &format!("{GOOD}:443:{}", origin.address())])
}

#[track_caller]
fn assert_clean(bytes: impl AsRef<[u8]>) {
    let text = String::from_utf8_lossy(bytes.as_ref());
    assert!(!text.contains(VALUE) && !text.contains(&basic(VALUE)), "the secret is in:\n{text}");
}

/// The lab's folder holds the journal, the saved state and the daemon's log.
fn assert_clean_below(folder: &Path) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        match entry.file_type()? {
            kind if kind.is_dir() => assert_clean_below(&entry.path())?,
            // A draft may have been renamed meanwhile.
            kind if kind.is_file() => assert_clean(fs::read(entry.path()).unwrap_or_default()),
            _ => {}
        }
    }
    Ok(())
}
