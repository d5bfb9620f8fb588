//! A user mounts only what they can open themselves.

use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::UnixListener;
use std::sync::atomic::{AtomicBool, Ordering};

use super::*;

const OWN: (u32, u32) = (DEV_1.0, DEV_1.0);
const ROOTS: (u32, u32) = (0, 0);

#[test]
fn what_a_user_cannot_open_is_not_mounted() -> Result<()> {
    let host = Host::new("")?;
    let (lab, home) = (&host.lab, host.home(DEV_1)?);
    make_folder(&lab.path("closed"), ROOTS, 0o700)?;
    make_folder(&lab.path("closed/open"), ROOTS, 0o777)?;
    make_file(&lab.path("private"), ROOTS, 0o600, "root's")?;
    symlink(lab.path("closed/open"), home.join("link"))?;
    let _server = UnixListener::bind(lab.path("socket"))?;
    set_mode(&lab.path("socket"), 0o777)?;
    host.home(DEV_2)?;
    for (mount, complaint) in [
        ("closed:/m", "Permission denied"),
        ("closed/open:/m", "Permission denied"),
        ("closed/absent:/m", "Permission denied"),
        ("private:/m", "Permission denied"),
        ("home-61003/link:/m", "Permission denied"),
        ("home-61004:/m", "Permission denied"),
        ("shared:/m:rw", "Permission denied"),
        ("socket:/m", "only files and folders"),
        ("/dev/null:/m", "only files and folders"),
        ("/proc/self/cwd:/m", "symbolic links"),
        ("/proc/self:/m", "cannot map ids"),
    ] {
        refused(host.cli(DEV_1, &format!("run --mount {mount} true")), complaint);
    }
    assert!(lab.journal().find(&json!({"action": "attach"})).is_empty());
    assert_eq!(host.cli(DEV_1, "run --mount shared:/m ls /m").read()?, "ca.pem\n");
    Ok(())
}

#[test]
fn root_inside_has_no_more_rights_in_a_mount_than_the_user() -> Result<()> {
    let host = Host::new("")?;
    let home = host.home(DEV_1)?;
    make_file(&home.join("own"), OWN, 0o600, "own\n")?;
    make_file(&home.join("roots"), ROOTS, 0o640, "hidden")?;
    make_file(&home.join("public"), ROOTS, 0o644, "public\n")?;
    make_folder(&home.join("closed"), (DEV_2.0, DEV_2.0), 0o700)?;
    make_file(&home.join("closed/file"), ROOTS, 0o666, "hidden")?;
    let script = "cd /m; cat own public
        for attempt in 'cat roots' 'cat closed/file' 'ls closed' 'chmod 666 roots' 'chown 0 roots' \
            'cp own public' 'mknod node b 7 0'; do
            if $attempt 2>/dev/null; then echo \"could $attempt\"; fi
        done
        cp /bin/sh made; chmod 6755 made
        for name in file absent; do
            python3 -c \"import os; os.chmod('closed/$name', 0o4755)\" 2>&1 | grep -o 'Errno [0-9]*'
        done";
    for flags in ["", "--user root", "--user 0:42", "--user 61004:61004"] {
        let run = host.shell(DEV_1, &format!("run --mount home-61003:/m:rw {flags}"), script);
        assert_eq!(run.read()?, "own\npublic\nErrno 13\nErrno 13\n", "{flags}");
        let made = fs::metadata(home.join("made"))?;
        assert_eq!(((made.uid(), made.gid()), made.mode() & 0o7777), (OWN, 0o755), "{flags}");
        fs::remove_file(home.join("made"))?;
    }

    let gvisor = "run --runtime gvisor --gvisor-network host --user root --mount home-61003:/m:rw";
    let script = "cd /m; cat public roots closed/file 2>/dev/null || echo refused";
    assert_eq!(host.shell(DEV_1, gvisor, script).read()?, "public\nrefused\n");

    // Nor does a mount inside the mount tell what a closed folder has.
    let nested = |name| format!("run --mount home-61003:/m --mount shared/ca.pem:/m/{name} true");
    for name in ["closed/file", "closed/absent"] {
        refused(host.cli(DEV_1, &nested(name)), "Permission denied");
    }
    host.cli(DEV_1, &nested("own")).read()?;
    Ok(())
}

#[test]
fn the_groups_that_count_are_those_of_the_calling_process() -> Result<()> {
    let host = Host::new("")?;
    let lab = &host.lab;
    make_folder(&lab.path("team"), (0, TEAM), 0o2770)?;
    host.shell(DEV_1, "run --mount team:/m:rw", "echo >/m/made").read()?;
    let made = fs::metadata(lab.path("team/made"))?;
    assert_eq!((made.uid(), made.gid()), (DEV_1.0, TEAM));
    refused(host.cli(DEV_2, "run --mount team:/m true"), "Permission denied");

    // A group can also be shut out of what everyone else may read.
    make_folder(&lab.path("shared/below"), ROOTS, 0o755)?;
    make_file(&lab.path("shared/below/not-for-team"), (0, TEAM), 0o604, "text")?;
    let read = "run --mount shared:/m cat /m/below/not-for-team";
    refused(host.cli(DEV_1, read), "\"not-for-team\" in it is closed to you");
    assert_eq!(host.cli(DEV_2, read).read()?, "text");
    Ok(())
}

