//! `outgate log` on journals that are written by the tests.

#![expect(clippy::unwrap_used, reason = "a helper's failure is the test's failure")]

mod attribution;
mod counting;
mod filters;

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::timeout;

const FIXTURE: &str = include_str!(
    "../../audit/tests/fixtures/v1/20251225T100000.000000Z-9f3a6c1d5e7b2048-000001.jsonl"
);
const PATIENCE: Duration = Duration::from_secs(60);

#[test]
fn the_table_tells_what_happened() {
    let expected = r"
TIME     SANDBOX      VERDICT    EVENT    SUBJECT                         DETAIL
2025-12-25 UTC
10:00:00 build-17     -          sandbox  attach                          veth17, uid 1000
10:00:01 build-17     -          command  start                           curl
10:00:02 build-17     allow      dns      pkg.example.net                 A 203.0.113.10, withheld 10.20.0.7, rule pkg.example.net
10:00:03 build-17     allow      connect  pkg.example.net:443             tls, 203.0.113.10, rule pkg.example.net
10:00:04 build-17     -          close    pkg.example.net:443             812 B out, 1.5 MB in, 1.2 s
10:00:05 build-17     allow      request  pkg.example.net:80              GET /simple/caf\u{e9} 200, rule pkg.example.net
10:00:06 build-17     deny       dns      paste.example.com               no-rule, A, NXDOMAIN
10:00:07 build-17     deny       packet   [2001:db8::7]:443               udp, x3
10:00:08 build-17     deny       gap      -                               no-rule, x250
10:00:09 build-17     -          command  exit                            curl, status 6, 2.1 s
10:00:10 build-17     -          sandbox  detach
10:00:11 -            -          policy   -                               the mode is now audit, uid 0
10:00:12 agent        would-deny connect  cdn.example.org:443             no-rule, tls, 203.0.113.20
";
    assert_eq!(State::with(FIXTURE).stdout(&[]), expected.trim_start());
}

#[test]
fn json_is_the_stored_bytes_of_all_streams_by_time() {
    let state = State::with(FIXTURE);
    let earlier = "{ \"v\":2, \"time\":\"2025-12-25T09:00:00Z\", \"event\":\"é\", \"port\":[1] }\n";
    fs::write(state.file("other"), format!("{earlier}{{\"v\":1,\"ti")).unwrap();
    assert_eq!(state.stdout(&["--json"]), format!("{earlier}{FIXTURE}"));
    assert!(state.stdout(&[]).contains(r"\u{e9}"));
}

#[test]
fn verify_prints_the_head_and_names_an_edit() {
    let name = "20251225T100000.000000Z-9f3a6c1d5e7b2048-000001";
    let state = State::with(FIXTURE);
    fs::rename(state.file("first"), state.file(name)).unwrap();
    let intact = state.stdout(&["verify"]);
    assert!(intact.contains("  head 9f3a6c1d5e7b2048-13 at 2025-12-25T10:00:12.120000Z\n"));
    assert!(intact.ends_with("streams: 1, records: 13, broken: 0\n"), "{intact}");

    fs::write(state.file(name), FIXTURE.replace("paste.", "pkg.")).unwrap();
    let broken = |flags| {
        let output = state.log(flags).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        String::from_utf8(output.stdout).unwrap()
    };
    assert!(broken(&["verify"]).contains(&format!("{name}.jsonl:7: record 7: edited\n")));
    let report: Value = serde_json::from_str(&broken(&["verify", "--json"])).unwrap();
    let file = format!("{name}.jsonl");
    assert_eq!(
        report["findings"],
        json!([{"kind": "edited", "file": file, "line": 7, "seqs": [7, 7]}])
    );

    fs::remove_dir_all(state.0.path().join("audit")).unwrap();
    assert_eq!(state.log(&["verify"]).output().unwrap().status.code(), Some(2));
}

#[test]
fn the_report_tells_what_happened_and_what_would_allow_it() {
    let state = State::with(FIXTURE);
    let file = state.0.path().join("page.html");
    assert_eq!(state.stdout(&["report", "--html", file.to_str().unwrap()]), "");
    let page = fs::read_to_string(file).unwrap();
    for part in [
        "default-src 'none'",
        "Denied</dt><dd>254<",
        r#"title="2025-12-25 10:00:08, 250 denied""#,
        r#"class="rule">paste.example.com<"#,
        r#"class="rule">udp://[2001:db8::7]:443<"#,
        r#"<th>curl<td>build-17<td class=t>2025-12-25 10:00:01<td class=n>2.1 s<td class="n bad">6"#,
    ] {
        assert!(page.contains(part), "{part} is not in {page}");
    }
    let page = state.stdout(&["report", "--html", "-", "--sandbox", "agent"]);
    assert!(page.contains("cdn.example.org") && !page.contains("build-17"));
    assert!(state.stdout(&["report", "--html", "-", "--since", "1s"]).contains("No records match"));
}

