//! `/dev/init fs VERB USER PATH [ARGUMENT]`: single operations on the sandbox's files.
//!
//! They run as root. `USER` owns what they make, and a relative path starts at that user's home. They
//! write [records](crate::records), and a failure's exit status is its error number.

mod watch;
mod write;

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, lchown};
use std::path::{Component, Path, PathBuf};
use std::process::{Command, ExitStatus};

use rustix::io::Errno;

use crate::accounts::{Account, Accounts, rows};
use crate::records::FileInfo;

/// On whose behalf an operation runs.
struct Caller {
    accounts: Accounts,
    user: Account,
}

pub(crate) fn run(verb: &str, user: &str, path: &str, argument: &str) -> io::Result<()> {
    let accounts = Accounts::current();
    let unknown =
        || io::Error::new(io::ErrorKind::InvalidInput, format!("there is no user {user:?}"));
    let caller = Caller { user: accounts.find(user).ok_or_else(unknown)?, accounts };
    let path = &caller.resolve(path);
    // Rust's own stdout would flush at every newline in the data.
    let mut out = BufWriter::new(File::from(io::stdout().as_fd().try_clone_to_owned()?));
    let mut perform = || match verb {
        "stat" => caller.describe(path, &mut out),
        "read" => caller.read(path, &mut out),
        "write" => write::write(&caller, path).and_then(|()| caller.describe(path, &mut out)),
        "list" => caller.list(path, argument.parse().unwrap_or(1), &mut out),
        "mkdir" if path.is_dir() => Err(Errno::EXIST.into()),
        "mkdir" => caller.make_folders(path).and_then(|()| caller.describe(path, &mut out)),
        "move" => caller.rename(path, &caller.resolve(argument), &mut out),
        "remove" => remove(path),
        "watch" => watch::watch(&caller, path, argument == "recursive", &mut out),
        _ => Err(Errno::NOSYS.into()),
    };
    perform().and_then(|()| out.flush()).inspect_err(|_| eprint!("{}: ", path.display()))
}

impl Caller {
    /// `..` is taken by its spelling, as clients expect of the paths that they are told.
    fn resolve(&self, path: &str) -> PathBuf {
        let mut resolved = PathBuf::from("/");
        for part in self.user.expand(path.as_ref()).components() {
            match part {
                Component::ParentDir => drop(resolved.pop()),
                part => resolved.push(part),
            }
        }
        resolved
    }

    fn describe(&self, path: &Path, out: &mut impl Write) -> io::Result<()> {
        let own = fs::symlink_metadata(path)?;
        let name = |table, id: u32| {
            let row = rows(table).find(|row| row[2].parse() == Ok(id));
            row.map_or(id.to_string(), |row| row[0].chars().take(MAX_NAME_CHARS).collect())
        };
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let target = || fs::canonicalize(path).or_else(|_| fs::read_link(path));
        let info = FileInfo {
            path: text(path),
            mode: fs::metadata(path).map_or(own.mode(), |followed| followed.mode()),
            size: own.len(),
            owner: name(&self.accounts.passwd, own.uid()),
            group: name(&self.accounts.group, own.gid()),
            modified: i128::from(own.mtime()) * 1_000_000_000 + i128::from(own.mtime_nsec()),
            target: own.is_symlink().then(target).transpose()?.as_deref().map(text),
        };
        out.write_all(&info.encode())
    }

    /// Its record, and then its bytes.
    fn read(&self, path: &Path, out: &mut BufWriter<File>) -> io::Result<()> {
        let mut file = open_regular(File::options().read(true), path)?;
        self.describe(path, out)?;
        crate::connect::copy(&mut file, out).map(drop)
    }

    /// Follows no link but `folder` itself.
    fn list(&self, folder: &Path, depth: u32, out: &mut impl Write) -> io::Result<()> {
        let mut entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
        entries.sort_by_cached_key(fs::DirEntry::file_name);
        for entry in entries {
            let is_deeper = depth > 1 && entry.file_type().is_ok_and(|it| it.is_dir());
            let listed = self.describe(&entry.path(), out).and_then(|()| match is_deeper {
                true => self.list(&entry.path(), depth - 1, out),
                false => Ok(()),
            });
            match listed {
                // Commands may be at work in the folder, and the default root has closed ones.
                Err(error) if OUT_OF_REACH.contains(&error.kind()) => {}
                listed => listed?,
            }
        }
        Ok(())
    }

    fn rename(&self, from: &Path, to: &Path, out: &mut impl Write) -> io::Result<()> {
        fs::symlink_metadata(from)?;
        self.make_parents(to)?;
        match fs::rename(from, to) {
            // A folder of the image counts as another file system too.
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {
                let moved = Command::new("/bin/mv").args(["-T", "--"]).args([from, to]).status();
                moved.ok().filter(ExitStatus::success).ok_or(error)?;
            }
            renamed => renamed?,
        }
        self.describe(to, out)
    }

    fn make_parents(&self, path: &Path) -> io::Result<()> {
        path.parent().map_or(Ok(()), |parent| self.make_folders(parent))
    }

    fn make_folders(&self, path: &Path) -> io::Result<()> {
        if path.is_dir() {
            return Ok(());
        }
        self.make_parents(path)?;
        match fs::create_dir(path) {
            Ok(()) => lchown(path, Some(self.user.uid), Some(self.user.gid)),
            // Another operation has just made it.
            Err(_) if path.is_dir() => Ok(()),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Err(Errno::NOTDIR.into()),
            Err(error) => Err(error),
        }
    }
}

fn open_regular(options: &mut fs::OpenOptions, path: &Path) -> io::Result<File> {
    let file = options.custom_flags(libc::O_NONBLOCK).open(path)?;
    require_regular(&file.metadata()?).map(|()| file)
}

/// A pipe or a device might never end.
fn require_regular(found: &fs::Metadata) -> io::Result<()> {
    match found.file_type() {
        kind if kind.is_file() => Ok(()),
        kind if kind.is_dir() => Err(Errno::ISDIR.into()),
        _ => Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not a regular file")),
    }
}

/// What is not there counts as removed.
fn remove(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    }
}

const OUT_OF_REACH: [io::ErrorKind; 2] = [io::ErrorKind::NotFound, io::ErrorKind::PermissionDenied];
const MAX_NAME_CHARS: usize = 256;
