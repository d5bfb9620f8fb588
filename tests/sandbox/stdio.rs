//! Stdin, stdout and stderr without a terminal.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use crate::harness::{Expect, Host, read_until};

#[test]
fn megabytes_pass_between_files_whose_owner_stays() {
    let host = Host::new();
    let bytes: Vec<u8> = (0..1_000_000u32).flat_map(u32::to_le_bytes).collect();
    fs::write(host.path("in"), &bytes).unwrap();
    let (input, output) = (File::open(host.path("in")), File::create(host.path("out")));
    host.command("", &["cat"]).stdin(input.unwrap()).stdout(output.unwrap()).exits(0);
    assert!(fs::read(host.path("out")).unwrap() == bytes);
    assert_eq!(host.path("out").metadata().unwrap().uid(), 0);
}

#[test]
fn a_dialogue_works_and_the_streams_can_be_reopened() {
    let host = Host::new();
    let script = "echo ready >/dev/stdout; read line </dev/stdin; echo got $line";
    let mut running = host.shell("", script).stdin(Stdio::piped()).start();
    running.0.stdin.as_mut().unwrap().write_all(b"this\n").unwrap();
    running.expect("got this\n");
    // Our end of its stdin is still open.
    assert_eq!(running.status(), Some(0));

    let streams = host.shell("", "echo out; echo err >/dev/stderr").exits(0);
    assert_eq!(streams, ("out\n".to_owned(), "err\n".to_owned()));
}

#[test]
fn joined_streams_keep_their_order() {
    let script = "for n in $(seq 200); do echo a; echo b >&2; done";
    assert_eq!(Host::new().shell_after("exec 2>&1", "", script).prints(), "a\nb\n".repeat(200));
}

#[test]
fn a_closed_or_unreadable_stdin_is_an_empty_one() {
    let host = Host::new();
    for setup in ["exec <&-", "exec 0>/dev/null", "exec </"] {
        assert_eq!(host.shell_after(setup, "", "cat; echo end").prints(), "end\n");
    }
}

#[test]
fn a_socket_of_ours_is_a_pipe_inside() {
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    theirs.set_nonblocking(true).unwrap();
    let host = Host::new();
    host.shell("", "stat -Lc %F /dev/stdout").stdout(OwnedFd::from(theirs)).exits(0);
    assert_eq!(read_until(&mut ours, "\n"), "fifo\n");
}

#[test]
fn a_reader_that_leaves_gives_the_command_sigpipe() {
    let host = Host::new();
    let mut running = host.command("", &["yes", "ready"]).start();
    drop(running.0.stdout.take());
    assert_eq!(running.status(), Some(141));
}

#[test]
fn output_that_cannot_be_written_is_an_error() {
    Host::new().shell_after("exec >/dev/full", "", "echo lost").complains(125, "No space left");
}

#[test]
fn arguments_need_not_be_text() {
    let host = Host::new();
    let mut run = host.command("", &["printf", "%s|"]);
    let output = run.arg(std::ffi::OsStr::from_bytes(b"\xff\n")).arg("").output().unwrap();
    assert_eq!(output.stdout, b"\xff\n||");
}