#[test]
fn a_sandbox_can_neither_write_markup_nor_swell_the_report() {
    let record = |n: i64| {
        let text = format!("{n}\"'><script>{{}}&\x1b\u{202e}");
        let record = json!({
            "time": jiff::Timestamp::from_second(n * n).unwrap(), "event": "command", "action": "start",
            "verdict": "deny", "reason": text, "rule": text, "sandbox": text, "host": text,
            "command": text, "count": u64::MAX, "bytes_out": u64::MAX, "port": "of another type",
        });
        format!("{record}\n")
    };
    let state = State::with(&String::from_iter((0..2000).map(record)));
    let page = state.stdout(&["report", "--html", "-"]);
    assert!(page.contains(r"&quot;&#39;&gt;&lt;script&gt;{}&amp;\u{1b}\u{202e}"));
    assert!(page.is_ascii() && !page.contains("<script") && !page.contains('\x1b'));
    assert!(page.len() < 500_000 && page.contains("(all others)"), "{}", page.len());
    for text in [state.stdout(&["--summary"]), state.top(&["--until", "1970-01-01T00:01:00Z"])] {
        assert!(text.is_ascii() && text.contains(r"\u{1b}") && !text.contains('\x1b'), "{text}");
    }
}

#[test]
fn top_prints_one_view_into_a_pipe() {
    let state = State::with(FIXTURE);
    let until = "--until=2025-12-25T10:00:13Z";
    let view: Value = serde_json::from_str(&state.top(&[until, "--json"])).unwrap();
    assert_eq!(view["per_second"]["denials"], 25.5);
    assert_eq!(view["per_second"]["allowed"], 0.2);
    assert_eq!(view["sandboxes"][1]["state"], "ended");
    assert_eq!(view["denials"][0]["allow_with"], "cdn.example.org");
    assert!(
        state
            .top(&[until])
            .contains("1 running; in the last 15m: 3 allowed, 254 denied, 1 would be denied")
    );
}

#[test]
fn top_follows_the_journal_on_a_terminal_and_gives_it_back() {
    use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
    use rustix::termios::{Winsize, tcgetattr, tcsetwinsize};

    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut terminal = File::from(openpt(flags).unwrap());
    unlockpt(&terminal).unwrap();
    tcsetwinsize(&terminal, Winsize { ws_row: 24, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 })
        .unwrap();
    let before = tcgetattr(&terminal).unwrap().local_modes;
    let side = || ioctl_tiocgptpeer(&terminal, flags).unwrap();
    let state = State::with("");
    // In a session of its own, or it would take the size of the terminal that runs the tests.
    let mut top = Command::new("setsid")
        .args(["--ctty", env!("CARGO_BIN_EXE_outgate"), "top"])
        .env("TERM", "xterm")
        .envs([("OUTGATE_STATE_DIR", state.0.path()), ("OUTGATE_RUNTIME_DIR", state.0.path())])
        .stdin(side())
        .stdout(side())
        .spawn()
        .unwrap();
    let wait_for = |mut terminal: &File, text: &str| {
        let (mut shown, started) = (Vec::new(), std::time::Instant::now());
        while !shown.ends_with(text.as_bytes()) {
            // It draws each second, so the deadline is looked at that often.
            assert!(started.elapsed() < PATIENCE, "{}", String::from_utf8_lossy(&shown));
            let mut byte = [0];
            std::io::Read::read_exact(&mut terminal, &mut byte).unwrap();
            shown.extend(byte);
        }
    };

    wait_for(&terminal, "quit");
    let record = json!({"time": jiff::Timestamp::now(), "verdict": "deny", "host": "late.test"});
    fs::write(state.file("late"), format!("{record}\n")).unwrap();
    wait_for(&terminal, "late.test");
    terminal.write_all(b"q").unwrap();
    wait_for(&terminal, "\x1b[?1049l");
    assert!(top.wait().unwrap().success());
    assert_eq!(tcgetattr(&terminal).unwrap().local_modes, before);
}

#[test]
fn a_sandbox_cannot_write_to_the_terminal() {
    let text = "\x1b[2J\r\n\u{9b}\u{202e}";
    let record = json!({
        "time": "2025-12-25T10:00:00Z", "event": "request", "verdict": "deny",
        "sandbox": text, "host": text, "path": text, "answers": [text], "detail": {"a": text},
    });
    let state = State::with(&format!("{record}\n"));
    // With colour on, nothing is stripped on the way out.
    let output = state.log(&[]).env("CLICOLOR_FORCE", "1").output().unwrap();
    let table = String::from_utf8(output.stdout).unwrap();
    assert!(table.contains("\x1b[31mdeny"), "{table}");
    assert_eq!(table.matches(r"\u{1b}[2J\r\n\u{9b}\u{202e}").count(), 4, "{table}");
    assert!(table.is_ascii() && !table.contains("\x1b[2J") && !table.contains('\r'));
    assert_eq!(table.lines().count(), 3);
}

