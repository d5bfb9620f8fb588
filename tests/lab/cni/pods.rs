//! What a pod gets: its policy, probes, cluster DNS and services.

use std::os::unix::fs::symlink;

use hickory_proto::rr::RecordType::A;

use super::*;

#[test]
fn on_a_bridge_the_node_probes_a_pod_and_nobody_else_gets_in() -> Result<()> {
    only_the_node_gets_in("bridge")
}

#[test]
fn on_ptp_the_node_probes_a_pod_and_nobody_else_gets_in() -> Result<()> {
    only_the_node_gets_in("ptp")
}

fn only_the_node_gets_in(kind: &str) -> Result<()> {
    let lab = lab_with_ipv6()?;
    let (_good, bad, _daemon) = (lab.site(GOOD)?, lab.site(BAD)?, node(&lab, &[])?);
    let entry = main_entry(&lab, kind, true);
    let pod = Pod::open_with(&lab, &entry, "agents/web/1")?;
    let neighbour = Pod::open_with(&lab, &entry, "infra/dns/2")?;
    assert_eq!(pod.ours("ADD", json!({}))?, pod.result);

    pod.assert_tls_denied(&lab, BAD, bad.address());
    pod.assert_reaches(&lab, GOOD)?;
    assert!(bad.visits().is_empty());
    let record = lab.journal().wait_for(&json!({"event": "connect", "host": GOOD}))?;
    let labels = ["namespace", "pod", "uid"].map(|key| record["labels"][key].clone());
    assert_eq!(labels, ["agents", "web", "uid-1"]);

    let server = mirror(&lab, &pod.network, (std::net::Ipv6Addr::UNSPECIFIED, 8080))?;
    assert_eq!(pod.addresses().len(), 2);
    for address in pod.addresses() {
        knock(&neighbour.network, (address, 8080))?;
        seen_as(lab.host(), (address, 8080))?;
    }
    assert_eq!(server.visits().len(), 2);
    Ok(())
}

#[test]
fn probes_stay_within_the_ceiling_and_outlast_a_change_of_policy() -> Result<()> {
    let lab = lab()?;
    live::write_policy(&lab, lab.path("ceiling.yaml"), "ingress: [{from: host, ports: [8080]}]")?;
    let _daemon = node(&lab, &["--ceiling", &lab.path("ceiling.yaml").to_string_lossy()])?;
    let pod = Pod::guarded(&lab, "ptp", "unmapped/web/1")?;
    let name = cli_json(&lab, "ps")?[0]["name"].clone();
    cli(&lab, &format!("policy set {} wide", name.as_str().context("no name")?))?;
    let address = pod.addresses()[0];
    mirror(&lab, &pod.network, (address, 8080))?;
    let other = mirror(&lab, &pod.network, (address, 9090))?;

    seen_as(lab.host(), (address, 8080))?;
    knock(lab.host(), (address, 9090))?;
    lab.journal().wait_for(&json!({"direction": "in", "verdict": "deny"}))?;
    assert!(other.visits().is_empty());
    Ok(())
}

#[test]
fn the_namespace_decides_and_an_annotation_chooses_only_among_its_policies() -> Result<()> {
    let lab = lab()?;
    let (_good, wide, _daemon) = (lab.site(GOOD)?, lab.site(WIDE)?, node(&lab, &[])?);
    let stranger = Pod::open(&lab, "ptp", "other/a/1")?;
    stranger.assert_fails("ADD", asking("wide"), 101, "no policy is offered")?;
    assert_eq!(stranger.ours("ADD", json!({}))?, stranger.result);
    stranger.assert_tls_denied(&lab, WIDE, wide.address());
    assert!(wide.visits().is_empty());

    let chooser = Pod::open(&lab, "ptp", "agents/b/2")?;
    chooser.assert_fails("ADD", asking("root"), 101, "the choices are: agent, wide")?;
    assert_eq!(chooser.ours("ADD", asking("wide"))?, chooser.result);
    chooser.assert_reaches(&lab, WIDE)?;
    dns::assert_blocked(&chooser.ask(GOOD, A)?);
    Pod::guarded(&lab, "ptp", "ci-17/c/3")?.assert_reaches(&lab, WIDE)?;

    let exempt = Pod::guarded(&lab, "ptp", "infra/d/4")?;
    exempt.assert_fails("ADD", asking("wide"), 101, "exempt")?;
    Leaks::watch(&lab)?.assert_open(&exempt.network, "exempt")
}

