//! Which placeholder a sandbox holds, and what it is told when a secret cannot work.

use super::*;

#[test]
fn run_and_create_hand_out_the_placeholder_of_the_config() -> Result<()> {
    let lab = lab()?;
    let origin = mirror(&lab, GOOD)?;
    fs::write(lab.path("token"), VALUE)?;
    let secrets = json!([
        {"name": "ONE", "host": GOOD, "file": "token", "placeholder": "bot-0000-one"},
        {"name": "TWO", "host": GOOD, "file": "token"},
        {"name": "TWO", "host": OTHER, "file": "token", "placeholder": "bot-0000-two"},
    ]);
    let config = format!("secrets: {secrets}");
    fs::write(lab.path("config.yaml"), &config)?;
    let flags = ["--allow", GOOD, "--secret", "ONE", "--secret", "TWO"];
    let script = format!(
        r#"for key in "$ONE" "$TWO"; do
            echo "$key"; curl -fsS -o /dev/null -H "Authorization: $key" https://{GOOD}/
        done"#
    );
    let answers = "bot-0000-one\nbot-0000-two\n";
    assert_eq!(shell(lab.run_inspected().args(flags), &script)?.0, answers);

    // Under a daemon, its config counts and not the caller's.
    let _daemon = start_daemon(&lab, &config)?;
    fs::write(lab.path("config.yaml"), "")?;
    lab.outgate().args(["create", "--name", "a", "--ttl", "2m"]).args(flags).read()?;
    let printed = shell(lab.outgate().args(["exec", "a"]), &script);
    outgate(&lab, &["rm", "a"])?;
    assert_eq!(printed?.0, answers);
    assert_eq!(credentials(&origin), [VALUE; 4]);
    Ok(())
}

#[test]
fn an_unfilled_placeholder_and_a_denied_host_each_get_one_line() -> Result<()> {
    let lab = lab()?;
    let (_origin, _other, _guest) = (mirror(&lab, GOOD)?, mirror(&lab, OTHER)?, lab.guest("b", 1)?);
    let flags =
        |command| with_key(command).args(["--allow", OTHER, "--secret", &format!("KEY@{BAD}")]);
    let script = format!(
        r#"for url in http://{GOOD}/a http://{GOOD}/b https://{GOOD}/ "https://{GOOD}/?k=$KEY" http://{OTHER}/
        do curl -fsS -H "Authorization: $KEY" "$url"; done
        curl -fsS -o /dev/null -d "client_secret=$KEY" https://{GOOD}/
        curl -fsS -o /dev/null --json "{{\"text\": \"I hold $KEY\"}}" https://{GOOD}/"#
    );
    let denied = format!(
        "outgate: warning: the secret KEY is for {BAD}, which is denied: no rule allows it\n"
    );
    let unfilled = [
        (format!("{GOOD}:80"), "a value goes only over HTTPS".into()),
        (format!("{GOOD}:443"), "a value goes only into headers, not the path or the query, without in=path or in=query".into()),
        (format!("{GOOD}:443"), "a value goes only into headers, not the body".into()),
        (format!("{OTHER}:80"), format!("that secret is for {GOOD}")),
    ];
    let unfilled = unfilled
        .map(|(to, why)| format!("outgate: {to}: the placeholder of KEY left unfilled: {why}\n"));
    // Records of different connections may change places.
    let sorted = |text: &str| {
        let mut lines: Vec<_> = text.lines().map(String::from).collect();
        lines.sort();
        lines
    };
    let (_, err) = shell(flags(lab.run_inspected()), &script)?;
    assert_eq!(sorted(&err), sorted(&(unfilled.concat() + &denied)));

    let _daemon = start_daemon(&lab, "")?;
    for command in [["attach", "--name=b", "--interface=b"], ["create", "--name=a", "--ttl=2m"]] {
        let output = flags(lab.outgate().args(command)).output()?;
        assert_contains(&String::from_utf8_lossy(&output.stderr), &denied);
    }
    let printed = shell(lab.outgate().args(["exec", "a"]), &script);
    outgate(&lab, &["rm", "a"])?;
    assert_eq!(sorted(&printed?.1), sorted(&unfilled.concat()));
    Ok(())
}
