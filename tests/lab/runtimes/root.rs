//! Root in a sandbox, and the disk that it writes to.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::Path;

use super::persistent::assert_ends;
use super::{Persistent, Rig};
use crate::support::*;

pub(super) fn root_changes_its_own_disk_and_nothing_of_the_host(rig: &Rig) -> Result<()> {
    let work = rig.lab.path("work");
    fs::create_dir(&work)?;
    chown(&work, Some(4100), Some(4100))?;
    let mount = format!("--mount={}:/home/sandbox/.cache/work:rw", work.display());
    let sandbox = Persistent::create_with(rig, "box", |create| {
        create
            .args(["--disk", "256m", "--memory", "128m", &mount])
            .env("SUDO_UID", "4100")
            .env("SUDO_GID", "4100")
    })?;

    assert_eq!(
        sandbox.sh("echo $USER $HOME; mkdir .cache/other; ! touch /usr/made")?,
        "sandbox /home/sandbox\n"
    );
    let change =
        "echo $USER $HOME; touch /usr/made /etc/made; rm /usr/bin/yes; useradd -m -G adm dev
        cd .cache/work; mkdir -m 700 roots; touch roots/file";
    assert_eq!(sandbox.as_root(change)?, "root /root\n");
    let as_dev =
        sandbox.exec(&["--user", "dev", "--workdir", "/"], "echo $USER $HOME $(id -Gn)").read()?;
    assert_eq!(as_dev, "dev /home/dev dev adm\n");
    assert_ends(&sandbox.exec(&["--user", "ghost"], "true").output()?, 125, "no such user");

    // More than the memory fits, and more than the disk does not.
    sandbox.sh("head -c 160M /dev/zero >/tmp/big")?;
    assert_ends(&sandbox.exec(&[], "head -c 160M /dev/zero >big").output()?, 1, "No space left");
    sandbox.outgate("rm", &[]).read()?;

    assert!(Path::new("/usr/bin/yes").exists() && !Path::new("/usr/made").exists());
    let made = work.join("roots/file").metadata()?;
    assert_eq!((made.uid(), made.gid()), (4100, 4100));
    let sealed =
        rig.shell(&["--read-only", "--user", "root"], "touch ~/a /tmp/a; touch /etc/a").output()?;
    assert_ends(&sealed, 1, "/etc/a");
    Ok(())
}

pub(super) fn root_cannot_get_round_the_firewall(rig: &Rig) -> Result<()> {
    let lab = &rig.lab;
    let (good, bad) = (lab.site(GOOD)?, lab.site(BAD)?);
    let at = bad.address();
    // A microVM's root may do all of these, and a container's none but the last two.
    let script = format!(
        "ip address add 192.0.0.3/29 dev eth0 || true
         ip route add {at} dev eth0 || true
         ip link set eth0 address 02:00:00:00:00:99 || true
         echo '{at} {BAD}' >>/etc/hosts; echo 'nameserver {at}' >/etc/resolv.conf
         curl -s https://{BAD}/ || echo by name
         curl -fs http://{at}/ || echo by address
         curl -fsS https://{GOOD}/"
    );
    let transcript = rig.shell(&["--user", "root", "--allow", GOOD], &script).read()?;

    assert_eq!(transcript, format!("by name\nby address\n{}", greeting(GOOD)));
    assert_eq!((good.visits().len(), bad.visits().len()), (1, 0));
    lab.journal().wait_for(&json!({"event": "connect", "host": BAD, "verdict": "deny"}))?;
    Ok(())
}
