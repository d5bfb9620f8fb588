//! `outgate run` as its user meets it.

use std::fs;
use std::process::Output;

use outgate_lab::Command;

use crate::support::*;

#[test]
fn the_exit_status_and_both_outputs_pass_through() -> Result<()> {
    let lab = lab()?;
    for status in [0, 1, 42] {
        let output = script(&lab, &format!("echo out; echo err >&2; exit {status}")).output()?;
        assert_eq!(output.status.code(), Some(status));
        assert_eq!((output.stdout, output.stderr), (b"out\n".into(), b"err\n".into()));
    }
    Ok(())
}

#[test]
fn each_distinct_denial_prints_one_line_with_the_flag_that_would_allow_it() -> Result<()> {
    let lab = lab()?;
    let address = lab.site(GOOD)?.address();
    let mut sandbox = allowing(&lab, &[GOOD])?;

    sandbox.assert_reaches(&lab, GOOD)?;
    for _ in 0..3 {
        sandbox.assert_unresolved(BAD)?;
        sandbox.ask(BAD, hickory_proto::rr::RecordType::AAAA)?;
        sandbox.offer((address, 443), hello::naming("cdn.example.test"))?;
        sandbox.assert_cut((address, 22))?;
    }
    sandbox.finish()?;

    let expected = [(BAD, BAD), ("cdn.example.test:443", "cdn.example.test"), (SSH, SSH)];
    let expected = expected.map(|(target, rule)| {
        format!("outgate: denied {target}: no rule allows it; allow it with --allow {rule}")
    });
    // Each of the worker's threads sends its own batches, so the lines come in any order.
    let stderr = sandbox.stderr();
    let mut lines: Vec<_> = stderr.lines().collect();
    lines.sort_unstable();
    assert_eq!(lines, expected);
    Ok(())
}

const SSH: &str = "good.example.test:22";

#[test]
fn the_workload_never_starts_when_its_inputs_or_folders_are_unusable() -> Result<()> {
    let lab = lab()?;
    let (file, invalid) = (lab.path("a-file"), lab.path("invalid.yaml"));
    fs::write(&file, "")?;
    fs::write(&invalid, "alow: [example.test]")?;
    fs::create_dir(lab.path("blocked"))?;
    fs::write(lab.path("blocked/audit"), "")?;

    for (run, cause) in [
        (lab.run().arg("--policy").arg(lab.path("missing.yaml")), "missing.yaml"),
        (lab.run().arg("--policy").arg(&invalid), "alow"),
        (lab.run().args(["--allow", "*example.test"]), "*.example.test"),
        (lab.run().env("OUTGATE_CONFIG", &invalid), "invalid.yaml"),
        (lab.run().env("OUTGATE_RESOLVER", "nonsense"), "nonsense"),
        (lab.run().env("OUTGATE_STATE_DIR", &file), "a-file"),
        (lab.run().env("OUTGATE_STATE_DIR", lab.path("blocked")), "audit"),
        (lab.run().env("OUTGATE_RUNTIME_DIR", &file), "a-file"),
        (lab.run().args(["--mount", "/no/such/folder:/data"]), "/no/such/folder"),
        (lab.run().args(["--rootfs", "/no/such/root"]), "/no/such/root"),
    ] {
        let output = announce(run)?;
        assert!(matches!(output.status.code(), Some(2 | 125)), "{output:?}");
        assert_eq!(output.stdout, b"", "{output:?}");
        assert_contains(&String::from_utf8_lossy(&output.stderr), cause);
    }
    assert_eq!(announce(lab.run())?.stdout, b"started\n");
    Ok(())
}

#[test]
fn the_workload_never_starts_without_the_privileges_that_enforcement_needs() -> Result<()> {
    let lab = Lab::builder("setpriv").build()?;
    let without = |capabilities: &str| {
        announce(lab.outgate().args([
            "--inh-caps=-all",
            "--bounding-set",
            capabilities,
            OUTGATE,
            "run",
        ]))
    };

    for capabilities in ["-net_admin", "-sys_admin,-bpf", "-setuid", "-setgid"] {
        let output = without(capabilities)?;
        assert_eq!((output.status.code(), &output.stdout[..]), (Some(125), &b""[..]), "{output:?}");
    }
    assert_eq!(without("-sys_boot")?.stdout, b"started\n");
    Ok(())
}

/// As the limit rises, the step that fails moves through the whole set-up.
#[test]
fn running_out_of_descriptors_at_any_step_never_starts_an_unguarded_workload() -> Result<()> {
    let lab = Lab::builder("setpriv").build()?;
    let (mut failures, attach) = (0, json!({"event": "sandbox", "action": "attach"}));

    for limit in (8..200).step_by(2) {
        let attached = lab.journal().count(&attach);
        let run =
            lab.outgate().args(["--inh-caps=-all", "--bounding-set=-sys_resource", "prlimit"]);
        let output = announce(run.args([&format!("--nofile={limit}"), OUTGATE, "run"]))?;
        if !output.stdout.is_empty() {
            assert_eq!(lab.journal().count(&attach), attached + 1, "{output:?}");
            assert!(failures > 0);
            return Ok(());
        }
        assert_eq!(output.status.code(), Some(125), "with {limit} descriptors: {output:?}");
        failures += 1;
    }
    anyhow::bail!("no limit was high enough to run with")
}

fn announce(run: Command) -> Result<Output> {
    Ok(run.args(["--", "echo", "started"]).output()?)
}
