//! Answers, who gave them, and questions that need none any more.

use std::io::{BufRead, BufReader};
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use jiff::{SignedDuration, Timestamp};

use super::*;
use crate::support::guests::{cli, name_policy, refusal};

#[test]
fn an_approval_is_a_grant_with_a_person_a_reason_and_an_end() -> Result<()> {
    let rig = Rig::new(ASK)?;
    let (_origin, stream) = (echo(&rig.lab, GOOD)?, rig.knock(GOOD)?);
    let id = id(&question(&rig.lab)?);
    let sudo = || rig.lab.outgate().env("SUDO_UID", "1007").env("SUDO_USER", "approver-1");
    let said = sudo().args(["approve", &id, "--for=10m", "--reason", "für\nticket 7"]).read()?;
    assert_contains(&said, &format!("approver-1 approved it; box is granted {RAW} until"));
    assert_released(&stream)?;

    let grant = show(&rig.daemon, "box")?["grants"][0].take();
    let person = json!({"uid": 0, "login_uid": 1007, "user": "approver-1", "justification": "für\nticket 7"});
    assert_eq!((&grant["id"], &grant["granted_by"]), (&json!(id), &person));
    let left = serde_json::from_value::<Timestamp>(grant["expires"].clone())?
        .duration_since(Timestamp::now());
    assert!(left > SignedDuration::from_mins(5) && left <= SignedDuration::from_mins(10));
    for (event, action) in [("approval", "approve"), ("policy", "grant")] {
        let mut record = person.clone();
        for (key, value) in
            [("event", event), ("action", action), ("rule", RAW), ("grant", &id), ("question", &id)]
        {
            record[key] = value.into();
        }
        assert_eq!(rig.lab.journal().wait_for(&record)?["expires"], grant["expires"]);
    }

    // Every other change names the person too.
    name_policy(&rig.lab, "closed", "allow: []")?;
    write_config(&rig.lab, "approvals: {hold: 9m}")?;
    for (line, action) in [
        ("grant box a.test --for=1m", "grant"),
        ("revoke box a.test", "revoke"),
        ("policy set box closed", "update"),
        ("reload", "update"),
        ("quarantine box", "quarantine"),
        ("release box", "release"),
        ("quarantine --all", "quarantine"),
        ("release --all", "release"),
        ("detach box", "detach"),
        ("attach --name box --interface box", "attach"),
    ] {
        sudo().args(line.split(' ')).args(["--reason", line]).read()?;
        let record = json!({"action": action, "user": "approver-1", "login_uid": 1007, "justification": line});
        rig.lab.journal().wait_for(&record)?;
    }
    Ok(())
}

#[test]
fn an_answer_can_be_repeated_but_not_reversed() -> Result<()> {
    let rig = Rig::new(ASK)?;
    let (_good, other) = (echo(&rig.lab, GOOD)?, echo(&rig.lab, OTHER)?);
    let _held = rig.knock(GOOD)?;
    let yes = rig.answer("approve")?;
    outgate(&rig.lab, &["revoke", "box", RAW])?;
    cli(&rig.lab, &format!("approve {yes} --for=1000d"))?;
    assert_eq!(show(&rig.daemon, "box")?["grants"], json!([]));
    assert_contains(&refusal(&rig.lab, &format!("reject {yes}"))?, "has approved it");

    let held = rig.knock(OTHER)?;
    let no = rig.answer("reject")?;
    assert_dropped(&held)?;
    cli(&rig.lab, &format!("reject {no}"))?;
    assert_eq!(rig.daemon.call("POST", &format!("/v1/approvals/{no}/approve"), "")?.status(), 409);
    // An agent that tries again gets the same answer, and nobody is asked.
    rig.assert_turned_away(OTHER)?;
    assert_eq!((pending(&rig.lab)?.len(), other.visits().len()), (0, 0));
    assert_eq!(rig.lab.journal().count(&json!({"event": "approval"})), 4);
    assert_contains(&refusal(&rig.lab, "approve 0123")?, "there is no question \"0123\"");
    Ok(())
}

