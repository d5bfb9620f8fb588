use std::collections::BTreeMap;
use std::io::{Seek, Write};
use std::path::Path;
use std::process::Command;

use outgate_audit::Format;
use serde_json::{Value, json};

use crate::rig::stored;

const CRATE: &str = env!("CARGO_MANIFEST_DIR");
const FORMATS: [Format; 5] = [Format::Json, Format::Ocsf, Format::Ocsf11, Format::Ecs, Format::Cef];

/// Ends a JSON string, a CEF value, a CEF header and a line, and colours a terminal.
const HOSTILE: &str =
    " x\",\"action_id\":1} act=allow \\= |\r\nCEF:0|\u{1b}[31m\u{2028}\u{202e}é\\";

/// The closes that a gateway writes. Each has its verdict and ending, then OCSF's activity, action
/// and disposition, then ECS's type and outcome.
const CLOSES: [[&str; 7]; 7] = [
    ["allow", "closed", "Close", "Allowed", "Allowed", "allowed", "success"],
    ["allow", "reset", "Reset", "Allowed", "Allowed", "allowed", "success"],
    ["allow", "aborted", "Reset", "Allowed", "Allowed", "allowed", "success"],
    ["allow", "unreachable", "Fail", "Allowed", "Allowed", "allowed", "failure"],
    ["would-deny", "closed", "Close", "Allowed", "Detected", "allowed", "success"],
    ["would-deny", "unreachable", "Fail", "Allowed", "Detected", "allowed", "failure"],
    ["deny", "revoked", "Reset", "Denied", "Reset", "denied", "failure"],
];

#[test]
fn ocsf_events_fit_the_published_schema() {
    check_schema("1.8.0", Format::Ocsf);
    check_schema("1.1.0", Format::Ocsf11);
}

#[test]
fn ecs_fields_have_their_published_names_and_types() {
    check_schema("ecs", Format::Ecs);
}

#[test]
fn fields_land_where_the_manual_says() {
    let all = fixture();
    let inbound = with(&all[4], json!({"direction": "in"}));
    let cases = [
        (Format::Ocsf, &all[0], json!({"/type_uid": 99, "/activity_name": "attach"})),
        (
            Format::Ocsf,
            &all[3],
            json!({"/type_uid": 400101, "/dst_endpoint/hostname": "pkg.example.net"}),
        ),
        (Format::Ocsf, &all[4], json!({"/type_uid": 400102, "/traffic/bytes_out": 812})),
        (Format::Ocsf, &all[5], json!({"/type_uid": 400203, "/http_response/code": 200})),
        (Format::Ocsf, &all[6], json!({"/type_uid": 400306, "/rcode_id": 3, "/action_id": 2})),
        (Format::Ocsf, &all[7], json!({"/type_uid": 400105, "/time": 1_766_656_807_120_i64})),
        (Format::Ocsf, &all[12], json!({"/action_id": 1, "/disposition_id": 15})),
        (
            Format::Ocsf,
            &inbound,
            json!({"/src_endpoint/ip": "203.0.113.10", "/dst_endpoint/port": 443, "/traffic/bytes_in": 812}),
        ),
        (
            Format::Ecs,
            &all[2],
            json!({"/dns/resolved_ip": ["203.0.113.10"], "/labels/team": "data"}),
        ),
        (Format::Ecs, &all[4], json!({"/source/bytes": 812, "/event/duration": 1_240_000_000})),
        (Format::Ecs, &all[7], json!({"/event/type": ["connection", "denied"]})),
        (Format::Ecs, &inbound, json!({"/source/ip": "203.0.113.10", "/destination/bytes": 812})),
    ];
    for (format, record, expected) in cases {
        let event = parsed(format, record);
        for (pointer, value) in expected.as_object().unwrap() {
            assert_eq!(event.pointer(pointer), Some(value), "{pointer} in {event}");
        }
    }
    let line = text(Format::Cef, &all[6]);
    assert!(line.starts_with("CEF:0|Outgate|Outgate|"), "{line}");
    assert!(line.contains("|dns:deny|dns deny|5|rt=1766656806120 externalId=9f3a6c1d5e7b2048-7 "));
    assert!(line.ends_with(" dhost=paste.example.com"), "{line}");
}

