//! The host's end against the real init, which runs here as a plain program.

mod copy;
mod hostile;
mod mount;

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use super::{Summary, unpack};
use crate::User;

/// A folder for one test.
struct Yard(TempDir);

impl Yard {
    /// The folder after `script` has run in it.
    fn with(script: &str) -> Self {
        assert!(rustix::process::geteuid().is_root(), "the runner's tests need root");
        let yard = Self(tempfile::tempdir().unwrap());
        fs::set_permissions(yard.0.path(), Permissions::from_mode(0o755)).unwrap();
        yard.sh(script);
        yard
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).current_dir(self.0.path()).env("LC_ALL", "C");
        let output = shell.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        output.stdout.escape_ascii().to_string().replace("\\n", "\n")
    }

    /// Every file below `folder` with its lines, on one line.
    fn files(&self, folder: &str) -> String {
        let lines = self.sh(&format!("cd {folder}; grep -r '' | sort"));
        lines.lines().collect::<Vec<_>>().join(" ")
    }

    fn guest_pack(&self, source: &str) -> Vec<u8> {
        let output = Command::new(INIT).arg("pack").arg(self.path(source)).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        output.stdout
    }

    fn guest_unpack(&self, archive: &[u8], destination: &str) -> bool {
        let mut init = Command::new(INIT);
        init.arg("unpack").arg(self.path(destination)).stdin(Stdio::piped()).stderr(Stdio::null());
        let mut init = init.spawn().unwrap();
        init.stdin.take().unwrap().write_all(archive).unwrap();
        init.wait().unwrap().success()
    }

    fn receive(
        &self,
        archive: &[u8],
        source: &str,
        to: &str,
        owner: User,
    ) -> Result<Summary, String> {
        unpack(archive, Path::new(source), &self.path(to), owner).map_err(explain)
    }
}

fn explain(error: crate::Error) -> String {
    format!("{error}: {}", std::error::Error::source(&error).unwrap())
}

const INIT: &str = concat!(env!("OUT_DIR"), "/guest-init");
const ROOT: User = User { uid: 0, gid: 0 };
const PERSON: User = User { uid: 4321, gid: 4321 };
