//! Roles, with real uids and gids that no account of the machine has.

mod images;
mod mounts;
mod records;
mod routes;
mod users;

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use outgate_lab::{Command, Daemon};
use serde_json::Value;

use crate::support::*;

/// Each has a group of their own with the same number, and these supplementary ones.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Person(u32, &'static [u32]);

const ADMIN: Person = Person(61_001, &[62_001]);
const APPROVER: Person = Person(61_002, &[62_002]);
pub(crate) const DEV_1: Person = Person(61_003, &[TEAM, USERS]);
const DEV_2: Person = Person(61_004, &[USERS]);
const AUDITOR: Person = Person(61_005, &[62_004]);
pub(crate) const STRANGER: Person = Person(61_006, &[TEAM]);

const USERS: u32 = 62_003;
/// A group without a role.
const TEAM: u32 = 62_009;
const ROLES: &str = "roles: {admin: 62001, approver: 62002, user: 62003, auditor: 62004}\n";

/// A lab whose daemon has [`ROLES`]. Dropping it removes the sandboxes that are left.
pub(crate) struct Host {
    daemon: Daemon,
    pub(crate) lab: Lab,
}

impl Host {
    pub(crate) fn new(config: &str) -> Result<Self> {
        Self::of(lab()?, config)
    }

    fn of(lab: Lab, config: &str) -> Result<Self> {
        live::write_config(&lab, format!("{ROLES}{config}"))?;
        // They are the operator's to open, and the umask may be strict.
        for name in ["run", "state", "policies"] {
            make_folder(&lab.path(name), (0, 0), 0o755)?;
        }
        set_mode(&lab.path("config.yaml"), 0o644)?;
        Ok(Self { daemon: lab.daemon(&[])?, lab })
    }

    /// `outgate` and the words of `line`, as `person`.
    pub(crate) fn cli(&self, person: Person, line: &str) -> Command {
        // The build may be in a folder that is closed to others.
        let script = format!(r#"exec {} /proc/self/fd/9 "$@" 9<"$0""#, person.switch().join(" "));
        let shell = self.lab.outgate_at("sh".as_ref()).args(["-c", &script, OUTGATE]);
        let shell = shell.env("DOCKER_CONFIG", self.lab.path("docker"));
        shell.with(|it| it.current_dir(self.lab.path(""))).args(line.split_whitespace())
    }

    /// The same, followed by a shell script for the sandbox.
    fn shell(&self, person: Person, line: &str, script: &str) -> Command {
        self.cli(person, line).args(["--", "sh", "-ec", script])
    }

    fn root(&self, line: &str) -> Command {
        let outgate = self.lab.outgate().with(|it| it.current_dir(self.lab.path("")));
        outgate.args(line.split_whitespace())
    }

    fn json(&self, person: Person, line: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.cli(person, line).arg("--json").read()?)?)
    }

    /// Any program of the host, as `person`.
    fn program(&self, person: Person, program: &str) -> Command {
        self.lab.host().command("env").args(person.switch()).arg(program)
    }

    /// The status and the body of one request to the control API. A stream is left after its head.
    fn call(&self, person: Person, method: &str, path: &str, body: &str) -> Result<(u16, String)> {
        const CLIENT: &str = "
import http.client, socket, sys
_, address, method, path, body = sys.argv
client = http.client.HTTPConnection('outgate')
client.sock = socket.socket(socket.AF_UNIX)
client.sock.connect(address)
client.request(method, path, body)
answer = client.getresponse()
is_stream = answer.getheader('content-type') == 'text/event-stream'
print(answer.status, '' if is_stream else answer.read().decode())";
        let python = self.program(person, "/usr/bin/python3").args(["-c", CLIENT]);
        let said =
            python.arg(self.lab.path("run/control.sock")).args([method, path, body]).read()?;
        let (status, body) = said.split_once(' ').context("no status")?;
        Ok((status.parse()?, body.into()))
    }

    /// A folder of the lab that only `person` may enter.
    fn home(&self, Person(id, _): Person) -> Result<PathBuf> {
        let home = self.lab.path(format!("home-{id}"));
        make_folder(&home, (id, id), 0o700).map(|()| home)
    }

    /// Has a sandbox ask for `host`, and returns the question's id.
    fn ask(&self, exec: Command, host: &str) -> Result<String> {
        exec.args(["--detach", "--", "curl", "-s", &format!("http://{host}/")]).read()?;
        let asked = self.lab.journal().wait_for(&json!({"action": "ask", "host": host}))?;
        Ok(asked["question"].as_str().context("no id")?.into())
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let names = fs::read_dir(self.lab.path("run/lasting")).into_iter().flatten().flatten();
        for name in names.map(|entry| entry.file_name()) {
            let _ = self.root("rm").arg(name).output();
        }
    }
}

impl Person {
    fn switch(self) -> Vec<String> {
        let groups = Vec::from_iter(self.1.iter().map(u32::to_string)).join(",");
        let line = format!("setpriv --reuid={0} --regid={0} --groups={groups}", self.0);
        line.split(' ').map(Into::into).collect()
    }
}

/// The command fails with this complaint, which is returned whole.
#[track_caller]
pub(crate) fn refused(command: Command, complaint: &str) -> String {
    let output = command.output().expect("it starts");
    let said = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(!output.status.success(), "it should have failed with {complaint:?}: {output:?}");
    assert_contains(&said, complaint);
    said
}

fn names(list: &Value, key: &str) -> Vec<String> {
    let items = list.as_array().into_iter().flatten();
    items.map(|it| it[key].as_str().unwrap_or_default().into()).collect()
}

fn make_folder(path: &Path, (uid, gid): (u32, u32), mode: u32) -> Result<()> {
    fs::create_dir_all(path)?;
    chown(path, Some(uid), Some(gid))?;
    set_mode(path, mode)
}

fn make_file(path: &Path, (uid, gid): (u32, u32), mode: u32, text: &str) -> Result<()> {
    fs::write(path, text)?;
    chown(path, Some(uid), Some(gid))?;
    set_mode(path, mode)
}

pub(crate) fn set_mode(path: &Path, mode: u32) -> Result<()> {
    Ok(fs::set_permissions(path, Permissions::from_mode(mode))?)
}
