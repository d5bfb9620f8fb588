//! `outgate cni install` and `uninstall` on folders, and the files of `deploy/kubernetes`.

#![allow(clippy::unwrap_used, reason = "the helpers of tests fail the same way as tests")]

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use outgate_lab::{Process, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

#[test]
fn the_first_config_is_copied_whole_with_the_plugin_last() {
    let node = Node::new();
    let primary = json!({
        "cniVersion": "1.0.0", "name": "pods", "disableGC": true,
        "plugins": [{ "type": "ptp", "odd": [1, null] }, { "type": "outgate" }, { "type": "portmap" }],
    });
    node.write("net.d/10-pods.conflist", &primary);
    node.write("net.d/20-other.conf", &bridge(1500));
    node.write("net.d/05-pods.kubeconfig", "not a config");
    assert_eq!(node.status("install --check"), 1);
    assert!(!node.path("bin").exists());

    assert_eq!(node.status("install"), 0);
    let entry = json!({
        "type": "outgate", "runtimeDir": node.path("run"), "exemptNamespaces": ["kube-system"],
        "capabilities": { "io.kubernetes.cri.pod-annotations": true },
    });
    let mut expected = primary.clone();
    expected["plugins"] = json!([primary["plugins"][0], primary["plugins"][2], entry]);
    assert_eq!(node.read(CHAINED), expected);
    assert_eq!(node.read("net.d/10-pods.conflist"), primary);
    assert!(Command::new(node.path(BINARY)).arg("-V").output().unwrap().status.success());

    let inodes = || [CHAINED, BINARY].map(|file| fs::metadata(node.path(file)).unwrap().ino());
    let before = inodes();
    assert_eq!([node.status("install"), node.status("install --check")], [0, 0]);
    assert_eq!(inodes(), before);

    assert_eq!(node.status("uninstall --check"), 1);
    assert_eq!(node.status("uninstall --keep-binary"), 0);
    assert!(node.path(BINARY).exists() && !node.path(CHAINED).exists());
    assert_eq!(["uninstall", "uninstall", "uninstall --check"].map(|it| node.status(it)), [0; 3]);
    assert_eq!(["bin", "net.d"].map(|it| fs::read_dir(node.path(it)).unwrap().count()), [0, 3]);
}

#[test]
fn a_watcher_waits_for_the_primary_follows_it_and_undoes_nothing_as_it_stops() {
    let node = Node::new();
    let mut watcher = Watcher(node.cni("install --watch").stderr(Stdio::null()).spawn().unwrap());
    wait_until("the binary", || node.path(BINARY).exists()).unwrap();
    assert!(!node.path(CHAINED).exists());

    for mtu in [1500, 1400] {
        node.write("net.d/10-pods.conf", &bridge(mtu));
        let first = json!({ "type": "bridge", "mtu": mtu });
        wait_until("the copy", || node.read(CHAINED)["plugins"][0] == first).unwrap();
    }
    node.write("config.yaml", "kubernetes: {exempt: [dns]}");
    let exempt = || node.read(CHAINED)["plugins"][1]["exemptNamespaces"].clone();
    wait_until("the new exemptions", || exempt() == json!(["dns"])).unwrap();

    Process(watcher.0.id()).signal(Signal::TERM).unwrap();
    assert!(watcher.0.wait().unwrap().success());
    let copy = node.read(CHAINED);
    assert_eq!([&copy["name"], &copy["cniVersion"]], ["pods", "0.3.1"]);
    assert!(node.path(BINARY).exists());
}

#[test]
fn a_primary_that_is_broken_gone_or_ahead_of_ours_is_an_error_and_the_copy_stays() {
    let node = Node::new();
    node.write("net.d/10-pods.conf", &bridge(1500));
    assert_eq!(node.status("install"), 0);
    let copy = node.read(CHAINED);
    fs::remove_file(node.path("net.d/10-pods.conf")).unwrap();

    for (file, text, cause) in [
        ("notes.txt", "", "no config of a primary network"),
        ("9.conflist", "{\"name\":", "9.conflist: EOF"),
        ("8.conflist", "{\"name\":\"pods\"}", "no list of `plugins`"),
        ("7.conflist", "{\"name\":\"pods\",\"plugins\":[]}", "no plugin that makes"),
        ("6.conflist", "{\"name\":\"pods\",\"plugins\":[7]}", "no `type`"),
        ("5.json", "{\"type\":\"bridge\"}", "no `name`"),
        ("0-a.conf", &bridge(1500).to_string(), "sorts before"),
    ] {
        node.write(&format!("net.d/{file}"), text);
        let output = node.cni("install").output().unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert!(String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
        assert_eq!(node.read(CHAINED), copy);
    }
}

#[test]
fn another_binary_of_the_same_size_is_replaced_and_a_gate_keeps_a_network() {
    let node = Node::new();
    node.write("net.d/10-pods.conf", &bridge(1500));
    for folder in ["bin", "net.d/outgate.d"] {
        fs::create_dir(node.path(folder)).unwrap();
    }
    let old = fs::File::create(node.path(BINARY)).unwrap();
    old.set_len(fs::metadata(OUTGATE).unwrap().len()).unwrap();
    old.set_permissions(fs::Permissions::from_mode(0o755)).unwrap();

    assert_eq!(node.status("install"), 0);
    assert!(Command::new(node.path(BINARY)).arg("-V").output().unwrap().status.success());
    let gate = || node.read("net.d/outgate.d/0-outgate.conflist");
    assert_eq!(gate()["plugins"][1]["type"], "outgate");
    assert_eq!(node.status("uninstall"), 0);
    assert_eq!(gate()["plugins"], json!([{ "type": "bridge", "mtu": 1500 }]));
}

#[test]
fn the_shipped_config_and_policies_are_valid() {
    let base = Path::new(env!("CARGO_MANIFEST_DIR")).join("deploy/kubernetes/base");
    for words in ["check --strict policies/agent.yaml", "test policies/agent.yaml"] {
        let mut command = Command::new(OUTGATE);
        command.current_dir(&base).args(["--config=config.yaml", "--ceiling=ceiling.yaml"]);
        let output = command.arg("policy").args(words.split(' ')).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
}

struct Node(TempDir);

impl Node {
    fn new() -> Self {
        let node = Self(TempDir::new().unwrap());
        fs::create_dir(node.path("net.d")).unwrap();
        node.write("config.yaml", "kubernetes: {exempt: [kube-system]}");
        node
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, text: &(impl ToString + ?Sized)) {
        fs::write(self.path(name), text.to_string()).unwrap();
    }

    /// Null if there is no such file. One that is there must be whole.
    fn read(&self, name: &str) -> Value {
        fs::read(self.path(name)).map_or(Value::Null, |it| serde_json::from_slice(&it).unwrap())
    }

    fn cni(&self, words: &str) -> Command {
        let mut command = Command::new(OUTGATE);
        command.current_dir(self.0.path()).arg("cni").args(words.split(' '));
        command.args(["--bin-dir=bin", "--conf-dir=net.d", "--config=config.yaml"]);
        command.arg("--runtime-dir").arg(self.path("run"));
        command
    }

    fn status(&self, words: &str) -> i32 {
        self.cni(words).output().unwrap().status.code().unwrap()
    }
}

struct Watcher(Child);

impl Drop for Watcher {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn bridge(mtu: u32) -> Value {
    json!({ "cniVersion": "0.3.1", "name": "pods", "type": "bridge", "mtu": mtu })
}

const OUTGATE: &str = env!("CARGO_BIN_EXE_outgate");
const BINARY: &str = "bin/outgate";
const CHAINED: &str = "net.d/0-outgate.conflist";
