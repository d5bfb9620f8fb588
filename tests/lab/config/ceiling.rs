//! A typo in the ceiling neither closes the host nor opens it.

use super::*;
use crate::survival::kill;

#[test]
fn the_last_good_one_stays_through_a_restart_and_a_take_over_and_that_is_said() -> Result<()> {
    let lab = lab()?;
    let (_good, other, ceiling) = (echo(&lab, GOOD)?, echo(&lab, OTHER)?, lab.path("ceiling.yaml"));
    write_config(&lab, "ceiling: ceiling.yaml")?;
    write_policy(&lab, &ceiling, echoes(&[GOOD, OTHER]))?;
    let mut daemon = lab.daemon(&[])?;
    let guest = guarded(&lab, "box", 0, &echoes(&[GOOD, OTHER]))?;
    write_policy(&lab, &ceiling, echoes(&[GOOD]))?;
    cli(&lab, "reload")?;

    write_policy(&lab, &ceiling, "alow: []")?;
    kill(&mut daemon)?;
    daemon = lab.daemon(&[])?;
    for _ in 0..2 {
        open(&guest, GOOD)?;
        assert_refused(&guest, &other)?;
        assert_contains(&gateway(&daemon)?["ceiling_error"].to_string(), "alow");
        assert_contains(&cli(&lab, "ps")?, "ceiling");
        assert_contains(&refusal(&lab, "reload")?, "alow");
        assert_eq!(metric(&daemon, "outgate_rejected_policies")?, 1);
        take_over(&lab, &mut daemon)?;
    }
    assert_contains(&daemon.log(), "last good");
    lab.journal().wait_for(&json!({"action": "reject", "uid": null}))?;

    write_policy(&lab, &ceiling, echoes(&[GOOD, OTHER]))?;
    cli(&lab, "reload")?;
    assert!(gateway(&daemon)?["ceiling_error"].is_null());
    open(&guest, OTHER).map(drop)
}

#[test]
fn the_last_good_one_never_stands_in_for_another_file() -> Result<()> {
    let lab = lab()?;
    write_policy(&lab, lab.path("wide.yaml"), "allow: ['*']")?;
    write_config(&lab, "ceiling: wide.yaml")?;
    drop(lab.daemon(&[])?);

    write_config(&lab, "ceiling: narrow.yaml")?;
    assert_fails(lab.daemon(&[]), "narrow.yaml");
    Ok(())
}

#[test]
fn a_typo_in_one_of_its_presets_is_still_reported_after_a_restart() -> Result<()> {
    let lab = lab()?;
    fs::create_dir(lab.path("presets"))?;
    write_policy(&lab, lab.path("presets/ours.yaml"), echoes(&[GOOD]))?;
    write_policy(&lab, lab.path("ceiling.yaml"), "allow: [{preset: ours}]")?;
    write_config(&lab, "{ceiling: ceiling.yaml, preset_dir: presets}")?;
    drop(lab.daemon(&[])?);

    write_policy(&lab, lab.path("presets/ours.yaml"), "alow: []")?;
    let daemon = lab.daemon(&[])?;
    assert_contains(&gateway(&daemon)?["ceiling_error"].to_string(), "alow");
    Ok(lab.journal().wait_for(&json!({"action": "reject"})).map(drop)?)
}
