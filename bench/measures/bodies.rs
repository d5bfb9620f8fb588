//! What a rule on the body costs a request of 4 kB, beside a rule on its path alone.

use std::fs;

use anyhow::{Result, ensure};
use outgate_lab::wait_until;
use serde_json::{Value, json};

use crate::contestant::OUTGATE;
use crate::load::look_up;
use crate::nginx;
use crate::origin::Origin;
use crate::rig::{Gateway, Setup};
use crate::rounds::{Figure, Turn, Work};
use crate::table::Row;

pub(super) fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let lab = setup.lab()?;
    let (_origin, address) = nginx::origin(&lab, 443)?;
    // Many rounds would spend the default share.
    fs::write(lab.path("config.yaml"), "{upstream_ca: cert.pem, journal_share: 2 GB}")?;
    let gateway = Gateway::start(&lab)?;
    let attach = |name: &str, subnet, lists: &str| {
        let guest = setup.guest(&lab, name, subnet)?;
        gateway.attach_with(name, &format!("allow: {{host: {}, {lists}}}", Origin::NAME))?;
        look_up(&guest, address).map(|()| guest)
    };
    let by_path = attach("path", 0, "http: {methods: POST, path: /page}")?;

    let (mut rows, file) = (Vec::new(), lab.path("body.json"));
    for ((key, lists, body), subnet) in KINDS.into_iter().zip(1..) {
        let guests = [&by_path, &attach(key, subnet, lists)?];
        let padding = BODY_BYTES - body("").to_string().len();
        fs::write(&file, body(&PROSE.repeat(100)[..padding]).to_string())?;
        ensure!(fs::metadata(&file)?.len() == BODY_BYTES as u64);
        let work = Work {
            measure: format!("Requests of 4 kB under `{key}`"),
            amount: REQUESTS as f64,
            figure: Figure::Rate("a second"),
            cpu: ("µs each", 1e6),
        };
        rows.extend(work.compare(setup.rounds, &["Outgate, by path", OUTGATE], |index| {
            let load = || {
                nginx::load(guests[index], (address, 443).into(), "http/1.1", REQUESTS, Some(&file))
            };
            Turn::take(&gateway.processes, load)
        })?);
    }
    let made = (2 * KINDS.len() * REQUESTS * (setup.rounds + 1)) as u64;
    let recorded = json!({ "event": "request", "verdict": "allow", "status": 200 });
    wait_until("the journal have each request", || lab.journal().count(&recorded) == made)?;
    Ok(rows)
}

/// A short conversation with four tools: about 170 keys and values.
fn model_request(text: &str) -> Value {
    let field = json!({"type": "string", "description": "A path in the repository"});
    let schema = json!({"type": "object", "properties": {"path": field}, "required": ["path"]});
    let tool = |name| json!({"name": name, "description": PROSE, "input_schema": schema});
    let turn = |role| json!({"role": role, "content": [{"type": "text", "text": format!("{PROSE}\n\"{PROSE}\"\n")}]});
    json!({
        "model": "small-1",
        "max_tokens": 1024,
        "stream": true,
        "system": text,
        "tools": (["read", "write", "list", "search"].map(tool)),
        "messages": (["user", "assistant", "user", "assistant", "user"].map(turn)),
    })
}

fn tool_call(text: &str) -> Value {
    let arguments = json!({"repo": "acme/app", "title": PROSE, "body": text, "labels": ["bug"]});
    let params = json!({"name": "create_issue", "arguments": arguments});
    json!({"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": params})
}

fn mutation(text: &str) -> Value {
    let query = "mutation Comment($input: AddCommentInput!) { addComment(input: $input) { \
        subject { id } commentEdge { node { ...Shown } } } } \
        fragment Shown on IssueComment { id url createdAt author { login } }";
    json!({"query": query, "operationName": "Comment", "variables": {"input": {"subjectId": "I_1", "body": text}}})
}

type Kind = (&'static str, &'static str, fn(&str) -> Value);

/// The key of each kind of rule, such a rule, and a body for it that holds some text.
const KINDS: [Kind; 3] = [
    (
        "json",
        "http: {methods: POST, path: /page, json: {/model: small-*, /tools/*/type: {not: web_*}}}",
        model_request,
    ),
    (
        "mcp",
        "mcp: {path: /page, tools: [search_*, {name: create_issue, arguments: {/repo: acme/app}}]}",
        tool_call,
    ),
    ("graphql", "graphql: {path: /page, query: '*', mutation: addComment}", mutation),
];
const PROSE: &str =
    "The build fails on the second run, since the cache keeps a file that the first one removed. ";
const BODY_BYTES: usize = 4096;
const REQUESTS: usize = 20_000;
