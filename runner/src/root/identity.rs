//! The files of `/etc` that tell a sandbox who and where it is.

use outgate_ebpf::SandboxNetwork;
use outgate_guest::accounts::{Accounts, rows};

use crate::spec::SandboxSpec;
use crate::user::User;

/// Each with its text. A user or a group that the root does not list is added.
pub(crate) fn identity(spec: &SandboxSpec) -> [(&'static str, String); 5] {
    let (name, User { uid, gid }) = (spec.hostname(), spec.user);
    let (account, home) = (&spec.account, spec.new_home());
    let Accounts { passwd, group } = spec.accounts((spec.home == home).then_some(uid));
    let passwd = enrol(&passwd, 0, "root:x:0:0:root:/root:/bin/sh");
    let user = format!("{account}:x:{uid}:{gid}:{account}:{}:/bin/sh", home.display());
    [
        (
            "/etc/hosts",
            format!("127.0.0.1 localhost\n::1 localhost ip6-localhost\n127.0.1.1 {name}\n"),
        ),
        ("/etc/hostname", format!("{name}\n")),
        ("/etc/resolv.conf", format!("nameserver {}\noptions edns0\n", SandboxNetwork::RESOLVER)),
        ("/etc/passwd", enrol(&passwd, uid, &user)),
        ("/etc/group", enrol(&enrol(&group, 0, "root:x:0:"), gid, &format!("{account}:x:{gid}:"))),
    ]
}

/// Adds `entry` to `table`, unless `id` is in it.
fn enrol(table: &str, id: u32, entry: &str) -> String {
    let known = rows(table).any(|row| row[2].parse() == Ok(id));
    table.lines().chain((!known).then_some(entry)).flat_map(|line| [line, "\n"]).collect()
}
