//! Lending a thread to the person for whom root works, so that the kernel checks their rights.

use std::ffi::CString;
use std::io;

use nix::unistd;
use rustix::process::{Gid, Uid, geteuid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::User;
use crate::thread::on_new_thread;

impl User {
    /// Does `work` with this user's rights over files, if this process is root's.
    pub fn act<T: Send>(self, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        act_as(self, work)
    }
}

/// Does `work` on a thread that has the ids of `owner`, and ends with them.
pub(super) fn act_as<T: Send>(
    owner: User,
    work: impl FnOnce() -> io::Result<T> + Send,
) -> io::Result<T> {
    if !geteuid().is_root() {
        return work();
    }
    let groups = groups_of(owner)?;
    let lent = || {
        set_thread_groups(&groups)?;
        set_thread_res_gid(None, Gid::from_raw(owner.gid), None)?;
        set_thread_res_uid(None, Uid::from_raw(owner.uid), None)?;
        work()
    };
    on_new_thread(lent)?
}

pub(crate) fn groups_of(owner: User) -> io::Result<Vec<Gid>> {
    let Ok(Some(account)) = unistd::User::from_uid(owner.uid.into()) else { return Ok(Vec::new()) };
    let groups = unistd::getgrouplist(&CString::new(account.name)?, owner.gid.into())?;
    Ok(groups.iter().map(|group| Gid::from_raw(group.as_raw())).collect())
}
