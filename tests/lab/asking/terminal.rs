//! Questions on the terminal of `run`, and of `top`.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::process::Child;
use std::time::Instant;

use outgate_lab::PATIENCE;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use super::*;

/// A command whose controlling terminal we play.
struct Session {
    child: Child,
    master: File,
}

impl Session {
    fn start(lab: &Lab, args: &[&str]) -> Result<Self> {
        let open = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(openpt(open)?);
        unlockpt(&master)?;
        tcsetwinsize(&master, Winsize { ws_row: 40, ws_col: 160, ws_xpixel: 0, ws_ypixel: 0 })?;
        let device = ioctl_tiocgptpeer(&master, open)?;
        let (input, output) = (device.try_clone()?, device.try_clone()?);
        let command = lab.outgate_at(Path::new("setsid")).env("TERM", "xterm");
        let command = command.args(["--ctty", OUTGATE]).args(args);
        Ok(Self {
            child: command.with(|it| it.stdin(input).stdout(output).stderr(device)).spawn()?,
            master,
        })
    }

    /// All that is shown up to and including `text`.
    fn expect(&mut self, text: &str) -> Result<String> {
        let (mut seen, mut byte, deadline) = (String::new(), [0], Instant::now() + PATIENCE);
        while !seen.ends_with(text) {
            let patience = Timespec::try_from(deadline.saturating_duration_since(Instant::now()))?;
            let is_ready =
                poll(&mut [PollFd::new(&self.master, PollFlags::IN)], Some(&patience))? > 0;
            anyhow::ensure!(
                is_ready && self.master.read(&mut byte).is_ok(),
                "no {text:?} in {seen:?}"
            );
            seen.push(byte[0].into());
        }
        Ok(seen)
    }

    /// The code of the next prompt.
    fn code(&mut self) -> Result<String> {
        self.expect("Type ")?;
        let code = self.expect(" ")?.trim().to_owned();
        self.expect("\n> ").map(|_| code)
    }

    fn resize(&self, ws_row: u16) -> Result<()> {
        Ok(tcsetwinsize(&self.master, Winsize { ws_row, ws_col: 160, ws_xpixel: 0, ws_ypixel: 0 })?)
    }

    fn send(&mut self, keys: &str) -> Result<()> {
        Ok(self.master.write_all(keys.as_bytes())?)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

#[test]
fn the_person_is_asked_where_the_sandbox_can_neither_write_nor_read() -> Result<()> {
    for terminal in ["--tty", "--rm"] {
        let lab = lab()?;
        write_config(&lab, "approvals: {hold: 10m}")?;
        let (good, other) = (lab.site(GOOD)?, lab.site(OTHER)?);
        let script = format!(
            "(while sleep 0.01; do echo noise; done) & curl -s http://{GOOD}/; kill $!
             curl -s http://{OTHER}/; echo reading; read line; echo \"got $line.\""
        );
        let flags = ["run", terminal, "--ask=*.example.test", "--", "sh", "-c", &script];
        let mut session = Session::start(&lab, &flags)?;

        session.expect(&format!("asks for {GOOD}:80"))?;
        let first = session.code()?;
        // Neither a habit nor a terminal's reply to the sandbox approves.
        session.send("no thanks\r")?;
        assert!(!session.expect("Type ")?.contains("noise"));
        session.expect("\n> ")?;
        session.send("\x1b[0n\r")?;
        let code = session.code()?;
        assert_eq!((pending(&lab)?.len(), good.visits().len(), first.len()), (1, 0, 4));
        session.send(&format!("{code} it is the mirror\r"))?;
        session.expect(greeting(GOOD).trim())?;

        let code = session.code()?;
        session.send(&format!("n{code}\r"))?;
        session.expect("said no")?;
        session.expect("reading")?;
        session.send("mine\r")?;
        session.expect("got mine.")?;
        assert!(session.child.wait()?.success());
        assert_eq!(other.visits().len(), 0);
        lab.journal()
            .wait_for(&json!({"action": "approve", "justification": "it is the mirror"}))?;
    }
    Ok(())
}

#[test]
fn a_prompt_ends_when_its_question_is_answered_elsewhere() -> Result<()> {
    let lab = lab()?;
    write_config(&lab, "approvals: {hold: 10m}")?;
    let (_site, url) = (lab.site(GOOD)?, format!("http://{GOOD}/"));
    let mut session = Session::start(&lab, &["run", "--ask", GOOD, "--", "curl", "-s", &url])?;
    session.code()?;
    outgate(&lab, &["approve", &id(&question(&lab)?)])?;
    session.expect(greeting(GOOD).trim())?;
    assert!(session.child.wait()?.success());
    Ok(())
}

#[test]
fn a_retry_is_asked_about_too_and_its_hold_lasts_while_the_prompt_is_open() -> Result<()> {
    let lab = lab()?;
    write_config(&lab, "approvals: {hold: 10m}")?;
    let (_site, url) = (lab.site(GOOD)?, format!("http://{GOOD}/"));
    let _daemon = lab.daemon(&["--upstream-ca", &lab.path("shared/ca.pem").to_string_lossy()])?;
    let sandbox = crate::ca::Created::create(&lab, &["--ask", GOOD])?;
    sandbox.exec(&format!("curl -s {url} >/dev/null 2>&1 &"))?;
    let id = id(&question(&lab)?);

    let mut session = Session::start(&lab, &["exec", "box", "--", "curl", "-s", &url])?;
    let code = session.code()?;
    lab.journal().wait_for(&json!({"action": "wait", "question": id, "step": 2}))?;
    // A hold that began now would end at once.
    write_config(&lab, "approvals: {hold: 0s}")?;
    outgate(&lab, &["reload"])?;
    let later = std::thread::scope(|scope| {
        let later = scope.spawn(|| sandbox.exec(&format!("curl -s {url}")));
        lab.journal().wait_for(&json!({"action": "wait", "step": 3}))?;
        session.send(&format!("{code}\r"))?;
        later.join().expect("the client panicked")
    })?;
    assert_eq!(later, greeting(GOOD));
    session.expect(greeting(GOOD).trim()).map(drop)
}

#[test]
fn top_answers_the_question_that_is_chosen() -> Result<()> {
    let rig = Rig::new(ASK)?;
    let (_good, other) = (echo(&rig.lab, GOOD)?, echo(&rig.lab, OTHER)?);
    let (first, _) = (rig.knock(OTHER)?, question(&rig.lab)?);
    let (second, asked) = (rig.knock(GOOD)?, questions(&rig.lab, 2)?);
    // What does not fit on the screen cannot be approved.
    let mut session = Session::start(&rig.lab, &["top"])?;
    session.expect(&id(&asked[1]))?;
    session.resize(11)?;
    // crossterm overlooks a key that comes in the same instant as a resize, until the next key.
    session.expect("\x1b[2J")?;
    session.send("a")?;
    session.expect("fit;")?;
    session.send("\r\x03")?;
    session.child.wait()?;
    assert_eq!(pending(&rig.lab)?.len(), 2);

    let mut session = Session::start(&rig.lab, &["top"])?;
    session.expect(&id(&asked[1]))?;
    session.send("\t\t\tja")?;
    session.expect("approve?")?;
    session.send("needed\r")?;
    assert_released(&second)?;
    rig.lab
        .journal()
        .wait_for(&json!({"action": "approve", "host": GOOD, "justification": "needed"}))?;
    session.expect("granted")?;
    session.send("r\r")?;
    assert_dropped(&first)?;
    assert_eq!(other.visits().len(), 0);
    Ok(())
}
