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

use super::write::PARTIAL;
use super::{Caller, OUT_OF_REACH};
use crate::records::{Change, FileEvent};
use crate::sys::{self, Poll};

struct Watcher<'a> {
    inotify: &'a File,
    root: &'a Path,
    is_recursive: bool,
    /// Each watched folder's path from `root`.
    folders: HashMap<i32, PathBuf>,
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
    let mut watcher = Watcher { inotify, root, is_recursive, folders: HashMap::new() };
    watcher.add(Path::new(""), &mut io::sink())?;
    caller.describe(root, out)?;

    let mut buffer = [MaybeUninit::uninit(); 16 << 10];
    let mut events = inotify::Reader::new(inotify, &mut buffer);
    loop {
        match events.next() {
            Ok(event) => {
                let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()));
                watcher.report(event.wd(), event.events(), name, out)?;
            }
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
        for entry in
            fs::read_dir(path)?.flatten().take_while(|_| self.is_recursive).collect::<Vec<_>>()
        {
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

    fn report(
        &mut self,
        watch: i32,
        flags: ReadFlags,
        name: Option<&OsStr>,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            return Err(io::Error::other("changes came faster than they were read"));
        } else if flags.contains(ReadFlags::IGNORED) {
            self.folders.remove(&watch);
        }
        let name = name.filter(|name| !name.as_bytes().starts_with(PARTIAL.as_bytes()));
        let Some((folder, name)) = self.folders.get(&watch).zip(name) else { return Ok(()) };
        let (path, is_folder) = (folder.join(name), flags.contains(ReadFlags::ISDIR));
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
