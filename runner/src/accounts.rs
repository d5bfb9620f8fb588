//! The users and groups that a sandbox starts with.

use std::fs;

use outgate_guest::accounts::{Accounts, rows};

use crate::tree::Tree;
use crate::user::NOBODY;

/// Those of a root that is a folder.
pub(crate) fn of_tree(root: &Tree) -> Accounts {
    let [passwd, group] = ["/etc/passwd", "/etc/group"].map(|it| root.read(it).unwrap_or_default());
    Accounts { passwd, group }
}

/// Those of the default root: the accounts of the host's services, which its packages expect, and
/// none of its people. No user has the id `free`.
pub(crate) fn of_host(free: Option<u32>) -> Accounts {
    let [users, groups] =
        ["/etc/passwd", "/etc/group"].map(|path| fs::read_to_string(path).unwrap_or_default());
    let id = |row: &[&str; 7]| row[2].parse().ok();
    let is_service =
        |row: &[&str; 7]| id(row).is_some_and(|id| SERVICES.contains(&id) || id == NOBODY);
    let users = rows(&users).filter(|row| is_service(row) && id(row) != free);
    let users = users.map(|[name, _, uid, gid, _, home, shell]| {
        format!("{name}:x:{uid}:{gid}::{home}:{shell}\n")
    });
    let groups =
        rows(&groups).filter(is_service).map(|[name, _, gid, ..]| format!("{name}:x:{gid}:\n"));
    Accounts {
        passwd: ["root:x:0:0:root:/root:/bin/sh\n".to_owned()].into_iter().chain(users).collect(),
        group: ["root:x:0:\n".to_owned()].into_iter().chain(groups).collect(),
    }
}

/// The ids that distributions give to services.
const SERVICES: std::ops::Range<u32> = 1..1000;
