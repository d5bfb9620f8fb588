//! What a sandbox is made of, what it may reach, and how long it lives.

use std::ffi::OsString;
use std::net::{SocketAddr, TcpListener};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use outgate_api::control::Attachment;
use outgate_api::roles::Credentials;
use outgate_guest::accounts::Accounts;
use serde::{Deserialize, Serialize};

use crate::ca::Trust;
use crate::disk::MIN_DISK;
use crate::error::{During, Error};
use crate::image::{Cache, Image};
use crate::snapshot::{Snapshot, Snapshots};
use crate::tree::Tree;
use crate::user::User;
use crate::{accounts, raw_path};

/// The usual [`SandboxSpec::new_home`], and the home under `--read-only`.
pub(crate) const HOME: &str = "/home/sandbox";

/// What a command on a terminal is told that it is on.
pub(crate) const TERM: &str = "xterm-256color";

/// A description of a sandbox, which is all that its shim is told. Start from [`SandboxSpec::new`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SandboxSpec {
    /// Its name in the registry and in the journal.
    pub name: String,
    /// Its policy, labels and secrets. The shim adds the interface.
    pub attachment: Attachment,
    /// It ends this long after it is ready.
    pub ttl: Option<Duration>,
    /// It ends once no command has run for this long.
    pub idle: Option<Duration>,
    /// What isolates it.
    pub runtime: Runtime,
    /// A folder to use as the root, in place of the host's `/usr`. It is never written to.
    #[serde(with = "raw_path::optional")]
    pub rootfs: Option<PathBuf>,
    /// The image that `rootfs` belongs to, if any. [`Self::use_image`] sets both.
    pub image: Option<Image>,
    /// The layers that lie over the root, if any. [`Self::use_snapshot`] sets it.
    pub snapshot: Option<Snapshot>,
    /// What the image or the snapshot was called, for `ps`.
    pub image_name: Option<String>,
    /// Commands can change only `/tmp`, the home and their mounts, and can gain no privilege.
    pub read_only: bool,
    /// The ports that the host reaches.
    pub publish: Vec<Publish>,
    /// Files and folders of the host to show inside.
    pub mounts: Vec<Mount>,
    /// Where commands start.
    #[serde(with = "raw_path")]
    pub workdir: PathBuf,
    /// Who commands run as. [`Self::choose_user`] sets it.
    pub user: User,
    /// That user's home.
    #[serde(with = "raw_path")]
    pub(crate) home: PathBuf,
    /// What that user is called, if the root does not list them.
    pub(crate) account: String,
    /// The uid of a process that root lets [use it](crate::Registry::connect_for).
    pub delegate: Option<u32>,
    /// Text that its shim keeps for whoever may use it, such as a server that restarts.
    pub note: String,
    /// Whose files the sandbox sees as its own in `mounts`, and who owns those it creates.
    pub owner: User,
    /// The owner's ids, if it is made without sudo. Every path and port is then opened with those.
    #[serde(skip)]
    pub(crate) unprivileged: Option<Credentials>,
    /// What a launcher needs of the flags, if this process is not root's.
    #[serde(skip)]
    pub given: Given,
    /// Variables that add to or replace the default ones.
    pub env: Vec<(OsString, OsString)>,
    /// Certificates that its TLS clients trust, beside the root's own.
    #[serde(skip)]
    pub(crate) trust: Option<Trust>,
    /// The most memory, in bytes.
    pub memory: u64,
    /// The most processor time, in cores.
    pub cpus: f64,
    /// The most processes and threads, the init among them.
    pub pids: u32,
    /// How long each command may run.
    pub timeout: Option<Duration>,
    /// A microVM's kernel, in place of the one that `make setup` provides.
    #[serde(with = "raw_path::optional")]
    pub kernel: Option<PathBuf>,
    /// The size of its writable disk, in bytes, in place of 16 GiB.
    pub disk: Option<u64>,
    /// How long a microVM may take to boot, in place of two minutes.
    pub boot_timeout: Option<Duration>,
    /// Where disks and snapshots are kept.
    #[serde(with = "raw_path")]
    pub state_dir: PathBuf,
}

/// What stands between a sandbox and the host's kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Runtime {
    /// Namespaces and seccomp, on runc.
    Container,
    /// gVisor's kernel, on runsc.
    Gvisor(GvisorNetwork),
    /// A microVM under QEMU.
    Qemu,
    /// The same microVM under Firecracker.
    Firecracker,
}

/// Whose TCP/IP code serves a gVisor sandbox. Either way its packets cross the guarded interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GvisorNetwork {
    /// gVisor's own, so that the host's kernel sees only frames.
    Sandbox,
    /// The host kernel's, within the sandbox's network namespace.
    Host,
}

