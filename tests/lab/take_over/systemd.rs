//! A daemon that has a service manager starts its successor itself. `make test-systemd` has a real one.

use std::os::unix::net::UnixDatagram;

use outgate_lab::{PATIENCE, Process};
use rustix::process::Signal;

use super::*;

#[test]
fn the_successor_gets_the_units_arguments_and_becomes_its_main_process() -> Result<()> {
    let lab = lab()?;
    let manager = UnixDatagram::bind(lab.path("notify"))?;
    manager.set_read_timeout(Some(PATIENCE))?;
    let in_unit = |it: outgate_lab::Command| it.env("NOTIFY_SOCKET", lab.path("notify"));
    let mut daemon = lab.daemon_with(|it| in_unit(it).args(["--node=unit", "--drain=0s"]))?;
    let (_good, guest) = (echo(&lab, GOOD)?, guarded(&lab, "box", 0, &echoes(&[GOOD]))?);
    let stream = open(&guest, GOOD)?;

    write_config(&lab, "ceiling: nowhere.yaml")?;
    assert_fails(cli(&lab, "daemon --take-over"), "nowhere.yaml");
    write_config(&lab, "version: 1")?;
    cli(&lab, "daemon --take-over")?;

    let successor = loop {
        let mut message = [0; 64];
        let length = manager.recv(&mut message)?;
        if let Some(id) = str::from_utf8(&message[..length])?.strip_prefix("MAINPID=") {
            break Process(id.trim().parse()?);
        }
    };
    let outcome = (|| {
        anyhow::ensure!(daemon.wait()?.success(), "the old daemon failed");
        assert_echoes(&stream, "still here\n")?;
        Ok(lab.journal().wait_for(&json!({"action": "restore", "node": "unit"}))?)
    })();
    successor.signal(Signal::TERM)?;
    wait_until("it stop", || !successor.is_alive())?;
    outcome.map(drop)
}
