//! Settings that are refused, and how each change takes effect.

use super::*;

#[test]
fn a_webhook_that_is_unsafe_or_unusable_is_refused_with_the_cause() -> Result<()> {
    let lab = lab()?;
    for (name, text) in
        [("short.key", "hunter2"), ("empty.key", "\n"), ("odd.key", "whsec_hunter2!")]
    {
        write_policy(&lab, lab.path(name), text)?;
    }
    let _taken = receiver(&lab, |_| Response::new(200, ""))?;
    let check = || lab.outgate().args(["config", "check"]).read();
    for (keys, cause) in [
        (
            json!({"url": "http://hooks.example.test/hunter2"}),
            "`url` is plain HTTP, and not to loopback",
        ),
        (json!({"url": "hooks.example.test/hunter2"}), "`url` is not a URL"),
        (json!({"secret_file": "gone.key"}), "gone.key: No such file"),
        (json!({"secret_file": "short.key"}), "at least 24 bytes"),
        (json!({"secret_file": "empty.key"}), "it is empty"),
        (json!({"secret_file": "odd.key"}), "not base64"),
        (
            json!({"url": "https://hooks.example.test", "ca": "short.key"}),
            "no valid PEM certificate",
        ),
        (json!({"listen": "192.0.2.1:8099"}), "`listen` is not on loopback"),
        (json!({"listen": "0.0.0.0:8099", "allow_plain_http": true}), "say in `answer_url`"),
        (json!({"listen": "127.0.0.1:8098"}), "listen on 127.0.0.1:8098"),
        (json!({"listen": "127.0.0.1:8099", "cert": "short.key"}), "go together"),
        (
            json!({"listen": "127.0.0.1:8099", "cert": "short.key", "key": "short.key"}),
            "no valid PEM",
        ),
        (json!({"answer_url": "https://a.test/answers"}), "needs `listen`"),
        (json!({"secret": "x"}), "unknown key `secret`"),
    ] {
        configure(&lab, keys)?;
        let error = format!("{:#}", anyhow::Error::from(check().err().context(cause)?));
        assert_contains(&error, cause);
        assert!(!error.contains("hunter2"), "{error}");
    }
    configure(&lab, json!({"url": "http://hooks.example.test/", "allow_plain_http": true}))?;
    check()?;
    Ok(())
}

#[test]
fn a_listener_waits_for_a_take_over_and_a_new_secret_for_nothing() -> Result<()> {
    let lab = lab()?;
    configure(&lab, json!({}))?;
    let (mut daemon, guest) = (lab.daemon(&[])?, guarded(&lab, "one", 0, POLICY)?);
    let id = ask(&guest, GOOD, "")?;
    configure(&lab, listening())?;
    assert_contains(&daemon.call("POST", "/v1/reload", "")?.text(), "approvals.webhook.listen");
    assert!(lab.host().connect(LISTENER).is_err());
    take_over(&lab, &mut daemon)?;
    outgate(&lab, &["config", "check"])?;

    let (new, body) = ("the next secret, in plain text", answer("reject", &id).to_string());
    let statuses = || {
        let send =
            |key| call(&lab, LISTENER, &http("POST /answers", &signed(key, 0, &body), &body));
        anyhow::Ok([send(KEY)?.status(), send(new.as_bytes())?.status()])
    };
    assert_eq!(statuses()?, [200, 401]);
    write_policy(&lab, lab.path("webhook.key"), format!("{}\n{new}", str::from_utf8(KEY)?))?;
    assert_eq!(statuses()?, [200, 200]);
    write_policy(&lab, lab.path("webhook.key"), new)?;
    assert_eq!(statuses()?, [401, 200]);
    Ok(())
}
