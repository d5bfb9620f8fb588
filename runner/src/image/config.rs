//! What an image says about how to run it.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::digest::Digest;
use super::manifest::Platform;
use crate::user::User;

/// An image's configuration. Builders write `null` for what is not set.
#[derive(Deserialize)]
pub(super) struct ImageConfig {
    #[serde(flatten)]
    pub(super) platform: Platform,
    pub(super) rootfs: RootFs,
    config: Option<ProcessConfig>,
}

#[derive(Deserialize)]
pub(super) struct RootFs {
    /// The digest of each layer once it is decompressed.
    pub(super) diff_ids: Option<Vec<Digest>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct ProcessConfig {
    pub(super) env: Option<Vec<String>>,
    pub(super) entrypoint: Option<Vec<String>>,
    pub(super) cmd: Option<Vec<String>>,
    working_dir: Option<String>,
    pub(super) user: Option<String>,
}

impl ImageConfig {
    pub(super) fn process(&self) -> ProcessConfig {
        self.config.clone().unwrap_or_default()
    }
}

impl ProcessConfig {
    pub(super) fn workdir(&self) -> Option<&Path> {
        self.working_dir.as_deref().filter(|path| !path.is_empty()).map(Path::new)
    }
}

pub(super) fn find_user(wanted: &str, passwd: &str, groups: &str, default: User) -> Option<User> {
    let (user, group) = wanted.split_once(':').unwrap_or((wanted, ""));
    let id = |table, name| match name {
        "" | "root" => Some(0),
        _ => name.parse().ok().or_else(|| look_up(table, 0, name, 2)),
    };
    let uid = id(passwd, user)?;
    let gid = match group {
        "" => look_up(passwd, 0, user, 3).or(look_up(passwd, 2, user, 3)).unwrap_or(0),
        _ => id(groups, group)?,
    };
    let unless_root = |id, default| if id == 0 { default } else { id };
    Some(User { uid: unless_root(uid, default.uid), gid: unless_root(gid, default.gid) })
}

/// The number in column `wanted` of the first row that has `key` in `column`.
fn look_up(table: &str, column: usize, key: &str, wanted: usize) -> Option<u32> {
    let row = table.lines().find(|row| row.split(':').nth(column) == Some(key))?;
    row.split(':').nth(wanted)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_are_found_by_name_or_number_and_are_never_root() {
        let find = |wanted| {
            let passwd = "admin:x:0:0::/:\napp:x:10:20::/:\n";
            find_user(wanted, passwd, "staff:x:50:\n", User { uid: 7, gid: 8 })
                .map(|user| user.to_string())
        };
        for (wanted, found) in [
            ("", "7:8"),
            ("root", "7:8"),
            ("admin", "7:8"),
            ("app", "10:20"),
            ("10", "10:20"),
            ("11", "11:8"),
            ("app:staff", "10:50"),
            ("app:0", "10:8"),
        ] {
            assert_eq!(find(wanted).as_deref(), Some(found), "{wanted}");
        }
        assert_eq!((find("ghost"), find("app:ghosts")), (None, None));
    }
}
