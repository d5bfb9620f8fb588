//! The lab works without Outgate, so that a denial seen in it is Outgate's doing.

use std::io::{BufReader, Read, Write};
use std::net::{IpAddr, Ipv4Addr};

use outgate_lab::{Lab, Namespace, Response, Result, wait_until};

fn lab() -> Result<Lab> {
    Lab::builder("unused").ipv6().build()
}

fn fetch(from: &Namespace, address: IpAddr) -> std::io::Result<String> {
    let mut stream = from.connect((address, 80))?;
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
    Ok(Response::read(&mut BufReader::new(stream))?.text())
}

#[test]
fn real_clients_reach_the_resolver_and_the_origins() -> Result<()> {
    let lab = lab()?;
    let site = lab.site("cdn.example.test")?;
    lab.resolver().alias("www.example.test", "cdn.example.test");

    for transport in ["+notcp", "+tcp"] {
        let server = format!("@{}", Lab::RESOLVER);
        let dig =
            lab.host().command("dig").args([&server, transport, "+short", "www.example.test"]);
        assert_eq!(dig.read()?, format!("cdn.example.test.\n{}\n", site.address()));
    }
    assert_eq!(lab.resolver().names_asked(), ["www.example.test"]);

    let curl = lab.host().command("curl").args(["-qsS", "--noproxy", "*", "--cacert"]);
    let pin = format!("www.example.test:443:{}", site.address());
    let curl = curl.arg(lab.shared().join("ca.pem")).args(["--resolve", &pin]);
    assert_eq!(curl.arg("https://www.example.test/").read()?, "hello from cdn.example.test\n");
    assert_eq!(site.visits()[0].server_name.as_deref(), Some("www.example.test"));
    Ok(())
}

#[test]
fn canaries_are_within_the_hosts_reach_and_the_watcher_sees_it() -> Result<()> {
    let lab = lab()?;
    let mut watcher = lab.internet().watch()?;
    for address in ["10.77.0.7", "169.254.77.77", "fd77::7", "2001:db8::7"] {
        let address: IpAddr = address.parse().unwrap();
        let canary = lab.site_at("canary.test", address)?;
        assert_eq!(watcher.sent_to(address), 0);
        assert_eq!(fetch(lab.host(), address).unwrap(), "hello from canary.test\n");
        assert_eq!(canary.visits().len(), 1);
        assert_ne!(watcher.sent_to(address), 0);
    }
    Ok(())
}

#[test]
fn unguarded_guests_on_a_bridge_reach_the_internet_by_veth_and_by_tap() -> Result<()> {
    let lab = lab()?;
    let site = lab.site("www.example.test")?;
    let (host, container, machine) = (lab.host(), Namespace::new()?, Namespace::new()?);
    host.bridge("br0")?;
    host.add_address("br0", "172.30.0.1/24")?;
    host.veth("veth0", &container, "eth0")?;
    let _cable = host.tap("tap0", &machine, "eth0")?;

    for (port, guest, address) in
        [("veth0", &container, "172.30.0.2/24"), ("tap0", &machine, "172.30.0.3/24")]
    {
        host.join_bridge(port, "br0")?;
        guest.add_address("eth0", address)?;
        guest.add_route("0.0.0.0/0", Ipv4Addr::new(172, 30, 0, 1))?;
        assert_eq!(fetch(guest, site.address()).unwrap(), "hello from www.example.test\n");
    }

    let mut watcher = machine.watch()?;
    container.injector("eth0")?.send([0xff; 6], 0x88b5, b"a hand-made frame").unwrap();
    wait_until("the frame cross the bridge", || watcher.saw("a hand-made frame"))
}

#[test]
fn dropping_the_lab_closes_its_connections() -> Result<()> {
    let lab = lab()?;
    let origin = lab.serve((lab.name("echo.test"), 7), |client| client.echo())?;
    let mut stream = lab.host().connect((origin.address(), 7)).unwrap();
    let _internet = lab.internet().clone();
    wait_until("the visit", || origin.visits().len() == 1)?;
    drop(lab);
    assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    Ok(())
}
