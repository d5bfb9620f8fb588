//! The operator's presets, through grants, reloads and a restart.

use std::fs;

use crate::support::live::*;
use crate::support::*;
use crate::survival::kill;

#[test]
fn a_preset_changes_a_sandbox_only_when_it_is_reloaded() -> Result<()> {
    let lab = lab()?;
    let (good, _other, bad) = (echo(&lab, GOOD)?, echo(&lab, OTHER)?, echo(&lab, BAD)?);
    let [base, extra] = ["presets/base.yaml", "presets/extra.yaml"].map(|name| lab.path(name));
    fs::create_dir(lab.path("presets"))?;
    write_policy(&lab, &base, echoes(&[GOOD]))?;
    write_policy(&lab, &extra, echoes(&[OTHER]))?;
    let start = || lab.daemon_with(|it| it.env("OUTGATE_PRESET_DIR", lab.path("presets")));
    let mut daemon = start()?;
    let guest = guarded(&lab, "box", 0, "allow: preset:base")?;
    outgate(&lab, &["grant", "box", "preset:extra", "--for=1h"])?;
    let before = show(&daemon, "box")?["policy"].clone();

    kill(&mut daemon)?;
    write_policy(&lab, &base, echoes(&[BAD]))?;
    fs::remove_file(&extra)?;
    let daemon = start()?;
    assert_eq!(show(&daemon, "box")?["policy"], before);

    // An edit of the policy is followed, and keeps the preset as it was.
    write_policy(&lab, lab.path("policies/box.yaml"), "allow: [preset:base, unused.test]")?;
    outgate_lab::wait_for("the edit apply", || {
        show(&daemon, "box").ok().filter(|sandbox| sandbox["policy"] != before)
    })?;
    open(&guest, GOOD)?;
    open(&guest, OTHER)?;
    assert_refused(&guest, &bad)?;

    outgate(&lab, &["reload"])?;
    open(&guest, BAD)?;
    assert_refused(&guest, &good)?;

    fs::remove_file(&base)?;
    assert_fails(outgate(&lab, &["reload"]), "base");
    open(&guest, BAD)?;
    outgate(&lab, &["revoke", "box", "preset:extra"])?;
    guest.assert_unresolved(OTHER)?;
    Ok(())
}
