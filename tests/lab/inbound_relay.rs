//! Published ports: the test accepts connections on the host, as a shim does, and hands them over.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread;

use outgate_api::{client, inbound};
use outgate_common::runtime::block_on;
use outgate_lab::{Connection, Daemon, Namespace, PATIENCE};
use rustix::process::Signal;
use socket2::{Domain, Socket, Type};

use crate::support::guests::cli;
use crate::support::live::{guarded, take_over, write_policy};
use crate::support::*;

#[test]
fn a_client_is_recorded_counted_and_relayed_with_half_close() -> Result<()> {
    let lab = lab()?;
    let _daemon = lab.daemon(&[])?;
    let _guest = guarded(&lab, "box", 0, "allow: []")?;
    let port = Published::new(&lab, Ipv4Addr::LOCALHOST)?;
    let (listen, journal) = (port.listener.local_addr()?, lab.journal());
    journal.wait_for(&json!({"event": "sandbox", "action": "publish", "sandbox": "box",
        "port": PORT, "upstream_local": listen, "uid": 0}))?;

    let (mut client, mut server) = port.open(lab.host())?;
    let opened =
        journal.wait_for(&json!({"event": "connect", "direction": "in", "protocol": "tcp",
        "verdict": "allow", "reason": "published", "address": "127.0.0.1", "port": PORT,
        "upstream_local": listen, "upstream_remote": client.local_addr()?}))?;
    client.write_all(b"question")?;
    client.shutdown(Shutdown::Write)?;
    assert_eq!(read_rest(&mut server)?, b"question");
    let answer = thread::spawn(move || {
        server.write_all(&payload(8_000_000)).and_then(|()| inbound::finish(&server))
    });
    let mut received = Vec::new();
    client.read_to_end(&mut received)?;
    assert!(received == payload(8_000_000));
    answer.join().expect("the writer does not panic")?;
    journal.wait_for(&json!({"event": "close", "flow": opened["flow"], "direction": "in",
        "ended": "closed", "bytes_in": 13, "bytes_out": 8_000_005}))?;
    Ok(())
}

#[test]
fn a_stream_that_is_dropped_resets_the_client() -> Result<()> {
    let lab = lab()?;
    let _daemon = lab.daemon(&[])?;
    let _guest = guarded(&lab, "box", 0, "allow: []")?;
    let (client, handed) = Published::new(&lab, Ipv4Addr::LOCALHOST)?.hand_over(lab.host())?;
    drop(handed?);
    assert_is_reset(&client);
    lab.journal().wait_for(&json!({"event": "close", "direction": "in", "ended": "reset"}))?;
    Ok(())
}

#[test]
fn the_ceiling_decides_who_gets_in_and_a_narrower_one_resets_them() -> Result<()> {
    let lab = lab()?;
    let (friend, stranger) = (lab.guest("veth1", 1)?, lab.guest("veth2", 2)?);
    let _daemon = under_ceiling(&lab, "ingress: [{from: 10.200.1.0/24, ports: [3000]}]")?;
    let _guest = guarded(&lab, "box", 0, "allow: []")?;
    assert_fails(Published::new(&lab, Ipv4Addr::LOCALHOST).map(drop), "ceiling");
    let port = Published::new(&lab, Lab::HOST)?;

    let (client, server) = port.open(&friend)?;
    for (from, address) in [(&stranger, "10.200.2.2"), (lab.host(), "198.51.100.2")] {
        port.assert_refuses(from, "ceiling")?;
        lab.journal()
            .wait_for(&json!({"event": "connect", "direction": "in", "verdict": "deny",
            "reason": "ceiling", "address": address, "port": PORT}))?;
    }

    write_policy(&lab, lab.path("ceiling.yaml"), "ingress: [{from: host, ports: [3000]}]")?;
    cli(&lab, "reload")?;
    assert_is_reset(&client);
    assert_is_reset(&server);
    lab.journal().wait_for(&json!({"event": "close", "ended": "revoked", "reason": "ceiling"}))?;
    port.assert_refuses(&friend, "ceiling")?;
    port.open(lab.host()).map(drop)
}

#[test]
fn quarantine_and_removal_reset_open_connections_and_refuse_new_ones() -> Result<()> {
    let lab = lab()?;
    let _daemon = lab.daemon(&[])?;
    let _guest = guarded(&lab, "box", 0, "allow: []")?;
    let port = Published::new(&lab, Ipv4Addr::LOCALHOST)?;
    let (client, server) = port.open(lab.host())?;

    cli(&lab, "quarantine box")?;
    assert_is_reset(&client);
    assert_is_reset(&server);
    port.assert_refuses(lab.host(), "quarantine")?;
    lab.journal()
        .wait_for(&json!({"event": "connect", "direction": "in", "reason": "quarantine"}))?;

    cli(&lab, "release box")?;
    let (client, _server) = port.open(lab.host())?;
    cli(&lab, "detach box")?;
    assert_is_reset(&client);
    port.assert_refuses(lab.host(), "no sandbox named")
}

