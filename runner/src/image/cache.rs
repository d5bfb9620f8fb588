//! Unpacked images under the state folder, shared by any number of processes.
//!
//! `ids/HEX/` is one image: `root/`, `config.json`, and `record.json`, which is written last and
//! removed first. Whoever uses or fills the folder holds a shared lock on it; pruning needs the
//! exclusive one. `names/` maps references to ids. Locks end with their process, however it ends.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use jiff::Timestamp;
use outgate_common::file::{if_present, replace};
use outgate_common::lock::{create_and_lock, try_lock};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::cached::{Image, ROOT};
use super::config::ImageConfig;
use super::digest::Digest;
use super::error::{During, Error, Result};

/// The images of one state folder.
pub struct Cache {
    pub(super) folder: PathBuf,
}

/// What the cache knows of an image.
#[derive(Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    /// The digest of its configuration, which Docker's classic store calls its id too.
    pub id: String,
    /// The references that led to it when they were last pulled.
    pub names: Vec<String>,
    /// The bytes in its layers, once decompressed.
    pub size: u64,
    /// When it was last pulled or started.
    pub last_used: Timestamp,
    /// Whether a sandbox or a pull holds it.
    pub in_use: bool,
}

#[derive(Deserialize, Serialize)]
struct SizeFile {
    size: u64,
    /// Without this, its programs have lost their setuid and setgid bits.
    #[serde(default)]
    has_special_bits: bool,
}

#[derive(Deserialize, Serialize)]
struct NameFile {
    name: String,
    id: Digest,
}

impl Cache {
    /// Opens the cache, making it if need be.
    pub fn open(state_dir: &Path) -> Result<Self> {
        if !rustix::process::geteuid().is_root() {
            return Err(Error::Unprivileged);
        }
        let folder = state_dir.join(FOLDER);
        let step = format_args!("use the image cache {}", folder.display());
        fs::create_dir_all(state_dir).during(step)?;
        for part in ["ids", "names"] {
            // An image's files belong to any user it likes, and may be writable by all.
            DirBuilder::new().recursive(true).mode(0o700).create(folder.join(part)).during(step)?;
        }
        Ok(Self { folder })
    }

    /// Every image, the most recently used first.
    pub fn list(&self) -> Result<Vec<Summary>> {
        let names = self.names()?;
        let mut images: Vec<_> =
            self.ids()?.iter().filter_map(|id| self.summarise(id, &names)).collect();
        images.sort_by_key(|image| std::cmp::Reverse(image.last_used));
        Ok(images)
    }

    /// Removes and returns the images that are `unwanted` and not in use. What interrupted pulls
    /// left behind goes too.
    pub fn prune(&self, unwanted: impl Fn(&Summary) -> bool) -> Result<Vec<Summary>> {
        let (names, mut removed) = (self.names()?, Vec::new());
        for id in self.ids()? {
            let folder = self.place(&id);
            let step = format_args!("remove {}", folder.display());
            let Some(_lock) = try_lock(&folder).during(step)? else { continue };
            let summary = self.summarise(&id, &names).map(|it| Summary { in_use: false, ..it });
            if summary.as_ref().is_none_or(&unwanted) {
                for name in summary.iter().flat_map(|it| &it.names) {
                    if self.named(name).as_ref() == Some(&id) {
                        if_present(fs::remove_file(self.name_file(name))).during(step)?;
                    }
                }
                if_present(fs::remove_file(folder.join(RECORD))).during(step)?;
                fs::remove_dir_all(&folder).during(step)?;
                removed.extend(summary);
            }
        }
        Ok(removed)
    }

    /// The image that `name` led to last time, if it is still here.
    pub(crate) fn find(&self, name: &str) -> Result<Option<Image>> {
        self.named(name).map_or(Ok(None), |id| self.get(&id))
    }

    /// The image with this [id](Image::id), if it is here.
    pub fn by_id(&self, id: &str) -> Result<Option<Image>> {
        self.get(&id.to_owned().try_into()?)
    }

    fn get(&self, id: &Digest) -> Result<Option<Image>> {
        let lock = create_and_lock(&self.place(id), File::lock_shared).during("lock the image")?;
        self.load(id, &Arc::new(lock))
    }

    /// The image `id`. If it is missing, `fill` gets an empty root and returns the configuration and
    /// the size; others who want the same image wait for it.
    pub(super) fn obtain(
        &self,
        id: &Digest,
        fill: impl FnOnce(&Path) -> Result<(Vec<u8>, u64)>,
    ) -> Result<Image> {
        let (folder, root) = (self.place(id), self.place(id).join(ROOT));
        let step = format_args!("store the image in {}", folder.display());
        // One that lacks those bits is unpacked again, unless it is in use.
        if read(&folder.join(RECORD)).is_some_and(|it: SizeFile| !it.has_special_bits)
            && let Some(_lock) = try_lock(&folder).during(step)?
        {
            if_present(fs::remove_file(folder.join(RECORD))).during(step)?;
        }
        let lock = Arc::new(create_and_lock(&folder, File::lock_shared).during(step)?);
        let turn = File::create(folder.join("filling")).during(step)?;
        turn.lock().during(step)?;
        if let Some(image) = self.load(id, &lock)? {
            return Ok(image);
        }

        if_present(fs::remove_dir_all(&root)).and_then(|_| fs::create_dir(&root)).during(step)?;
        let (config, size) = fill(&root).inspect_err(|_| drop(fs::remove_dir_all(&root)))?;
        fs::write(folder.join(CONFIG), config).during(step)?;
        // After a power cut, a record must not vouch for files that never reached the disk.
        rustix::fs::syncfs(&lock).during(step)?;
        write(&folder.join(RECORD), &SizeFile { size, has_special_bits: true }).during(step)?;
        self.load(id, &lock)?.ok_or("it cannot be read back").during(step)
    }

