//! The host's files in the sandbox.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::PathBuf;
use std::process::Command;

use crate::harness::{Expect, Host, names_in};

/// A folder that only its owner may enter, holding the file `old`.
fn private_folder(host: &Host, uid: u32, gid: u32) -> PathBuf {
    let folder = host.folder("data");
    fs::write(folder.join("old"), "old\n").unwrap();
    for path in [folder.join("old"), folder.clone()] {
        chown(&path, Some(uid), Some(gid)).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o700)).unwrap();
    }
    folder
}

fn owner(path: PathBuf) -> (u32, u32) {
    path.metadata().map(|it| (it.uid(), it.gid())).unwrap()
}

#[test]
fn new_files_belong_to_the_person_whoever_the_sandbox_runs_as() {
    for (person, user) in
        [(0, ""), (0, "--user 1234"), (4100, ""), (4100, "--user 4100"), (4100, "--user 7")]
    {
        let host = Host::new();
        let group = person * 2;
        let folder = private_folder(&host, person, group);
        let flags = format!("--mount data:/work:rw --workdir /work {user}");
        let mut run = host.shell(&flags, "mkdir dir && echo new >dir/file && echo more >>old");
        if person != 0 {
            run.env("SUDO_UID", person.to_string()).env("SUDO_GID", group.to_string());
        }
        run.exits(0);

        for name in ["dir", "dir/file", "old"] {
            assert_eq!(owner(folder.join(name)), (person, group), "{name} with {user:?}");
        }
        assert_eq!(fs::read_to_string(folder.join("old")).unwrap(), "old\nmore\n");
    }
}

#[test]
fn a_folder_of_someone_else_is_writable_only_for_root() {
    let host = Host::new();
    let folder = private_folder(&host, 4200, 4200);
    let mut run = host.shell("--mount data:/work:rw", "touch /work/new");
    run.exits(0);
    assert_eq!(owner(folder.join("new")), (4200, 4200));
    run.env("SUDO_UID", "4100").env("SUDO_GID", "4100").complains(125, "user 4100 may not write");
}

#[test]
fn a_mount_is_read_only_by_default_also_below_its_top() {
    let host = Host::new();
    let folder = private_folder(&host, 0, 0);
    host.folder("data/below");
    let script = "cat /usr/data/old /tmp/one; touch /usr/data/new /usr/data/below/new /tmp/one";
    let flags = "--mount data:/usr/data --mount data/old:/tmp/one";
    let (stdout, stderr) = host.shell_after("mount -t tmpfs t data/below", flags, script).exits(1);
    assert_eq!((stdout.as_str(), stderr.matches("Read-only").count()), ("old\nold\n", 3));
    assert_eq!(names_in(&folder), ["below", "old"]);
}

#[test]
fn a_nested_mount_needs_its_mount_point() {
    let host = Host::new();
    let folder = private_folder(&host, 0, 0);
    host.folder("inner");
    let mut run = host.shell("--mount inner:/work/in --mount data:/work:rw", "touch /work/in/new");
    run.complains(125, "inside another mount");
    assert_eq!(names_in(&folder), ["old"]);
    host.folder("data/in");
    run.complains(1, "Read-only");
}

#[test]
fn no_setuid_file_is_left_for_the_host() {
    let script = "chmod 6755 old; chmod u+s /work/old; ln -s /work/old ~/link; chmod g+s ~/link
        python3 -c 'import os; os.fchmod(os.open(\"old\", 0), 0o4755)'
        python3 -c 'import os; os.open(\"new\", os.O_CREAT, 0o4755)'
        python3 -c 'import os; os.setxattr(\"old\", \"security.capability\", bytes([1, 0, 0, 2, 255] + 15 * [0]))'
        touch ~/own; chmod 6755 ~/own; stat -c %a ~/own";
    for flags in ["", "--user root", "--user root --runtime gvisor --gvisor-network host"] {
        let host = Host::new();
        let folder = private_folder(&host, 0, 0);
        let (stdout, stderr) =
            host.shell(&format!("--mount data:/work:rw --workdir /work {flags}"), script).exits(0);
        assert_eq!(
            (&*stdout, stderr.matches("Traceback").count()),
            ("6755\n", 2),
            "{flags}: {stderr}"
        );
        assert_eq!(folder.join("old").metadata().unwrap().mode() & 0o7777, 0o755, "{flags}");
        assert_eq!(names_in(&folder), ["old"]);
    }
}

#[test]
fn a_mode_is_not_changed_for_one_who_may_not_and_nobody_can_answer_in_our_place() {
    let host = Host::new();
    let folder = private_folder(&host, 0, 0);
    chown(folder.join("old"), Some(4200), Some(4200)).unwrap();
    let listen = format!(
        "import ctypes; c = ctypes.CDLL(None, use_errno=True); c.syscall({}, 1, 8, 0); print(ctypes.get_errno())",
        libc::SYS_seccomp
    );
    let script = format!(
        "chmod 4777 /usr/bin/sh /proc/1/exe; sudo chmod 2777 /work/old; python3 -c '{listen}'"
    );
    let (stdout, stderr) = host.shell("--mount data:/work:rw", &script).exits(0);
    assert_eq!((stdout, stderr.lines().count()), (format!("{}\n", libc::EINVAL), 3), "{stderr}");
    assert_eq!(folder.join("old").metadata().unwrap().mode() & 0o7777, 0o700);
}

