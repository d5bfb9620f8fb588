//! The bundle: the sandbox's root and runc's files, on a tmpfs in a mount namespace of their own.
//!
//! The host's mount table never changes, and all of it vanishes with the last process that uses it.

mod etc;
mod guest;
mod share;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::Path;
use std::{env, panic, thread};

use rustix::fs::{Mode, OFlags, openat};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};

pub(crate) use self::guest::{default_sources, identity, show};
use self::share::Share;
use crate::error::During;
use crate::spec::HOME;
use crate::tree::Tree;
use crate::tree::{clone_mount, new_mount};
use crate::{Error, SandboxSpec, sys, trust};

/// The root, within the bundle.
pub(crate) const ROOT: &str = "root";
/// The init, within the bundle.
pub(crate) const INIT: &str = "init";
/// The sandbox's devpts, within the bundle.
pub(crate) const PTS: &str = "pts";
/// The init, as `build.rs` made it.
pub(crate) static INIT_PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guest-init"));
const RESOLV_CONF: &str = "resolv.conf";

/// The folders of programs and libraries. Where `/usr` is merged, all but the first are links.
pub(crate) const SYSTEM: [&str; 7] =
    ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"];
/// Where libraries count the processors.
const CPUS: &str = "/sys/devices/system/cpu";
/// The runtime's log is also the init's stderr, which a command under gVisor can reach.
const MAX_LOG: u64 = 64 << 10;
/// Terminals come from a pool that the whole machine shares.
const MAX_TERMINALS: &str = "128";

/// A bundle that lacks only its network.
pub(crate) struct Bundle {
    folder: File,
    namespace: File,
}

impl Bundle {
    /// Builds the bundle on the empty folder `at`.
    pub(crate) fn build(spec: &SandboxSpec, at: &Path) -> Result<Self, Error> {
        // A thread that has left the host's mounts is of no other use, so it is a new one.
        thread::scope(|scope| {
            let builder = thread::Builder::new().spawn_scoped(scope, || Self::assemble(spec, at));
            builder.during("start a thread")?.join().unwrap_or_else(|e| panic::resume_unwind(e))
        })
    }

    fn assemble(spec: &SandboxSpec, at: &Path) -> Result<Self, Error> {
        let namespace = leave_host_mounts().during("make a mount namespace")?;
        // Sources are opened first: while relative paths still mean what the caller meant, and
        // before the bundle could be among the mounts below one.
        let shares = Share::open_all(spec)?;
        let rootfs = spec.rootfs.as_deref().map(open_rootfs).transpose()?;
        let source = trust::root_of(spec).during("open the root")?;

        let folder =
            enter_bundle(at).during(format_args!("make the bundle in {}", at.display()))?;
        let (root, mut read_only) = plant_root(rootfs)?;
        etc::identify(&root, spec).during("write the sandbox's /etc")?;
        for (path, contents) in
            trust::files(spec, &source).during("read the root's certificates")?
        {
            let step = format_args!("write the sandbox's {}", path.display());
            root.write(&path, &contents).during(step)?;
        }
        read_only.push(furnish(&root, spec).during("make the sandbox's private folders")?);
        Share::attach_all(shares, &root)?;
        // After the shares, so that no link can have put one where runc mounts the cgroup.
        read_only.extend(mount_sys(&root).during("make the sandbox's /sys")?);

        // Only now, because mount points were still being made in them.
        root.seal(&read_only).during("make the root read-only")?;
        Ok(Self { folder, namespace })
    }

    /// Adds the OCI configuration and the resolver's address.
    pub(crate) fn complete(&self, config: &str, resolver: IpAddr) -> io::Result<()> {
        self.create("config.json")?.write_all(config.as_bytes())?;
        self.create(RESOLV_CONF)?.write_all(resolv_conf(resolver).as_bytes())
    }

    pub(crate) fn create(&self, name: &str) -> io::Result<File> {
        self.open(name, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)
    }

    /// The beginning of a log.
    pub(crate) fn read(&self, name: &str) -> io::Result<String> {
        io::read_to_string(self.open(name, OFlags::RDONLY)?.take(MAX_LOG))
    }

    /// The mount namespace in which the bundle has its path.
    pub(crate) fn namespace(&self) -> io::Result<OwnedFd> {
        self.namespace.try_clone().map(OwnedFd::from)
    }

    fn open(&self, name: &str, flags: OFlags) -> io::Result<File> {
        Ok(openat(&self.folder, name, flags | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR)?.into())
    }
}

/// The contents of `/etc/resolv.conf`.
pub(crate) fn resolv_conf(resolver: IpAddr) -> String {
    format!("nameserver {resolver}\noptions edns0\n")
}

