//! Reading a tree of the host into an archive.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use outgate_guest::archive::{Entry, Kind, Writer, check_path};
use rustix::fs::Dir;
use sha2::{Digest, Sha256};

use super::place::{Place, Spot};
use super::{Manifest, Summary, Version, at};

struct Sender<'a, W: Write> {
    root: &'a Path,
    to: Writer<W>,
    manifest: Manifest,
    bytes: u64,
}

/// Writes the archive of `place` under `name`, and tells what went into it.
pub(super) fn send(place: &Place, name: &OsStr, to: impl Write) -> io::Result<(Manifest, Summary)> {
    let root = Path::new("");
    let opened = place.find(root)?.open()?;
    let to = Writer::new(to)?;
    let mut sender = Sender { root: &place.shown, to, manifest: Manifest::new(), bytes: 0 };
    sender.send(root, name, opened)?;
    sender.to.finish()?;
    let summary = Summary::of(&sender.manifest, sender.bytes, &place.shown);
    Ok((sender.manifest, summary))
}

impl<W: Write> Sender<'_, W> {
    fn send(&mut self, path: &Path, name: &OsStr, opened: (Entry, Option<File>)) -> io::Result<()> {
        let (entry, content) = opened;
        check_path(path)?;
        self.to.entry(name, &entry)?;
        let mut digest = None;
        match content {
            Some(folder) if entry.kind == Kind::Folder => self.send_children(path, folder)?,
            Some(file) => {
                let mut hash = Sha256::new();
                let observe = |chunk: &[u8]| {
                    hash.update(chunk);
                    self.bytes += chunk.len() as u64;
                };
                self.to.content(file, observe).map_err(at(self.root, path))?;
                digest = Some(hash.finalize().into());
            }
            None => {}
        }
        self.manifest.insert(path.to_owned(), Version { entry, digest });
        Ok(())
    }

    fn send_children(&mut self, path: &Path, folder: File) -> io::Result<()> {
        let names = names_in(&folder).map_err(at(self.root, path))?;
        let mut spot = Spot { folder: folder.into(), name: OsString::new() };
        for name in names {
            let path = path.join(&name);
            spot.name = name;
            let opened = match spot.open() {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                opened => opened.map_err(at(self.root, &path))?,
            };
            self.send(&path, &spot.name, opened)?;
        }
        self.to.close()
    }
}

pub(super) fn names_in(folder: &File) -> io::Result<Vec<OsString>> {
    let mut names = Vec::new();
    for child in Dir::new(folder.try_clone()?)? {
        names.push(OsStr::from_bytes(child?.file_name().to_bytes()).to_owned());
    }
    names.retain(|name| name != "." && name != "..");
    names.sort();
    Ok(names)
}
