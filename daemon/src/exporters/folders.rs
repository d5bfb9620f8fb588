//! The exporters' part of the journal's folder: their retention leases, and what lets them read and write.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::Path;

use outgate_api::exporter::{FOLDER, LEASE_ENDING};
use tracing::info;

use crate::children::prepare_journal;
use crate::config::Config;

/// Places a lease for each configured exporter, and releases the others.
///
/// A lease names the config that asked for it. An on-demand gateway releases only its own config's, or
/// one run with other options would undo the daemon's promise.
pub(crate) fn place_leases(config: &Config, is_daemon: bool) -> io::Result<()> {
    let journal = config.state_dir.join("audit");
    let (folder, origin) = (journal.join(FOLDER), config.file.as_os_str().as_bytes());
    if !config.exporters.is_empty() {
        prepare_journal(&journal, config.recorder_uid)?;
        make_folder(&folder)?;
    } else if !folder.is_dir() {
        return Ok(());
    }
    for spec in &config.exporters {
        let lease = folder.join(format!("{}{LEASE_ENDING}", spec.name));
        if !lease.exists() || (is_daemon && fs::read(&lease)? != origin) {
            fs::write(lease, origin)?;
        }
    }
    for entry in fs::read_dir(&folder)? {
        let entry = entry?;
        if let Some(name) = entry.file_name().to_str().and_then(|it| it.strip_suffix(LEASE_ENDING))
            && config.exporters.iter().all(|spec| spec.name != name)
            && (is_daemon || fs::read(entry.path()).is_ok_and(|theirs| theirs == origin))
        {
            info!(exporter = name, "the journal is no longer kept for a removed exporter");
            match fs::remove_file(entry.path()) {
                // Another run was quicker.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                removed => removed?,
            }
        }
    }
    Ok(())
}

/// Gives an exporter its own folder, and the journal a group through which it can read.
pub(super) fn admit(journal: &Path, name: &str, uid: u32) -> io::Result<()> {
    let metadata = fs::metadata(journal)?;
    // The operator's choice of group stands, but root's would open far more than the journal.
    let group = if metadata.gid() == 0 { uid } else { metadata.gid() };
    lchown(journal.join("."), None, Some(group))?;
    fs::set_permissions(journal, Permissions::from_mode(metadata.mode() | 0o2050))?;
    hand_over(journal, None, group)?;

    let own = journal.join(FOLDER).join(name);
    make_folder(&journal.join(FOLDER))?;
    make_folder(&own)?;
    lchown(&own, Some(uid), Some(group))?;
    // `outgate log export` may have left files of root's.
    hand_over(&own, Some(uid), group)
}

fn hand_over(folder: &Path, owner: Option<u32>, group: u32) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if let Ok(file) = entry.metadata()
            && file.is_file()
            && file.nlink() == 1
            && (file.gid() != group || owner.is_some_and(|owner| file.uid() != owner))
        {
            match lchown(entry.path(), owner, Some(group)) {
                // It was pruned meanwhile.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                changed => changed?,
            }
        }
    }
    Ok(())
}

/// Recorders must be able to look in, whatever the umask.
fn make_folder(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    fs::set_permissions(folder, Permissions::from_mode(0o2755))
}
