//! The ways into a sandbox: published ports, and neighbours.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::thread;

use serde_json::Value;

use super::persistent::{assert_ends, first_line};
use super::{Persistent, Rig};
use crate::support::*;

pub(super) fn ports_lead_to_the_loopback_until_a_quarantine(rig: &Rig) -> Result<()> {
    let lab = &rig.lab;
    let sandbox = Persistent::create(rig, "box", &["--publish", "0:7001", "-p", "0:7003"])?;
    sandbox.serve(&echo_servers(&[("127.0.0.1", 7001), ("::1", 7002)]))?;
    let mut forward = sandbox.outgate("forward", &["0:7002", "--json"]).spawn()?;
    let forwarded: Value = serde_json::from_str(&first_line(&mut forward)?)?;
    let published = sandbox.listed()?["published"].take();
    let listen = |route: &Value| serde_json::from_value::<SocketAddr>(route["listen"].clone());
    let (v4, v6, unused) = (listen(&published[0])?, listen(&forwarded[0])?, listen(&published[1])?);
    assert!(v4.ip().is_loopback() && v6.ip().is_loopback());
    let connect = |to| Client::connect(lab.host(), to);

    let (mut client, sent, mut received) = (connect(v4)?, payload(3_000_000), Vec::new());
    let mut sender = client.try_clone()?;
    thread::scope(|scope| {
        scope.spawn(|| sender.write_all(&sent).and_then(|()| sender.shutdown(Shutdown::Write)));
        client.read_to_end(&mut received)
    })?;
    assert!(received == sent);
    lab.journal().wait_for(&json!({"event": "close", "direction": "in", "port": 7001,
        "reason": "published", "ended": "closed", "bytes_in": 3_000_000, "bytes_out": 3_000_000}))?;
    assert_is_reset(connect(unused));

    let open = connect(v6)?;
    assert_echoes(&open, "ping")?;
    // It may be silent for longer than the gateway takes to set one up.
    thread::sleep(std::time::Duration::from_secs(3));
    assert_echoes(&open, "still there")?;
    sandbox.outgate("quarantine", &[]).read()?;
    assert_is_reset(Ok::<_, anyhow::Error>(open));
    assert_is_reset(connect(v4));
    lab.journal()
        .wait_for(&json!({"event": "connect", "direction": "in", "reason": "quarantine"}))?;
    sandbox.outgate("release", &[]).read()?;
    assert_echoes(&connect(v6)?, "pong")?;
    assert_eq!(sandbox.sh("wc -l <visits")?, "3\n");
    wait_until("no relay is left", || {
        sandbox.sh("! ps -eo args | grep '^/dev/init connect'").is_ok()
    })?;

    forward.kill().and_then(|()| forward.wait())?;
    Ok(wait_until("the forwarded port closes", || connect(v6).is_err())?)
}

pub(super) fn a_neighbour_is_reached_by_name_on_the_port_of_its_rule(rig: &Rig) -> Result<()> {
    let lab = &rig.lab;
    let db = Persistent::create(rig, "db", &["--network", "task"])?;
    db.serve(&echo_servers(&[("0.0.0.0", 7001), ("0.0.0.0", 7002)]))?;
    let ask = |network: &str, port: u16| {
        let script = format!(
            "import socket; s = socket.create_connection(('db', {port})); s.send(b'hi'); print(s.recv(2))"
        );
        lab.run().args([
            "--network",
            network,
            "--allow",
            "peer:db:7001",
            "--",
            "python3",
            "-c",
            &script,
        ])
    };

    assert_eq!(ask("task", 7001).read()?, "b'hi'\n");
    lab.journal().wait_for(&json!({"event": "connect", "peer": "db", "verdict": "allow"}))?;
    assert_ends(&ask("task", 7002).output()?, 1, "denied db:7002");
    assert_ends(&ask("other", 7001).output()?, 1, "denied db");
    assert_eq!(db.sh("wc -l <visits")?, "1\n");
    Ok(())
}

/// A script that echoes at each address, and writes a line to `visits` for each client.
fn echo_servers(addresses: &[(&str, u16)]) -> String {
    format!(
        r#"python3 -uc 'import socket, threading
def echo(client):
    print(file=open("visits", "a"), flush=True)
    while data := client.recv(65536): client.sendall(data)
    client.close()
def serve(server):
    while True: threading.Thread(target=echo, args=server.accept()[:1]).start()
for at in {addresses:?}:
    family = socket.AF_INET6 if ":" in at[0] else socket.AF_INET
    threading.Thread(target=serve, args=[socket.create_server(at, family=family)]).start()
print("up")
threading.Event().wait()'"#
    )
}

/// The reset may come so soon that connecting reports it.
#[track_caller]
fn assert_is_reset(stream: Result<TcpStream, impl Into<anyhow::Error>>) {
    match stream {
        Ok(mut stream) => assert_eq!(
            stream.read(&mut [0]).map_err(|it| it.kind()),
            Err(ErrorKind::ConnectionReset)
        ),
        Err(error) => assert_fails(Err::<(), _>(error), "reset"),
    }
}
