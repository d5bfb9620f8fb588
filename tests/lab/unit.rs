//! The systemd unit, as far as it can be tried without systemd. `make test-systemd` does the rest.

use crate::support::*;

#[test]
fn the_daemon_works_with_no_capability_but_the_units() -> Result<()> {
    let unit = include_str!("../../deploy/systemd/outgate.service");
    let lines = unit.lines().filter_map(|line| line.strip_prefix("CapabilityBoundingSet="));
    let kept = lines.flat_map(str::split_whitespace).map(|name| name.replace("CAP_", ",+"));
    let kept = kept.collect::<String>().to_lowercase();
    let folder = tempfile::tempdir()?;
    let wrapper = folder.path().join("outgate");
    let confined = format!("setpriv --no-new-privs --inh-caps=-all --bounding-set=-all{kept}");
    let script =
        format!("[ \"$1\" != daemon ] || exec {confined} {OUTGATE} \"$@\"\nexec {OUTGATE} \"$@\"");

    let lab = Lab::builder(&wrapper).build()?;
    programs::script(&lab, wrapper, &script)?;
    lab.site(GOOD)?;
    let daemon = lab.daemon(&["--group=77"])?;
    let sandbox = allowing(&lab, &[GOOD])?;

    sandbox.assert_reaches(&lab, GOOD)?;
    let record = lab.journal().wait_for(&json!({"event": "connect", "host": GOOD}))?;
    assert_eq!(record["process"]["pid"], std::process::id());
    assert_contains(&daemon.call("GET", "/v1/sandboxes", "")?.text(), GOOD);
    assert_eq!(daemon.process().status("NoNewPrivs").as_deref(), Some("1"));
    Ok(())
}

#[test]
fn no_sandbox_starts_if_systemd_refuses_to_delegate_a_cgroup() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let wrapper = folder.path().join("outgate");
    let lab = Lab::builder(&wrapper).build()?;
    let pretend = format!(
        "mount -t tmpfs tmpfs /run; mkdir -p /run/systemd/system
         echo 0::/init.scope >/run/cgroup; mount --bind /run/cgroup /proc/1/cgroup
         PATH={}:$PATH exec {OUTGATE} \"$@\"",
        folder.path().display()
    );
    programs::script(&lab, wrapper, &format!("exec unshare --mount sh -ec '{pretend}' sh \"$@\""))?;
    programs::script(&lab, folder.path().join("systemd-run"), "echo \"No: $*\" >&2; exit 1")?;

    let output = script(&lab, "echo started").output()?;
    assert_eq!((output.status.code(), &*output.stdout), (Some(125), &b""[..]));
    let stderr = String::from_utf8(output.stderr)?;
    assert_contains(
        &stderr,
        "cannot get the sandbox's cgroup from systemd: systemd-run said: No: --scope",
    );
    assert_contains(&stderr, "--property=Delegate=yes");
    Ok(())
}
