//! Sandboxes on a bridge, as Docker makes them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};

use outgate_lab::Namespace;

use crate::support::guests::*;
use crate::support::*;

#[test]
fn neighbours_neither_hear_nor_reach_an_attached_sandbox() -> Result<()> {
    let lab = bridged_lab()?;
    lab.site(GOOD)?;
    let (sandbox, neighbour) = (port(&lab, 2)?, port(&lab, 3)?);
    let mut servers = Vec::new();
    for (inside, outside) in addresses(2).into_iter().zip(addresses(3)) {
        servers.push(mirror(&lab, &sandbox, (inside, 8080))?);
        servers.push(mirror(&lab, &neighbour, (outside, 8080))?);
        // Each now knows the other's MAC, so its packets need no question first.
        assert_eq!(seen_as(&neighbour, (inside, 8080))?, outside);
        assert_eq!(seen_as(&sandbox, (outside, 8080))?, inside);
    }
    let _daemon = lab.daemon(&[])?;
    cli(&lab, &format!("attach --name a --interface port2 --allow {GOOD}"))?;
    let (mut heard_outside, mut heard_inside) = (neighbour.watch()?, sandbox.watch()?);

    shout(&sandbox, "from the sandbox")?;
    shout(&neighbour, "from the neighbour")?;
    for (inside, outside) in addresses(2).into_iter().zip(addresses(3)) {
        sandbox.assert_cut((outside, 8080))?;
        knock(&neighbour, (inside, 8080))?;
        let record = json!({"reason": "inbound", "address": outside, "port": 8080});
        lab.journal().wait_for(&record)?;
    }
    // These begin with a question to the whole bridge.
    for stranger in addresses(9) {
        sandbox.assert_cut((stranger, 8080))?;
    }
    sandbox.assert_reaches(&lab, GOOD)?;

    shout(lab.host(), "from the host")?;
    wait_until("the twin broadcast", || heard_outside.saw("from the host"))?;
    assert!(heard_outside.packets().iter().all(|packet| packet.frame[6..12] != mac(2)));
    assert!(!heard_inside.saw("from the neighbour") && !heard_inside.saw("from the host"));
    assert!(servers.iter().all(|server| server.visits().len() == 1));
    Ok(())
}

#[test]
fn ingress_on_a_bridge_admits_the_host_and_the_named_neighbour_only() -> Result<()> {
    let lab = bridged_lab()?;
    let (sandbox, friend, stranger) = (port(&lab, 2)?, port(&lab, 3)?, port(&lab, 4)?);
    let rules = ["host", "10.200.0.3/32", "fd00::3/128"];
    let rules = rules.map(|from| format!("{{from: '{from}', ports: [8080]}}")).join(", ");
    name_policy(&lab, "server", &format!("ingress: [{rules}]"))?;
    let mut servers = Vec::new();
    for inside in addresses(2) {
        servers.push(mirror(&lab, &sandbox, (inside, 8080))?);
        seen_as(&stranger, (inside, 8080))?;
    }
    let _daemon = lab.daemon(&[])?;
    cli(&lab, "attach --name a --interface port2 --policy server")?;

    for (family, server) in servers.iter().enumerate() {
        let to = (server.address(), 8080);
        assert_eq!(seen_as(lab.host(), to)?, addresses(1)[family]);
        assert_eq!(seen_as(&friend, to)?, addresses(3)[family]);
        knock(&stranger, to)?;
        let record = json!({"reason": "inbound", "address": addresses(4)[family], "port": 8080});
        lab.journal().wait_for(&record)?;
        assert_eq!(server.visits().len(), 3);
    }
    Ok(())
}

#[test]
fn passthrough_works_from_a_bridge_in_both_families() -> Result<()> {
    let lab = bridged_lab()?;
    let (sandbox, _daemon) = (port(&lab, 2)?, lab.daemon(&[])?);
    let holes = "--passthrough 10.200.0.1:8080 --passthrough [fd00::1]:8080";
    cli(&lab, &format!("attach --name a --interface port2 {holes}"))?;
    for (host, inside) in addresses(1).into_iter().zip(addresses(2)) {
        mirror(&lab, lab.host(), (host, 8080))?;
        assert_eq!(seen_as(&sandbox, (host, 8080))?, inside);
    }
    Ok(())
}

fn bridged_lab() -> Result<Lab> {
    let lab = lab_with_ipv6()?;
    lab.host().bridge("br0")?;
    lab.host().set_mac("br0", mac(1))?;
    lab.host().add_address("br0", "10.200.0.1/24")?;
    lab.host().add_address("br0", "fd00::1/64")?;
    Ok(lab)
}

/// A namespace behind the bridge's port `portN`.
fn port(lab: &Lab, n: u8) -> Result<Namespace> {
    let (guest, link, [v4, v6]) = (Namespace::new()?, format!("port{n}"), addresses(n));
    lab.host().veth(&link, &guest, "eth0")?;
    lab.host().join_bridge(&link, "br0")?;
    guest.set_mac("eth0", mac(n))?;
    guest.add_address("eth0", &format!("{v4}/24"))?;
    guest.add_address("eth0", &format!("{v6}/64"))?;
    guest.add_route("0.0.0.0/0", addresses(1)[0])?;
    guest.add_route("::/0", addresses(1)[1])?;
    Ok(guest)
}

fn shout(from: &Namespace, text: &str) -> Result<()> {
    let socket = from.enter(|| UdpSocket::bind("0.0.0.0:0"))??;
    socket.set_broadcast(true)?;
    socket.send_to(text.as_bytes(), "10.200.0.255:9")?;
    Ok(())
}

fn addresses(n: u8) -> [IpAddr; 2] {
    [Ipv4Addr::new(10, 200, 0, n).into(), Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, n.into()).into()]
}

fn mac(n: u8) -> [u8; 6] {
    [2, 0, 0, 0, 0, n]
}
