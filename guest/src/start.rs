//! Starting a command on pipes or a terminal of its own.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::fchown;
use std::process::Command;

use crate::accounts::{Account, Accounts};
use crate::protocol::{Launch, Report, Stdio};
use crate::sys;

/// A process, and our ends of its descriptors. None of them blocks.
pub(crate) struct Started {
    pub(crate) pid: i32,
    pub(crate) stdin: File,
    pub(crate) stdout: File,
    pub(crate) stderr: Option<File>,
    pub(crate) terminal: Option<File>,
}

/// Why there is no process.
pub(crate) struct Failure {
    pub(crate) report: Report,
    /// For its stderr, as a shell would put it.
    pub(crate) complaint: String,
}

pub(crate) fn start(launch: &Launch, step_limit: Option<u64>) -> Result<Started, Failure> {
    let silent = |report| Failure { report, complaint: String::new() };
    let account = launch.user.to_str().and_then(|user| Accounts::current().find(user));
    let account = account.ok_or_else(|| silent(Report::NoUser))?;
    let (ours, [stdin, stdout, stderr]) = connect(&launch.stdio, &account)
        .map_err(|error| silent(Report::NoStdio(low_byte(error.raw_os_error()))))?;
    let program = launch.command.first().cloned().unwrap_or_default();

    let mut command = Command::new(&program);
    command.args(launch.command.iter().skip(1)).env_clear().env("HOME", "/");
    if let Some((name, home)) = &account.login {
        command.env("USER", name).envs(Some(("HOME", home)).filter(|_| home.starts_with('/')));
    }
    command.envs(launch.env.iter().cloned()).stdin(stdin).stdout(stdout).stderr(stderr);
    let mut workdir = account.expand(launch.workdir.as_ref());
    if launch.workdir.is_empty() && !workdir.is_dir() {
        // The account of a service has no home.
        workdir = "/".into();
    }
    sys::start_afresh(&mut command, account, ours.terminal.is_some(), workdir.into(), step_limit);

    let error = match command.spawn() {
        Ok(child) => return Ok(Started { pid: child.id().cast_signed(), ..ours }),
        Err(error) => error,
    };
    let (status, cause) = match error.raw_os_error() {
        Some(errno @ sys::IN_WORKDIR..) => {
            return Err(silent(Report::NoWorkdir(low_byte(Some(errno - sys::IN_WORKDIR)))));
        }
        Some(sys::NO_SUCH_ID) => return Err(silent(Report::NoUser)),
        _ if error.kind() == io::ErrorKind::NotFound => {
            (127, "command not found in the sandbox".to_owned())
        }
        Some(libc::EAGAIN) => (126, "cannot start, since the sandbox is at its --pids".to_owned()),
        _ => (126, format!("cannot execute: {error}")),
    };
    let name: String = program.to_string_lossy().chars().take(MAX_NAME).collect();
    let end = if ours.terminal.is_some() { "\r\n" } else { "\n" };
    let complaint = format!("outgate: {}: {cause}{end}", name.escape_debug());
    Err(Failure { report: Report::Exited(status), complaint })
}

pub(crate) fn low_byte(number: Option<i32>) -> u8 {
    number.and_then(|number| u8::try_from(number).ok()).unwrap_or(u8::MAX)
}

/// Our ends, as yet without a process, and the command's.
fn connect(stdio: &Stdio, user: &Account) -> io::Result<(Started, [File; 3])> {
    let (ours, theirs) = if let Stdio::Terminal { size, modes } = stdio {
        let (master, device) = sys::open_terminal(modes)?;
        sys::resize(&master, *size);
        let (stdin, stdout) = (master.try_clone()?, master.try_clone()?);
        let ours = Started { pid: 0, stdin, stdout, stderr: None, terminal: Some(master) };
        (ours, [device.try_clone()?, device.try_clone()?, device])
    } else {
        let ((input, stdin), (stdout, output)) = (pipe()?, pipe()?);
        let (stderr, errors) = match stdio {
            Stdio::Joined => (None, output.try_clone()?),
            _ => pipe().map(|(reader, writer)| (Some(reader), writer))?,
        };
        (Started { pid: 0, stdin, stdout, stderr, terminal: None }, [input, output, errors])
    };
    [&ours.stdin, &ours.stdout].into_iter().chain(&ours.stderr).try_for_each(sys::never_block)?;
    for file in &theirs {
        // So that the command may open them again, as `> /dev/stdout` does. An id that the sandbox
        // does not have is reported when the command takes it.
        let _ = fchown(file, Some(user.uid), Some(user.gid));
    }
    Ok((ours, theirs))
}

fn pipe() -> io::Result<(File, File)> {
    let (reader, writer) = io::pipe()?;
    Ok((OwnedFd::from(reader).into(), OwnedFd::from(writer).into()))
}

/// The longest path, and short enough that a complaint fits one frame.
const MAX_NAME: usize = 4096;