impl Runtime {
    /// Its name on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Container => "container",
            Self::Gvisor(_) => "gvisor",
            Self::Qemu => "qemu",
            Self::Firecracker => "firecracker",
        }
    }

    /// Whether the sandbox is a virtual machine, whose network is a tap.
    pub fn is_vm(self) -> bool {
        matches!(self, Self::Qemu | Self::Firecracker)
    }
}

/// A file or folder of the host that shows in the sandbox.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    /// Where it is on the host.
    #[serde(with = "raw_path")]
    pub source: PathBuf,
    /// Where it shows in the sandbox.
    #[serde(with = "raw_path")]
    pub destination: PathBuf,
    /// Whether the sandbox may change it.
    pub writable: bool,
}

/// A port of the sandbox that the host reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Publish {
    /// Where the host listens. Port 0 stands for any that is free.
    pub listen: SocketAddr,
    /// The port in the sandbox.
    pub port: u16,
}

impl Publish {
    /// Listens on the host.
    pub fn bind(&self) -> Result<TcpListener, Error> {
        TcpListener::bind(self.listen).during(format_args!("listen on {}", self.listen))
    }
}

/// The flags whose defaults only a launcher can work out, as they were given.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Given {
    /// `--user`.
    pub user: Option<String>,
    /// In its place, [`SandboxSpec::choose_plain_user`] decides.
    #[serde(default)]
    pub plain_user: bool,
    /// `--workdir`.
    #[serde(with = "raw_path::optional")]
    pub workdir: Option<PathBuf>,
    /// `--memory`.
    pub memory: Option<u64>,
    /// `--cpus`.
    pub cpus: Option<f64>,
    /// `--pids`.
    pub pids: Option<u32>,
}

impl SandboxSpec {
    /// A sandbox with every default, owned by the person who started this process.
    pub fn new(name: String) -> Self {
        Self {
            name,
            attachment: Attachment::default(),
            ttl: None,
            idle: None,
            runtime: Runtime::Container,
            rootfs: None,
            image: None,
            snapshot: None,
            image_name: None,
            read_only: false,
            publish: Vec::new(),
            mounts: Vec::new(),
            workdir: HOME.into(),
            user: DEFAULT_USER,
            home: HOME.into(),
            account: "sandbox".into(),
            delegate: None,
            note: String::new(),
            owner: User::invoking(),
            unprivileged: None,
            given: Given::default(),
            env: Vec::new(),
            trust: None,
            memory: 2 << 30,
            cpus: 2.0,
            pids: 1024,
            timeout: None,
            kernel: None,
            disk: None,
            boot_timeout: None,
            state_dir: "/var/lib/outgate".into(),
        }
    }

    /// Makes `image` the root, with its variables below those of `env`.
    pub fn use_image(&mut self, image: &Image) {
        self.env.splice(..0, image.variables());
        (self.rootfs, self.image) = (Some(image.root()), Some(image.clone()));
    }

    /// Makes the snapshot `tag` of the state folder the root, with the image that lies below it.
    pub fn use_snapshot(&mut self, tag: &str) -> Result<(), Error> {
        if !rustix::process::geteuid().is_root() {
            return Err(Error::OnlyForRoot("a snapshot"));
        }
        let snapshot = Snapshots::new(&self.state_dir).find(tag)?;
        if let Some(id) = &snapshot.manifest.image {
            let found = Cache::open(&self.state_dir).and_then(|cache| cache.by_id(id));
            let missing = || {
                Error::Invalid(format!("the snapshot {tag} needs the image {id}; pull it again"))
            };
            self.use_image(
                &found.map_err(|error| Error::Reported(error.to_string()))?.ok_or_else(missing)?,
            );
        }
        self.image_name = Some(format!("{}{tag}", Snapshot::PREFIX));
        self.rootfs = self.rootfs.take().or_else(|| snapshot.manifest.rootfs.clone());
        self.snapshot = Some(snapshot);
        Ok(())
    }

