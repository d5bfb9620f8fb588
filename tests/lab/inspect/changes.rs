//! A change is in force for open connections and running requests when it is acknowledged.

use super::*;

const BOTH: &str = "allow: [{host: good.example.test, http: [{path: /open/**}, {path: /ajar}]}]\n";

#[test]
fn a_host_that_becomes_inspected_loses_its_unread_connections() -> Result<()> {
    let rig = Rig::new(&format!("allow: [{GOOD}]\n"))?;
    let origin = rig.lab.site(GOOD)?;
    let config = rig.lab.authority().client(rustls::ALL_VERSIONS)?.into();
    let (_, stream) = rig.guest.fetch(config, GOOD, rig.guest.resolve(GOOD)?)?;

    rig.set_policy(OPEN)?;
    assert_is_reset(ask(&mut BufReader::new(stream), get(GOOD, "/shut")));
    rig.lab.journal().wait_for(&json!({"ended": "revoked", "reason": "restricted"}))?;
    assert_eq!(ask(&mut rig.connect(443)?, get(GOOD, "/open/a"))?.status(), 200);
    assert_eq!(targets(&origin), ["/", "/open/a"]);
    Ok(())
}

#[test]
fn a_withdrawn_rule_cuts_its_streams_and_tunnels_and_no_others() -> Result<()> {
    let rig = Rig::new(BOTH)?;
    rig.serve(443, stream_or_switch)?;
    let begin = |request: String| {
        let mut stream = rig.connect(443)?;
        send(&mut stream, request)?;
        read_until(&mut stream, "first\n").map(|_| stream)
    };
    let doomed = [begin(get(GOOD, "/ajar"))?, begin(upgrade("/ajar", "websocket"))?];
    let mut spared = begin(upgrade("/open/chat", "websocket"))?;

    rig.set_policy(OPEN)?;
    for mut stream in doomed {
        // Without a wait, the reset must be there already.
        stream.get_ref().sock.set_nonblocking(true)?;
        read_rest(&mut stream)?;
    }
    send(&mut spared, "still here\n")?;
    read_until(&mut spared, "still here\n")?;
    rig.lab.journal().wait_for(&json!({"ended": "revoked", "reason": "unlisted-request"}))?;
    Ok(())
}

#[test]
fn an_idle_connection_stays_and_its_next_request_meets_the_new_rules() -> Result<()> {
    let rig = Rig::new(BOTH)?;
    let origin = rig.lab.site(GOOD)?;
    let mut stream = rig.connect(443)?;
    assert_eq!(ask(&mut stream, get(GOOD, "/ajar"))?.status(), 200);

    rig.set_policy(OPEN)?;
    assert_eq!(ask(&mut stream, get(GOOD, "/open/a"))?.status(), 200);
    assert_eq!(ask(&mut stream, get(GOOD, "/ajar"))?.status(), 403);
    assert_eq!(
        (targets(&origin), origin.visits().len()),
        (vec!["/ajar".into(), "/open/a".into()], 1)
    );
    Ok(())
}
