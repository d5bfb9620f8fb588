//! All of the driver that can be shown without Firecracker.

use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, chown};
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::process::Uid;
use serde_json::Value;

use super::{Jail, Listener, check_devices, config};
use crate::User;
use crate::vm::cache::VmCache;

/// `make check-firecracker` validates the same file against Firecracker's description of its API.
#[test]
fn the_configuration_is_the_pinned_one() {
    let pinned: Value = serde_json::from_str(include_str!("pinned.json")).unwrap();
    assert_eq!(config::render("", DRIVES, 2, 2240), pinned);
}

#[tokio::test]
async fn only_the_vmms_first_connection_becomes_the_stream() {
    let state = tempfile::tempdir().unwrap();
    let jail = jail_in(&state.path().join("long".repeat(30)));
    let listener = Listener::bind(&jail.root, VMM).unwrap();

    // What Firecracker does when the guest dials port 1024 of the host.
    let folder = File::open(&jail.root).unwrap();
    let settings = config::render(&format!("/proc/self/fd/{}", folder.as_raw_fd()), DRIVES, 1, 128);
    let dial = |uid| {
        let path = format!("{}_1024", settings["vsock"]["uds_path"].as_str().unwrap());
        let stand_in = std::thread::spawn(move || {
            rustix::thread::set_thread_res_uid(None, Uid::from_raw(uid), None).unwrap();
            UnixStream::connect(path)
        });
        stand_in.join().unwrap()
    };
    let (mut stranger, mut guest) = (dial(0).unwrap(), dial(VMM.uid).unwrap());
    guest.write_all(b"ready").unwrap();

    let mut host = listener.accept().await.unwrap();
    let mut word = [0; 5];
    host.read_exact(&mut word).unwrap();
    assert_eq!(&word, b"ready");
    host.write_all(b"start").unwrap();
    guest.read_exact(&mut word).unwrap();
    assert_eq!(&word, b"start");
    assert_eq!(stranger.read(&mut word).unwrap(), 0);
    assert_eq!(dial(VMM.uid).unwrap_err().kind(), std::io::ErrorKind::NotFound);
}

#[test]
fn the_jail_is_where_the_jailer_looks_and_leaves_nothing() {
    let state = tempfile::tempdir().unwrap();
    let jail = jail_in(state.path());
    let mut unnamed = File::options();
    let disk = unnamed.write(true).custom_flags(libc::O_TMPFILE).open(state.path()).unwrap();
    jail.link("disk", &disk).unwrap();
    jail.share("memory", &crate::vm::tool::in_memory(b"bytes").unwrap()).unwrap();

    let command = jail.command(Path::new("jailer"), Path::new(PROGRAM));
    let words: Vec<_> = command.get_args().map(|word| word.to_str().unwrap()).collect();
    let [
        "--id",
        id,
        "--exec-file",
        PROGRAM,
        "--uid",
        "4321",
        "--gid",
        "4322",
        "--chroot-base-dir",
        base,
        "--",
    ] = words[..]
    else {
        panic!("{words:?}");
    };
    let root = Path::new(base).join("firecracker-v1").join(id).join("root");
    assert_eq!(fs::metadata(root.join("disk")).unwrap().ino(), disk.metadata().unwrap().ino());
    assert_eq!(fs::read(root.join("memory")).unwrap(), b"bytes");
    drop(jail);
    assert!(!Path::new(base).exists());
}

#[test]
fn a_device_that_is_missing_or_closed_is_explained() {
    let dev = tempfile::tempdir().unwrap();
    let check = |jailed| check_devices(dev.path(), jailed).map_err(|error| error.to_string());
    let make = |name, mode| {
        let file = File::create(dev.path().join(name)).unwrap();
        file.set_permissions(Permissions::from_mode(mode)).unwrap();
    };
    assert!(check(true).unwrap_err().contains("no /dev/kvm"));
    make("kvm", 0o660);
    check(true).unwrap();
    assert!(check(false).unwrap_err().contains("only root may open"));
    chown(dev.path().join("kvm"), None, Some(36)).unwrap();
    assert!(check(false).unwrap_err().contains("/dev/net/tun"));
    fs::create_dir(dev.path().join("net")).unwrap();
    make("net/tun", 0o666);
    check(false).unwrap();
}

fn jail_in(state: &Path) -> Jail {
    Jail::new(&VmCache::open(state).unwrap(), "outgate-1", Path::new(PROGRAM), VMM).unwrap()
}

const PROGRAM: &str = "/opt/firecracker-v1";
const VMM: User = User { uid: 4321, gid: 4322 };

const DRIVES: [(&str, bool); 2] = [("root", false), ("scratch", true)];
