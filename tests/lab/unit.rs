//! The systemd unit, as far as it can be tried without systemd.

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
    assert_contains(&daemon.call("GET", "/v1/sandboxes", "")?.text(), GOOD);
    assert_eq!(daemon.process().status("NoNewPrivs").as_deref(), Some("1"));
    Ok(())
}
