//! `deploy/kubernetes` on a real API server, scheduler, kubelet and containerd.

mod cluster;

use std::fs;

use anyhow::{Context, Result};
use outgate_lab::Lab;
use serde_json::{Value, json};

use self::cluster::Cluster;

#[test]
fn pods_are_guarded_from_the_install_to_the_uninstall() -> Result<()> {
    let lab = Lab::builder(OUTGATE).build()?;
    let (_, bad) = (lab.site(GOOD)?, lab.site(BAD)?);
    let cluster = prepare(&lab, "/etc/cni/net.d")?;
    cluster.run_pod("agents", "older")?;
    cluster.roll_out("manifests")?;

    // A new pod is guarded, and its probe gets in. An older one is not, and nor is an exempt one.
    cluster.run_pod("agents", "first")?;
    assert!(cluster.reaches("agents", "first", GOOD)?);
    assert!(!cluster.reaches("agents", "first", BAD)?);
    assert!(!cluster.reaches("agents", "first", &bad.address().to_string())?);
    cluster.run_pod("default", "unlisted")?;
    assert!(!cluster.reaches("default", "unlisted", GOOD)?);
    assert_eq!(bad.visits().len(), 0);
    for (event, host, verdict) in [("connect", GOOD, "allow"), ("dns", BAD, "deny")] {
        let pattern = json!({ "event": event, "host": host, "verdict": verdict, "node": "node-1" });
        let labels = &lab.journal().wait_for(&pattern)?["labels"];
        assert_eq!([&labels["namespace"], &labels["pod"]], ["agents", "first"]);
    }
    cluster.run_pod("kube-system", "exempt")?;
    assert!(cluster.reaches("kube-system", "exempt", BAD)?);
    assert!(cluster.reaches("agents", "older", BAD)?);
    the_daemons_container_has_its_tools_and_landlock(&cluster)?;
    a_service_is_reached_by_its_full_name(&lab, &cluster)?;
    a_change_of_policy_needs_no_restart(&lab, &cluster)?;

    // With no daemon, guarded pods are closed and no new one starts, except where it is exempt.
    cluster.kubectl("-n outgate delete daemonset outgate --cascade=foreground")?;
    assert!(!cluster.reaches("agents", "first", &bad.address().to_string())?);
    cluster.create_pod("agents", "waiting", json!({}))?;
    cluster.until("-n agents get events", "outgate")?;
    cluster.run_pod("kube-system", "meanwhile")?;
    assert!(cluster.kubectl("-n agents get pod waiting")?.contains("ContainerCreating"));

    // The next daemon, in a new container, takes them over.
    cluster.roll_out("manifests")?;
    cluster.until("-n agents get pod waiting", "1/1")?;
    for pod in ["first", "waiting"] {
        assert!(cluster.reaches("agents", pod, GOOD)?);
        assert!(!cluster.reaches("agents", pod, BAD)?);
    }

    cluster.roll_out("manifests/uninstall")?;
    assert!(!cluster.path("opt/cni/bin/outgate").exists());
    assert_eq!(fs::read_dir(cluster.path("net.d"))?.count(), 1);
    cluster.run_pod("agents", "later")?;
    assert!(cluster.reaches("agents", "later", BAD)?);
    assert!(cluster.reaches("agents", "first", GOOD)?);
    assert!(!cluster.reaches("agents", "first", BAD)?);
    cluster.kubectl("-n agents delete pod waiting --timeout=2m")?;

    cluster.roll_out("manifests/uninstall-open")?;
    cluster.kubectl("delete -k manifests --timeout=2m")?;
    assert!(cluster.reaches("agents", "first", BAD)?);
    Ok(())
}

#[test]
fn a_gated_node_starts_no_pod_before_the_plugin() -> Result<()> {
    let lab = Lab::builder(OUTGATE).build()?;
    let (_, bad) = (lab.site(GOOD)?, lab.site(BAD)?);
    let cluster = prepare(&lab, "/etc/cni/net.d/outgate.d")?;
    // Not even one that passes the scheduler by.
    cluster.create_pod("agents", "eager", json!({ "nodeName": "node-1" }))?;
    cluster.until("-n agents get events", "NetworkNotReady")?;

    cluster.roll_out("manifests")?;
    cluster.until("-n agents get pod eager", "1/1")?;
    assert!(cluster.reaches("agents", "eager", GOOD)?);
    assert!(!cluster.reaches("agents", "eager", BAD)?);
    assert_eq!(bad.visits().len(), 0);

    let refusal = cluster.create_pod("agents", "host", json!({ "hostNetwork": true })).err();
    assert!(refusal.is_some_and(|error| format!("{error:#}").contains("violates PodSecurity")));

    cluster.roll_out("manifests/uninstall")?;
    cluster.run_pod("agents", "later")?;
    assert!(cluster.reaches("agents", "later", BAD)?);
    Ok(())
}

