//! Rules on bodies, on the wire: encodings, limits, batches, streams, and changes of policy.

use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};
use serde_json::Value;

use super::*;

const RULES: &str = "allow:
  - host: good.example.test
    ports: [80, 443]
    http: [{path: /**}, {path: /v1, json: {/model: [small, medium]}}]
    mcp: {path: /mcp, tools: search}
    graphql: {path: /graphql, query: '*'}
";
const SMALL: &[u8] = br#"{"model": "small"}"#;
const LARGE: &[u8] = br#"{"model": "large"}"#;

fn post(path: &str, headers: &str, body: &[u8]) -> Vec<u8> {
    let length = body.len();
    let head = format!(
        "POST {path} HTTP/1.1\r\nHost: {GOOD}\r\n{headers}Content-Length: {length}\r\n\r\n"
    );
    [head.as_bytes(), body].concat()
}

fn rpc(id: Value, method: &str, tool: &str) -> Value {
    json!({"jsonrpc": "2.0", "id": id, "method": method, "params": {"name": tool}})
}

fn gzip(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes)?;
    Ok(encoder.finish()?)
}

#[test]
fn a_compressed_body_is_judged_and_sent_as_it_came() -> Result<()> {
    let rig = Rig::new(RULES)?;
    let origin = rig.lab.site(GOOD)?;
    let zlib = |bytes: &[u8]| {
        let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(bytes).and_then(|()| encoder.finish())
    };
    let zstd = |bytes| {
        ruzstd::encoding::compress_to_vec(bytes, ruzstd::encoding::CompressionLevel::Fastest)
    };
    let bomb = gzip(&[&br#"{"model": "small""#[..], &vec![b' '; 65 << 20], b"}"].concat())?;
    let (mut client, mut passed) = (rig.connect(443)?, Vec::new());
    for (coding, body, status) in [
        ("gzip", gzip(SMALL)?, 200),
        ("deflate", zlib(SMALL)?, 200),
        ("zstd", zstd(SMALL), 200),
        ("GZIP", gzip(LARGE)?, 403),
        ("zstd", zstd(LARGE), 403),
        ("gzip", [gzip(SMALL)?, gzip(LARGE)?].concat(), 400),
        ("gzip, gzip", gzip(&gzip(SMALL)?)?, 400),
        ("gzip", SMALL.into(), 400),
        ("br", SMALL.into(), 400),
        ("identity", gzip(LARGE)?, 400),
        ("gzip", bomb, 413),
    ] {
        let answer = ask(
            &mut client,
            post(
                "/v1",
                &format!("Content-Encoding: {coding}\r\nContent-Type: application/json\r\n"),
                &body,
            ),
        )?;
        assert_eq!(answer.status(), status, "{coding}: {}", answer.text());
        passed.extend((status == 200).then_some(body));
    }
    let untyped =
        ask(&mut rig.connect(443)?, post("/v1", "Content-Encoding: gzip\r\n", &gzip(SMALL)?))?;
    assert_contains(&untyped.text(), "it could be read as a form too");
    assert_eq!(Vec::from_iter(origin.requests().into_iter().map(|it| it.body)), passed);
    Ok(())
}

#[test]
fn nothing_is_sent_before_the_whole_body_has_passed_in_any_framing() -> Result<()> {
    let rig = Rig::new(RULES)?;
    let origin = rig.lab.site(GOOD)?;
    let file = rig.lab.path("body");
    let framings: [&[&str]; 4] = [
        &["--http2"],
        &["--http1.1", "-H", "Transfer-Encoding: chunked"],
        &["--http1.1", "-H", "Expect: 100-continue"],
        &["--http1.1", "-X", "GET"],
    ];
    for (model, status) in [("large", "403"), ("small", "200")] {
        assert_eq!(origin.requests().len(), 0);
        let body = format!(r#"{{"image": "{}", "model": "{model}"}}"#, "x".repeat(3 << 20));
        fs::write(&file, &body)?;
        for framing in framings {
            let upload = ["-o", "/dev/null", "--data-binary", &format!("@{}", file.display())];
            assert!(
                rig.curl(&[framing, &upload].concat(), "/v1")?.read()?.starts_with(status),
                "{framing:?}"
            );
        }
        assert!(origin.requests().iter().all(|it| it.body == body.as_bytes()));
    }
    assert_eq!(origin.requests().len(), framings.len());

    let mut plain = BufReader::new(rig.guest.connect((rig.guest.resolve(GOOD)?, 80))?);
    for (body, status) in [(LARGE, 403), (SMALL, 200)] {
        plain.get_mut().write_all(&post("/v1", "", body))?;
        assert_eq!(Response::read(&mut plain)?.status(), status);
    }
    assert_eq!(origin.requests().len(), framings.len() + 1);
    Ok(())
}

#[test]
fn a_body_past_the_limit_and_an_upgrade_are_refused() -> Result<()> {
    let rig = Rig::new(RULES)?;
    let origin = rig.lab.site(GOOD)?;
    let head =
        format!("POST /v1 HTTP/1.1\r\nHost: {GOOD}\r\nContent-Length: {}\r\n\r\n", (64 << 20) + 1);
    let answer = ask(&mut rig.connect(443)?, head)?;
    assert_eq!(answer.status(), 413);
    assert_contains(&answer.text(), "may have 64 MiB");
    for path in ["/mcp", "/graphql?query={a}", "/v1"] {
        let answer = ask(&mut rig.connect(443)?, upgrade(path, "websocket"))?;
        assert_contains(&answer.text(), "the messages after an upgrade are not judged");
    }
    assert_eq!(origin.requests().len(), 0);
    assert_eq!(ask(&mut rig.connect(443)?, post("/v1", "", SMALL))?.status(), 200);
    Ok(())
}

#[test]
fn a_sandbox_that_spends_its_memory_for_bodies_leaves_its_neighbour_working() -> Result<()> {
    let rig = Rig::new(RULES)?;
    let origin = rig.lab.site(GOOD)?;
    let neighbour = guarded(&rig.lab, "other", 2, RULES)?;
    let unfinished = post("/v1", "", &vec![b' '; 64 << 20]);
    let mut held = Vec::new();
    for _ in 0..5 {
        held.push(rig.guest.connect((rig.guest.resolve(GOOD)?, 80))?);
        // The last is refused on the way.
        let _ = held.last().context("no stream")?.write_all(&unfinished[..48 << 20]);
    }
    rig.lab
        .journal()
        .wait_for(&json!({"sandbox": "box", "reason": "body-memory", "status": 503}))?;

    let status = |guest: &Namespace| {
        let mut client = BufReader::new(guest.connect((guest.resolve(GOOD)?, 80))?);
        client.get_mut().write_all(&post("/v1", "", SMALL))?;
        anyhow::Ok(Response::read(&mut client)?.status())
    };
    assert_eq!((status(&neighbour)?, origin.requests().len()), (200, 1));
    drop(held);
    Ok(wait_until("the memory be free", || status(&rig.guest).is_ok_and(|it| it == 200))?)
}

#[test]
fn a_batch_gets_an_error_for_each_id_and_its_lists_are_filtered() -> Result<()> {
    let rig = Rig::new(RULES)?;
    let lists = r#"[{"jsonrpc": "2.0", "id": 1, "result": {"tools": [{"name": "drop"}, {"name": "search", "n": 1.50}], "nextCursor": "2"}},
        {"jsonrpc": "2.0", "id": 2, "result": {}}]"#;
    let origin =
        rig.lab.web(rig.lab.name(GOOD), move |request| match request.header("accept") {
            Some(kind) => Response::new(
                200,
                format!(
                    ": hello\r\n\r\nid: 7\r\ndata: {}\r\n\r\n",
                    lists.replace('\n', "\r\ndata:")
                ),
            )
            .with("content-type", kind),
            None => Response::new(200, lists).with("content-type", "Application/JSON"),
        })?;
    let mut client = rig.connect(443)?;
    let notice = json!({"jsonrpc": "2.0", "method": "notifications/initialized"});
    let batch = json!([
        rpc(1.into(), "tools/call", "search"),
        notice,
        rpc("b".into(), "tools/call", "drop")
    ]);
    let answer = ask(&mut client, post("/mcp", "", batch.to_string().as_bytes()))?;
    let errors: Value = answer.text().parse()?;
    assert_eq!(
        json!([answer.status(), errors[0]["id"], errors[1]["id"], errors[2]]),
        json!([200, 1, "b", null])
    );
    assert_contains(&errors[0]["error"]["message"].to_string(), "denied tool:drop at");
    let twice =
        br#"{"jsonrpc": "2.0", "method": "tools/call", "params": {"a": 1, "A": 2}, "id": 9}"#;
    let answer = ask(&mut client, post("/mcp", "", twice))?;
    assert_eq!((answer.status(), &answer.text().parse::<Value>()?["id"]), (200, &json!(9)));
    assert_eq!(origin.requests().len(), 0);

    let listing = json!([rpc(1.into(), "tools/list", ""), rpc(2.into(), "ping", "")]).to_string();
    let resumed = format!(
        "GET /mcp HTTP/1.1\r\nHost: {GOOD}\r\nAccept: text/event-stream\r\nLast-Event-ID: 6\r\n\r\n"
    );
    for request in [post("/mcp", "Accept-Encoding: gzip\r\n", listing.as_bytes()), resumed.into()] {
        let text = ask(&mut client, &request)?.text();
        assert_contains(&text, r#""nextCursor":"2","tools":[{"name": "search", "n": 1.50}]"#);
        assert!(!text.contains("drop") && text.contains(r#""id": 2"#), "{text}");
        assert_eq!(
            text.starts_with(": hello\r\n\r\nid: 7\ndata: ["),
            request.starts_with(b"GET"),
            "{text:?}"
        );
    }
    assert!(origin.requests().iter().all(|it| it.header("accept-encoding") == Some("identity")));
    Ok(())
}

#[test]
fn a_change_of_policy_ends_only_the_streams_whose_requests_it_refuses() -> Result<()> {
    let rig = Rig::new(RULES)?;
    let _origin = rig.serve(443, stream_or_switch)?;
    let open = |model: &str| {
        let (mut client, image) = (rig.connect(443)?, "x".repeat(1 << 20));
        send(
            &mut client,
            post("/v1", "", json!({"model": model, "image": image}).to_string().as_bytes()),
        )?;
        read_until(&mut client, "first\n").map(|_| client)
    };
    let (kept, cut) = (open("small")?, open("medium")?);
    rig.set_policy(&RULES.replace("[small, medium]", "[small, tiny]"))?;
    rig.lab.journal().wait_for(&json!({"event": "close", "reason": "unlisted-value"}))?;
    assert_eq!(
        [&kept, &cut].map(|it| it.get_ref().sock.take_error().is_ok_and(|it| it.is_some())),
        [false, true]
    );
    Ok(())
}
