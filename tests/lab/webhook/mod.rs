//! The webhook: its messages, the answers that it takes, and the example receiver.

mod answers;
mod config;
mod example;
mod messages;

use std::io::{BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use outgate_lab::{Daemon, Namespace, Origin, Request, wait_for};
use ring::hmac;
use serde_json::Value;

use crate::support::live::*;
use crate::support::*;

const KEY: &[u8] = b"a secret that only the lab knows";
const RECEIVER: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 8098);
const LISTENER: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 8099);
const POLICY: &str = "ask: ['*.example.test']";

/// Writes a config whose webhook has these keys beside, or in place of, the usual ones.
fn configure(lab: &Lab, keys: Value) -> Result<()> {
    write_policy(lab, lab.path("webhook.key"), format!("whsec_{}\r\n", STANDARD.encode(KEY)))?;
    let url = format!("http://{}/webhook", SocketAddr::from(RECEIVER));
    let mut webhook = json!({"url": url, "secret_file": "webhook.key"});
    webhook.as_object_mut().context("no map")?.extend(keys.as_object().context("no map")?.clone());
    write_config(lab, json!({"approvals": {"longest": "2h", "webhook": webhook}}))
}

fn listening() -> Value {
    json!({"listen": SocketAddr::from(LISTENER)})
}

/// A receiver on the host's loopback.
fn receiver(
    lab: &Lab,
    respond: impl Fn(&Request) -> Response + Send + Sync + 'static,
) -> Result<Origin> {
    Ok(lab.serve_in(lab.host(), RECEIVER, move |client| client.answer(&respond))?)
}

fn body(request: &Request) -> Value {
    serde_json::from_slice(&request.body).expect("a message is JSON")
}

/// The first attempt at the message of this type about `host`.
fn message(receiver: &Origin, kind: &str, host: &str) -> Result<Request> {
    let is_it = |it: &Request| body(it)["type"] == kind && body(it)["data"]["host"] == host;
    Ok(wait_for(&format!("{kind} for {host}"), || receiver.requests().into_iter().find(is_it))?)
}

/// Sends a request to `host`, which waits for its question.
fn hold(guest: &Namespace, host: &str) -> Result<TcpStream> {
    let mut stream = guest.connect((guest.resolve(host)?, 80))?;
    stream.write_all(get(host, "/").as_bytes())?;
    Ok(stream)
}

fn response(stream: impl Read) -> Result<Response> {
    Ok(Response::read(&mut BufReader::new(stream))?)
}

/// Asks at `outgate.internal`, and returns the question's id.
fn ask(guest: &Namespace, host: &str, reason: &str) -> Result<String> {
    let body = json!({"rule": format!("{host}:80"), "reason": reason}).to_string();
    let request = http("POST /ask", &[], &body).replace("localhost", "outgate.internal");
    let reply = guest.send_http(guest.resolve("outgate.internal")?, request)?;
    let question: Value = serde_json::from_slice(&reply.body)?;
    Ok(question["id"].as_str().with_context(|| reply.text())?.into())
}

fn status(daemon: &Daemon, id: &str) -> Result<Value> {
    let reply = daemon.call("GET", &format!("/v1/approvals/{id}"), "")?;
    Ok(serde_json::from_slice::<Value>(&reply.body)?["status"].take())
}

type Headers = Vec<(&'static str, String)>;

fn signature(key: &[u8], id: &str, timestamp: &str, body: &[u8]) -> String {
    let content = [format!("{id}.{timestamp}.").as_bytes(), body].concat();
    format!("v1,{}", STANDARD.encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), &content)))
}

/// The headers of a message that was signed so many seconds ago.
fn signed(key: &[u8], age: i64, body: &str) -> Headers {
    let timestamp = (jiff::Timestamp::now().as_second() - age).to_string();
    vec![
        ("webhook-id", "msg_1".into()),
        ("webhook-signature", signature(key, "msg_1", &timestamp, body.as_bytes())),
        ("webhook-timestamp", timestamp),
    ]
}

fn http(line: &str, headers: &[(&str, String)], body: &str) -> String {
    let headers = String::from_iter(headers.iter().map(|(name, it)| format!("{name}: {it}\r\n")));
    format!(
        "{line} HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {}\r\n\r\n{body}",
        body.len()
    )
}

/// One exchange with a server on the host's loopback.
fn call(lab: &Lab, server: (Ipv4Addr, u16), request: &str) -> Result<Response> {
    let mut stream = lab.host().connect(server)?;
    stream.write_all(request.as_bytes())?;
    response(stream)
}

fn answer(verb: &str, id: &str) -> Value {
    json!({"type": format!("answer.{verb}"), "data": {"id": id, "user": "approver-1"}})
}

fn signed_post(answer: &Value) -> String {
    let body = answer.to_string();
    http("POST /answers", &signed(KEY, 0, &body), &body)
}
