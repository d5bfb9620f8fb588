//! Who reads which records, and whom the records name.

use std::io::{BufRead, BufReader};

use super::*;

/// The records that `person` is shown.
fn logged(host: &Host, person: Person) -> Result<Vec<Value>> {
    let lines = host.cli(person, "log --json").read()?;
    Ok(lines.lines().map(serde_json::from_str).collect::<Result<_, _>>()?)
}

#[test]
fn an_auditor_reads_all_that_root_does_and_no_file() -> Result<()> {
    let host = Host::new("")?;
    host.root(&format!("run --name first -- curl -s http://{BAD}/")).output()?;
    host.root("create --name box").read()?;
    for line in ["log --json", "log --denied", "log --summary", "log verify", "log verify --json"] {
        for person in [AUDITOR, ADMIN] {
            // A record may arrive between the two.
            let root = || host.root(line).read().ok();
            wait_until(line, || host.cli(person, line).read().is_ok_and(|it| Some(it) == root()))?;
        }
    }
    assert_contains(&host.cli(AUDITOR, "log report --html -").read()?, BAD);
    assert_contains(&host.cli(AUDITOR, "top").read()?, "first");
    assert_contains(&host.cli(AUDITOR, "policy learn --sandbox first").read()?, BAD);
    assert_eq!(host.json(AUDITOR, "ps")?[0]["runtime"], "container");

    refused(host.program(AUDITOR, "ls").arg(host.lab.path("state/audit")), "Permission denied");
    for line in ["run true", "exec box true", "rm box", "pause box", "image list"] {
        refused(host.cli(AUDITOR, line), "needs the role `user`");
    }
    for line in ["log", "top", "log verify", "log report --html -"] {
        refused(host.cli(STRANGER, line), "needs the role `auditor`");
    }
    refused(host.cli(DEV_1, "log verify"), "needs the role `auditor`");

    // The verdict is that of the files.
    let files = fs::read_dir(host.lab.path("state/audit"))?.flatten().map(|it| it.path());
    for file in files.filter(|it| it.extension().is_some_and(|end| end == "jsonl")) {
        fs::write(&file, fs::read_to_string(&file)?.replacen("first", "other", 1))?;
    }
    let verified = host.cli(AUDITOR, "log verify").output()?;
    assert_eq!(verified.status.code(), Some(1));
    assert_contains(&String::from_utf8(verified.stdout)?, "edited");
    Ok(())
}

#[test]
fn an_auditor_follows_the_log_through_a_take_over_with_a_closed_config() -> Result<()> {
    let mut host = Host::new("")?;
    set_mode(&host.lab.path("config.yaml"), 0o600)?;
    host.cli(DEV_1, "run --name before true").read()?;
    let mut follower = host.cli(AUDITOR, "log --follow --json").spawn()?;
    let mut lines = BufReader::new(follower.stdout.take().context("no stdout")?).lines();
    assert!(lines.any(|line| line.is_ok_and(|it| it.contains("\"before\""))));

    let reader = host.daemon.process().child("__reader")?;
    assert_eq!(live::user(reader)?, 60_702);
    assert_eq!(reader.status("Seccomp").as_deref(), Some("2"));
    live::take_over(&host.lab, &mut host.daemon)?;
    host.root("run --name after true").read()?;
    assert!(lines.any(|line| line.is_ok_and(|it| it.contains("\"after\""))));
    drop(lines);
    assert!(follower.wait()?.success());
    Ok(wait_until("the reader end", || !reader.is_alive())?)
}

#[test]
fn a_user_sees_only_their_own_sandboxes_records_and_questions() -> Result<()> {
    let host = Host::new("")?;
    host.root("create --name roots").read()?;
    host.cli(DEV_1, &format!("create --name own --ask {GOOD}")).read()?;
    host.cli(DEV_2, &format!("create --name theirs --ask {BAD}")).read()?;
    let own = host.ask(host.cli(DEV_1, "exec own"), GOOD)?;
    let theirs = host.ask(host.cli(DEV_2, "exec theirs"), BAD)?;

    assert_eq!(names(&host.json(DEV_1, "ps")?, "name"), ["own"]);
    assert_eq!(names(&host.json(AUDITOR, "ps")?, "name"), ["own", "roots", "theirs"]);
    assert_eq!(names(&host.json(DEV_1, "approvals")?, "id"), [&*own]);
    refused(host.cli(DEV_1, &format!("approve {own}")), "needs the role `approver`");
    let records = logged(&host, DEV_1)?;
    assert!(records.len() > 2 && records.iter().all(|it| it["sandbox"] == "own"), "{records:?}");
    let records = logged(&host, APPROVER)?;
    assert!(
        records.len() == 2 && records.iter().all(|it| it["event"] == "approval"),
        "{records:?}"
    );
    assert!(!host.cli(DEV_1, "top").read()?.contains("theirs"));

    // Somebody else's is answered like one that does not exist.
    for (path, real) in
        [("sandboxes/", "theirs"), ("events?sandbox=", "roots"), ("approvals/", &theirs)]
    {
        let get = |name| host.call(DEV_1, "GET", &format!("/v1/{path}{name}"), "");
        let (status, body) = get(real)?;
        assert_eq!((status, body.replace(real, "absent")), get("absent")?);
        assert_eq!(status, 404);
    }

    let curl = host.program(DEV_1, "curl").args(["-sNi", "--unix-socket"]);
    let curl = curl.arg(host.lab.path("run/control.sock"));
    let mut follower = curl.arg("http://outgate/v1/events?approvals=true").spawn()?;
    let mut lines = BufReader::new(follower.stdout.take().context("no stdout")?).lines();
    assert_contains(&lines.next().context("no answer")??, "200");
    for id in [&theirs, &own] {
        host.cli(APPROVER, &format!("reject {id}")).read()?;
    }
    let first = lines.map_while(Result::ok).find(|line| line.starts_with("data:"));
    follower.kill().and_then(|()| follower.wait())?;
    assert_contains(&first.context("no event")?, &own);
    Ok(())
}

