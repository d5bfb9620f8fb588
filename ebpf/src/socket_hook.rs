//! Loads `bpf/socket_hook.c`, and attaches it to the root of the cgroup v2 hierarchy.
//!
//! Every process is below that root, also on a host whose controllers are of version 1, so the hook
//! sees a container's first socket whoever started it. It is held by a link, and goes with us.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;

use aya::maps::MapData;
use aya::programs::{CgroupAttachMode, CgroupSock};
use aya::{Ebpf, EbpfLoader};

use crate::error::{Error, Step};
use crate::kernel_types::KernelTypes;
use crate::object::{mount_bpffs, program};
use crate::{cgroup, sys};

/// Dropping it detaches the hook.
pub(crate) struct SocketHook {
    pub(crate) _programs: Ebpf,
}

impl SocketHook {
    /// The hook writes to the datapath's map `owners`. `loader` is the datapath's, since making
    /// another may take longer than all of this.
    ///
    /// It may leave the calling thread in another cgroup namespace.
    pub(crate) fn attach(loader: EbpfLoader, owners: OwnedFd) -> Result<Self, Error> {
        let object = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/socket_hook.o"));
        let offsets = find_offsets().step(&format!("read {BTF}"))?;
        let root = open_root().step("open the root of the cgroup v2 hierarchy")?;
        let namespace = UnixDatagram::unbound().and_then(|it| sys::namespace_cookie(it.as_fd()));
        let namespace = namespace.step("identify our network namespace")?;

        let mount = mount_bpffs().step("mount a bpffs")?;
        let path = PathBuf::from(format!("/proc/self/fd/{}/{OWNERS}", mount.as_raw_fd()));
        MapData::from_fd(owners).step("open a map")?.pin(&path).step("pin a map")?;
        // This lets the loader borrow from this function.
        let mut loader = loader;
        loader.map_pin_path(OWNERS, path).override_global("own_namespace", &namespace, true);
        for (name, offset) in FIELDS.into_iter().zip(&offsets) {
            loader.override_global(name, offset, true);
        }
        let mut programs = loader.load(object).step("prepare the socket hook")?;

        let hook: &mut CgroupSock = program(&mut programs, "note_socket_owner")?;
        hook.load().step("load the socket hook")?;
        // A link takes no flag, and always stands beside other programs.
        hook.attach(root, CgroupAttachMode::Single).step("attach the socket hook")?;
        Ok(Self { _programs: programs })
    }
}

/// The offset of each of [`FIELDS`].
fn find_offsets() -> io::Result<Vec<u32>> {
    let btf = fs::read(BTF)?;
    let types =
        KernelTypes::parse(&btf).ok_or_else(|| io::Error::other("its format is unknown"))?;
    let find = |name: &str| {
        let offset = name.split_once("__").and_then(|(outer, field)| types.offset(outer, field));
        offset.ok_or_else(|| io::Error::other(format!("it lacks {}", name.replace("__", "."))))
    };
    FIELDS.into_iter().map(find).collect()
}

/// Where no mount shows the root, our own cgroup may be it: a host of version 1 puts every process there.
fn open_root() -> io::Result<File> {
    let mounts = fs::read("/proc/self/mounts")?;
    let mounts = String::from_utf8_lossy(&mounts);
    let mounted = mounts.lines().filter_map(|line| {
        let mut fields = line.split(' ').skip(1);
        let (path, kind) = (fields.next()?, fields.next()?);
        (kind == "cgroup2").then(|| File::open(path).ok())?
    });
    let own = std::iter::once_with(|| cgroup::mount_own().ok().map(File::from)).flatten();
    let is_root = |folder: &File| {
        let is_cgroup = rustix::fs::fstatfs(folder).is_ok_and(|it| it.f_type == CGROUP2_MAGIC);
        is_cgroup && folder.metadata().is_ok_and(|it| it.ino() == ROOT_INODE)
    };
    mounted.chain(own).find(is_root).ok_or_else(|| io::Error::other("no mount shows it"))
}

/// The kernel's fields that the program reads, by its names for their offsets.
const FIELDS: [&str; 21] = [
    "task_struct__mm",
    "task_struct__fs",
    "task_struct__group_leader",
    "task_struct__thread_pid",
    "task_struct__signal",
    "mm_struct__exe_file",
    "file__f_path",
    "fs_struct__root",
    "path__mnt",
    "path__dentry",
    "vfsmount__mnt_root",
    "mount__mnt",
    "mount__mnt_parent",
    "mount__mnt_mountpoint",
    "dentry__d_parent",
    "dentry__d_name",
    "qstr__len",
    "qstr__name",
    "pid__level",
    "pid__numbers",
    "signal_struct__rlim",
];
pub(crate) const OWNERS: &str = "socket_owners";
const BTF: &str = "/sys/kernel/btf/vmlinux";
const CGROUP2_MAGIC: rustix::fs::FsWord = 0x6367_7270;
const ROOT_INODE: u64 = 1;