#[test]
fn a_question_is_withdrawn_when_things_change_under_it() -> Result<()> {
    let rig = Rig::new(ASK)?;
    let origin = echo(&rig.lab, GOOD)?;
    name_policy(&rig.lab, "denying", &format!("{ASK}\ndeny: [{GOOD}]"))?;
    name_policy(&rig.lab, "closed", "allow: []")?;
    let grant = format!("grant box {RAW} --for=1h");
    for (change, why, undo) in [
        ("policy set box denying", "denies it", "policy set box box"),
        ("policy set box closed", "no rule allows it", "policy set box box"),
        ("quarantine box", "quarantine", "release box"),
        (&grant, "allowed now", &format!("revoke box {RAW}")),
        ("detach box", "has gone", "ps"),
    ] {
        let (held, id) = (rig.knock(GOOD)?, id(&question(&rig.lab)?));
        cli(&rig.lab, change)?;
        let record = rig.lab.journal().wait_for(&json!({"action": "withdraw", "question": id}))?;
        assert_contains(&record["detail"].to_string(), why);
        assert_eq!(
            rig.daemon.call("POST", &format!("/v1/approvals/{id}/approve"), "")?.status(),
            404
        );
        if change == grant { assert_released(&held) } else { assert_dropped(&held) }?;
        cli(&rig.lab, undo)?;
    }
    assert_eq!(origin.visits().len(), 1);
    Ok(())
}

#[test]
fn questions_reach_the_event_stream_top_and_those_who_follow() -> Result<()> {
    let rig = Rig::new(ASK)?;
    let mut events = UnixStream::connect(rig.lab.path("run/control.sock"))?;
    events.write_all(get("localhost", "/v1/events?approvals=true").as_bytes())?;
    let mut events = BufReader::new(events).lines().map_while(Result::ok);
    events.next().context("no response")?;
    let follow = rig.lab.outgate().args(["approvals", "--follow", "--json"]);
    let mut follow = follow.with(|it| it.stdout(Stdio::piped())).spawn()?;
    let mut followed = BufReader::new(follow.stdout.take().context("no stdout")?).lines();
    let mut next = || -> Result<[Value; 2]> {
        let event = events.find_map(|line| Some(line.strip_prefix("data: ")?.to_owned()));
        let parse = |line: Option<String>| {
            Ok::<_, anyhow::Error>(serde_json::from_str(&line.context("it ended")?)?)
        };
        Ok([parse(event)?, parse(followed.next().transpose()?)?])
    };

    rig.guest.assert_unresolved("unlisted.test")?;
    let _held = rig.knock(GOOD)?;
    let [event, shown] = next()?;
    assert_eq!(
        json!([event["action"], event["question"], shown["status"]]),
        json!(["ask", shown["id"], "pending"])
    );
    assert_eq!(cli_json(&rig.lab, "top")?["questions"][0]["id"], shown["id"]);
    assert_eq!(metric(&rig.daemon, "outgate_pending_questions")?, 1);
    assert_contains(&cli(&rig.lab, "ps")?, "1 question for a person");
    rig.answer("reject")?;
    let [event, shown] = next()?;
    follow.kill()?;
    follow.wait()?;
    assert_eq!(json!([event["action"], shown["status"]]), json!(["reject", "rejected"]));
    Ok(())
}

#[test]
fn an_approval_ends_with_its_entry() -> Result<()> {
    let end = Timestamp::now().round(jiff::Unit::Second)? + SignedDuration::from_mins(20);
    let rig = Rig::new(&format!("ask: [{{host: '{RAW}', expires: '{end}'}}]"))?;
    let _held = rig.knock(GOOD)?;
    rig.answer("approve")?;
    assert_eq!(show(&rig.daemon, "box")?["grants"][0]["expires"], json!(end));
    Ok(())
}
