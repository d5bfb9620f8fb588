//! OTLP's encoding, by the official types, and its rules for retrying.

use super::mock::{Mock, reply, text};
use super::rig::{Rig, parse, records_but};
use crate::support::*;

#[test]
fn the_official_types_decode_a_request() -> Result<()> {
    let rig = Rig::new()?;
    let mock = Mock::start(&rig, |_, _| reply(200, json!({ "partialSuccess": {} })))?;
    rig.deliver(&format!("otlp+http://{}", mock.address))?;
    let request = &mock.seen().requests[0];
    assert_eq!(request.target(), "/v1/logs");
    assert_eq!(request.header("content-type"), Some("application/json"));

    rig.write("request.json", text(request))?;
    let decoder = rig.network.command(PYTHON).args(["-c", include_str!("otlp.py")]);
    let decoded = parse(&decoder.arg(rig.path("request.json")).read()?);
    assert_eq!(Vec::from_iter(decoded.iter().map(|it| it["body"].clone())), records_but(&[]));
    let denial = json!({
        "time": 1_766_656_806_120_000_000_u64, "severity": 13, "name": "outgate.dns",
        "attributes": {
            "service.name": "outgate", "host.name": "host-3",
            "log.record.uid": "9f3a6c1d5e7b2048-7",
        },
        "body": records_but(&[])[6],
    });
    assert_eq!((&decoded[6], &decoded[0]["severity"]), (&denial, &json!(9)));
    Ok(())
}

#[test]
fn what_the_protocol_calls_retryable_is_retried() -> Result<()> {
    for status in [429, 502, 503, 504] {
        let rig = Rig::new()?;
        let mut first = Some(status);
        let mock = Mock::start(&rig, move |_, _| reply(first.take().unwrap_or(200), json!({})))?;
        rig.deliver(&format!("otlp+http://{}/otlp/v1/logs", mock.address))?;
        let requests = mock.seen().requests;
        assert_eq!((requests.len(), requests[1].target()), (2, "/otlp/v1/logs"));
        assert_eq!(requests[0].body, requests[1].body);
    }
    Ok(())
}

#[test]
fn a_partial_success_and_a_500_are_set_aside_and_not_retried() -> Result<()> {
    let partial = json!({ "partialSuccess": { "rejectedLogRecords": "2", "errorMessage": "old" } });
    for (status, body, reason) in [(200, partial, "rejected 2: old"), (500, json!({}), "HTTP 500")]
    {
        let rig = Rig::new()?;
        let mock = Mock::start(&rig, move |_, _| reply(status, body.clone()))?;
        rig.export(&format!("otlp+http://{}", mock.address))?;
        assert_eq!(mock.seen().requests.len(), 1);
        rig.assert_refused(&Vec::from_iter(1..=13), reason)?;
    }
    Ok(())
}

const PYTHON: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/tools/python/bin/python");
