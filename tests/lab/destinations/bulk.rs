//! A mock of the Bulk API on a data stream. `make test-interop` uses the real one.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::mock::{Mock, reply, text};
use super::rig::{Rig, TOKEN, parse};
use crate::support::*;

#[test]
fn failed_items_under_http_200_are_retried_or_set_aside() -> Result<()> {
    let rig = Rig::new()?;
    let mut busy = vec![2, 9];
    let mock = index(&rig, move |number| match busy.iter().position(|&it| it == number) {
        Some(at) => Some((if busy.remove(at) == 2 { 429 } else { 503 }, "busy_exception")),
        None => (number == 4).then_some((400, "mapper_parsing_exception")),
    })?;
    rig.export(&format!("elastic+http://{} --token-file token", mock.address))?;
    assert_eq!(numbers(&mock), [1, 3, 5, 6, 7, 8, 10, 11, 12, 13, 2, 9]);
    let request = &mock.seen().requests[0];
    assert_eq!(request.header("authorization"), Some(&*format!("ApiKey {TOKEN}")));
    let lines = parse(text(request));
    let action = json!({ "_index": "logs-outgate-default", "_id": "9f3a6c1d5e7b2048-1" });
    assert_eq!(lines[0], json!({ "create": action }));
    assert!(lines[1].to_string().contains("ecs"), "{}", lines[1]);
    rig.assert_refused(&[4], "mapper_parsing_exception")
}

#[test]
fn a_second_delivery_stores_nothing_twice() -> Result<()> {
    let rig = Rig::new()?;
    rig.write("token", &format!("outgate:{TOKEN}"))?;
    let mock = index(&rig, |_| None)?;
    let to = format!("elastic+http://{}/es/egress?pipeline=geo --token-file token", mock.address);
    rig.deliver(&format!("{to} --format json --name one"))?;
    rig.deliver(&format!("{to} --format ocsf --name two"))?;
    assert_eq!(numbers(&mock), Vec::from_iter(1..=13));

    let request = &mock.seen().requests[1];
    assert_eq!(request.target(), "/es/_bulk?pipeline=geo");
    assert_eq!(parse(text(request))[0]["create"]["_index"], "egress");
    let basic = format!("Basic {}", STANDARD.encode(format!("outgate:{TOKEN}")));
    assert_eq!(request.header("authorization"), Some(&*basic));
    Ok(())
}

#[test]
fn faults_of_the_index_keep_the_data() -> Result<()> {
    for fault in [(403, "security_exception"), (400, "index_closed_exception")] {
        let rig = Rig::new()?;
        let mock = index(&rig, move |_| Some(fault))?;
        rig.fail(&format!("elastic+http://{}", mock.address), fault.1)?;
    }
    Ok(())
}

#[test]
fn a_reply_that_does_not_cover_the_batch_delivers_nothing() -> Result<()> {
    let rig = Rig::new()?;
    let short = json!({ "errors": true, "items": [{ "create": { "status": 201 } }] });
    let mock = Mock::start(&rig, move |_, _| reply(200, short.clone()))?;
    rig.fail(&format!("elastic+http://{}", mock.address), "not of this protocol").map(drop)
}

/// `fault` gives the status and the type of error for a record's number.
fn index(
    rig: &Rig,
    mut fault: impl FnMut(u64) -> Option<(u16, &'static str)> + Send + 'static,
) -> Result<Mock> {
    Mock::start(rig, move |request, stored| {
        assert_eq!(request.header("content-type"), Some("application/x-ndjson"));
        assert!(text(request).ends_with('\n'));
        let mut items = Vec::new();
        for pair in parse(text(request)).chunks(2) {
            let id = pair[0]["create"]["_id"].as_str().expect("each action creates, with an id");
            let number = id.rsplit('-').next().and_then(|it| it.parse().ok()).expect("a number");
            let fault = fault(number)
                .or(pair[1]["@timestamp"].is_null().then_some((400, "document_parsing_exception")))
                .or(stored.contains(&json!(number)).then_some((409, "version_conflict")));
            items.push(match fault {
                Some((status, kind)) => {
                    json!({ "create": { "status": status, "error": { "type": kind, "reason": id } } })
                }
                None => {
                    stored.push(json!(number));
                    json!({ "create": { "status": 201 } })
                }
            });
        }
        let errors = items.iter().any(|item| item["create"]["status"] != 201);
        reply(200, json!({ "errors": errors, "items": items }))
    })
}

fn numbers(mock: &Mock) -> Vec<u64> {
    mock.seen().stored.iter().filter_map(serde_json::Value::as_u64).collect()
}
