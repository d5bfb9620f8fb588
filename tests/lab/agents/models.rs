//! Two providers' SDKs under the presets for their APIs. The lab's resolver has those names.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::*;

#[test]
fn a_model_api_streams_and_takes_images_but_fetches_nothing() -> Result<()> {
    let lab = lab()?;
    let tls = lab.authority().server(rustls::crypto::ring::ALL_KX_GROUPS)?;
    let (address, first_has_arrived) =
        (lab.name("api.anthropic.com"), Arc::new(AtomicBool::new(false)));
    lab.resolver().set("api.openai.com", [address]);
    let origin = lab.serve((address, 443), move |client| {
        let mut client = client.tls(tls.clone())?;
        while let Some(request) = client.request()? {
            first_has_arrived.fetch_or(request.target() == "/v1/models", Ordering::Relaxed);
            if !request.body.ends_with(br#""stream":true}"#) {
                let empty = Response::new(200, r#"{"data": [], "output": []}"#);
                client.write_all(&empty.with("content-type", "application/json").to_bytes())?;
                continue;
            }
            let event = |kind: &str| format!("event: {kind}\ndata: {{\"type\": \"{kind}\"}}\n\n");
            let head =
                "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n";
            client.write_all((head.to_owned() + &event("message_start")).as_bytes())?;
            wait_until("the first event arrive", || first_has_arrived.load(Ordering::Relaxed))
                .map_err(std::io::Error::other)?;
            return client.write_all(event("message_stop").as_bytes());
        }
        Ok(())
    })?;

    let run = lab
        .run_inspected()
        .args(["--allow=preset:anthropic-no-fetch", "--allow=preset:openai-no-fetch"]);
    let said = client(run, "model_client.py", &[])?;
    assert_contains(&said, "tool: done\nphoto: done\nstream: done\n");
    assert_contains(&said, "response: done\n");
    for (step, pointer) in [
        ("fetch", "/tools/*/type"),
        ("by url", "/messages/*/content/*/source/**/type"),
        ("search", "/tools/*/type"),
    ] {
        let line = said.lines().find(|line| line.starts_with(step)).unwrap_or_default();
        assert!(
            line.contains(": 403 ")
                && line.contains("outgate: denied POST")
                && line.contains(pointer),
            "{said}"
        );
    }
    let requests = origin.requests();
    let targets = Vec::from_iter(requests.iter().map(|it| it.target()));
    assert_eq!(
        targets,
        ["/v1/messages", "/v1/messages", "/v1/messages", "/v1/models", "/v1/responses"]
    );
    assert!(requests[1].body.len() > 30_000_000);
    assert_no_value_is_recorded(&lab);
    Ok(())
}
