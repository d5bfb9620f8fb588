//! Reports the changes in a folder, until stdin ends.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use super::write::{NEW, PARTIAL};
use super::{Caller, OUT_OF_REACH};
use crate::records::{Change, FileEvent};
use crate::sys::{self, Poll};

struct Watcher<'a> {
    inotify: &'a File,
    root: &'a Path,
    is_recursive: bool,
    /// Each watched folder's path from `root`.
    folders: HashMap<i32, PathBuf>,
    /// For each upload that is being given its name, by the rename's cookie, whether it is a new file.
    uploads: HashMap<u32, bool>,
}

/// The folder's own record comes first, once every later change will be seen.
pub(super) fn watch(
    caller: &Caller,
    root: &Path,
    is_recursive: bool,
    out: &mut impl Write,
) -> io::Result<()> {
    let inotify = &File::from(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?);
    let stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (folders, uploads) = Default::default();
    let mut watcher = Watcher { inotify, root, is_recursive, folders, uploads };
    watcher.add(Path::new(""), &mut io::sink())?;
    caller.describe(root, out)?;

    let mut buffer = [MaybeUninit::uninit(); 16 << 10];
    let mut events = inotify::Reader::new(inotify, &mut buffer);
    loop {
        match events.next() {
            Ok(event) => watcher.report(&event, out)?,
            Err(Errno::AGAIN) => {
                out.flush()?;
                let mut polls = [Poll::read(&stdin), Poll::read(inotify)];
                sys::wait(&mut polls, None)?;
                if polls[0].is_ready() {
                    return Ok(());
                }
            }
            Err(error) => return Err(error.into()),
        }
    }
}

impl Watcher<'_> {
    /// Watches a folder. What a new one holds by then is reported as made.
    fn add(&mut self, folder: &Path, out: &mut dyn Write) -> io::Result<()> {
        let path = self.root.join(folder);
        let flags =
            WatchFlags::from_bits_retain(CHANGES.iter().fold(0, |all, it| all | it.0.bits()));
        let flags = flags | WatchFlags::ONLYDIR | WatchFlags::EXCL_UNLINK;
        self.folders.insert(inotify::add_watch(self.inotify, &path, flags)?, folder.into());
        let entries = fs::read_dir(path)?.flatten().take_while(|_| self.is_recursive);
        for entry in Vec::from_iter(entries.filter(|it| !is_partial(&it.file_name()))) {
            let is_folder = entry.file_type().is_ok_and(|it| it.is_dir());
            self.created(&folder.join(entry.file_name()), is_folder, out)?;
        }
        Ok(())
    }

    fn created(&mut self, path: &Path, is_folder: bool, out: &mut dyn Write) -> io::Result<()> {
        send(Change::Create, path, out)?;
        match (is_folder && self.is_recursive).then(|| self.add(path, out)) {
            Some(Err(error)) if !OUT_OF_REACH.contains(&error.kind()) => Err(error),
            _ => Ok(()),
        }
    }

    fn report(&mut self, event: &inotify::Event, out: &mut dyn Write) -> io::Result<()> {
        let (watch, flags) = (event.wd(), event.events());
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            return Err(io::Error::other("changes came faster than they were read"));
        } else if flags.contains(ReadFlags::IGNORED) {
            self.folders.remove(&watch);
        }
        let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()));
        let Some((folder, name)) = self.folders.get(&watch).zip(name) else { return Ok(()) };
        let (path, is_folder) = (folder.join(name), flags.contains(ReadFlags::ISDIR));
        // An upload is told as if it had been written in place.
        if is_partial(name) {
            if flags.contains(ReadFlags::MOVED_FROM) {
                self.uploads.insert(event.cookie(), name.as_bytes().ends_with(NEW.as_bytes()));
            }
            return Ok(());
        } else if let Some(is_new) = self.uploads.remove(&event.cookie()) {
            let changes = is_new.then_some(Change::Create).into_iter().chain([Change::Write]);
            return changes.into_iter().try_for_each(|change| send(change, &path, out));
        }
        match CHANGES.iter().find(|(listed, _)| flags.intersects(*listed)) {
            Some((_, Change::Create)) => self.created(&path, is_folder, out),
            Some(&(_, change)) => {
                if change == Change::Rename && is_folder {
                    // If it has moved within the root, it is watched again under its new name.
                    for (watch, _) in self.folders.extract_if(|_, it| it.starts_with(&path)) {
                        let _ = inotify::remove_watch(self.inotify, watch);
                    }
                }
                send(change, &path, out)
            }
            None => Ok(()),
        }
    }
}

fn is_partial(name: &OsStr) -> bool {
    name.as_bytes().starts_with(PARTIAL.as_bytes())
}

fn send(change: Change, path: &Path, out: &mut dyn Write) -> io::Result<()> {
    out.write_all(&FileEvent { change, name: path.to_string_lossy().into_owned() }.encode())
}

const CHANGES: [(ReadFlags, Change); 6] = [
    (ReadFlags::CREATE, Change::Create),
    (ReadFlags::MOVED_TO, Change::Create),
    (ReadFlags::MODIFY, Change::Write),
    (ReadFlags::DELETE, Change::Remove),
    (ReadFlags::MOVED_FROM, Change::Rename),
    (ReadFlags::ATTRIB, Change::Chmod),
];
