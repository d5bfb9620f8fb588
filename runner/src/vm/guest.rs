//! The parts of a guest, which are the same under every VMM.

use std::collections::BTreeSet;
use std::fs::File;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use outgate_ebpf::SandboxNetwork;
use outgate_guest::plan::{self, Addresses, Plan, Transport};

use super::cache::VmCache;
use super::cpio::Cpio;
use super::kernel::{Kernel, find_kernel};
use super::{disk, modules, tool};
use crate::error::During;
use crate::slot::Slot;
use crate::snapshot::Snapshot;
use crate::{Error, Mount, SandboxSpec, root, trust};

/// The kernel's arguments that suit every VMM.
pub(super) const COMMAND_LINE: &str = "console=ttyS0 quiet panic=-1 random.trust_cpu=on \
    cryptomgr.notests i8042.noaux i8042.nokbd rdinit=/init";
/// Locally administered. Guests share no link, so they can share an address.
pub(super) const MAC: &str = "02:00:00:00:00:02";

/// All that a VMM needs to boot one sandbox.
pub(super) struct Guest {
    pub(super) kernel: Kernel,
    /// The root, the writable disk, a snapshot's layers, and a disk for the mounts if there are any.
    pub(super) drives: Vec<Drive>,
    pub(super) cpus: u32,
    pub(super) memory_mib: u64,
    pub(super) cache: VmCache,
    /// The initramfs, but for what is known only at the start.
    archive: Cpio,
    plan: Plan,
}

pub(super) struct Drive {
    pub(super) name: String,
    pub(super) file: File,
    pub(super) is_writable: bool,
}

impl Guest {
    /// Finds, or makes and caches, the parts. It blocks.
    pub(super) fn prepare(
        spec: &SandboxSpec,
        slot: &Slot,
        transport: Transport,
    ) -> Result<Self, Error> {
        if !cfg!(target_arch = "x86_64") {
            return Err(Error::Invalid("microVMs need an x86-64 host".to_owned()));
        }
        let kernel = find_kernel(spec.kernel.as_deref())?;
        let cache = VmCache::open(&spec.state_dir)?;
        let kernel = Kernel::open(kernel, &cache)?;
        // An image's disk is kept with the image, and so is pruned with it.
        let own = spec.image.as_ref().map(|image| VmCache::open(image.folder())).transpose()?;
        let root = disk::root(spec.rootfs.as_deref(), own.as_ref().unwrap_or(&cache), slot.path())?;

        let mut archive = Cpio::default();
        archive.file("/init", root::INIT_PROGRAM);
        archive.folder(plan::MODULES);
        let modules = modules::gather(&kernel.path, &kernel.release, transport)?;
        for (place, (name, contents)) in modules.iter().enumerate() {
            archive.file(&format!("{}/{place:02}-{name}", plan::MODULES), contents);
        }
        let trusted = trust::root_of(spec).and_then(|root| trust::files(spec, &root));
        let mut files = trusted.during("read the root's certificates")?;
        files.extend(root::identity(spec).map(|(path, text)| (path.into(), text.into())));
        add_files(&mut archive, &files);

        let drive = |name: &str, file, is_writable| Drive { name: name.into(), file, is_writable };
        let mut drives =
            vec![drive("root", root, false), drive("scratch", disk::scratch(spec)?, true)];
        for (number, layer) in spec.snapshot.iter().flat_map(Snapshot::layers).enumerate() {
            let layer = layer.try_clone().during("open the snapshot")?;
            drives.push(drive(&format!("layer{number}"), layer, false));
        }
        if !spec.mounts.is_empty() {
            drives.push(drive("mounts", disk::scratch(spec)?, true));
        }

        Ok(Self {
            drives,
            cpus: processors(spec.cpus),
            // The kernel's table of pages takes a 64th of them.
            memory_mib: (spec.memory + spec.memory / 32 + KERNEL_MEMORY).div_ceil(1 << 20),
            plan: plan(spec, transport),
            kernel,
            cache,
            archive,
        })
    }

    /// The disk that has what the guest writes to its root.
    pub(super) fn scratch(&self) -> &File {
        &self.drives[1].file
    }

    /// The initramfs. It holds the time, so make it just before the boot.
    pub(super) fn initramfs(&self) -> Result<File, Error> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let time = now.as_micros().try_into().unwrap_or_default();
        let mut archive = self.archive.clone();
        archive.file(plan::PLAN, &Plan { time, ..self.plan.clone() }.encode());
        tool::in_memory(&archive.finish()).during("make the initramfs")
    }
}

/// Adds files for the init to lay over the root, each after the folders that lead to it.
fn add_files(archive: &mut Cpio, files: &[(PathBuf, Vec<u8>)]) {
    let place = |path: &Path| format!("{}{}", plan::FILES, path.display());
    let folders: BTreeSet<_> = files.iter().flat_map(|(at, _)| at.ancestors().skip(1)).collect();
    folders.into_iter().for_each(|path| archive.folder(place(path).trim_end_matches('/')));
    files.iter().for_each(|(path, contents)| archive.file(&place(path), contents));
}

fn plan(spec: &SandboxSpec, transport: Transport) -> Plan {
    let mount_points = spec.mounts.iter().map(|Mount { source, destination, .. }| {
        if source.is_dir() { destination.join("") } else { destination.components().collect() }
    });
    let mut mounts: Vec<_> = mount_points.collect();
    mounts.sort();
    let layers = spec.snapshot.iter().flat_map(Snapshot::layers).fold(0, |count, _| count + 1);
    Plan {
        transport,
        hostname: spec.hostname().to_owned(),
        addresses: Addresses { v4: SandboxNetwork::V4, v6: SandboxNetwork::V6 },
        uid: spec.user.uid,
        gid: spec.user.gid,
        memory: spec.memory,
        pids: spec.pids,
        time: 0,
        layers,
        read_only: spec.read_only,
        home: spec.home.clone(),
        workdir: spec.own_folders()[1].into(),
        mounts,
    }
}

/// Enough processors to use `share` of the host's, and no more than it has.
fn processors(share: f64) -> u32 {
    let present = std::thread::available_parallelism().map_or(1, NonZero::get);
    (1..=MAX_CPUS)
        .take(present)
        .take_while(|count| f64::from(count - 1) < share)
        .last()
        .unwrap_or(1)
}

/// What the guest has beyond the limit of its commands.
const KERNEL_MEMORY: u64 = 128 << 20;
/// The most that Firecracker takes.
const MAX_CPUS: u32 = 32;
