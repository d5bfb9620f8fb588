//! Snapshots: the files that a sandbox has written, kept so that others can start from them.
//!
//! `snapshots/v1/TAG/` in the state folder holds `snapshot.json` and the layers. A layer is a copy of
//! a writable disk. A snapshot has links to the layers that its sandbox started from, so removing one
//! snapshot never harms another.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use outgate_common::file::{if_present, replace_synced};
use outgate_common::lock::LockedFolder;
use outgate_common::random;
use rustix::fs::{AtFlags, CWD, RenameFlags, linkat, renameat_with};
use serde::{Deserialize, Serialize};

use crate::error::{During, Error};
use crate::user::User;
use crate::{disk, raw_path};

/// The snapshots of one state folder.
pub struct Snapshots(PathBuf);

/// One snapshot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    /// Its name.
    pub tag: String,
    /// What it says of itself.
    pub manifest: Manifest,
    #[serde(with = "raw_path")]
    folder: PathBuf,
    /// The lowest first. There are none until it is [kept](Self::keep).
    #[serde(skip)]
    layers: Vec<Arc<File>>,
}

/// `snapshot.json`. It has nothing of the sandbox's policy, secrets, variables or mounts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    /// When it was taken.
    pub created: Timestamp,
    /// The sandbox that it was taken of.
    pub sandbox: String,
    /// Whether that was a microVM. A guest writes its own disk, so the host must never mount it.
    pub microvm: bool,
    /// The id of the image below the layers, if there is one.
    pub image: Option<String>,
    /// Otherwise the folder below them, unless that is the default root.
    pub rootfs: Option<PathBuf>,
    /// How many layers there are.
    pub layers: usize,
    pub(crate) user: User,
    pub(crate) workdir: PathBuf,
    /// The SHA-256 of the CA certificates that its files trust.
    pub(crate) ca: Option<String>,
    /// Its `/etc/passwd` and `/etc/group`, which the host cannot read on a guest's disk.
    pub(crate) passwd: String,
    pub(crate) group: String,
}

/// A snapshot that is being taken. Dropping it leaves nothing.
pub(crate) struct Draft {
    folder: LockedFolder,
    tag: String,
    place: PathBuf,
    microvm: bool,
    /// The new layer.
    pub(crate) top: File,
}

impl Snapshots {
    /// Those in `state_dir`, which need not exist yet.
    pub fn new(state_dir: &Path) -> Self {
        Self(state_dir.join(FOLDER))
    }

    /// The snapshot of this name.
    pub fn find(&self, tag: &str) -> Result<Snapshot, Error> {
        let folder = self.place(tag)?;
        let step = format_args!("read the snapshot in {}", folder.display());
        let text = if_present(fs::read(folder.join(MANIFEST))).during(step)?;
        let manifest = serde_json::from_slice(&text.ok_or_else(|| missing(tag))?).during(step)?;
        Ok(Snapshot { tag: tag.into(), manifest, folder, layers: Vec::new() })
    }

