//! A real cluster of one node, on the lab's host.

use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Result, bail, ensure};
use outgate_lab::{Command, Lab};
use serde_json::{Value, json};

use crate::server::installed;

pub(super) struct Cluster<'a> {
    lab: &'a Lab,
    node: Child,
}

impl<'a> Cluster<'a> {
    /// Starts a node whose runtime takes its CNI configs from `conf_dir`, and which has none yet.
    pub(super) fn start(lab: &'a Lab, conf_dir: &str) -> Result<Self> {
        let home = lab.path("node");
        for folder in ["net.d", "opt/cni"] {
            fs::create_dir_all(home.join(folder))?;
        }
        let copy = |from: &Path, to| lab.host().command("cp").arg("-rL").arg(from).arg(to).read();
        copy(&installed("cni/plugins"), home.join("opt/cni/bin"))?;
        copy(&Path::new(REPOSITORY).join("deploy/kubernetes"), home.join("manifests"))?;
        let containerd = include_str!("containerd.toml").replace("CONF_DIR", conf_dir);
        fs::write(home.join("containerd.toml"), containerd)?;
        fs::write(home.join("kubelet.yaml"), include_str!("kubelet.yaml"))?;
        fs::write(home.join("kubeconfig"), include_str!("kubeconfig.yaml"))?;

        let log = fs::File::create(home.join("node.log"))?;
        let errors = log.try_clone()?;
        let node = program(lab, "sh")
            .arg(Path::new(REPOSITORY).join("tests/interop/kubernetes/node.sh"))
            .env("NODE_ADDRESS", Lab::HOST.to_string())
            .env("IMAGE_BINARY", env::var_os("TEST_IMAGE_BINARY").unwrap_or(super::OUTGATE.into()))
            .with(|it| it.stdin(Stdio::piped()).stdout(log).stderr(errors))
            .spawn()?;
        let mut cluster = Self { lab, node };
        while !home.join("ready").exists() {
            // Each of the script's own waits is bounded.
            ensure!(cluster.node.try_wait()?.is_none(), "no node:\n{}", cluster.report());
            thread::sleep(POLL_INTERVAL);
        }
        Ok(cluster)
    }

    /// A path in the node's folder. It has `manifests/`, and the node's `net.d/` and `opt/`.
    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.lab.path("node").join(name)
    }

    /// Runs kubectl with these words.
    pub(super) fn kubectl(&self, words: &str) -> Result<String> {
        Ok(program(self.lab, "kubectl").args(words.split(' ')).read()?)
    }

    /// Applies one of the kustomizations, and waits until every node runs it.
    pub(super) fn roll_out(&self, folder: &str) -> Result<()> {
        self.kubectl(&format!("apply --warnings-as-errors --validate=strict -k {folder}"))?;
        self.await_rollout()
    }

    pub(super) fn await_rollout(&self) -> Result<()> {
        self.until("-n outgate rollout status daemonset/outgate --watch=false", "successfully")
    }

    /// Creates a pod that serves its own readiness probe, once its namespace can take one.
    pub(super) fn create_pod(&self, namespace: &str, name: &str, more: Value) -> Result<String> {
        let mut pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": { "namespace": namespace, "name": name },
            "spec": more,
        });
        pod["spec"]["automountServiceAccountToken"] = false.into();
        pod["spec"]["terminationGracePeriodSeconds"] = 1.into();
        pod["spec"]["containers"] = json!([{
            "name": "main",
            "image": "busybox:1",
            "command": ["sh", "-c", "echo ok >/index.html; exec httpd -f -p 8080 -h /"],
            "readinessProbe": { "httpGet": { "port": 8080 }, "periodSeconds": 1 },
        }]);
        fs::write(self.path("pod.json"), pod.to_string())?;
        self.until(&format!("-n {namespace} get serviceaccounts"), "default")?;
        self.kubectl("create -f pod.json")
    }

    /// Creates a pod, and waits until its probe has passed.
    pub(super) fn run_pod(&self, namespace: &str, name: &str) -> Result<()> {
        self.create_pod(namespace, name, json!({}))?;
        self.until(&format!("-n {namespace} get pod {name}"), "1/1")
    }

    /// Whether a pod gets the page of the lab's site of this name. Only wget's own failure is a no.
    pub(super) fn reaches(&self, namespace: &str, pod: &str, host: &str) -> Result<bool> {
        let page = program(self.lab, "kubectl")
            .args(["-n", namespace, "exec", pod, "--", "sh", "-c"])
            .arg(format!("timeout 5 wget -qO- http://{host}/ || echo failed"))
            .read()?;
        Ok(page.starts_with("hello from"))
    }

    /// Waits until kubectl prints `part`.
    pub(super) fn until(&self, words: &str, part: &str) -> Result<()> {
        let what = format!("{part:?} from kubectl {words}");
        self.wait(&what, || self.kubectl(words).is_ok_and(|text| text.contains(part)))
    }

    pub(super) fn wait(&self, what: &str, condition: impl Fn() -> bool) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        while !condition() {
            if Instant::now() > deadline {
                bail!("gave up waiting for {what}\n{}", self.report());
            }
            thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }

    fn report(&self) -> String {
        let script = "tail -n 15 node.log log/kubelet.log log/containerd.log log/pods/*/*/*.log;
            kubectl get nodes,pods,events --all-namespaces";
        let output = program(self.lab, "sh").args(["-c", script]).output();
        output.map(|it| String::from_utf8_lossy(&it.stdout).into_owned()).unwrap_or_default()
    }
}

impl Drop for Cluster<'_> {
    fn drop(&mut self) {
        // This closes its input first, which is what ends it.
        let _ = self.node.wait();
    }
}

/// A program in the node's folder, which can know of no cluster but ours.
fn program(lab: &Lab, name: &str) -> Command {
    let tools = ["kubernetes/bin", "docker/usr/bin"].map(|it| installed(it).display().to_string());
    lab.host()
        .command(name)
        .with(|it| it.env_clear().current_dir(lab.path("node")))
        .env("PATH", format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", tools.join(":")))
        .env("HOME", lab.path("node"))
        .env("KUBECONFIG", lab.path("node/kubeconfig"))
}

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");
const PATIENCE: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(500);