    pub(super) fn remember(&self, name: &str, image: &Image) -> Result<()> {
        write(&self.name_file(name), &NameFile { name: name.to_owned(), id: image.id.clone() })
            .during("record the image's name")
    }

    fn load(&self, id: &Digest, lock: &Arc<File>) -> Result<Option<Image>> {
        let folder = self.place(id);
        let whole =
            read::<SizeFile>(&folder.join(RECORD)).and(read::<ImageConfig>(&folder.join(CONFIG)));
        let Some(config) = whole else { return Ok(None) };
        let record = File::open(folder.join(RECORD));
        record
            .and_then(|it| it.set_modified(SystemTime::now()))
            .during("mark the image as used")?;
        Ok(Some(Image {
            id: id.clone(),
            folder,
            process: config.process(),
            lock: Some(lock.clone()),
        }))
    }

    fn summarise(&self, id: &Digest, names: &[NameFile]) -> Option<Summary> {
        let record = self.place(id).join(RECORD);
        Some(Summary {
            id: id.to_string(),
            names: names.iter().filter(|it| it.id == *id).map(|it| it.name.clone()).collect(),
            size: read::<SizeFile>(&record)?.size,
            last_used: Timestamp::from_second(record.metadata().ok()?.mtime()).ok()?,
            in_use: try_lock(&self.place(id)).ok()?.is_none(),
        })
    }

    fn ids(&self) -> Result<Vec<Digest>> {
        let id = |path: &PathBuf| Digest::from_hex(path.file_name()?.to_str()?);
        Ok(self.entries("ids")?.iter().filter_map(id).collect())
    }

    fn names(&self) -> Result<Vec<NameFile>> {
        let files = self.entries("names")?;
        let finished = files.iter().filter(|path| path.extension() == Some("json".as_ref()));
        let mut names: Vec<NameFile> = finished.filter_map(|path| read(path)).collect();
        names.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(names)
    }

    fn entries(&self, part: &str) -> Result<Vec<PathBuf>> {
        fs::read_dir(self.folder.join(part))
            .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
            .during("list the image cache")
    }

    fn named(&self, name: &str) -> Option<Digest> {
        read::<NameFile>(&self.name_file(name)).map(|it| it.id)
    }

    fn place(&self, id: &Digest) -> PathBuf {
        self.folder.join("ids").join(id.hex())
    }

    fn name_file(&self, name: &str) -> PathBuf {
        self.folder.join(format!("names/{}.json", Digest::of(name.as_bytes()).hex()))
    }
}

/// A file that cannot be read counts as missing: the next pull writes it again.
fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

fn write(path: &Path, value: &impl Serialize) -> io::Result<()> {
    replace(path, &serde_json::to_vec(value)?, 0o600).map(drop)
}

/// The format's version is in its path, so that two versions of Outgate can share a machine.
const FOLDER: &str = "images/v1";
const CONFIG: &str = "config.json";
const RECORD: &str = "record.json";

#[cfg(test)]
mod tests {
    use super::*;

    /// A cache that version 1 wrote, with one image.
    fn version_1(folder: &Path) -> (Cache, Digest) {
        let hex = "ab".repeat(32);
        let name = Digest::of(b"example.com/a:1");
        for (path, text) in [
            (format!("ids/{hex}/record.json"), r#"{"size":7}"#.to_owned()),
            (format!("ids/{hex}/config.json"), r#"{"rootfs":{},"config":{"Cmd":["a"]}}"#.into()),
            (
                format!("names/{}.json", name.hex()),
                format!(r#"{{"name":"example.com/a:1","id":"sha256:{hex}"}}"#),
            ),
        ] {
            let path = folder.join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        (Cache { folder: folder.into() }, Digest::from_hex(&hex).unwrap())
    }

    #[test]
    fn version_1_is_still_read() {
        let folder = tempfile::tempdir().unwrap();
        let (cache, _) = version_1(folder.path());
        assert_eq!(cache.find("example.com/a:1").unwrap().unwrap().command(None, vec![]), ["a"]);
        assert_eq!(cache.list().unwrap()[0].size, 7);
    }

    /// Nothing locks the image before the pull, since a parallel test's fork could hold on to that.
    #[test]
    fn a_pull_unpacks_an_image_without_its_setuid_bits_once_more() {
        let folder = tempfile::tempdir().unwrap();
        let (cache, id) = version_1(folder.path());
        for size in [8, 9] {
            let fill = |_: &Path| Ok((br#"{"rootfs":{}}"#.to_vec(), size));
            cache.obtain(&id, fill).unwrap();
            assert_eq!(cache.list().unwrap()[0].size, 8);
        }
    }
}
