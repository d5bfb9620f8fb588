//! A walk through a root's sources: whether they changed, how large they are, what to leave out.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::cache::SourceDigest;

/// What a root disk will hold.
#[derive(Default)]
pub(super) struct RootScan {
    pub(super) version: SourceDigest,
    pub(super) size: DiskUsage,
    /// The host's files and folders that are to be empty in the guest.
    pub(super) omitted: Vec<PathBuf>,
    /// Those of them that are left out for their size alone.
    pub(super) outsized: Vec<PathBuf>,
    /// Whether this is the host's own system, of which only a part is wanted.
    selective: bool,
}

/// The room that files take on a disk.
#[derive(Clone, Copy, Default)]
pub(super) struct DiskUsage {
    pub(super) bytes: u64,
    pub(super) files: u64,
}

impl RootScan {
    /// All of `folder`, without the mounts below it.
    pub(super) fn of_folder(folder: &Path) -> io::Result<Self> {
        let (mut scan, metadata) = (Self::default(), fs::metadata(folder)?);
        if !metadata.is_dir() {
            return Err(io::ErrorKind::NotADirectory.into());
        }
        scan.visit(folder, &metadata)?;
        Ok(scan)
    }

    /// What is public in these parts of the host, and worth its room.
    pub(super) fn of_host(parts: impl IntoIterator<Item = PathBuf>) -> io::Result<Self> {
        let mut scan = Self { selective: true, ..Self::default() };
        for path in parts {
            if let Ok(metadata) = path.symlink_metadata() {
                scan.visit(&path, &metadata)?;
            }
        }
        Ok(scan)
    }

    fn visit(&mut self, path: &Path, metadata: &Metadata) -> io::Result<()> {
        self.version.note(metadata);
        let before = (self.size, self.omitted.len(), self.outsized.len());
        self.size.files += 1;
        // Root in the guest can read all of the disk, so it gets only what anyone on the host can.
        let public = if metadata.is_dir() { 0o005 } else { 0o004 };
        let unwanted = || metadata.is_dir() && UNWANTED.iter().any(|it| path.as_os_str() == *it);
        if self.selective && (metadata.mode() & public != public || unwanted()) {
            self.omitted.push(path.into());
            return Ok(());
        }
        self.size.bytes += metadata.len().next_multiple_of(BLOCK);
        if !metadata.is_dir() {
            return Ok(());
        }

        for entry in fs::read_dir(path)? {
            let entry = entry?;
            // A package manager may be removing it; the folder's next version will tell.
            let Ok(inner) = entry.metadata() else { continue };
            if !inner.is_dir() || inner.dev() == metadata.dev() {
                self.visit(&entry.path(), &inner)?;
            }
        }
        if self.selective && self.size.bytes - before.0.bytes > OUTSIZED && is_optional(path) {
            self.size = before.0;
            self.omitted.splice(before.1.., [path.into()]);
            self.outsized.splice(before.2.., [path.into()]);
        }
        Ok(())
    }
}

/// Whether `folder` is one product's own, and not a place that many share.
fn is_optional(folder: &Path) -> bool {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    let shared = name.contains("-linux-")
        || ["bin", "lib", "python", "share"].iter().any(|it| name.starts_with(it));
    // Browsers are large, but agents use them.
    let is_browser = ["chromium", "firefox"].iter().any(|it| name.starts_with(it));
    !shared
        && !is_browser
        && folder
            .parent()
            .is_some_and(|parent| PRODUCT_FOLDERS.iter().any(|it| parent == Path::new(it)))
}

pub(super) const BLOCK: u64 = crate::disk::BLOCK as u64;
/// An SDK of this size would cost every first boot seconds, and few commands need it.
const OUTSIZED: u64 = 256 << 20;
/// Where products keep their own folders.
const PRODUCT_FOLDERS: [&str; 6] =
    ["/usr/lib", "/usr/lib64", "/usr/share", "/usr/local", "/usr/local/lib", "/usr/local/share"];
/// What is for people to read, or for the host's hardware.
const UNWANTED: [&str; 10] = [
    "/usr/lib/debug",
    "/usr/lib/firmware",
    "/usr/lib/modules",
    "/usr/local/lib/outgate",
    "/usr/share/doc",
    "/usr/share/icons",
    "/usr/share/info",
    "/usr/share/locale",
    "/usr/share/man",
    "/usr/src",
];