    /// Sets the user from `USER[:GROUP]`, or else from the snapshot or the image. It sets the working
    /// directory to theirs, or else to that user's home.
    pub fn choose_user(&mut self, wanted: Option<&str>) -> Result<(), Error> {
        let saved = self.snapshot.as_ref().map(|it| &it.manifest);
        let inherited = saved.map(|it| it.user.to_string());
        let inherited = inherited.or_else(|| Some(self.image.as_ref()?.user().to_owned()));
        let name = wanted.or(inherited.as_deref()).map_or(DEFAULT_USER.to_string(), str::to_owned);
        let number = name.split(':').next().and_then(|user| user.parse().ok());
        let account = self.accounts(number).find(&name).ok_or_else(|| {
            let advice = if wanted.is_some() { "" } else { "; pass --user" };
            Error::Invalid(format!(
                "the user {name:?} is not in the sandbox's /etc/passwd and /etc/group{advice}"
            ))
        })?;
        self.user = User { uid: account.uid, gid: account.gid };
        let home = account.login.map(|(_, home)| Path::new("/").join(home));
        let home = home.or_else(|| (account.uid == 0).then(|| "/root".into()));
        self.home = home.filter(|_| !self.read_only).unwrap_or_else(|| self.new_home());
        if self.read_only && wanted.is_none() {
            // Root could change nothing, and some programs refuse to run as root.
            let unless_root = |id| if id == 0 { DEFAULT_USER.uid } else { id };
            self.user = User { uid: unless_root(account.uid), gid: unless_root(account.gid) };
        }
        let own = saved.filter(|_| wanted.is_none()).map(|it| &*it.workdir);
        let own = own.or_else(|| self.image.as_ref()?.workdir());
        self.workdir = Path::new("/").join(own.unwrap_or(&self.home));
        Ok(())
    }

    /// Like [`Self::choose_user`] without a wish, but in place of root or `sandbox` it chooses the account
    /// `user`, and adds that to a root which lacks it.
    pub fn choose_plain_user(&mut self) -> Result<(), Error> {
        self.choose_user(None)?;
        let is_default = self.user.uid == DEFAULT_USER.uid && self.home == Path::new(HOME);
        if self.read_only || !(self.user.uid == 0 || is_default) {
            return Ok(());
        }
        let accounts = self.accounts(None);
        if accounts.find(PLAIN_USER).is_some() {
            return self.choose_user(Some(PLAIN_USER));
        }
        let is_free = |id: &String| accounts.find(id).is_some_and(|it| it.login.is_none());
        self.account = PLAIN_USER.into();
        self.choose_user(
            (FIRST_PERSON..DEFAULT_USER.uid).map(|id| id.to_string()).find(is_free).as_deref(),
        )
    }

    /// The home of a user that the root does not list.
    pub(crate) fn new_home(&self) -> PathBuf {
        Path::new("/home").join(&self.account)
    }

    /// The users and groups of its root. In the default root, no user has the id `free`.
    pub(crate) fn accounts(&self, free: Option<u32>) -> Accounts {
        match (&self.snapshot, &self.rootfs) {
            (Some(Snapshot { manifest, .. }), _) => {
                Accounts { passwd: manifest.passwd.clone(), group: manifest.group.clone() }
            }
            (None, Some(root)) => {
                Tree::look_at(root).map(|it| accounts::of_tree(&it)).unwrap_or_default()
            }
            (None, None) => accounts::of_host(free),
        }
    }

    /// The home and the working directory, which are made for the user if the root lacks them. The
    /// home stands for a working directory that is not the root's to provide.
    pub(crate) fn own_folders(&self) -> [&Path; 2] {
        let mounts = self.mounts.iter().map(|mount| &*mount.destination);
        let mut others = mounts.chain(["/dev", "/proc", "/sys"].map(Path::new));
        let is_foreign = self.read_only || others.any(|it| self.workdir.starts_with(it));
        [&self.home, if is_foreign { &self.home } else { &self.workdir }]
    }

    /// Whether it can write to a file or folder of the host.
    pub(crate) fn has_writable_mount(&self) -> bool {
        self.mounts.iter().any(|mount| mount.writable)
    }

    /// Whether a socket of the host is mounted by name.
    pub(crate) fn has_socket_mount(&self) -> bool {
        self.socket_mounts().next().is_some()
    }

    /// Those mounts. Only root can make one.
    pub(crate) fn socket_mounts(&self) -> impl Iterator<Item = &Mount> {
        let is_socket =
            |it: &&Mount| it.source.metadata().is_ok_and(|it| it.file_type().is_socket());
        self.mounts.iter().filter(|_| self.unprivileged.is_none()).filter(is_socket)
    }

    /// The sandbox's name for itself. Its name may be longer than a hostname.
    pub(crate) fn hostname(&self) -> &str {
        &self.name[..self.name.floor_char_boundary(MAX_HOSTNAME_BYTES)]
    }

    /// The first part of `env`, which the image has set. The rest is the user's.
    pub(crate) fn image_env(&self) -> &[(OsString, OsString)] {
        let images = self.image.iter().flat_map(Image::variables);
        &self.env[..images.zip(&self.env).take_while(|(its, ours)| its == *ours).count()]
    }

