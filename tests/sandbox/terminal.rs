//! Running from a terminal, with and without one inside.

use std::fs::File;
use std::io::Write;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use crate::harness::{Expect, Host, Running, read_until};

/// A run whose controlling terminal we play.
struct Session {
    run: Running,
    master: File,
    _host: Host,
}

impl Session {
    fn start(flags: &str, command: &[&str]) -> Self {
        let open = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(openpt(open).unwrap());
        unlockpt(&master).unwrap();
        resize(&master, 30, 100);
        let device = || ioctl_tiocgptpeer(&master, open).unwrap();
        let host = Host::new();
        let mut run = host.command_under(&["setsid", "--ctty"], flags, command);
        let run = Running(run.stdin(device()).stdout(device()).stderr(device()).spawn().unwrap());
        Self { run, master, _host: host }
    }

    fn expect(&mut self, text: &str) -> String {
        read_until(&mut self.master, text)
    }

    fn send(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    fn is_raw(&self) -> bool {
        !tcgetattr(&self.master).unwrap().local_modes.contains(LocalModes::ICANON)
    }
}

fn resize(master: &File, ws_row: u16, ws_col: u16) {
    tcsetwinsize(master, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
}

#[test]
fn a_terminal_follows_the_callers_size_and_restores_its_modes() {
    let script = "trap 'stty size; read line; exit $line' WINCH; tty; stty size </dev/tty; \
                  while sleep 0.01; do :; done";
    let mut session = Session::start("--tty", &["sh", "-c", script]);
    assert_eq!(session.expect("30 100\r\n"), "/dev/pts/0\r\n30 100\r\n");
    assert!(session.is_raw());
    resize(&session.master, 50, 132);
    session.expect("50 132\r\n");
    session.send("5\r");
    assert_eq!(session.run.status(), Some(5));
    assert!(!session.is_raw());
}

#[test]
fn the_terminal_is_restored_after_a_failure() {
    let mut session = Session::start("--tty --read-only --workdir /nowhere", &["true"]);
    assert_eq!(session.run.status(), Some(125));
    assert!(!session.is_raw());
}

#[test]
fn ctrl_c_arrives_once() {
    // Each delivery writes a byte, and SIGUSR1 follows the same way, so it ends the count.
    let script = "import os, signal\nr, w = os.pipe(); os.set_blocking(w, False); signal.set_wakeup_fd(w)\n\
                  for s in 2, 10: signal.signal(s, lambda *_: None)\nprint('ready', flush=True)\n\
                  while True: print('got', os.read(r, 1)[0], flush=True)";
    for flags in ["", "--tty"] {
        let mut session = Session::start(flags, &["python3", "-c", script]);
        session.expect("ready\r\n");
        session.send("\x03");
        session.expect("got 2\r\n");
        session.run.signal(rustix::process::Signal::USR1);
        assert_eq!(session.expect("got 10\r\n"), "got 10\r\n");
        session.run.signal(rustix::process::Signal::TERM);
        assert_eq!(session.run.status(), Some(143));
    }
}

#[test]
fn without_one_the_callers_terminal_is_out_of_reach() {
    let script = "for n in 0 1 2; do test -t $n && echo terminal; done; ls /dev/pts; \
                  (: </dev/tty) 2>/dev/null || echo none; read line; echo got $line";
    let mut session = Session::start("", &["sh", "-c", script]);
    assert_eq!(session.expect("none\r\n"), "ptmx\r\nnone\r\n");
    session.send("typed\r");
    session.expect("got typed");
    assert_eq!(session.run.status(), Some(0));
}

#[test]
fn a_terminal_works_without_one_outside() {
    let printed = Host::new().shell("--tty", "cat; stty size; echo $TERM").prints();
    assert_eq!(printed, "24 80\r\nxterm-256color\r\n");
}