#[test]
fn trouble_is_explained() {
    let stderr = |mut command: Command, status| {
        let output = command.output().unwrap();
        assert_eq!(output.status.code(), Some(status));
        String::from_utf8(output.stderr).unwrap()
    };
    let state = State::with("nonsense\n");
    assert!(stderr(state.log(&[]), 0).contains("damaged lines skipped: 1\noutgate: no records"));
    assert!(stderr(state.log(&["--since", "soon"]), 2).contains("such as 10m"));
    for (flags, cause) in [
        (&["--since", "1m", "--until", "1h"][..], "must be before --until"),
        (&["--host", "*example.com"], "would also match"),
        (&["--label", "team"], "KEY=VALUE"),
        (&["--denied", "report", "--html", "-"], "flags go after its name"),
        (&["--summary", "--follow"], "cannot be used with"),
        (&["report", "--html", "/nowhere/page.html"], "cannot write /nowhere/page.html"),
    ] {
        assert!(stderr(state.log(flags), 2).contains(cause), "{flags:?}");
    }

    fs::set_permissions(state.file("first"), Permissions::from_mode(0o000)).unwrap();
    let denied = std::thread::scope(|scope| {
        let unprivileged = scope.spawn(|| {
            // Root's children get their capabilities from this set, which is the thread's own.
            use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set as remove};
            if rustix::process::geteuid().is_root() {
                remove(CapabilitySet::DAC_OVERRIDE).unwrap();
                remove(CapabilitySet::DAC_READ_SEARCH).unwrap();
            }
            stderr(state.log(&[]), 2)
        });
        unprivileged.join().unwrap()
    });
    assert!(denied.contains("first.jsonl: permission denied; use sudo"), "{denied}");

    fs::remove_dir_all(state.0.path().join("audit")).unwrap();
    assert!(stderr(state.log(&[]), 2).contains("`outgate run` starts one"));
}

#[test]
fn a_closed_pipe_is_a_quiet_exit() {
    let state = State::with(FIXTURE);
    for flags in [&[][..], &["--json"]] {
        let (_, pipe) = std::io::pipe().unwrap();
        let output = state.log(flags).stdout(pipe).output().unwrap();
        assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()));
    }
}

#[tokio::test]
async fn follow_prints_new_records_and_ends_with_its_reader() {
    let lines: Vec<_> = FIXTURE.lines().collect();
    let state = State::with("");
    let mut live = File::create(state.file("first")).unwrap();
    live.lock().unwrap();
    let mut log = tokio::process::Command::from(state.log(&["--follow", "--json"]));
    let mut log = log.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let mut printed = BufReader::new(log.stdout.take().unwrap()).lines();

    for line in &lines[..2] {
        writeln!(live, "{line}").unwrap();
        assert_eq!(timeout(PATIENCE, printed.next_line()).await.unwrap().unwrap().unwrap(), *line);
    }
    fs::write(state.file("second"), format!("{}\n", lines[2])).unwrap();
    assert_eq!(timeout(PATIENCE, printed.next_line()).await.unwrap().unwrap().unwrap(), lines[2]);

    drop(printed);
    assert!(timeout(PATIENCE, log.wait()).await.unwrap().unwrap().success());
}

/// A state folder with a journal.
struct State(TempDir);

impl State {
    fn with(lines: &str) -> Self {
        let state = Self(TempDir::new().unwrap());
        fs::create_dir(state.0.path().join("audit")).unwrap();
        fs::write(state.file("first"), lines).unwrap();
        state
    }

    /// Each record has a time, a place in a stream and a sandbox, unless it brings its own.
    fn of(records: &[Value]) -> Self {
        let line = |(index, fields): (usize, &Value)| {
            let mut record = json!({
                "v": 1, "time": "2025-12-25T10:00:00Z", "seq": index + 1, "sandbox": "job",
                "sandbox_id": "1",
            });
            record.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
            format!("{record}\n")
        };
        Self::with(&String::from_iter(records.iter().enumerate().map(line)))
    }

    fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(format!("audit/{name}.jsonl"))
    }

    fn log(&self, flags: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_outgate"));
        command.env_clear().arg("log").args(flags).arg("--state-dir").arg(self.0.path());
        command
    }

    fn top(&self, flags: &[&str]) -> String {
        let mut command = Command::new(env!("CARGO_BIN_EXE_outgate"));
        command.env_clear().arg("top").args(flags).arg("--state-dir").arg(self.0.path());
        let output = command.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    fn stdout(&self, flags: &[&str]) -> String {
        let output = self.log(flags).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }
}