#[test]
fn the_person_the_process_and_the_grant_have_each_schemas_own_fields() {
    let [question, answer, grant, connect] = attributed();
    let process =
        json!({"pid": 4242, "file": {"name": "curl", "path": "/usr/bin/curl", "type_id": 1}});
    let cases = [
        (
            Format::Ocsf,
            &question,
            json!({"/disposition": "Delayed", "/action_id": 0, "/actor/process": process,
            "/message": "for the build", "/status_detail": null, "/metadata/correlation_uid": "q-17"}),
        ),
        (
            Format::Ocsf,
            &answer,
            json!({"/disposition": "Approved", "/actor/user": {"name": "approver-1"},
            "/actor/app_name": "webhook", "/status_detail": "ticket 12", "/http_request": null}),
        ),
        (
            Format::Ocsf,
            &grant,
            json!({"/actor/user/uid": "1007", "/unmapped/uid": 0,
            "/firewall_rule": {"name": "*.example.net", "uid": "g-5"}}),
        ),
        (
            Format::Ocsf11,
            &connect,
            json!({"/actor/process": process, "/firewall_rule/uid": "g-5",
            "/metadata/profiles": ["security_control", "host"], "/unmapped/step": 3}),
        ),
        (
            Format::Ecs,
            &question,
            json!({"/rule/id": "q-17", "/destination/domain": "pkg.example.net",
            "/message": "for the build", "/event/reason": null, "/url": null, "/http": null}),
        ),
        (
            Format::Ecs,
            &answer,
            json!({"/event/outcome": "success", "/event/type": ["info"], "/user/id": null,
            "/service/origin/name": "webhook", "/event/reason": "ticket 12"}),
        ),
        (
            Format::Ecs,
            &grant,
            json!({"/user": {"id": "1007", "name": "approver-1", "effective": {"id": "0"}}}),
        ),
        (
            Format::Ecs,
            &connect,
            json!({"/rule/id": "g-5", "/process": {"pid": 4242, "executable": "/usr/bin/curl"}}),
        ),
        (
            Format::Cef,
            &question,
            json!({"/act": "ask", "/cs6": "q-17", "/msg": "for the build",
            "/reason": null, "/request": null}),
        ),
        (Format::Cef, &answer, json!({"/sourceServiceName": "webhook", "/reason": "ticket 12"})),
        (
            Format::Cef,
            &grant,
            json!({"/suser": "approver-1", "/suid": "1007", "/duid": "0",
            "/deviceCustomDate1": "1766660400000"}),
        ),
        (Format::Cef, &connect, json!({"/cs6": "g-5", "/spid": "4242", "/sproc": "/usr/bin/curl"})),
    ];
    for (format, record, expected) in cases {
        let event = parsed(format, record);
        for (pointer, value) in expected.as_object().unwrap() {
            assert_eq!(
                event.pointer(pointer).unwrap_or(&Value::Null),
                value,
                "{pointer} in {event}"
            );
        }
    }
}

#[test]
fn a_close_is_mapped_by_its_verdict_and_its_ending() {
    for [verdict, ended, activity, action, disposition, access, outcome] in CLOSES {
        let close = with(&fixture()[4], json!({"verdict": verdict, "ended": ended}));
        for format in [Format::Ocsf, Format::Ocsf11] {
            let event = parsed(format, &close);
            let names = ["activity_name", "action", "disposition"].map(|key| &event[key]);
            assert_eq!(names, [activity, action, disposition], "{close}");
        }
        let event = &parsed(Format::Ecs, &close)["event"];
        assert_eq!(event["type"], json!(["end", access]), "{close}");
        assert_eq!(event["outcome"], outcome, "{close}");
        let line = parsed(Format::Cef, &close);
        assert_eq!([&line["act"], &line["outgateEnded"]], [verdict, ended]);
    }
}