#[test]
fn readers_are_limited_and_a_follower_that_leaves_costs_nothing() -> Result<()> {
    let host = Host::new("")?;
    host.cli(DEV_1, "create --name own").read()?;
    let mut followers = Vec::new();
    for _ in 0..8 {
        let mut follower = host.cli(DEV_1, "log --follow --json").spawn()?;
        let mut lines = BufReader::new(follower.stdout.take().context("no stdout")?).lines();
        lines.next().context("no record")??;
        followers.push((follower, lines));
    }
    refused(host.cli(DEV_1, "log"), "8 commands reading the journal");
    assert_eq!(host.cli(AUDITOR, "log").output()?.stderr, b"");
    for (mut follower, lines) in followers {
        drop(lines);
        follower.wait()?;
    }
    wait_until("a place come free", || host.cli(DEV_1, "log").read().is_ok())?;

    let recorder = host.daemon.process().child("__recorder")?;
    let before = recorder.descriptors().len();
    for _ in 0..5 {
        assert_eq!(host.call(DEV_1, "GET", "/v1/events?sandbox=own", "")?.0, 200);
    }
    Ok(wait_until("the recorder close them", || recorder.descriptors().len() <= before)?)
}

#[test]
fn what_is_done_through_a_shim_names_the_person_and_the_reason() -> Result<()> {
    let mut host = Host::new("")?;
    let sudo = |host: &Host, Person(uid, _), line: &str| {
        let command = host.root(line).env("SUDO_UID", uid.to_string());
        command.env("SUDO_GID", uid.to_string()).env("SUDO_USER", format!("dev-{uid}")).read()
    };
    sudo(&host, DEV_1, "create --name box --reason ticket-1")?;
    sudo(&host, DEV_2, "exec box true")?;
    sudo(&host, DEV_2, "cp shared/ca.pem box:.")?;
    sudo(&host, DEV_1, "pause box --reason ticket-2")?;
    sudo(&host, DEV_2, "rm box --reason ticket-3")?;
    // Only root is believed about who is behind it.
    let claiming = |line| host.cli(DEV_1, line).env("SUDO_UID", "7").env("SUDO_USER", "dev-7");
    claiming("run --name job --reason ticket-4 true").read()?;
    claiming("create --name own").read()?;
    host.cli(ADMIN, "rm own --reason ticket-5").read()?;

    let journal = host.lab.journal();
    for (sandbox, (key, value), person, reason) in [
        ("box", ("action", "attach"), DEV_1, Some("ticket-1")),
        ("box", ("command", "true"), DEV_2, None),
        ("box", ("command", "cp"), DEV_2, None),
        ("box", ("command", "pause"), DEV_1, Some("ticket-2")),
        ("box", ("action", "detach"), DEV_2, Some("ticket-3")),
        ("job", ("action", "attach"), DEV_1, Some("ticket-4")),
        ("job", ("command", "true"), DEV_1, Some("ticket-4")),
        ("own", ("action", "attach"), DEV_1, None),
        ("own", ("action", "detach"), ADMIN, Some("ticket-5")),
    ] {
        let record = journal.wait_for(&json!({"sandbox": sandbox, key: value}))?;
        let user = (sandbox == "box").then(|| format!("dev-{}", person.0));
        let named = json!([record["login_uid"], record["user"], record["justification"]]);
        assert_eq!(named, json!([person.0, user, reason]), "{record}");
    }
    refused(host.cli(DEV_1, "run --reason").arg("x".repeat(1025)).arg("true"), "1024 bytes");

    // So does a record that waits for a daemon.
    sudo(&host, DEV_1, "create --name late")?;
    host.daemon.process().signal(rustix::process::Signal::KILL)?;
    host.daemon.wait()?;
    sudo(&host, DEV_2, "pause late --reason ticket-6")?;
    host.daemon = host.lab.daemon(&[])?;
    let record = journal.wait_for(&json!({"sandbox": "late", "justification": "ticket-6"}))?;
    assert_eq!(record["login_uid"], DEV_2.0);
    Ok(())
}

#[test]
fn a_users_commands_cannot_rotate_the_journal_away() -> Result<()> {
    let host = Host::new("journal_share: 64 KiB\n")?;
    host.cli(DEV_1, "create --name own --ttl 1h").read()?;
    let extend = || host.cli(DEV_1, "extend own --ttl 1h --reason").arg("x".repeat(1000));
    assert!((0..40).any(|_| extend().read().is_err()));
    refused(extend(), "`journal_share`");
    refused(host.cli(DEV_1, "run true"), "`journal_share`");
    host.cli(DEV_1, "create --name other").read()?;
    // It is theirs alone.
    host.cli(DEV_2, "run true").read()?;
    host.cli(ADMIN, "pause own").read()?;
    host.cli(DEV_1, "rm own").read()?;
    Ok(())
}

#[test]
fn a_kill_names_the_person_and_their_reason() -> Result<()> {
    let host = Host::new("")?;
    host.cli(DEV_1, "create --name own").read()?;
    let job = host.cli(DEV_1, "exec own --detach sleep 600").read()?;
    host.cli(DEV_1, &format!("kill own {job} --reason stuck")).read()?;
    let detail = format!("job {}", job.trim());
    let record = json!({"command": "kill", "detail": detail, "login_uid": DEV_1.0, "justification": "stuck"});
    Ok(host.lab.journal().wait_for(&record).map(drop)?)
}
