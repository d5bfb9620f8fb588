//! The CPU time and peak memory of each command that reads a large input, at one size and at ten
//! times that. Linear cost shows as a ratio of ten at most.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::rig::Setup;
use crate::table::{Row, Sense};

pub(super) fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let folders = [inputs(1)?, inputs(10)?];
    let mut rows = Vec::new();
    for case @ (line, ..) in COMMANDS {
        let (mut times, mut peaks) = ([Vec::new(), Vec::new()], [Vec::new(), Vec::new()]);
        for _ in 0..setup.rounds {
            for (size, folder) in folders.iter().enumerate() {
                let (milliseconds, mib) = run(setup, folder.path(), [10, 1][size], case)
                    .with_context(|| format!("cannot run `{line}`"))?;
                times[size].push(milliseconds);
                peaks[size].push(mib);
            }
        }
        for (what, unit, values) in [("CPU", "ms", times), ("peak memory", "MiB", peaks)] {
            let measure = format!("`{line}`, {what}");
            rows.extend(Row::side_by_side(&measure, unit, Sense::Rate, &["1×", "10×"], &values));
        }
    }
    Ok(rows)
}

/// Gives milliseconds of CPU, and MiB. GNU time starts the command: a child of ours would inherit
/// our own peak. It counts in hundredths of a second, so a short command is run several times.
fn run(setup: &Setup, folder: &Path, times: u8, case: Case) -> Result<(f64, f64)> {
    let (line, status, proof) = case;
    let mut command = Command::new("time");
    command.args(["--quiet", "--format=%U %S %M", "--output=usage"]);
    command.args(["sh", "-c", &r#""$0" "$@"; "#.repeat(times.into())]);
    command.arg(fs::canonicalize(&setup.outgate)?).args(["--state-dir=.", "--config=/dev/null"]);
    let output = command.args(line.split(' ')).current_dir(folder).stdin(Stdio::null()).output()?;
    let said = String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).into_owned();
    ensure!(output.status.code() == Some(status) && said.contains(proof), "it said {said:.600}");
    let usage = fs::read_to_string(folder.join("usage"))?;
    let usage = usage.split_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    Ok(((usage[0] + usage[1]) * 1e3 / f64::from(times), usage[2] / 1024.0))
}

fn inputs(scale: usize) -> Result<TempDir> {
    let folder = TempDir::new()?;
    let write = |file, head: &str, line: &dyn Fn(usize) -> String| {
        let text = (0..RULES * scale).fold(head.to_owned(), |text, n| text + &line(n) + "\n");
        fs::write(folder.path().join(file), text)
    };
    let rule = |n| match n % 10 {
        0 => format!("  - '*.{}'", name(n)),
        1 => format!("  - {{cidr: 10.{}.{}.{}, ports: 22}}", n >> 16, n >> 8 & 255, n & 255),
        2 => format!("  - {{host: {}, http: [{{methods: [GET], path: /v{n}/**}}]}}", name(n)),
        _ => format!("  - {}", name(n)),
    };
    write("old.yaml", "allow:\n", &rule)?;
    write("new.yaml", "allow:\n", &|n| rule(if n % 100 == 3 { n + RULES * scale } else { n }))?;
    write("list", "", &name)?;
    write("squid.conf", "", &|n| {
        format!("acl a{n} dstdomain {}\nhttp_access allow a{n}", name(n))
    })?;
    journal(&folder.path().join("audit"), RECORDS * scale)?;
    Ok(folder)
}

/// One stream, in which the number of hosts grows with the records. A third are denials.
fn journal(folder: &Path, records: usize) -> Result<()> {
    fs::create_dir(folder)?;
    let file = folder.join("20251225T100000.000000Z-9f3a6c1d5e7b2048-000001.jsonl");
    let (mut file, mut prev) = (BufWriter::new(File::create(file)?), "0".repeat(64));
    for n in 0..records {
        let (verdict, reason) = if n % 3 == 0 { ("deny", "no-rule") } else { ("allow", "rule") };
        let record = json!({
            "node": "bench", "stream": "9f3a6c1d5e7b2048", "seq": n + 1, "event": "connect",
            "flow": format!("f-{n}"), "direction": "out", "sandbox": format!("job-{}", n / 1000),
            "sandbox_id": format!("{:016x}", n / 1000), "verdict": verdict, "reason": reason,
            "protocol": "tls", "host": name(n / 100), "address": "203.0.113.10", "port": 443,
            "prev": prev,
        });
        let time = format!("2025-12-25T10:00:{:02}.{:06}Z", n / 1_000_000, n % 1_000_000);
        let line = format!(r#"{{"v":1,"time":"{time}",{}"#, &record.to_string()[1..]);
        prev = hex::encode(Sha256::digest(&line));
        writeln!(file, "{line}")?;
    }
    Ok(file.flush()?)
}

fn name(n: usize) -> String {
    format!("host-{n}.team-{}.example.com", n % 1000)
}

/// A command line, its exit status, and words that show its work.
type Case = (&'static str, i32, &'static str);

const COMMANDS: [Case; 7] = [
    ("policy check old.yaml", 0, "0 allow"),
    ("policy diff old.yaml new.yaml", 1, "Allows less (100"),
    ("policy import --from list list", 0, "host-9999."),
    ("policy import --from squid squid.conf", 0, "host-9999."),
    ("policy learn", 0, "host-99."),
    ("log verify", 0, "000, broken: 0"),
    ("log report --html /dev/stdout", 0, "example.com"),
];

/// At the smaller size.
const RULES: usize = 10_000;
const RECORDS: usize = 50_000;
