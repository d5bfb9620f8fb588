//! Giving a running sandbox one small file of ours.

use std::ffi::OsStr;
use std::future::pending;
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use outgate_guest::archive::{Entry, Kind, Writer};

use crate::process::{Init, Process, deadline};

/// Has the sandbox's user write `path` below `folder`. Where that user cannot, nothing happens.
pub(crate) async fn offer(init: &Init, folder: &Path, path: &Path, contents: &[u8]) {
    let launch = init.launch(["/dev/init".as_ref(), "unpack".as_ref(), folder.as_os_str()]);
    let Process { stdin, control, stdout: _stdout, stderr: _stderr } = init.spawn(&launch);
    // A new stream has credit for far more than this, so writing does not wait.
    if write(stdin, path, contents).is_ok() {
        control.supervise(pending(), deadline(Some(PATIENCE))).await;
    }
}

fn write(to: impl Write, path: &Path, contents: &[u8]) -> io::Result<()> {
    let modified = jiff::Timestamp::now().as_second().saturating_mul(1_000_000_000);
    let mut archive = Writer::new(to)?;
    let mut names = [OsStr::new("")].into_iter().chain(path).peekable();
    while let Some(name) = names.next() {
        let (kind, mode) = names.peek().map_or((Kind::File, 0o600), |_| (Kind::Folder, 0o700));
        archive.entry(name, &Entry { kind, mode, modified })?;
    }
    archive.content(contents, |_| ())?;
    path.iter().try_for_each(|_| archive.close())?;
    archive.finish()
}

/// An emulated guest on a busy host is slow, and a hostile one may never answer.
const PATIENCE: Duration = Duration::from_secs(30);
