//! Images in files: OCI layouts and what `docker save` writes, each as a folder or as a tar.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::compression::{decompress, is_compressed};
use super::digest::Digest;
use super::error::{During, Result, invalid};
use super::layer::{UnpackBudget, confine};
use super::manifest::{BlobSource, Descriptor, Document, Manifest, parse, slurp};
use super::reference::Remote;
use super::root::Root;

pub(super) struct Local {
    files: LocalFiles,
    /// The parts that are not in `blobs/` under their digest.
    elsewhere: Vec<(Digest, PathBuf)>,
}

enum LocalFiles {
    Folder(Root),
    /// A tar, and the offset and length of each member.
    Archive(File, HashMap<PathBuf, (u64, u64)>),
}

/// An entry of the `manifest.json` that `docker save` writes.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SavedImage {
    config: PathBuf,
    repo_tags: Option<Vec<String>>,
    layers: Vec<PathBuf>,
}

impl Local {
    /// A compressed archive is first expanded to a nameless file in `scratch`.
    pub(super) fn open(path: &Path, scratch: &Path, max_size: u64) -> Result<Self> {
        if !path.exists() {
            return Err(invalid(format_args!(
                "{0} does not exist; `docker save -o {0} IMAGE` writes an archive",
                path.display()
            )));
        }
        let files = if path.is_dir() {
            Root::open(path).map(LocalFiles::Folder)
        } else {
            File::open(path).and_then(|file| expand(file, scratch, max_size)).and_then(index)
        };
        let files = files.during(format_args!("read {}", path.display()))?;
        Ok(Self { files, elsewhere: Vec::new() })
    }

    /// The image called `name`, or the only one.
    pub(super) fn resolve(&mut self, name: Option<&str>) -> Result<Manifest> {
        // Newer archives have both, but their index may list platforms that were not saved.
        if let Ok(saved) = self.files.open("manifest.json".as_ref()) {
            let saved: Vec<SavedImage> = parse(&slurp(saved, "manifest.json")?, "manifest.json")?;
            if !saved.is_empty() {
                let names = |it: &SavedImage| it.repo_tags.clone().unwrap_or_default();
                return self.adopt(select(saved, names, name)?.swap_remove(0));
            }
        }
        let index = self.files.open("index.json".as_ref()).map_err(|_| {
            invalid("it has neither index.json nor manifest.json; `docker save` writes them")
        })?;
        let mut index: Document = parse(&slurp(index, "index.json")?, "index.json")?;
        let names = |it: &Descriptor| {
            NAMES.iter().filter_map(|key| it.annotations.as_ref()?.get(*key).cloned()).collect()
        };
        index.manifests = Some(select(index.manifests.unwrap_or_default(), names, name)?);
        index.resolve(self)
    }

    /// Older archives give the digest of the configuration as its file name, and those of the layers
    /// only through it.
    fn adopt(&mut self, saved: SavedImage) -> Result<Manifest> {
        let named = |path: &Path| Digest::from_hex(path.file_stem()?.to_str()?);
        let text = slurp(self.file(&saved.config)?, "the configuration")?;
        let config = named(&saved.config).unwrap_or_else(|| Digest::of(&text));
        self.elsewhere.push((config.clone(), saved.config));
        let mut layers = Vec::new();
        for path in saved.layers {
            let size = self.file(&path)?.limit();
            let stated = named(&path).filter(|_| path.starts_with("blobs"));
            let unchecked = stated.is_none();
            let digest = stated.unwrap_or_else(|| Digest::of(path.as_os_str().as_encoded_bytes()));
            self.elsewhere.push((digest.clone(), path));
            layers.push(Descriptor { digest, size, platform: None, annotations: None, unchecked });
        }
        Ok(Manifest { config, layers })
    }

    fn file(&self, path: &Path) -> Result<io::Take<File>> {
        self.files.open(path).during(format_args!("open its {}", path.display()))
    }
}

