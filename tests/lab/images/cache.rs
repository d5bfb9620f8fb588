//! The cache, between runs and prunes that overlap.

use std::fs::{self, File};
use std::io::Read;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use super::build::{Image, Tar, digest};
use super::*;

#[test]
fn concurrent_runs_and_prunes_all_succeed() -> Result<()> {
    let lab = lab()?;
    let image = Image::saying("shared")?.write(&lab.path("layout"))?;
    let mut runs = Vec::new();
    for _ in 0..4 {
        runs.push(run(&lab, &image).spawn()?);
        report(&lab, &["prune"])?;
    }
    for run in runs {
        let output = run.wait_with_output()?;
        assert_eq!(output.stdout, b"shared\n", "{output:?}");
    }
    report(&lab, &["prune"])?;
    assert_eq!(fs::read_dir(lab.path("state/images/v1/ids"))?.count(), 0);
    Ok(())
}

#[test]
fn prune_spares_what_is_in_use_or_recent() -> Result<()> {
    let lab = lab()?;
    let busy = Image::saying("busy")?.write(&lab.path("busy"))?;
    let idle = Image::new(json!({}), [Tar::new()]);
    pull(&lab, &idle.write(&lab.path("idle"))?).read()?;
    let mut sandbox = Sandbox::start(run(&lab, &busy))?;

    assert!(report(&lab, &["prune", "--unused-for=1d"])?.is_empty());
    let removed = report(&lab, &["prune"])?;
    assert_eq!((removed.len(), &removed[0]["id"]), (1, &json!(digest(&idle.config))));
    let kept = report(&lab, &["list"])?;
    assert_eq!((&kept[0]["names"], &kept[0]["in_use"]), (&json!([busy]), &json!(true)));
    assert_contains(&outgate(&lab, &["image", "list"]).read()?, &busy);

    sandbox.finish()?;
    assert_eq!(report(&lab, &["prune"])?.len(), 1);
    assert!(report(&lab, &["list"])?.is_empty());
    Ok(())
}

#[test]
fn progress_shows_on_a_terminal_only() -> Result<()> {
    let lab = lab()?;
    let image = Image::new(json!({}), [Tar::new()]).write(&lab.path("layout"))?;
    let output = pull(&lab, &image).output()?;
    assert_eq!((output.status.code(), output.stderr), (Some(0), vec![]));
    report(&lab, &["prune"])?;

    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags)?;
    unlockpt(&master)?;
    let terminal = ioctl_tiocgptpeer(&master, flags)?;
    pull(&lab, &image).with(|pull| pull.stderr(terminal)).read()?;
    let mut shown = Vec::new();
    // A terminal ends with an error, not with end of file.
    let _ = File::from(master).read_to_end(&mut shown);
    assert_contains(&String::from_utf8(shown)?, "outgate: pulling [");
    Ok(())
}