    /// The network stack, if the runtime is gVisor.
    pub(crate) fn gvisor(&self) -> Option<GvisorNetwork> {
        if let Runtime::Gvisor(network) = self.runtime { Some(network) } else { None }
    }

    /// Refuses what no sandbox could be.
    pub fn validate(&self) -> Result<(), Error> {
        require(
            self.runtime.is_vm() || (self.kernel.is_none() && self.boot_timeout.is_none()),
            "--kernel and --boot-timeout are only for microVMs; add --runtime qemu",
        )?;
        require(
            self.runtime.is_vm() || !self.read_only || self.disk.is_none(),
            "a --read-only container has no disk, so leave out --disk",
        )?;
        if let Some(Snapshot { tag, manifest, .. }) = &self.snapshot {
            let (kind, runtimes) = match manifest.microvm {
                true => ("a microVM", "qemu or firecracker"),
                false => ("a container", "container or gvisor"),
            };
            require(
                manifest.microvm == self.runtime.is_vm(),
                format_args!("the snapshot {tag} is of {kind}, so it needs --runtime {runtimes}"),
            )?;
        }
        require(
            self.disk.is_none_or(|size| (MIN_DISK..=MAX_DISK).contains(&size)),
            "the disk must be at least 16 MiB and at most 8 TiB",
        )?;
        for User { uid, gid } in [self.user, self.owner] {
            require(uid.max(gid) <= MAX_ID, format_args!("an id cannot be above {MAX_ID}"))?;
        }
        require(self.memory >= MIN_MEMORY, "the memory limit must be at least 8 MiB")?;
        require(
            self.memory >= MIN_GVISOR_MEMORY || self.gvisor().is_none(),
            "under gVisor the memory limit must be at least 64 MiB",
        )?;
        require(self.memory <= MAX_MEMORY, "the memory limit must be at most 1024 TiB")?;
        require((0.01..=MAX_CPUS).contains(&self.cpus), "the CPU limit must be from 0.01 to 4096")?;
        require(
            (2..=MAX_PIDS).contains(&self.pids),
            format_args!("the process limit must be from 2 (the init counts) to {MAX_PIDS}"),
        )?;
        require(self.timeout != Some(Duration::ZERO), "the timeout must be longer than zero")?;
        require(
            self.workdir.is_absolute(),
            format_args!("the working directory {:?} must be an absolute path", self.workdir),
        )?;
        require(
            ![self.ttl, self.idle].contains(&Some(Duration::ZERO)),
            "--ttl and --idle must be longer than zero; leave them out for no limit",
        )?;
        for (name, _) in &self.env {
            require(
                !name.is_empty() && !name.as_bytes().contains(&b'='),
                format_args!("{name:?} cannot be the name of a variable"),
            )?;
        }
        self.mounts.iter().try_for_each(|mount| self.validate_destination(&mount.destination))
    }

    fn validate_destination(&self, path: &Path) -> Result<(), Error> {
        require(
            path.is_absolute() && !path.components().any(|part| part == Component::ParentDir),
            format_args!("the mount point {path:?} must be an absolute path without `..`"),
        )?;
        require(
            path.parent().is_some()
                && !["/proc", "/sys", "/dev"].iter().any(|p| path.starts_with(p)),
            format_args!("cannot mount on {path:?}: /, /proc, /sys and /dev are the sandbox's own"),
        )?;
        require(
            self.mounts.iter().filter(|mount| mount.destination == path).count() == 1,
            format_args!("more than one mount is on {path:?}"),
        )
    }
}

fn require(holds: bool, complaint: impl ToString) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(Error::Invalid(complaint.to_string())) }
}

/// Distributions give this id to no one.
const DEFAULT_USER: User = User { uid: 65532, gid: 65532 };
const PLAIN_USER: &str = "user";
/// The first id that distributions give to people.
const FIRST_PERSON: u32 = 1000;
/// runc refuses ids that do not fit a signed 32-bit number.
const MAX_ID: u32 = i32::MAX.cast_unsigned();
/// runc's own start-up is charged to the sandbox.
const MIN_MEMORY: u64 = 8 << 20;
/// gVisor's own kernel is charged to the sandbox.
const MIN_GVISOR_MEMORY: u64 = 64 << 20;
const MAX_HOSTNAME_BYTES: usize = 64;
/// What an ext4 without 64-bit block numbers holds with ease.
const MAX_DISK: u64 = 8 << 40;
const MAX_MEMORY: u64 = 1 << 50;
pub(crate) const MAX_CPUS: f64 = 4096.0;
/// The kernel's `PID_MAX_LIMIT`.
pub(crate) const MAX_PIDS: u32 = 1 << 22;
