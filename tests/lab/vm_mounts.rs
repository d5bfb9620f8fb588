//! A microVM's mounts, which are copies. The runner's own tests have the rules of the merge.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::process::Stdio;

use crate::support::*;

#[test]
fn changes_come_back_to_the_person_even_after_a_signal() -> Result<()> {
    let lab = lab()?;
    share_vm_cache(&lab)?;
    let folder = tempfile::tempdir()?;
    let path = |name: &str| folder.path().join(name);
    fs::set_permissions(path(""), fs::Permissions::from_mode(0o755))?;
    for name in ["work", "data"] {
        fs::create_dir(path(name))?;
        chown(path(name), Some(PERSON), Some(PERSON))?;
    }
    for name in ["work/edited", "work/deleted", "work/hosts", "work/both", "data/f", "single"] {
        fs::write(path(name), "old\n")?;
        chown(path(name), Some(PERSON), Some(PERSON))?;
    }
    fs::write(path("work/secret"), "root's\n")?;
    fs::set_permissions(path("work/secret"), fs::Permissions::from_mode(0o600))?;

    let script = "cat /etc/single data/f; read go; test ! -e secret
        for name in edited both new data/f; do echo guest >$name; done
        rm deleted; ln -s /etc/passwd link; kill -TERM $$";
    let mut run = lab.outgate().args(["run", "--runtime", "qemu", "--workdir", "/work"]);
    for mount in ["work:/work:rw", "data:/work/data", "single:/etc/single"] {
        run = run.arg("--mount").arg(path(mount));
    }
    let run = run.env("SUDO_UID", PERSON.to_string()).env("SUDO_GID", PERSON.to_string());
    let run = run.args(["--", "sh", "-ec", script]);
    let mut run = run.with(|it| it.stdin(Stdio::piped()).stdout(Stdio::piped())).spawn()?;
    let lines = BufReader::new(run.stdout.take().context("no stdout")?).lines();
    assert_eq!(lines.take(2).collect::<Result<Vec<_>, _>>()?, ["old", "old"]);
    fs::write(path("work/hosts"), "host\n")?;
    fs::write(path("work/both"), "host\n")?;
    run.stdin.take().context("no stdin")?.write_all(b"go\n")?;
    assert_eq!(run.wait()?.code(), Some(143));

    let list = "grep -r '' | sed 's/outgate-[0-9a-f]*/aside/' | LC_ALL=C sort | xargs -d '\n'";
    let list = format!("cd {}; {list}", folder.path().display());
    assert_eq!(
        lab.host().command("sh").args(["-c", &list]).read()?.trim(),
        "data/f:old single:old work/both.aside:guest work/both:host work/edited:guest \
         work/hosts:host work/new:guest work/secret:root's"
    );
    assert_eq!(fs::metadata(path("work/new"))?.uid(), PERSON);
    assert_eq!(fs::read_link(path("work/link"))?.to_str(), Some("/etc/passwd"));
    Ok(())
}

const PERSON: u32 = 4321;
