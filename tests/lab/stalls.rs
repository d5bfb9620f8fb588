//! A worker that is slow to answer.

use std::thread;

use rustix::process::Signal;

use crate::support::guests::cli_json;
use crate::support::live::*;
use crate::support::*;

#[test]
fn reads_are_answered_without_it_and_restart_nothing() -> Result<()> {
    let lab = lab()?;
    echo(&lab, GOOD)?;
    let daemon = lab.daemon(&[])?;
    let guest = guarded(&lab, "box", 0, &echoes(&[GOOD]))?;
    let (stream, worker) = (open(&guest, GOOD)?, daemon.process().child("__worker")?);

    worker.signal(Signal::STOP)?;
    let (listed, active) = thread::scope(|scope| {
        let listed = scope.spawn(|| cli_json(&lab, "ps"));
        let active = metric(&daemon, r#"outgate_sandboxes{state="active"}"#);
        (listed.join().expect("ps does not panic"), active)
    });
    worker.signal(Signal::CONT)?;

    assert_eq!((&listed?[0]["name"], active?), (&json!("box"), 1));
    assert_echoes(&stream, "still here\n")?;
    assert_eq!(daemon.process().child("__worker")?, worker);
    Ok(())
}
