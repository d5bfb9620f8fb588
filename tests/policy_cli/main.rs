//! `outgate policy`, as a script would use it. Nothing here sends a packet.
#![allow(clippy::unwrap_used, reason = "helpers of tests")]

mod ask;
mod bodies;
mod check;
mod diff;
mod examples;
mod explain;
mod history;
mod import;
mod init;
mod language;
mod lints;
mod peers;
mod requests;

use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

/// A scratch folder to run the program in.
struct Folder(TempDir);

struct Output {
    status: i32,
    stdout: String,
    stderr: String,
}

impl Folder {
    /// A folder that holds these files, each given by its path and its text.
    fn with(files: &[(&str, &str)]) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        for (name, text) in files {
            folder.write(name, text);
        }
        folder
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    /// `explain` with these arguments, on `p.yaml`, must end with `status` and say `words`.
    fn assert_explains(&self, args: &str, status: i32, words: &str) {
        let output = self.policy(&format!("explain --policy p.yaml {args}"));
        assert!(
            output.status == status && output.stdout.contains(words),
            "{args}: {}",
            output.stdout
        );
    }

    /// `outgate policy` with no gateway, no other variable and these arguments, split at spaces.
    fn command(&self, args: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_outgate"));
        command.env_clear().current_dir(self.path()).arg("policy").args(args.split(' '));
        // `explain` asks the gateways that it finds there.
        command.env("OUTGATE_RUNTIME_DIR", self.path().join("run"));
        command
    }

    fn policy(&self, args: &str) -> Output {
        Output::of(&mut self.command(args))
    }
}

impl Output {
    fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        Self {
            status: output.status.code().unwrap(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }
}

/// Runs `outgate policy` in a folder that holds [`FILES`].
fn policy(args: &str) -> Output {
    Folder::with(&FILES).policy(args)
}

const FILES: [(&str, &str); 3] = [
    (
        "agent.yaml",
        "allow:\n  - '*.example.com'\n  - id: db\n    host: db.test\n    ports: [5432]\n    \
         private: [10.20.0.0/16]\n    reason: Migrations\n  - 10.30.0.0/24:8080\n  \
         - tls://mq.test:5671\n  - udp://time.test:123\ndeny: [ads.example.com]\n",
    ),
    ("ceiling.yaml", "allow: [.example.com]\ndeny: [paste.example.com]\n"),
    ("broken.yaml", "allow:\n  - '*example.com'\ndney: []\n"),
];
