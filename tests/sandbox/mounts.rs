//! The host's files in the sandbox.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::PathBuf;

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
    let host = Host::new();
    let folder = private_folder(&host, 0, 0);
    let script = "chmod 755 old; chmod u+s old; chmod g+s old; \
                  python3 -c 'import os; os.open(\"new\", os.O_CREAT, 0o4755)'";
    let (_, stderr) = host.shell("--mount data:/work:rw --workdir /work", script).exits(1);
    assert_eq!(stderr.matches("not permitted").count(), 3, "{stderr}");
    assert_eq!(folder.join("old").metadata().unwrap().mode() & 0o7777, 0o755);
    assert_eq!(names_in(&folder), ["old"]);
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