#[test]
fn a_consumer_that_adds_up_bytes_or_counts_requests_finds_each_once() {
    let [progress, response, lookup, push, gap] = later_records();
    for (format, record, absent) in [
        (Format::Ocsf, &progress, &["/traffic", "/duration"][..]),
        (Format::Ecs, &progress, &["/source/bytes", "/network/bytes", "/event/duration"]),
        (Format::Cef, &progress, &["/in", "/out"]),
        (Format::Ocsf, &response, &["/http_request"]),
        (Format::Ecs, &response, &["/url", "/http/request"]),
        (Format::Ecs, &push, &["/url", "/http/request"]),
        (Format::Ecs, &lookup, &["/dns/question"]),
        (Format::Cef, &response, &["/request", "/requestMethod"]),
    ] {
        let event = parsed(format, record);
        assert!(absent.iter().all(|pointer| event.pointer(pointer).is_none()), "{event}");
    }
    for (format, record, pointer, value) in [
        (Format::Ocsf, &progress, "/cumulative_traffic/bytes_out", json!(812)),
        (Format::Ocsf, &progress, "/type_uid", json!(400_106)),
        (Format::Ecs, &progress, "/outgate/new_bytes_out", json!(12)),
        (Format::Cef, &progress, "/outgateBytesOut", json!("812")),
        (Format::Ecs, &response, "/http/response/status_code", json!(200)),
        (Format::Ocsf, &gap, "/start_time", json!(1_766_656_800_000_i64)),
        (Format::Ecs, &gap, "/event/start", json!("2025-12-25T10:00:00.000000Z")),
        (Format::Cef, &gap, "/start", json!("1766656800000")),
    ] {
        let event = parsed(format, record);
        assert_eq!(event.pointer(pointer), Some(&value), "{pointer} in {event}");
    }
}

#[test]
fn no_value_is_lost_and_every_event_is_one_printable_line_with_its_id() {
    for record in samples() {
        let id = format!("{}-{}", record["stream"].as_str().unwrap(), record["seq"]);
        for format in FORMATS {
            let event = format.render(&record.to_string()).unwrap();
            assert_eq!((&event.id, &*event.node), (&id, "host-3"));
            assert!(event.text.bytes().all(|byte| matches!(byte, b' '..=b'~')), "{}", event.text);
            let output = parsed(format, &record);
            if format == Format::Json {
                assert_eq!(output, record);
                continue;
            }
            let mut carried: Vec<_> = leaves(&output).into_values().collect();
            for (path, value) in leaves(&record).into_iter().chain([("id".into(), id.clone())]) {
                let is_scaled = format == Format::Ecs
                    && path == "/duration_ms"
                    && record["event"] != "progress";
                let value = if is_scaled { value + "000000" } else { value };
                // Each needs a place of its own, so that an equal value cannot stand in for it.
                let place = carried.iter().position(|carried| *carried == value);
                carried.swap_remove(place.unwrap_or_else(|| panic!("no {path} in {}", event.text)));
            }
        }
    }
}

#[test]
fn a_sandboxs_text_changes_its_own_fields_and_no_others() {
    for record in fixture().into_iter().chain(attributed()) {
        for format in FORMATS {
            let expected: Vec<_> = leaves(&parsed(format, &chosen(&record, "tame_text")))
                .into_iter()
                .map(|(path, value)| (path, value.replace("tame_text", HOSTILE)))
                .collect();
            assert_eq!(
                Vec::from_iter(leaves(&parsed(format, &chosen(&record, HOSTILE)))),
                expected
            );
        }
        assert_eq!(text(Format::Cef, &chosen(&record, HOSTILE)).matches('|').count(), 7);
    }
}

#[test]
fn what_is_not_a_record_is_refused() {
    let spoilt = |fields| with(&fixture()[0], fields).to_string();
    for (line, why) in [
        (spoilt(json!({"time": "noon"})), "no valid `time`"),
        (spoilt(json!({"seq": "1"})), "no valid `seq`"),
        (spoilt(json!({"stream": "a b=c"})), "no valid `stream`"),
        (String::new(), "EOF while parsing"),
        ("[]".into(), "expected an object"),
        ("{}".into(), "no valid `time`"),
        ("{\"v\":1,".into(), "EOF while parsing"),
    ] {
        for format in FORMATS {
            let error = format.render(&line).unwrap_err().to_string();
            assert!(error.contains(why), "{line}: {error}");
        }
    }
}