impl BlobSource for Local {
    fn manifest(&mut self, digest: &Digest) -> Result<Box<dyn Read + '_>> {
        self.blob(digest)
    }

    fn blob(&mut self, digest: &Digest) -> Result<Box<dyn Read + '_>> {
        let usual = Path::new("blobs/sha256").join(digest.hex());
        let known = self.elsewhere.iter().find(|(known, _)| known == digest);
        Ok(Box::new(self.file(known.map_or(&usual, |(_, path)| path))?))
    }
}

impl LocalFiles {
    /// Members of an archive share one position, so each must be read before the next is opened.
    fn open(&self, path: &Path) -> io::Result<io::Take<File>> {
        let (file, length) = match self {
            Self::Folder(root) => {
                let file = root.file(path)?;
                let length = file.metadata()?.len();
                (file, length)
            }
            Self::Archive(file, members) => {
                let (offset, length) =
                    members.get(&confine(path)?).ok_or(io::ErrorKind::NotFound)?;
                let mut file = file.try_clone()?;
                file.seek(SeekFrom::Start(*offset))?;
                (file, *length)
            }
        };
        Ok(file.take(length))
    }
}

/// The entries called `wanted`, or all of them if they are one image. Never none.
fn select<T>(
    mut entries: Vec<T>,
    names: impl Fn(&T) -> Vec<String>,
    wanted: Option<&str>,
) -> Result<Vec<T>> {
    let all: Vec<_> = entries.iter().map(&names).collect();
    if let Some(wanted) = wanted {
        let full = wanted.parse::<Remote>().ok();
        let is_wanted = |it: &String| it == wanted || (full.is_some() && it.parse().ok() == full);
        entries.retain(|entry| names(entry).iter().any(is_wanted));
    } else if all.iter().any(|names| Some(names) != all.first()) {
        entries.clear();
    }
    if entries.is_empty() {
        let all = all.concat().join(", ");
        return Err(invalid(format_args!("put `:` and one of these after the path: [{all}]")));
    }
    Ok(entries)
}

fn expand(file: File, scratch: &Path, max_size: u64) -> io::Result<File> {
    let mut start = [0; 4];
    file.read_exact_at(&mut start, 0)?;
    if !is_compressed(&start) {
        return Ok(file);
    }
    let mut plain = tempfile::tempfile_in(scratch)?;
    let size = io::copy(&mut decompress(file)?.take(max_size.saturating_add(1)), &mut plain)?;
    UnpackBudget::new(max_size).spend(size)?;
    plain.rewind().map(|()| plain)
}

fn index(file: File) -> io::Result<LocalFiles> {
    let (mut members, mut links) = (HashMap::new(), Vec::new());
    // Raw, so that no extension header is read into memory; every name that matters is short.
    for (count, entry) in tar::Archive::new(&file).entries_with_seek()?.raw(true).enumerate() {
        if count == MAX_MEMBERS {
            return Err(io::Error::other(format!("it has over {MAX_MEMBERS} members")));
        }
        let entry = entry?;
        let path = confine(&entry.path()?)?;
        if entry.header().entry_type().is_file() {
            members.insert(path, (entry.raw_file_position(), entry.size()));
        } else if let Some(target) = entry.link_name()? {
            // Older archives link a layer that occurs twice.
            let base = path.parent().filter(|_| entry.header().entry_type().is_symlink());
            links.push((confine(&base.unwrap_or("".as_ref()).join(target))?, path));
        }
    }
    for (target, path) in links {
        members.extend(members.get(&target).map(|place| (path, *place)));
    }
    Ok(LocalFiles::Archive(file, members))
}

/// The annotations that name an image in a layout.
const NAMES: [&str; 2] = ["org.opencontainers.image.ref.name", "io.containerd.image.name"];
/// A layer takes up to four.
const MAX_MEMBERS: usize = 100_000;