#[test]
fn root_inside_has_no_more_rights_in_a_mount_than_the_person() {
    let host = Host::new();
    let folder = private_folder(&host, 4100, 4100);
    chown(folder.join("old"), Some(0), Some(0)).unwrap();
    let script = "cat old; echo >old; chown 0 old; mkdir new; touch new/file; chown -R 33:33 new";
    let mut run = host.shell("--mount data:/work:rw --workdir /work --user root", script);
    let (stdout, stderr) = run.env("SUDO_UID", "4100").env("SUDO_GID", "4100").exits(0);
    assert_eq!((&*stdout, stderr.lines().count()), ("", 3), "{stderr}");
    let owners = ["old", "new", "new/file"].map(|name| owner(folder.join(name)));
    assert_eq!(owners, [(0, 0), (4100, 4100), (4100, 4100)]);
}

#[test]
fn a_groups_shared_folder_works_as_on_the_host() {
    let script =
        "umask 2; set -e; cp -a app copy; chmod -R u+w app; git init -q --shared=group repo
        echo a >repo/a; git -C repo add a; echo b >b; git init -q; git add b";
    // The person is in the folder's group, and does not own the folder.
    let setup = "cp /etc/passwd /etc/group . && echo member:x:4100:4100::/: >>passwd && \
                 echo team:x:4300:member >>group && mount --bind passwd /etc/passwd && mount --bind group /etc/group";
    for (flags, folders_owner) in [("", 4200), ("--runtime gvisor --gvisor-network host", 4100)] {
        let host = Host::new();
        for (name, uid) in [("team", folders_owner), ("team/app", 4100), ("team/app/src", 4100)] {
            chown(host.folder(name), Some(uid), Some(4300)).unwrap();
            fs::set_permissions(host.path(name), fs::Permissions::from_mode(0o2775)).unwrap();
        }
        let mut run = host.shell_after(
            setup,
            &format!("--mount team:/work:rw --workdir /work {flags}"),
            script,
        );
        run.env("SUDO_UID", "4100").env("SUDO_GID", "4100").exits(0);
        for name in ["team/app/src", "team/copy/src", "team/repo/.git/objects"] {
            let found = host.path(name).metadata().unwrap();
            assert_eq!(
                (found.uid(), found.gid(), found.mode() & 0o7777),
                (4100, 4300, 0o2775),
                "{name} {flags}"
            );
        }
    }
}

#[test]
fn a_worktree_or_a_submodule_gets_the_mount_that_it_lacks_named() {
    let host = Host::new();
    let setup = "git() { command git -c user.name=n -c user.email=n@example.com -c protocol.file.allow=always \"$@\"; }
        for name in app lib; do git init -q $name; git -C $name commit -qm m --allow-empty; done
        git -C app worktree add -q ../task; git -C app submodule -q add ../lib
        mkdir -p forged/worktrees/x; echo \"gitdir: $PWD/forged/worktrees/x\" >forged/.git; echo ../../.git >forged/worktrees/x/gitdir";
    Command::new("sh").args(["-ec", setup]).current_dir(host.path("")).prints();
    let status = |flags: &str| host.shell(flags, "git log --format=%s");
    let advice = |flags| {
        let (_, stderr) = status(flags).exits(128);
        Some(stderr.lines().next()?[stderr.find("--mount")?..].to_owned())
    };

    let worktree = "--mount task:/work:rw --workdir /work";
    assert_eq!(
        status(&format!("{worktree} {}", advice(worktree).unwrap())).exits(0),
        ("m\n".into(), "".into())
    );
    let instead = advice("--mount app/lib:/work:rw --workdir /work").unwrap();
    assert_eq!(status(&instead).prints(), "m\n");
    assert_eq!(advice("--mount forged:/work:rw --workdir /work"), None);
}

#[test]
fn a_file_system_without_idmaps_says_what_to_do() {
    let host = Host::new();
    host.folder("data");
    let run = |flags| {
        let setup = "mount -t ramfs r data && echo old >data/old && chown 4100:4100 data";
        let mut run = host.shell_after(setup, flags, "cat /work/old && touch /work/new");
        run.env("SUDO_UID", "4100").env("SUDO_GID", "4100");
        run
    };
    run("--mount data:/work:rw").complains(125, "add --user 4100:4100");
    assert_eq!(run("--mount data:/work:rw --user 4100").prints(), "old\n");
    assert_eq!(run("--mount data:/work").exits(1).0, "old\n");
}

#[test]
fn the_hosts_mount_table_is_untouched_even_where_mounts_are_shared() {
    let host = Host::new();
    host.folder("data");
    let mut running = host
        .shell_after("mount --make-rshared /", "--mount data:/work:rw", "echo ready; sleep 99")
        .start();
    let table = fs::read_to_string(format!("/proc/{}/mountinfo", running.0.id())).unwrap();
    assert!(
        table.contains("shared:") && !table.contains(host.path("").to_str().unwrap()),
        "{table}"
    );
    running.signal(rustix::process::Signal::TERM);
    running.status();
}