    /// All of them, the newest first.
    pub fn list(&self) -> Result<Vec<Snapshot>, Error> {
        let entries =
            if_present(fs::read_dir(&self.0)).during(format_args!("list {}", self.0.display()))?;
        let tags = entries
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|it| it.file_name().into_string().ok());
        // One may be removed meanwhile.
        let found =
            tags.map(|tag| self.find(&tag)).filter(|it| !matches!(it, Err(Error::Invalid(_))));
        let mut all = found.collect::<Result<Vec<_>, _>>()?;
        all.sort_by_key(|snapshot| std::cmp::Reverse(snapshot.manifest.created));
        Ok(all)
    }

    /// Removes one. The sandboxes and the snapshots that came from it keep their files.
    pub fn remove(&self, tag: &str) -> Result<(), Error> {
        let (place, step) = (self.place(tag)?, format!("remove the snapshot {tag}"));
        if !place.try_exists().during(&step)? {
            return Err(missing(tag));
        }
        // It goes in one step, so that nobody finds half of it.
        let bin = self.scratch().during(&step)?;
        fs::rename(place, bin.path().join(tag)).during(&step)
    }

    /// Begins a snapshot of a sandbox that started from `parent`.
    pub(crate) fn draft(
        &self,
        tag: &str,
        parent: Option<&Snapshot>,
        microvm: bool,
    ) -> Result<Draft, Error> {
        let (place, lower) = (self.place(tag)?, parent.map_or(&[][..], |it| &it.layers));
        if place.exists() {
            return Err(taken(tag));
        }
        if lower.len() >= MAX_LAYERS {
            return Err(Error::Invalid(format!(
                "this sandbox comes from {MAX_LAYERS} snapshots in a row, which is the most; start \
                 from an earlier one"
            )));
        }
        let begin = || {
            let folder = self.scratch()?;
            let path = |number| folder.path().join(layer_name(microvm, number));
            for (number, layer) in lower.iter().enumerate() {
                let open = format!("/proc/self/fd/{}", layer.as_raw_fd());
                // A layer of a snapshot that was removed cannot have a name again.
                if linkat(CWD, &open, CWD, path(number), AtFlags::SYMLINK_FOLLOW).is_err() {
                    let copy = File::create_new(path(number))?;
                    disk::copy(&File::open(open)?, &copy).and_then(|()| copy.sync_all())?;
                }
            }
            let top = File::create_new(path(lower.len()))?;
            io::Result::Ok(Draft { folder, tag: tag.into(), place, microvm, top })
        };
        begin().during(format_args!("make a snapshot in {}", self.0.display()))
    }

    /// A folder that goes when it is dropped, or else at the next call.
    fn scratch(&self) -> io::Result<LockedFolder> {
        let parent = self.0.join(".drafts");
        DirBuilder::new().recursive(true).mode(0o700).create(&parent)?;
        LockedFolder::sweep(&parent);
        let folder = LockedFolder::try_create(&parent.join(random::id::<8>()))?;
        folder.ok_or_else(|| io::ErrorKind::ResourceBusy.into())
    }

    fn place(&self, tag: &str) -> Result<PathBuf, Error> {
        let is_tag = tag.len() <= MAX_TAG_BYTES
            && tag.starts_with(|c: char| c.is_ascii_alphanumeric())
            && tag.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        let rule = "letters, digits, `.`, `_` and `-`, starting with a letter or digit";
        let refusal =
            || Error::Invalid(format!("the tag {tag:?} is not up to {MAX_TAG_BYTES} {rule}"));
        is_tag.then(|| self.0.join(tag)).ok_or_else(refusal)
    }
}

impl Snapshot {
    /// What stands before its tag where an image is expected.
    pub const PREFIX: &str = "snapshot:";

    /// The room that its layers take, in bytes. Other snapshots may share some of it.
    pub fn size(&self) -> u64 {
        self.paths().filter_map(|path| path.metadata().ok()).map(|it| it.blocks() * 512).sum()
    }

    /// Opens its layers, which then outlive its removal.
    pub(crate) fn keep(&mut self) -> io::Result<()> {
        self.layers =
            self.paths().map(|path| File::open(path).map(Arc::new)).collect::<Result<_, _>>()?;
        Ok(())
    }

    /// Its layers, the lowest first.
    pub(crate) fn layers(&self) -> impl Iterator<Item = &File> {
        self.layers.iter().map(Arc::as_ref)
    }

    fn paths(&self) -> impl Iterator<Item = PathBuf> {
        (0..self.manifest.layers)
            .map(|number| self.folder.join(layer_name(self.manifest.microvm, number)))
    }
}

impl Draft {
    /// Gives the snapshot its name, once all of it would outlive a power cut. It blocks.
    pub(crate) fn finish(self, manifest: &Manifest) -> Result<(), Error> {
        let finish = || {
            // A VMM opens a layer again, under a uid of its own.
            let mode = if self.microvm { 0o444 } else { 0o400 };
            rustix::fs::fchmod(&self.top, mode.into())?;
            self.top.sync_all()?;
            let text = serde_json::to_vec_pretty(manifest)?;
            replace_synced(&self.folder.path().join(MANIFEST), &text, 0o600)?;
            renameat_with(CWD, self.folder.path(), CWD, &self.place, RenameFlags::NOREPLACE)?;
            self.place.parent().map_or(Ok(()), |parent| File::open(parent)?.sync_all())
        };
        match finish() {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Err(taken(&self.tag)),
            finished => {
                finished.during(format_args!("store the snapshot in {}", self.place.display()))
            }
        }
    }
}

/// The name tells who wrote the layer, so that no mix-up can have the host mount a guest's.
fn layer_name(microvm: bool, number: usize) -> String {
    format!("{}-{number}.ext4", if microvm { "microvm" } else { "container" })
}

fn missing(tag: &str) -> Error {
    Error::Invalid(format!("there is no snapshot named {tag}; `outgate snapshots` lists them"))
}

fn taken(tag: &str) -> Error {
    Error::Invalid(format!(
        "there is already a snapshot named {tag}; `outgate snapshots rm {tag}` removes it"
    ))
}

/// The format's version is in its path.
const FOLDER: &str = "snapshots/v1";
const MANIFEST: &str = "snapshot.json";
/// Each is a drive of a microVM, and Firecracker has interrupts for few more.
const MAX_LAYERS: usize = 12;
const MAX_TAG_BYTES: usize = 128;
