//! A change that ends hundreds of connections is answered before their sockets are closed. It is in
//! force all the same.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::mpsc;
use std::time::Duration;

use outgate_lab::PATIENCE;

use crate::support::live::*;
use crate::support::*;

#[test]
fn nothing_passes_after_the_answer_and_each_connection_is_reset_and_recorded() -> Result<()> {
    let lab = lab()?;
    let (_good, other) = (echo(&lab, GOOD)?, echo(&lab, OTHER)?);
    let daemon = lab.daemon(&[])?;
    let guest = guarded(&lab, "box", 0, &echoes(&[GOOD]))?;
    let kept = open(&guest, GOOD)?;
    let granted = open_many_by_grant(&lab, &guest)?;

    assert_eq!(daemon.call("DELETE", GRANTS, "")?.status(), 200);

    for mut stream in &granted {
        // The reset may have come already.
        let _ = stream.write_all(b"too late\n");
    }
    for mut stream in &granted {
        assert_eq!(read_rest(&mut stream)?, b"");
    }
    assert!(other.visits().iter().all(|visit| visit.received == b"hello\n"));
    let revoked = json!({"event": "close", "ended": "revoked"});
    wait_until("each has its record", || lab.journal().count(&revoked) == MANY as u64)?;
    assert_echoes(&kept, "still here\n")
}

#[test]
fn what_the_kernel_has_yet_to_send_is_discarded_before_the_answer() -> Result<()> {
    let lab = lab()?;
    let (_other, (accepted, stalled)) = (echo(&lab, OTHER)?, mpsc::channel());
    lab.serve((lab.name(GOOD), ECHO), move |client| {
        accepted.send(client.socket().try_clone()?).map_err(io::Error::other)?;
        // The test has the socket, and reads nothing from it.
        client.socket().peek(&mut [0]).map(drop)
    })?;
    let daemon = lab.daemon(&[])?;
    let guest = guarded(&lab, "box", 0, "")?;
    outgate(&lab, &["grant", "box", &format!("{GOOD}:{ECHO}"), "--for=1h"])?;
    let upload = guest.connect((guest.resolve(GOOD)?, ECHO))?;
    let origin: TcpStream = stalled.recv_timeout(PATIENCE)?;
    upload.set_write_timeout(Some(Duration::from_millis(300)))?;
    let filled = io::copy(&mut io::repeat(0).take(1 << 30), &mut &upload);
    assert_eq!(filled.map_err(|error| error.kind()), Err(ErrorKind::WouldBlock));
    let _granted = open_many_by_grant(&lab, &guest)?;

    assert_eq!(daemon.call("DELETE", GRANTS, "")?.status(), 200);

    assert_eq!(origin.take_error()?.map(|error| error.kind()), Some(ErrorKind::ConnectionReset));
    Ok(())
}

fn open_many_by_grant(lab: &Lab, guest: &outgate_lab::Namespace) -> Result<Vec<TcpStream>> {
    outgate(lab, &["grant", "box", &format!("{OTHER}:{ECHO}"), "--for=1h"])?;
    let address = guest.resolve(OTHER)?;
    (0..MANY).map(|_| open_at(guest, address)).collect()
}

const GRANTS: &str = "/v1/sandboxes/box/grants";
/// More than the worker closes before it answers.
const MANY: usize = 300;