#[test]
fn formats_are_named() {
    assert_eq!(FORMATS.map(|format| format.to_string().parse::<Format>().unwrap()), FORMATS);
    assert!("xml".parse::<Format>().unwrap_err().to_string().contains("ocsf-1.1"));
}

fn check_schema(schema: &str, format: Format) {
    let mut events = tempfile::tempfile().unwrap();
    let samples = samples();
    samples.iter().for_each(|record| writeln!(events, "{}", text(format, record)).unwrap());
    events.rewind().unwrap();
    let output = Command::new(format!("{CRATE}/../target/tools/python/bin/python"))
        .args([&format!("{CRATE}/tests/schemas/check.py"), schema])
        .stdin(events)
        .output()
        .expect("`make setup` installs the Python tools");
    let (said, errors) = (output.stdout.escape_ascii(), String::from_utf8_lossy(&output.stderr));
    assert_eq!(said.to_string(), format!("{} valid\\n", samples.len()), "{errors}");
}

/// Every kind of record: as it is, with hostile text, from a later release, and at its edges.
fn samples() -> Vec<Value> {
    let all = [fixture(), later_records().into(), attributed().into()].concat();
    let later = json!({"novel": {"deep": [1.5, true]}, "port": "https", "address": "unix:a"});
    let bare = |record: &Value| {
        let keys = ["v", "time", "node", "stream", "seq", "event", "prev"];
        Value::from_iter(keys.map(|key| (key, record[key].clone())))
    };
    let mut samples = Vec::new();
    for record in &all {
        let inbound = with(record, json!({"direction": "in"}));
        let later = with(record, later.clone());
        samples.extend([record.clone(), chosen(record, HOSTILE), inbound, later, bare(record)]);
    }
    samples.extend(CLOSES.map(|it| with(&all[4], json!({"verdict": it[0], "ended": it[1]}))));
    let methods = ["CONNECT", "DELETE", "HEAD", "OPTIONS", "POST", "PUT", "TRACE", "PATCH", "BREW"];
    samples.extend(methods.map(|method| with(&all[5], json!({"method": method}))));
    samples.extend([
        with(&all[0], json!({"action": "tamper", "labels": {"app": "a", "app.tier": "b"}})),
        with(&all[0], json!({"event": "novel|kind", "verdict": "ask"})),
        with(&all[1], json!({"step": 4})),
        with(&all[2], json!({"host": "_srv._tcp.example.net", "rcode": "BADVERS", "answers": []})),
        with(&all[3], json!({"verdict": "deny"})),
        with(&all[5], json!({"path": "/".repeat(70_000)})),
        with(&all[11], json!({"action": "reject"})),
        with(&all[3], json!({"process": {"pid": 7}})),
        with(&all[3], json!({"process": {"pid": 7, "exe": "/bin/a", "novel": "b"}})),
        with(&all[1], json!({"process": {"pid": 7, "exe": "/bin/a"}})),
        with(&attributed()[0], json!({"detail": "both"})),
        with(&attributed()[1], json!({"action": "withdraw", "reason": "unanswered"})),
    ]);
    samples
}

/// The records that follow another: interim counts, two outcomes, more refs, and a gap.
fn later_records() -> [Value; 5] {
    let all = fixture();
    let follow = |index: usize, fields: Value| {
        let mut record = with(&all[index], fields);
        record.as_object_mut().unwrap().retain(|key, _| !["verdict", "ended"].contains(&&**key));
        record
    };
    let updates = json!([{"ref": "refs/heads/a", "old": "0".repeat(40), "new": "a".repeat(40)}]);
    [
        follow(4, json!({"event": "progress", "new_bytes_out": 12, "new_bytes_in": 34})),
        follow(5, json!({"event": "response", "request_id": "7", "raw_path": "/./a"})),
        follow(2, json!({"event": "response", "request_id": "8", "protocol": "dns"})),
        follow(5, json!({"event": "push", "request_id": "9", "ref_updates": updates})),
        follow(8, json!({"occurred": "2025-12-25T10:00:00.000000Z"})),
    ]
}