#[test]
fn a_quarantine_holds_before_the_worker_has_heard_of_it() -> Result<()> {
    let lab = lab()?;
    let daemon = lab.daemon(&[])?;
    let _guest = guarded(&lab, "box", 0, "allow: []")?;
    let port = Published::new(&lab, Ipv4Addr::LOCALHOST)?;
    let streams = (0..20).map(|_| port.open(lab.host())).collect::<Result<Vec<_>>>()?;
    let worker = daemon.process().child("__worker")?;
    worker.signal(Signal::STOP)?;
    wait_until("the worker stop", || worker.status("State").is_some_and(|it| it.starts_with('T')))?;

    cli(&lab, "quarantine box")?;
    streams.iter().try_for_each(|(_, server)| (&*server).write_all(b"late"))?;
    // On a slow machine it has been replaced by now.
    let _ = worker.signal(Signal::CONT);
    streams.iter().for_each(|(client, _)| assert_is_reset(client));
    Ok(())
}

#[test]
fn clients_that_the_ceiling_denies_leave_the_sandbox_its_rate() -> Result<()> {
    let lab = lab()?;
    let stranger = lab.guest("veth1", 1)?;
    let _daemon = under_ceiling(&lab, "ingress: [{from: host, ports: [3000]}]")?;
    let _guest = guarded(&lab, "box", 0, "limits: {connections_per_second: 1}")?;
    let port = Published::new(&lab, Lab::HOST)?;
    (0..20).try_for_each(|_| port.assert_refuses(&stranger, "ceiling"))?;
    port.open(lab.host()).map(drop)
}

#[test]
fn the_limits_of_the_sandbox_hold() -> Result<()> {
    let lab = lab()?;
    let _daemon = lab.daemon(&[])?;
    let _guest = guarded(&lab, "box", 0, "limits: {connections: 1, upload: 1 KB}")?;
    let port = Published::new(&lab, Ipv4Addr::LOCALHOST)?;
    let (mut client, mut server) = port.open(lab.host())?;
    port.assert_refuses(lab.host(), "connections")?;
    lab.journal().wait_for(&json!({"direction": "in", "reason": "connection-limit"}))?;

    server.write_all(&payload(5000))?;
    assert!(read_rest(&mut client)?.len() <= 1024);
    lab.journal()
        .wait_for(&json!({"event": "close", "direction": "in", "reason": "upload-limit"}))?;
    Ok(())
}

#[test]
fn connections_survive_a_take_over_and_nothing_passes_a_dead_gateway() -> Result<()> {
    let lab = lab()?;
    let mut daemon = lab.daemon(&[])?;
    let _guest = guarded(&lab, "box", 0, "allow: []")?;
    let port = Published::new(&lab, Ipv4Addr::LOCALHOST)?;
    let mut open = vec![port.open(lab.host())?];
    for _ in 0..2 {
        thread::scope(|scope| {
            let taking_over = scope.spawn(|| take_over(&lab, &mut daemon));
            while !taking_over.is_finished() {
                port.open(lab.host())?;
            }
            taking_over.join().expect("the take-over does not panic")
        })?;
        open.push(port.open(lab.host())?);
        open.iter().try_for_each(assert_relayed)?;
    }

    let worker = daemon.process().child("__worker")?;
    daemon.process().signal(Signal::KILL)?;
    open.iter().for_each(|(client, _)| assert_is_reset(client));
    daemon.wait()?;
    wait_until("the worker end", || !worker.is_alive())?;
    let (client, handed) = port.hand_over(lab.host())?;
    assert!(handed.is_err());
    assert_is_reset(&client);

    let _daemon = lab.daemon(&[])?;
    port.open(lab.host()).map(drop)
}

#[test]
fn the_worker_dials_a_sandbox_that_has_no_shim() -> Result<()> {
    let lab = lab()?;
    let _daemon = lab.daemon(&[])?;
    let guest = guarded(&lab, "box", 0, "allow: []")?;
    let port = Published::new(&lab, Ipv4Addr::LOCALHOST)?;
    let connect_to = |id: &str| {
        let client = lab.host().connect(port.listener.local_addr()?)?;
        let accepted = port.listener.accept()?.0.into();
        block_on(async {
            anyhow::Ok(port.api.inbound_direct(("box", id), PORT, accepted).await?)
        })?;
        anyhow::Ok(client)
    };
    assert_fails(connect_to("that of an earlier box").map(drop), "no sandbox named");
    let id = block_on(async { anyhow::Ok(port.api.sandbox("box").await?.id) })?;
    let connect = || connect_to(&id);

    assert_is_reset(&connect()?);
    lab.journal()
        .wait_for(&json!({"event": "close", "direction": "in", "ended": "unreachable"}))?;
    let server = lab.serve_in(&guest, ([10, 200, 0, 2], PORT), Connection::echo)?;
    let client = connect()?;
    assert_echoes(&client, payload(50_000))?;
    cli(&lab, "quarantine box")?;
    crate::support::live::assert_reset(&client, &server);
    Ok(())
}