#[test]
fn running_pods_follow_the_mapping_and_a_bad_one_changes_nothing() -> Result<()> {
    let lab = lab()?;
    let (_good, _wide, daemon) = (lab.site(GOOD)?, lab.site(WIDE)?, node(&lab, &[])?);
    let (plain, chooser) =
        (Pod::guarded(&lab, "ptp", "agents/a/1")?, Pod::open(&lab, "ptp", "agents/b/2")?);
    assert_eq!(chooser.ours("ADD", asking("agent"))?, chooser.result);
    // As the kubelet updates a ConfigMap.
    let swap = |version: &str, text: &str| {
        live::write_policy(&lab, lab.path(version), text)?;
        symlink(version, lab.path("next"))?;
        anyhow::Ok(fs::rename(lab.path("next"), lab.path("config.yaml"))?)
    };

    for (version, text, complaint) in [
        ("v1", "kubernetes: {namespace: {}}", "namespaces"),
        ("v2", "", "kubernetes: {}"),
        ("v3", "kubernetes: {namespaces: {agents: [absent, agent]}}", "absent.yaml"),
    ] {
        swap(version, text)?;
        assert_contains(&daemon.call("POST", "/v1/reload", "")?.text(), complaint);
        plain.assert_reaches(&lab, GOOD)?;
    }

    swap("v4", "kubernetes: {namespaces: {agents: wide}}")?;
    let updates = || lab.journal().find(&json!({"action": "update"})).into_iter();
    wait_until("both pods move", || updates().filter(|it| it["sandbox"].is_string()).count() == 2)?;
    plain.assert_reaches(&lab, WIDE)?;
    for (pod, name) in [(&plain, GOOD), (&chooser, GOOD), (&chooser, WIDE)] {
        dns::assert_blocked(&pod.ask(name, A)?);
    }
    Ok(())
}

#[test]
fn a_pod_whose_sandbox_is_made_again_keeps_its_quarantine_and_its_spending() -> Result<()> {
    let lab = lab()?;
    let (good, _daemon) = (live::echo(&lab, GOOD)?, node(&lab, &[])?);
    name_policy(&lab, "agent", &format!("allow: [{RAW}]\nlimits: {{upload: 1 kB}}"))?;
    // The kubelet gives each sandbox a new id, and the pod keeps its uid.
    let sandbox = |id: &str, uid: &str| {
        let mut pod = Pod::open(&lab, "ptp", &format!("agents/web/{id}"))?;
        pod.arguments = pod.arguments.replace(&format!("uid-{id}"), uid);
        assert_eq!(pod.ours("ADD", json!({}))?, pod.result);
        let name = cli_json(&lab, "ps")?[0]["name"].as_str().context("no name")?.to_owned();
        anyhow::Ok((pod, name))
    };
    let (first, name) = sandbox("1", "one")?;
    assert_echoes(&live::open(&first.network, GOOD)?, [0; 900])?;
    cli(&lab, &format!("quarantine {name}"))?;
    first.ours("DEL", json!({}))?;

    let (again, name) = sandbox("2", "one")?;
    live::assert_refused(&again.network, &good)?;
    cli(&lab, &format!("release {name}"))?;
    assert_is_reset(assert_echoes(&live::open(&again.network, GOOD)?, [0; 100]));
    cli(&lab, &format!("quarantine {name}"))?;
    again.ours("DEL", json!({}))?;

    assert_echoes(&live::open(&sandbox("3", "another")?.0.network, GOOD)?, [0; 900])
}

#[test]
fn a_cluster_ip_opens_by_a_private_rule_unless_a_guarded_pod_is_behind_it() -> Result<()> {
    let lab = lab()?;
    // As kube-proxy writes it.
    let translate = |from: &str, to: IpAddr| {
        let rule = format!("-t nat -A OUTPUT -d {from} -j DNAT --to-destination {to}");
        lab.host().command(format!("{TOOLS}/bin/iptables")).args(rule.split(' ')).read()
    };
    let node_local_dns = "169.254.20.10";
    translate(node_local_dns, Lab::RESOLVER.into())?;
    let _daemon = node(&lab, &["--resolver", node_local_dns])?;
    let rule = "{host: '*.svc.cluster.test', ports: [5432], private: [10.96.0.0/12]}";
    name_policy(&lab, "agent", &format!("allow: [{rule}]"))?;
    let client = Pod::guarded(&lab, "ptp", "agents/client/1")?;
    let service = |backend: &Pod, name: &str, cluster_ip: &str| -> Result<_> {
        let address = backend.addresses()[0];
        lab.resolver().set(name, [cluster_ip.parse()?]);
        translate(cluster_ip, address)?;
        let reply = client.ask_at(node_local_dns.parse::<IpAddr>()?, &dns::query(name, A)?)?;
        Ok((dns::addresses(&reply)[0], mirror(&lab, &backend.network, (address, 5432))?))
    };

    let (open, guarded) =
        (Pod::guarded(&lab, "ptp", "infra/db/2")?, Pod::guarded(&lab, "ptp", "agents/db/3")?);
    let (cluster_ip, _) = service(&open, "db.infra.svc.cluster.test", "10.96.0.20")?;
    seen_as(&client.network, (cluster_ip, 5432))?;

    let (cluster_ip, backend) = service(&guarded, "db.agents.svc.cluster.test", "10.96.0.21")?;
    let _attempt = client.connect((cluster_ip, 5432))?;
    lab.journal().wait_for(&json!({"direction": "in", "verdict": "deny"}))?;
    assert!(backend.visits().is_empty());
    Ok(())
}