/// A question, its approval through a webhook, a grant behind sudo, and a connection that it allowed.
fn attributed() -> [Value; 4] {
    let all = fixture();
    let process = json!({"pid": 4242, "exe": "/usr/bin/curl"});
    let mut question = with(
        &all[5],
        json!({"event": "approval", "action": "ask", "question": "q-17", "secret": "TOKEN",
            "process": process, "step": 3, "justification": "for the build"}),
    );
    question
        .as_object_mut()
        .unwrap()
        .retain(|key, _| !["verdict", "reason", "status"].contains(&&**key));
    let expires = "2025-12-25T11:00:00Z";
    let answer = json!({"action": "approve", "uid": 0, "user": "approver-1", "via": "webhook",
        "justification": "ticket 12", "expires": expires});
    let grant = json!({"action": "grant", "grant": "g-5", "rule": "*.example.net", "expires": expires,
        "user": "approver-1", "login_uid": 1007, "justification": "ticket 12"});
    let connect = json!({"grant": "g-5", "process": process, "step": 3});
    [question.clone(), with(&question, answer), with(&all[11], grant), with(&all[3], connect)]
}

fn chosen(record: &Value, text: &str) -> Value {
    let mut record = record.clone();
    for name in
        ["host", "method", "path", "command", "detail", "query_type", "justification", "user"]
    {
        record.get_mut(name).into_iter().for_each(|value| *value = text.into());
    }
    record.pointer_mut("/process/exe").into_iter().for_each(|value| *value = text.into());
    record
}

fn with(record: &Value, fields: Value) -> Value {
    let members = |object: &Value| object.as_object().unwrap().clone();
    Value::from_iter(members(record).into_iter().chain(members(&fields)))
}

fn fixture() -> Vec<Value> {
    let text = stored(&Path::new(CRATE).join("tests/fixtures/v1"));
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn text(format: Format, record: &Value) -> String {
    format.render(&record.to_string()).unwrap().text
}

fn parsed(format: Format, record: &Value) -> Value {
    let text = text(format, record);
    if format.is_json() { serde_json::from_str(&text).unwrap() } else { parse_cef(&text) }
}

/// Reads the extension as CEF defines it, and then undoes the JSON escapes of each value.
fn parse_cef(line: &str) -> Value {
    let mut pieces = vec![String::new()];
    let mut letters = line.splitn(8, '|').last().unwrap().chars();
    while let Some(letter) = letters.next() {
        match letter {
            '=' => pieces.push(String::new()),
            '\\' => pieces.last_mut().unwrap().push(letters.next().unwrap()),
            _ => pieces.last_mut().unwrap().push(letter),
        }
    }
    pieces.last_mut().unwrap().push(' ');
    let mut fields = serde_json::Map::new();
    let mut key = pieces[0].as_str();
    for piece in &pieces[1..] {
        let (value, next) = piece.rsplit_once(' ').unwrap();
        let value = match value.starts_with(['{', '[']) {
            true => serde_json::from_str(value),
            false => serde_json::from_str(&format!("\"{}\"", value.trim())),
        };
        assert!(fields.insert(key.into(), value.unwrap()).is_none(), "{key} twice in {line}");
        key = next;
    }
    fields.into()
}

/// Every scalar as text, by its JSON pointer.
fn leaves(value: &Value) -> BTreeMap<String, String> {
    let children: Vec<_> = match value {
        Value::Object(members) => members.iter().map(|(key, value)| (key.clone(), value)).collect(),
        Value::Array(items) => (0..).map(|index: u32| index.to_string()).zip(items).collect(),
        Value::String(text) => return [(String::new(), text.clone())].into(),
        other => return [(String::new(), other.to_string())].into(),
    };
    let below = |(key, child): (String, _)| {
        leaves(child).into_iter().map(move |(path, leaf)| (format!("/{key}{path}"), leaf))
    };
    children.into_iter().flat_map(below).collect()
}
