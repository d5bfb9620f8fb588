//! Exporting to OpenSearch, and finding the records there.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Output;

use anyhow::Result;
use outgate_lab::Namespace;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::server::{Server, installed};

#[test]
fn records_are_stored_once_and_can_be_searched() -> Result<()> {
    let cluster = Cluster::start()?;
    let template = json!({ "index_patterns": ["logs-*"], "data_stream": {} });
    cluster.call("PUT", "_index_template/logs", &template)?;

    // The second exporter has a cursor of its own, and meets a conflict at every record.
    for name in ["first", "again"] {
        let output = cluster.export("", name, "ecs")?;
        assert!(output.status.success(), "{output:?}");
        assert_eq!(cluster.count("logs-outgate-default", "*")?, 13);
    }
    let denied = "event.type:denied AND dns.question.name:paste.example.com";
    assert_eq!(cluster.count("logs-outgate-default", denied)?, 1);
    assert_eq!(cluster.count("logs-outgate-default", "_id:\"9f3a6c1d5e7b2048-7\"")?, 1);

    for format in ["json", "ocsf", "ocsf-1.1"] {
        let stream = format!("logs-{format}");
        let output = cluster.export(&stream, &format.replace('.', "-"), format)?;
        assert!(output.status.success(), "{output:?}");
        assert_eq!(cluster.count(&stream, "*")?, 13, "{format}");
    }

    // One record has a path, which this index cannot take. It must not hold up the others.
    let mappings = json!({ "mappings": { "properties": { "path": { "type": "long" } } } });
    cluster.call("PUT", "strict", &mappings)?;
    let output = cluster.export("strict", "strict", "json")?;
    assert_eq!(cluster.count("strict", "*")?, 12);
    assert!(format!("{output:?}").contains("mapper_parsing_exception"), "{output:?}");

    // A closed index keeps the records waiting.
    cluster.call("PUT", "closed", &json!({}))?;
    cluster.call("POST", "closed/_close", &Value::Null)?;
    assert!(!cluster.export("closed", "closed", "ecs")?.status.success());
    cluster.call("POST", "closed/_open", &Value::Null)?;
    assert!(cluster.export("closed", "closed", "ecs")?.status.success());
    assert_eq!(cluster.count("closed", "*")?, 13);
    Ok(())
}

struct Cluster {
    _server: Server,
    network: Namespace,
    state: TempDir,
    _home: TempDir,
}

impl Cluster {
    fn start() -> Result<Self> {
        let (network, state, home) = (Namespace::new()?, TempDir::new()?, TempDir::new()?);
        fs::create_dir(state.path().join("audit"))?;
        fs::copy(JOURNAL, state.path().join("audit").join(SEGMENT))?;

        // OpenSearch will not run as root and writes beside its program, so it gets a copy.
        let prefix = installed("opensearch");
        let sources = [prefix.join("libexec/opensearch"), prefix.join("lib")];
        network.command("cp").arg("-a").args(sources).arg(home.path()).read()?;
        let owner = format!("{NOBODY}:{NOBODY}");
        network.command("chown").args(["-R", &owner]).arg(home.path()).read()?;

        let command = network
            .command(home.path().join("opensearch/bin/opensearch"))
            .args(SETTINGS.map(|setting| format!("-E{setting}")))
            .env("OPENSEARCH_JAVA_HOME", home.path().join("lib/jvm"))
            .env("OPENSEARCH_JAVA_OPTS", "-Xms512m -Xmx512m -XX:TieredStopAtLevel=1")
            .env("OPENSEARCH_TMPDIR", home.path())
            .with(|it| it.uid(NOBODY).gid(NOBODY).current_dir(&home));
        let health = "_cluster/health?wait_for_status=yellow";
        let ready = || call(&network, "GET", health, &Value::Null).is_ok();
        let server = Server::start(command, &state.path().join("opensearch.log"), ready)?;
        Ok(Self { _server: server, network, state, _home: home })
    }

    fn export(&self, index: &str, name: &str, format: &str) -> Result<Output> {
        let command = self.network.command(env!("CARGO_BIN_EXE_outgate")).args(["log", "export"]);
        let to = format!("elastic+{URL}/{index}");
        let command = command.args(["--to", &to, "--name", name, "--format", format]);
        Ok(command.arg("--state-dir").arg(self.state.path()).output()?)
    }

    fn count(&self, index: &str, query: &str) -> Result<Value> {
        self.call("POST", &format!("{index}/_refresh"), &Value::Null)?;
        let query = json!({ "query": { "query_string": { "query": query } } });
        Ok(self.call("POST", &format!("{index}/_count"), &query)?["count"].take())
    }

    fn call(&self, method: &str, path: &str, body: &Value) -> Result<Value> {
        call(&self.network, method, path, body)
    }
}

fn call(network: &Namespace, method: &str, path: &str, body: &Value) -> Result<Value> {
    let mut curl = network.command("curl").args(["-sS", "--fail-with-body", "--max-time", "60"]);
    if !body.is_null() {
        curl = curl.args(["--json", &body.to_string()]);
    }
    let curl = curl.args(["--noproxy", "*", "-X", method, &format!("{URL}/{path}")]);
    Ok(serde_json::from_str(&curl.read()?)?)
}

const URL: &str = "http://127.0.0.1:9200";
const NOBODY: u32 = 65534;
const SETTINGS: [&str; 3] = [
    "discovery.type=single-node",
    "network.host=127.0.0.1",
    "cluster.routing.allocation.disk.threshold_enabled=false",
];
const SEGMENT: &str = "20251225T100000.000000Z-9f3a6c1d5e7b2048-000001.jsonl";
const JOURNAL: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/audit/tests/fixtures/v1/20251225T100000.000000Z-9f3a6c1d5e7b2048-000001.jsonl"
);