#[test]
fn an_on_demand_gateway_takes_connections_too() -> Result<()> {
    let lab = lab()?;
    let _sandbox = Sandbox::start(lab.run().args(["--name", "box"]))?;
    let api = client::Client::on_demand(std::fs::read_link(lab.path("run/lasting/box/gateway"))?);
    Published::with(&lab, api, Ipv4Addr::LOCALHOST)?.open(lab.host()).map(drop)
}

#[test]
fn a_socket_that_was_handed_over_can_connect_to_nothing_else() -> Result<()> {
    let lab = lab()?;
    let _daemon = lab.daemon(&[])?;
    let _guest = guarded(&lab, "box", 0, "allow: []")?;
    let port = Published::new(&lab, Ipv4Addr::LOCALHOST)?;
    let socket = lab.host().enter(|| Socket::new(Domain::IPV4, Type::STREAM, None))??;
    let copy = socket.try_clone()?.into();
    assert_fails(port.call(copy), "not connected");

    let address = port.listener.local_addr()?;
    assert!(socket.detach_filter().is_err());
    assert!(socket.connect(&address.into()).is_err());
    let twin = lab.host().connect(address)?;
    assert_eq!(port.listener.accept()?.1, twin.local_addr()?);
    assert!(socket.peer_addr().is_err());
    Ok(())
}

/// [`PORT`] of the sandbox `box`, published on the host.
struct Published {
    api: client::Client,
    listener: TcpListener,
}

impl Published {
    fn new(lab: &Lab, address: Ipv4Addr) -> Result<Self> {
        Self::with(lab, client::Client::new(lab.path("run/control.sock")), address)
    }

    fn with(lab: &Lab, api: client::Client, address: Ipv4Addr) -> Result<Self> {
        let listen = SocketAddr::from((address, 8080));
        block_on(async { anyhow::Ok(api.publish("box", listen, PORT).await?) })?;
        Ok(Self { api, listener: lab.host().enter(|| TcpListener::bind(listen))?? })
    }

    /// Returns the client's end, and the server's if the gateway allows the connection.
    fn hand_over(&self, from: &Namespace) -> Result<(TcpStream, Result<TcpStream>)> {
        let client = from.connect(self.listener.local_addr()?)?;
        Ok((client, self.call(self.listener.accept()?.0.into())))
    }

    fn call(&self, accepted: std::os::fd::OwnedFd) -> Result<TcpStream> {
        let server =
            block_on(async { anyhow::Ok(self.api.inbound("box", PORT, accepted).await?) })?;
        server.set_nonblocking(false)?;
        server.set_read_timeout(Some(PATIENCE))?;
        Ok(server)
    }

    /// Both ends of a connection, which is shown to work.
    fn open(&self, from: &Namespace) -> Result<(TcpStream, TcpStream)> {
        let (client, server) = self.hand_over(from)?;
        let ends = (client, server?);
        assert_relayed(&ends).map(|()| ends)
    }

    /// The client is reset, and there is no stream by which it could reach the sandbox.
    fn assert_refuses(&self, from: &Namespace, why: &str) -> Result<()> {
        let (client, server) = self.hand_over(from)?;
        assert_fails(server, why);
        assert_is_reset(&client);
        Ok(())
    }
}

/// Five bytes pass each way.
fn assert_relayed((client, server): &(TcpStream, TcpStream)) -> Result<()> {
    for (mut from, mut to) in [(client, server), (server, client)] {
        let mut received = [0; 5];
        from.write_all(b"hello")?;
        to.read_exact(&mut received)?;
        assert_eq!(&received, b"hello");
    }
    Ok(())
}

#[track_caller]
fn assert_is_reset(mut stream: &TcpStream) {
    assert_eq!(stream.read(&mut [0]).map_err(|it| it.kind()), Err(ErrorKind::ConnectionReset));
}

fn under_ceiling(lab: &Lab, yaml: &str) -> Result<Daemon> {
    let file = lab.path("ceiling.yaml");
    write_policy(lab, &file, yaml)?;
    Ok(lab.daemon(&["--ceiling", &file.to_string_lossy()])?)
}

/// The sandbox's port.
const PORT: u16 = 3000;
