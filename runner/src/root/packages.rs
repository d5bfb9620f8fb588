//! What a root needs for `sudo` and `apt-get` to work in it.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use crate::tree::{Tree, clone_mount};

/// The list of the host's packages, whose files the sandbox has in `/usr`.
pub(super) const DATABASE: &str = "/var/lib/dpkg";

/// What is copied from the host's `/etc`. Of its package sources, that is the distribution's own:
/// another's address may hold a token.
#[rustfmt::skip]
pub(super) const SETTINGS: &[&str] = &[
    "adduser.conf", "apt/mirrors", "apt/sources.list", "apt/sources.list.d/debian.sources",
    "apt/sources.list.d/ubuntu.sources", "apt/trusted.gpg.d", "ca-certificates.conf",
    "dpkg/dpkg.cfg", "login.defs",
];

/// Adds folders and settings to the default root in `top`. `account` may use sudo.
pub(super) fn prepare(top: &Path, account: &str) -> io::Result<()> {
    FOLDERS.iter().try_for_each(|folder| fs::create_dir_all(top.join(folder)))?;
    for (path, text) in FILES {
        fs::write(top.join(path), text.replace("ACCOUNT", account))?;
    }
    for (path, mode) in MODES {
        fs::set_permissions(top.join(path), Permissions::from_mode(mode))?;
    }
    symlink("../run", top.join("var/run"))?;
    symlink("../run/lock", top.join("var/lock"))?;
    symlink("/usr/share/debconf/debconf.conf", top.join("etc/debconf.conf"))
}

/// Puts a `sudo` first on the usual `PATH` that says why gVisor cannot run the real one. It is a
/// mount, so that a container that starts from a snapshot does not have it.
pub(super) fn explain_sudo(root: &Tree) -> io::Result<()> {
    const SCRIPT: &str = "#!/bin/sh\n\
        [ \"$(id -u)\" = 0 ] && exec /usr/bin/sudo \"$@\"\n\
        echo 'outgate: gVisor runs no setuid program, so sudo cannot work; use --user root' >&2\n\
        exit 1\n";
    let (real, ours) = (Path::new("/usr/bin/sudo"), "/usr/local/sbin/sudo");
    if root.inode(real).is_none()
        || root.read_bytes(ours.as_ref(), 1).is_some_and(|own| !own.is_empty())
    {
        return Ok(());
    }
    fs::write("sudo", SCRIPT)?;
    fs::set_permissions("sudo", Permissions::from_mode(0o755))?;
    root.mount(clone_mount("sudo", false)?, ours).map(drop)
}

#[rustfmt::skip]
const FOLDERS: &[&str] = &[
    "etc/apt/apt.conf.d", "etc/apt/preferences.d", "etc/apt/sources.list.d", "etc/pam.d", "etc/skel",
    "etc/sudoers.d", "opt", "root", "run/lock", "srv", "var/cache/apt/archives/partial",
    "var/cache/debconf", "var/lib/apt/lists/partial", "var/log/apt", "var/tmp",
];
const FILES: [(&str, &str); 2] = [
    // The environment has the variables that make clients trust the gateway's CA.
    (
        "etc/sudoers",
        "Defaults !env_reset, always_set_home, !fqdn, !secure_path\n\
         root, ACCOUNT ALL=(ALL:ALL) NOPASSWD: ALL\n\
         @includedir /etc/sudoers.d\n",
    ),
    // Nobody has a password.
    (
        "etc/pam.d/other",
        "auth sufficient pam_rootok.so\nauth required pam_unix.so\naccount required pam_permit.so\n\
         password required pam_unix.so\nsession required pam_permit.so\n",
    ),
];
const MODES: [(&str, u32); 4] =
    [("etc/sudoers", 0o440), ("root", 0o700), ("run/lock", 0o1777), ("var/tmp", 0o1777)];
