//! Users and groups, by number.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The user and the group that own nothing.
pub(crate) const NOBODY: u32 = 65_534;

/// A user and a group, by number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    /// The user's id.
    pub uid: u32,
    /// The group's id.
    pub gid: u32,
}

impl User {
    pub(crate) fn is_privileged(self) -> bool {
        self.uid == 0 || self.gid == 0
    }

    /// The person behind this process: the one who called sudo, or else its real user.
    pub(crate) fn invoking() -> Self {
        // After `sudo -u`, the variables name someone whose rights we do not have.
        let is_root = rustix::process::geteuid().is_root();
        let from_sudo = |name| std::env::var(name).ok().filter(|_| is_root)?.parse().ok();
        Self {
            uid: from_sudo("SUDO_UID").unwrap_or_else(|| rustix::process::getuid().as_raw()),
            gid: from_sudo("SUDO_GID").unwrap_or_else(|| rustix::process::getgid().as_raw()),
        }
    }
}

impl fmt::Display for User {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.uid, self.gid)
    }
}