/// Gives the calling thread a mount namespace of its own.
pub(crate) fn leave_host_mounts() -> io::Result<File> {
    sys::unshare_mounts()?;
    // The host's unmounts still reach us, so that we keep no disk busy; nothing goes the other way.
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    rustix::process::umask(Mode::WGRP | Mode::WOTH);
    File::open("/proc/thread-self/ns/mnt")
}

fn open_rootfs(path: &Path) -> Result<(&Path, File), Error> {
    let folder = File::options().read(true).custom_flags(libc::O_DIRECTORY).open(path);
    Ok((path, folder.during(format_args!("use {} as the root", path.display()))?))
}

/// Mounts the bundle, makes it the working directory, and adds what every sandbox needs.
fn enter_bundle(at: &Path) -> io::Result<File> {
    mount("outgate", at, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=700")?;
    env::set_current_dir(at)?;

    let mut init = File::options().write(true).create_new(true).mode(0o555).open(INIT)?;
    init.write_all(INIT_PROGRAM)?;
    fs::write(RESOLV_CONF, "")?;

    let options = [("ptmxmode", "666"), ("mode", "600"), ("max", MAX_TERMINALS)];
    Tree::plant(new_mount("devpts", &options)?, PTS)?;
    File::open(".")
}

/// An overlay over `rootfs`, or else the default root, and the mounts to make read-only.
fn plant_root(rootfs: Option<(&Path, File)>) -> Result<(Tree, Vec<OwnedFd>), Error> {
    let Some((path, folder)) = rootfs else { return default_root() };
    let root = overlay(&folder, "rootfs").and_then(|it| Tree::plant(it, ROOT));
    Ok((root.during(format_args!("lay an overlay over {}", path.display()))?, vec![]))
}

/// An empty root with the host's programs and libraries, and the mounts to make read-only.
fn default_root() -> Result<(Tree, Vec<OwnedFd>), Error> {
    let root = new_mount("tmpfs", &[("mode", "755")]).and_then(|it| Tree::plant(it, ROOT));
    let root = root.during("make the root")?;
    let mut mounts = Vec::new();
    for path in SYSTEM.into_iter().filter(|path| Path::new(path).exists()) {
        let shown = match fs::read_link(path) {
            Ok(target) => symlink(target, format!("{ROOT}{path}")),
            Err(_) => File::open(path)
                .and_then(|folder| overlay(&folder, path.trim_start_matches('/')))
                .and_then(|mount| root.mount(mount, path))
                .map(|mount| mounts.push(mount)),
        };
        shown.during(format_args!("lay an overlay over the host's {path}"))?;
    }
    mounts.extend(etc::borrow_from_host(&root)?);
    Ok((root, mounts))
}

/// Shows `folder` without the mounts below it, and keeps our changes in the bundle.
///
/// Unlike a read-only bind mount, an overlay also cuts the sockets and FIFOs in the folder off from
/// the processes behind them.
fn overlay(folder: &File, name: &str) -> io::Result<OwnedFd> {
    let (upper, work) = (format!("{name}.upper"), format!("{name}.work"));
    fs::create_dir(&upper)?;
    fs::create_dir(&work)?;
    // By descriptor, so that commas and colons in the path need no escaping.
    let lower = format!("/proc/thread-self/fd/{}", folder.as_raw_fd());
    new_mount("overlay", &[("lowerdir", &lower), ("upperdir", &upper), ("workdir", &work)])
}

/// Adds the private folders and `resolv.conf`, and gives the latter's mount to make read-only.
fn furnish(root: &Tree, spec: &SandboxSpec) -> io::Result<OwnedFd> {
    // runc mounts on these by name, so they must not be links.
    for path in ["/proc", "/dev", "/sys", "/tmp"] {
        root.force_folder(path)?;
    }
    // runsc mounts the init before it covers /dev, when it could no longer make the mount point.
    root.write("/dev/init", b"")?;

    let size = (spec.memory / 2).to_string();
    let (uid, gid) = (spec.user.uid.to_string(), spec.user.gid.to_string());
    let tmp = [("size", size.as_str()), ("mode", "1777")];
    let home = [("size", size.as_str()), ("mode", "700"), ("uid", &uid), ("gid", &gid)];
    root.mount(new_mount("tmpfs", &tmp)?, "/tmp")?;
    root.mount(new_mount("tmpfs", &home)?, HOME)?;

    root.write("/etc/resolv.conf", b"")?;
    root.mount(clone_mount(RESOLV_CONF, false)?, "/etc/resolv.conf")
}

/// A `/sys` with only the processors and a place for the cgroup.
fn mount_sys(root: &Tree) -> io::Result<[OwnedFd; 2]> {
    let sys = root.mount(new_mount("tmpfs", &[("mode", "755")])?, "/sys")?;
    root.make_folder("/sys/fs/cgroup")?;
    Ok([sys, root.mount(clone_mount(CPUS, false)?, CPUS)?])
}
