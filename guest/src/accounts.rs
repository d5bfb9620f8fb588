//! The users and groups of a root, as its `/etc/passwd` and `/etc/group` list them.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

/// The text of both files.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Accounts {
    /// `/etc/passwd`.
    pub passwd: String,
    /// `/etc/group`.
    pub group: String,
}

/// Who a command runs as.
#[derive(Clone, Debug, PartialEq)]
pub struct Account {
    /// The user's id.
    pub uid: u32,
    /// The primary group's id.
    pub gid: u32,
    /// The groups that list the user as a member.
    pub groups: Vec<u32>,
    /// The name and the home, if `/etc/passwd` has the user.
    pub login: Option<(String, String)>,
}

impl Accounts {
    /// Those of this process's root. A file that cannot be read counts as empty.
    pub(crate) fn current() -> Self {
        let read = |path| {
            let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
            let mut bytes = Vec::new();
            let _ = file.and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes));
            String::from_utf8_lossy(&bytes).into_owned()
        };
        Self { passwd: read("/etc/passwd"), group: read("/etc/group") }
    }

    /// Finds `USER[:GROUP]`, where each is a name or a number. A number need not be listed, and its
    /// group then has the same number. Every root has `root`.
    pub fn find(&self, wanted: &str) -> Option<Account> {
        let (user, group) = wanted.split_once(':').unwrap_or((wanted, ""));
        let uid = id(&self.passwd, user)?;
        let row = rows(&self.passwd).find(|row| row[0] == user);
        let row = row.or_else(|| rows(&self.passwd).find(|row| row[2].parse() == Ok(uid)));
        let gid = match group {
            "" => row.and_then(|row| row[3].parse().ok()).unwrap_or(uid),
            _ => id(&self.group, group)?,
        };
        let is_member =
            |group: &[&str; 7]| group[3].split(',').any(|it| row.is_some_and(|row| row[0] == it));
        let groups = rows(&self.group).filter(is_member).filter_map(|it| it[2].parse().ok());
        let login = row.map(|row| (row[0].to_owned(), row[5].to_owned()));
        Some(Account { uid, gid, groups: groups.collect(), login })
    }
}

impl Account {
    /// Starts a relative path, or one under `~`, at the user's home.
    pub(crate) fn expand(&self, path: &Path) -> PathBuf {
        let home = self.login.as_ref().map_or("", |(_, home)| home);
        Path::new("/").join(home).join(path.strip_prefix("~").unwrap_or(path))
    }
}

/// The fields of each line. Those that a line lacks are empty.
pub fn rows(table: &str) -> impl Iterator<Item = [&str; 7]> {
    table.lines().filter(|line| !line.is_empty()).map(|line| {
        let mut fields = line.split(':');
        std::array::from_fn(|_| fields.next().unwrap_or_default())
    })
}

fn id(table: &str, name: &str) -> Option<u32> {
    let listed = || rows(table).find(|row| row[0] == name)?[2].parse().ok();
    name.parse().ok().or_else(listed).or((name == "root").then_some(0))
}

/// Far more than either file has in a real root.
pub const MAX_BYTES: u64 = 1 << 20;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_are_found_by_name_or_number() {
        let passwd = "admin:x:0:0::/:\napp:x:10:20::/app:\nshort\n".into();
        let accounts =
            Accounts { passwd, group: "staff:x:50:admin,app\nother:x:51:apple\n".into() };
        let ids = |wanted| accounts.find(wanted).map(|it| (it.uid, it.gid));
        for (wanted, found) in [
            ("root", (0, 0)),
            ("app", (10, 20)),
            ("10", (10, 20)),
            ("11", (11, 11)),
            ("app:staff", (10, 50)),
            ("app:0", (10, 0)),
        ] {
            assert_eq!(ids(wanted), Some(found), "{wanted}");
        }
        assert_eq!(["ghost", "app:ghosts", "short", ""].map(ids), [None; 4]);
        let app = accounts.find("10").unwrap();
        assert_eq!((app.groups, app.login), (vec![50], Some(("app".into(), "/app".into()))));
    }
}
