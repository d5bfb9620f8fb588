//! What the runner tells a guest about itself, in the initramfs.

use std::ffi::OsStr;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::str::FromStr;

/// The encoded [`Plan`].
pub const PLAN: &str = "/plan";
/// Kernel modules, to be loaded in the order of their names.
pub const MODULES: &str = "/modules";
/// Files that replace those of the same path in the root.
pub const FILES: &str = "/files";
/// Where a guest shows its writable disk to root, and the one for its mounts beside it.
pub const DISK: &str = "/dev/outgate/disk";
/// The host's port that a guest dials under [`Transport::Vsock`].
pub const VSOCK_PORT: u32 = 1024;

/// The device that carries the stream between the runner and the init.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    /// The only port of a virtio-serial device.
    Serial,
    /// A connection from the guest to [`VSOCK_PORT`].
    Vsock,
}

/// The settings of one guest.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    /// How the runner is reached.
    pub transport: Transport,
    /// Its name for itself.
    pub hostname: String,
    /// Those of `eth0`.
    pub addresses: Addresses,
    /// The user who owns the home and the mounts.
    pub uid: u32,
    /// That user's group.
    pub gid: u32,
    /// The limit on memory, in bytes.
    pub memory: u64,
    /// The limit on processes and threads.
    pub pids: u32,
    /// The host's time just before the boot, in microseconds since 1970.
    pub time: u64,
    /// How many disks of a snapshot follow the root's and the writable one, the lowest first.
    pub layers: u8,
    /// Whether commands can change only `/tmp`, the home and the mounts.
    pub read_only: bool,
    /// The user's home, which is made if it is missing.
    pub home: PathBuf,
    /// The working directory, likewise.
    pub workdir: PathBuf,
    /// The mount points, outer ones first. A folder ends in a slash. They have the last disk.
    pub mounts: Vec<PathBuf>,
}

/// For each IP version, the guest's own address and its router's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Addresses {
    /// In a /29.
    pub v4: (Ipv4Addr, Ipv4Addr),
    /// In a /64.
    pub v6: (Ipv6Addr, Ipv6Addr),
}

impl Plan {
    /// The fields with a zero byte between them, which no path holds.
    pub fn encode(&self) -> Vec<u8> {
        let Self { transport, hostname, addresses, uid, gid, memory, pids, time, .. } = self;
        let Addresses { v4, v6 } = addresses;
        let addresses = format!("{}\0{}\0{}\0{}", v4.0, v4.1, v6.0, v6.1);
        let vsock = *transport == Transport::Vsock;
        let head =
            format!("{vsock}\0{hostname}\0{addresses}\0{uid}\0{gid}\0{memory}\0{pids}\0{time}");
        let disks = format!("{}\0{}", self.layers, self.read_only);
        let mut fields = vec![head.as_bytes(), disks.as_bytes()];
        fields.extend(
            [&self.home, &self.workdir]
                .into_iter()
                .chain(&self.mounts)
                .map(|path| path.as_os_str().as_bytes()),
        );
        fields.join(&0)
    }

    /// The inverse of [`Self::encode`].
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut fields = bytes.split(|byte| *byte == 0);
        Some(Self {
            transport: if parse(fields.next())? { Transport::Vsock } else { Transport::Serial },
            hostname: parse(fields.next())?,
            addresses: Addresses {
                v4: (parse(fields.next())?, parse(fields.next())?),
                v6: (parse(fields.next())?, parse(fields.next())?),
            },
            uid: parse(fields.next())?,
            gid: parse(fields.next())?,
            memory: parse(fields.next())?,
            pids: parse(fields.next())?,
            time: parse(fields.next())?,
            layers: parse(fields.next())?,
            read_only: parse(fields.next())?,
            home: OsStr::from_bytes(fields.next()?).into(),
            workdir: OsStr::from_bytes(fields.next()?).into(),
            mounts: fields.map(|path| OsStr::from_bytes(path).into()).collect(),
        })
    }
}

fn parse<T: FromStr>(field: Option<&[u8]>) -> Option<T> {
    str::from_utf8(field?).ok()?.parse().ok()
}