fn the_daemons_container_has_its_tools_and_landlock(cluster: &Cluster) -> Result<()> {
    let inside =
        |words| cluster.kubectl(&format!("-n outgate exec daemonset/outgate -- outgate {words}"));
    assert!(inside("ps")?.contains("agents.first."));
    assert!(inside("log --denied")?.contains(BAD));
    // It fails for want of runc, which only `outgate run` needs.
    let report = inside("doctor").unwrap_or_else(|error| format!("{error:#}"));
    assert!(report.lines().any(|it| it.starts_with("ok") && it.contains("landlock")), "{report}");
    Ok(())
}

/// The lab has no kube-proxy, so a site at a service's address stands in for one.
fn a_service_is_reached_by_its_full_name(lab: &Lab, cluster: &Cluster) -> Result<()> {
    lab.site_at("tools.agents.svc.cluster.local", [10, 96, 0, 20])?;
    let other = lab.site_at("vault.agents.svc.cluster.local", [10, 96, 0, 21])?;
    assert!(cluster.reaches("agents", "first", "tools.agents.svc.cluster.local")?);
    assert!(!cluster.reaches("agents", "first", "vault.agents.svc.cluster.local")?);
    // The search list resolves a short name, but the request then names a host that no rule has.
    assert!(!cluster.reaches("agents", "first", "tools")?);
    lab.journal().wait_for(&json!({ "protocol": "http", "host": "tools", "verdict": "deny" }))?;
    assert_eq!(other.visits().len(), 0);
    Ok(())
}

fn a_change_of_policy_needs_no_restart(lab: &Lab, cluster: &Cluster) -> Result<()> {
    const ADDED: &str = "added.example.com";
    lab.site(ADDED)?;
    let pods: Value = serde_json::from_str(&cluster.kubectl("-n outgate get pods -o json")?)?;
    let pod = pods["items"][0]["metadata"]["name"].as_str().context("no pod")?;
    let metrics = format!("get --raw /api/v1/namespaces/outgate/pods/{pod}:9464/proxy/metrics");
    let hash = || {
        let hash = lab.outgate().args(["policy", "hash", "--policy-dir"]);
        let hash = hash.arg(cluster.path("manifests/base/policies")).arg("--ceiling");
        let hash = hash.arg(cluster.path("manifests/base/ceiling.yaml")).arg("--config");
        hash.arg(cluster.path("manifests/base/config.yaml")).read()
    };
    let before = hash()?;
    cluster.until(&metrics, before.trim())?;
    assert!(!cluster.reaches("agents", "first", ADDED)?);

    edit(cluster, "policies/agent.yaml", "allow:\n", &format!("allow:\n  - {ADDED}\n"))?;
    cluster.kubectl("apply -k manifests")?;
    assert_ne!(hash()?, before);
    cluster.until(&metrics, hash()?.trim())?;
    assert!(cluster.reaches("agents", "first", ADDED)?);
    let restarts = "jsonpath={.status.containerStatuses[*].restartCount}";
    assert_eq!(cluster.kubectl(&format!("-n outgate get pod {pod} -o {restarts}"))?, "0 0");
    Ok(())
}

/// A node with a primary network, the namespace `agents`, and manifests that are not yet applied.
fn prepare<'a>(lab: &'a Lab, conf_dir: &str) -> Result<Cluster<'a>> {
    let cluster = Cluster::start(lab, conf_dir)?;
    let primary = json!({
        "cniVersion": "1.0.0",
        "name": "pods",
        "type": "bridge",
        "isDefaultGateway": true,
        "ipam": { "type": "host-local", "subnet": "10.244.0.0/24" },
    });
    fs::write(cluster.path("net.d/10-pods.conf"), primary.to_string())?;
    // The only difference from what is shipped: the lab's internet is in a documentation range.
    edit(&cluster, "config.yaml", "version: 1\n", "version: 1\npublic_range: [203.0.113.0/24]\n")?;
    cluster.kubectl("create namespace agents")?;
    cluster.kubectl("label namespace agents pod-security.kubernetes.io/enforce=baseline")?;
    Ok(cluster)
}

fn edit(cluster: &Cluster, file: &str, old: &str, new: &str) -> Result<()> {
    let path = cluster.path("manifests/base").join(file);
    Ok(fs::write(&path, fs::read_to_string(&path)?.replacen(old, new, 1))?)
}

const OUTGATE: &str = env!("CARGO_BIN_EXE_outgate");
/// The shipped policy allows the first.
const GOOD: &str = "api.example.com";
const BAD: &str = "paste.example.com";
