//! The init's other jobs. The runner starts each as an ordinary command: `/dev/init VERB [ARGUMENT]`.

use std::fs::File;
use std::io::{self, Write};

use crate::accounts::Accounts;
use crate::plan::DISK;
use crate::{connect, files, fs, sys};

/// Does the job that the command line asks for, if any, and gives the exit status.
pub(crate) fn main() -> Option<i32> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let outcome = match &arguments[..] {
        [verb, path] if verb == "pack" => files::pack(path.as_ref()),
        [verb, path] if verb == "unpack" => files::unpack(path.as_ref()),
        [verb, port] if verb == "connect" => connect::relay(port.to_str()?.parse().ok()?),
        [verb, name, group] if verb == "call" => {
            let group = group.to_str()?.parse().ok().filter(|id| *id > 1)?;
            connect::call(name.as_encoded_bytes(), rustix::process::Pid::from_raw(group)?)
        }
        [tool, verb, user, path, argument] if tool == "fs" => {
            let [verb, user, path, argument] =
                [verb, user, path, argument].map(|it| it.to_string_lossy());
            let Err(error) = fs::run(&verb, &user, &path, &argument) else { return Some(0) };
            eprintln!("{error}");
            return Some(error.raw_os_error().unwrap_or(libc::EINVAL));
        }
        [verb] if verb == "freeze" => freeze(),
        _ => return None,
    };
    let Err(error) = outcome else { return Some(0) };
    eprintln!("{error}");
    Some(1)
}

/// Keeps a microVM's disk whole and unchanged until stdin ends. Once it is, this writes
/// `/etc/passwd` and `/etc/group`, each followed by a zero byte.
fn freeze() -> io::Result<()> {
    let (disk, Accounts { passwd, group }) = (File::open(DISK)?, Accounts::current());
    sys::trim(&disk);
    sys::set_frozen(&disk, true)?;
    let tables = [passwd, group].map(|table| table.replace('\0', "") + "\0").concat();
    let held = io::stdout().write_all(tables.as_bytes()).and_then(|()| io::stdout().flush());
    let held = held.and_then(|()| io::copy(&mut io::stdin(), &mut io::sink()));
    sys::set_frozen(&disk, false).and(held.map(drop))
}
