//! `outgate demo`.

use crate::support::*;

#[test]
fn the_demo_shows_each_step_the_far_side_and_the_log() -> Result<()> {
    let lab = lab()?;
    let shown = lab.outgate().arg("demo").read()?;

    for part in [
        "hello from api.example.test",
        "allow it with --allow paste.example.test",
        "it is not a public address",
        "What the far side saw",
        "$ outgate log",
    ] {
        assert_contains(&shown, part);
    }
    assert!(!shown.contains('\x1b'), "colour in a pipe");
    // It has a lab of its own, and leaves the caller's network and journal alone.
    assert!(lab.resolver().queries().is_empty() && lab.journal().lines().is_empty());
    Ok(())
}

#[test]
fn without_root_the_demo_says_what_it_needs() -> Result<()> {
    let lab = Lab::builder("setpriv").build()?;
    // The build's folder may be closed to other users.
    let binary = lab.path("outgate");
    lab.host().command("install").arg(OUTGATE).arg(&binary).read()?;

    let output = lab.outgate().arg("--reuid=65534").arg(binary).arg("demo").output()?;
    assert!(!output.status.success());
    assert_contains(&String::from_utf8(output.stderr)?, "needs root");
    Ok(())
}
