//! A mock of Splunk's collector, with the habits that were measured on the real one.

use outgate_lab::Request;
use serde_json::Value;

use super::mock::{Mock, reply, text};
use super::rig::{Rig, TOKEN, parse, records_but};
use crate::support::*;

#[test]
fn events_arrive_in_their_envelopes() -> Result<()> {
    let rig = Rig::new()?;
    let (mock, to) = Splunk::default().start(&rig, "/services/collector?index=egress")?;
    rig.deliver(&to)?;
    assert_eq!(events(&mock), records_but(&[]));
    let envelope = json!({
        "time": 1_766_656_800.12, "host": "host-3", "index": "egress",
        "source": "outgate", "sourcetype": "outgate:json",
        "fields": { "event_id": "9f3a6c1d5e7b2048-1" }, "event": records_but(&[])[0],
    });
    assert_eq!(mock.seen().stored[0], envelope);
    Ok(())
}

#[test]
fn cef_is_sent_as_a_string() -> Result<()> {
    let rig = Rig::new()?;
    let (mock, to) = Splunk::default().start(&rig, "")?;
    rig.deliver(&format!("{to} --format cef"))?;
    let is_cef = |event: &&Value| event.as_str().is_some_and(|text| text.starts_with("CEF:0|"));
    assert_eq!(events(&mock).iter().filter(is_cef).count(), 13);
    Ok(())
}

#[test]
fn a_partial_400_neither_loses_nor_repeats() -> Result<()> {
    let rig = Rig::new()?;
    let (mock, to) = Splunk { bad: vec![1, 6, 7], ..Splunk::default() }.start(&rig, "")?;
    rig.export(&to)?;
    assert_eq!(events(&mock), records_but(&[1, 6, 7]));
    rig.assert_refused(&[1, 6, 7], "HTTP 400")
}

#[test]
fn a_size_refusal_that_looks_like_bad_data_blames_no_record() -> Result<()> {
    let rig = Rig::new()?;
    let (mock, to) = Splunk { cap: Some(2000), ..Splunk::default() }.start(&rig, "")?;
    rig.deliver(&to)?;
    assert_eq!(events(&mock), records_but(&[]));
    Ok(())
}

#[test]
fn faults_of_the_set_up_keep_the_data() -> Result<()> {
    let rig = Rig::new()?;
    let (mock, to) = Splunk::default().start(&rig, "?index=missing")?;
    rig.fail(&to, "Incorrect index")?;
    rig.write("token", "wrong")?;
    rig.fail(&to, "does not accept the token")?;
    assert!(events(&mock).is_empty());

    let login = Mock::start(&rig, |_, _| Response::new(200, "<html>Sign in</html>"))?;
    rig.fail(&format!("splunk+http://{}", login.address), "is the URL right?").map(drop)
}

#[test]
fn a_batch_counts_only_once_it_is_acknowledged() -> Result<()> {
    let rig = Rig::new()?;
    let (mock, to) = Splunk { ack: true, ..Splunk::default() }.start(&rig, "")?;
    rig.fail(&to, "requires indexer acknowledgement")?;
    rig.deliver(&format!("{to} --ack"))?;
    assert_eq!(events(&mock), records_but(&[]));

    let rig = Rig::new()?;
    let (_mock, to) = Splunk::default().start(&rig, "")?;
    rig.fail(&format!("{to} --ack"), "has no indexer acknowledgement").map(drop)
}

#[derive(Default)]
struct Splunk {
    bad: Vec<u64>,
    cap: Option<usize>,
    ack: bool,
    /// Received, and indexed only at the third poll.
    queued: Vec<Value>,
    polls: u32,
}

impl Splunk {
    fn start(mut self, rig: &Rig, path: &str) -> Result<(Mock, String)> {
        let mock = Mock::start(rig, move |request, stored| self.answer(request, stored))?;
        let to = format!("splunk+http://{}{path} --token-file token", mock.address);
        Ok((mock, to))
    }

    fn answer(&mut self, request: &Request, stored: &mut Vec<Value>) -> Response {
        if request.header("authorization") != Some(&format!("Splunk {TOKEN}")) {
            return reply(403, json!({ "text": "Invalid token", "code": 4 }));
        }
        if self.ack && request.header("x-splunk-request-channel").is_none_or(|id| id.len() != 36) {
            return reply(400, json!({ "text": "Data channel is missing", "code": 10 }));
        }
        match request.target() {
            "/services/collector/event" => self.collect(request, stored),
            "/services/collector/ack" if request.header("cookie") == Some("indexer=2") => {
                assert_eq!(text(request), r#"{"acks":[0]}"#);
                self.polls += 1;
                if self.polls == 3 {
                    stored.append(&mut self.queued);
                }
                reply(200, json!({ "acks": { "0": self.polls == 3 } }))
            }
            _ => reply(404, json!({ "text": "Not found", "code": 404 })),
        }
    }

    fn collect(&mut self, request: &Request, stored: &mut Vec<Value>) -> Response {
        let refuse = |text: &str, code: u32, number: usize| {
            reply(400, json!({ "text": text, "code": code, "invalid-event-number": number }))
        };
        if self.cap.is_some_and(|cap| request.body.len() > cap) {
            return refuse("Invalid data format", 6, 0);
        }
        for (number, envelope) in parse(text(request)).into_iter().enumerate() {
            let mut keys = envelope.as_object().expect("an envelope is an object").keys();
            if keys.any(|key| !KEYS.contains(&key.as_str())) {
                break;
            } else if envelope["index"] == "missing" {
                return refuse("Incorrect index", 7, number + 1);
            } else if self.bad.iter().any(|&bad| envelope["event"]["seq"] == bad) {
                return refuse("Invalid data format", 6, number);
            }
            if self.ack { &mut self.queued } else { &mut *stored }.push(envelope);
        }
        if self.ack {
            reply(200, json!({ "text": "Success", "code": 0, "ackId": 0 }))
                .with("Set-Cookie", "indexer=2; Path=/")
        } else {
            reply(200, json!({ "text": "Success", "code": 0 }))
        }
    }
}

fn events(mock: &Mock) -> Vec<Value> {
    mock.seen().stored.iter().map(|envelope| envelope["event"].clone()).collect()
}

const KEYS: [&str; 7] = ["event", "time", "host", "source", "sourcetype", "index", "fields"];
