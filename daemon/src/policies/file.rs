//! Policy files, and changes to them.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use outgate_common::file::open_regular;

use super::EXTENSIONS;
use crate::whole_file::is_being_written;

/// The YAML and JSON files of a folder, which need not exist, each with its name less the extension.
pub(super) fn named_in(folder: &Path) -> io::Result<Vec<(String, PathBuf)>> {
    let list = || fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect();
    let paths: io::Result<Vec<PathBuf>> = list();
    let paths = match paths {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        other => other?,
    };
    let named = |path: PathBuf| {
        let (name, extension) = path.file_name()?.to_str()?.rsplit_once('.')?;
        let counts = EXTENSIONS.contains(&extension) && !name.starts_with('.');
        counts.then(|| (name.to_owned(), path.clone()))
    };
    Ok(paths.into_iter().filter_map(named).collect())
}

/// Notices changed files by looking at what their paths lead to, which treats writing in place,
/// renaming over and swapping a symlink all alike.
#[derive(Default)]
pub(crate) struct Watch(HashMap<PathBuf, Seen>);

struct Seen {
    stamp: Option<Stamp>,
    /// The stamp has been reported.
    reported: bool,
}

/// The device, the inode, the size and the time of the last change.
type Stamp = (u64, u64, u64, i64, i64);

impl Watch {
    /// Those of `paths` that are new or have changed, have stayed the same since the last look, and
    /// have no writer.
    pub(crate) fn settled(&mut self, paths: HashSet<PathBuf>) -> HashSet<PathBuf> {
        self.0.retain(|path, _| paths.contains(path));
        let mut has_settled = |path: &PathBuf| {
            let stamp = fs::metadata(path)
                .ok()
                .map(|m| (m.dev(), m.ino(), m.size(), m.ctime(), m.ctime_nsec()));
            let Some(seen) = self.0.get_mut(path).filter(|seen| seen.stamp == stamp) else {
                self.0.insert(path.clone(), Seen { stamp, reported: false });
                return false;
            };
            // A want of descriptors is no fault of the file's, which is read once that is over.
            let is_busy = || match open_regular(path) {
                Ok(file) => is_being_written(&file),
                Err(error) => matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)),
            };
            let is_news = !seen.reported && !is_busy();
            seen.reported |= is_news;
            is_news
        };
        paths.into_iter().filter(|path| has_settled(path)).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::Write;

    use super::*;
    use crate::whole_file::read;

    #[test]
    fn a_file_is_news_once_and_only_after_its_writer_has_gone() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("policy.yaml");
        let mut watch = Watch::default();
        let mut looks = |count| {
            (0..count).map(|_| watch.settled([path.clone()].into()).len()).collect::<Vec<_>>()
        };

        let mut writer = File::create(&path).unwrap();
        writer.write_all(b"allow: [a.test]\n").unwrap();
        assert_eq!(looks(3), [0, 0, 0]);
        assert_eq!(read(&path).unwrap_err().to_string(), "it is still being written");

        drop(writer);
        // A program that another test is starting may have inherited it for a moment.
        for _ in (0..60_000).take_while(|_| read(&path).is_err()) {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        assert_eq!(looks(2), [1, 0]);
        assert_eq!(read(&path).unwrap(), b"allow: [a.test]\n");

        fs::remove_file(&path).unwrap();
        assert_eq!(looks(3), [0, 1, 0]);
    }
}