#[test]
fn a_source_that_changes_during_the_start_is_never_one_that_is_closed() -> Result<()> {
    let host = Host::new("")?;
    let (lab, home) = (&host.lab, host.home(DEV_1)?);
    make_folder(&lab.path("closed"), ROOTS, 0o700)?;
    make_file(&lab.path("closed/file"), ROOTS, 0o644, "hidden")?;
    make_file(&home.join("file"), OWN, 0o644, "own")?;
    symlink("file", home.join("link"))?;
    let is_over = AtomicBool::new(false);
    let swap = || {
        let targets = [lab.path("closed/file"), home.join("file")].into_iter().cycle();
        targets.take_while(|_| !is_over.load(Ordering::Relaxed)).try_for_each(|target| {
            symlink(target, home.join("next"))?;
            fs::rename(home.join("next"), home.join("link"))
        })
    };
    let read = || host.cli(DEV_1, "run --read-only --mount home-61003/link:/m cat /m").read().ok();
    let mut seen = Vec::new();
    std::thread::scope(|scope| {
        let swapper = scope.spawn(swap);
        let enough = wait_until("five starts succeed", || {
            seen.extend(read());
            seen.len() == 5
        });
        is_over.store(true, Ordering::Relaxed);
        swapper.join().expect("it does not panic")?;
        anyhow::Ok(enough?)
    })?;
    assert_eq!(seen, ["own"; 5]);
    Ok(())
}

#[test]
fn a_user_and_their_sandbox_together_make_no_setuid_or_setgid_program() -> Result<()> {
    // It sends in a folder of the host, which is on a mount where the bits count.
    const OUTSIDE: &str = "
import os, socket, sys
client = socket.socket(socket.AF_UNIX)
client.connect(sys.argv[1])
socket.send_fds(client, [b'.'], [os.open(sys.argv[2], os.O_RDONLY)])
client.recv(1)";
    const INSIDE: &str = "
import os, socket, struct
server = socket.socket(socket.AF_UNIX)
server.bind('/m/socket')
server.listen()
peer = server.accept()[0]
folder = socket.recv_fds(peer, 1, 1)[1][0]
os.fchmod(os.open('made', os.O_CREAT, dir_fd=folder), 0o6755)
os.chown('/m/handed', -1, 42)
acl = b''.join(struct.pack('<HHi', tag, 7, -1) for tag in (1, 4, 32))
try:
    os.setxattr('/m/handed', 'system.posix_acl_access', struct.pack('<I', 2) + acl)
except OSError:
    pass
open('/m/done', 'w')
peer.close()";
    let host = Host::new("")?;
    let (home, open) = (host.home(DEV_1)?, host.lab.path("open"));
    make_folder(&open, OWN, 0o777)?;
    make_file(&home.join("handed"), OWN, 0o2745, "")?;
    host.cli(DEV_1, "create --name own --user root --mount home-61003:/m:rw").read()?;
    host.cli(DEV_1, "exec own --detach -- python3 -c").arg(INSIDE).read()?;
    let outside = || host.program(DEV_1, "/usr/bin/python3").args(["-c", OUTSIDE]);
    outgate_lab::wait_for("the sandbox take the folder", || {
        outside().arg(home.join("socket")).arg(&open).read().ok()
    })?;
    assert!(home.join("done").exists());
    assert_eq!(fs::metadata(open.join("made"))?.mode() & 0o7777, 0o755);
    // The bit counts only if the group may run the file.
    assert_ne!(fs::metadata(home.join("handed"))?.mode() & 0o2010, 0o2010);
    // Programs that copy attributes do without.
    let script = "cd /m; cp -a done copy; cp -p done copy; sed -i s/a/b/ copy; install done copy";
    assert_eq!(host.shell(DEV_1, "exec own", &format!("({script}) 2>&1")).read()?, "");
    Ok(())
}

#[test]
fn the_default_root_has_no_file_that_is_closed_to_the_user() -> Result<()> {
    let mut host = Host::new("")?;
    let folder = host.lab.path("dpkg");
    make_folder(&folder.join("origins"), ROOTS, 0o755)?;
    make_file(&folder.join("origins/public"), ROOTS, 0o644, "")?;
    make_file(&folder.join("origins/not-the-teams"), (0, TEAM), 0o604, "")?;
    // Only the daemon and its launchers have this folder in their /etc.
    let script = r#"mount --bind "$0" /etc/dpkg && exec "$@""#;
    let unshare = host.lab.outgate_at("unshare".as_ref()).args(["--mount", "sh", "-c", script]);
    host.lab.take_over(&mut host.daemon, unshare.arg(&folder).arg(OUTGATE))?;

    let list =
        |person| host.shell(person, "run", "ls /etc/dpkg/origins 2>/dev/null || true").read();
    set_mode(&folder, 0o755)?;
    assert_eq!((&*list(DEV_1)?, &*list(DEV_2)?), ("public\n", "not-the-teams\npublic\n"));
    set_mode(&folder, 0o700)?;
    assert_eq!(list(DEV_2)?, "");
    Ok(())
}
