//! The launcher: a process of root's that the daemon starts for a person who has the role `user`.
//!
//! It serves one task, and becomes the shim if that is to create a sandbox. Only its first message is
//! the daemon's. All that follows comes from the person, and is hostile.

mod order;
mod policy;

use std::fs::{DirBuilder, File};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, io, thread};

use outgate_api::broker::{self, Admission, LAUNCHER, LAUNCHER_SOCKET, MAX_INTRODUCTION_BYTES};
use outgate_api::channel;
use outgate_common::runtime::block_on;
use outgate_common::socket;
use outgate_common::text::error_chain;
use serde::{Deserialize, Serialize};

pub(crate) use self::order::Order;
use crate::error::{During, Error};
use crate::image::{ImageTask, UserCache};
use crate::registry::Registry;
use crate::shim::messages::{Create, Event, GatewayChoice};
use crate::shim::{self, Creator};
use crate::sys;
use crate::tree::path_of;

/// What a person asks of a launcher.
#[derive(Serialize, Deserialize)]
pub(crate) enum Task {
    /// The launcher answers with [`Event::Warnings`], and goes on as a shim does.
    Create(Box<Order>),
    Image(ImageTask),
}

/// The image cache that the daemon of `registry` keeps for this process's user.
pub fn user_cache(registry: Registry) -> UserCache {
    UserCache(Box::new(move |task| registry.launch(&Task::Image(task))))
}

/// Runs as a launcher, if this process was started as one.
pub fn run_as_launcher() -> Option<io::Result<()>> {
    env::args_os().nth(1).filter(|role| role == LAUNCHER).map(|_| run())
}

fn run() -> io::Result<()> {
    // It fails under systemd, which has done it already.
    let _ = rustix::process::setsid();
    sys::close_inherited_on_exec();
    rustix::process::umask(0o022.into());
    let stream = connect()?;
    stream.set_read_timeout(Some(PATIENCE))?;
    let admission: Admission = broker::read(&stream, MAX_INTRODUCTION_BYTES)?;
    let most = admission.limits.sandboxes.saturating_mul(2).saturating_add(SPARE_LAUNCHERS);
    let place = take_place(&admission, "launchers", most).and_then(|place| {
        place.ok_or_else(|| Error::Invalid(format!("you have {most} commands under way already")))
    });
    broker::write(&stream, &place.as_ref().map(drop).map_err(|error| error_chain(error)))?;
    let Ok(_place) = place else { return Ok(()) };

    match read_task(&stream)? {
        Task::Create(order) => block_on(create(stream, *order, admission)),
        Task::Image(task) => task.serve(&stream, &own_folder(&admission), admission.limits.images),
    }
}

/// The whole task must come in time, or a person could keep a launcher for after they lose their role.
fn read_task(stream: &UnixStream) -> io::Result<Task> {
    let (_reading, ended) = mpsc::channel::<()>();
    let watched = stream.try_clone()?;
    thread::Builder::new().spawn(move || {
        if ended.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
            let _ = watched.shutdown(Shutdown::Both);
        }
    })?;
    broker::read(stream, MAX_TASK_BYTES)
}

fn connect() -> io::Result<UnixStream> {
    let Some(path) = env::var_os(LAUNCHER_SOCKET).map(PathBuf::from) else {
        return Ok(io::stdin().as_fd().try_clone_to_owned()?.into());
    };
    let place = path.parent().zip(path.file_name().and_then(|name| name.to_str()));
    let (folder, name) = place.ok_or(io::ErrorKind::InvalidInput)?;
    socket::connect(folder, name)
}

async fn create(stream: UnixStream, order: Order, admission: Admission) -> io::Result<()> {
    // The person has nothing more to say, and any message counts as leaving.
    let (mut events, messages) = channel::open(stream.into(), 0)?;
    // Our end of the pipe is opened anew, so that the person cannot make it block.
    let (reader, writer) = io::pipe()?;
    let ours = File::options().write(true).custom_flags(libc::O_NONBLOCK).open(path_of(&writer))?;
    rustix::stdio::dup2_stderr(ours)?;
    let pipe = [reader.as_fd(), writer.as_fd()];
    events.send(&Event::Warnings, &pipe).await.map_err(io::Error::other)?;
    drop((reader, writer));

    let most = admission.limits.sandboxes;
    let admitted = order.into_spec(&admission).and_then(|spec| {
        let full = format!(
            "you have {most} sandboxes, which is the operator's `user_limits.sandboxes`; \
             `outgate rm` ends one"
        );
        Ok((spec, take_place(&admission, "sandboxes", most)?.ok_or(Error::Invalid(full))?))
    });
    let (spec, place) = match admitted {
        Ok(admitted) => admitted,
        Err(error) => {
            let refusal = Event::Ended(Err(error_chain(&error)));
            return events.send(&refusal, &[]).await.map_err(io::Error::other);
        }
    };
    let Admission { claim, state_dir, runtime_dir, .. } = admission;
    let create = Create { spec, gateway: GatewayChoice::Daemon { state_dir }, runtime_dir, claim };
    shim::own(create, Creator { events, messages }, Some(place)).await
}

/// Takes one of a person's `most` places of a kind, until the file is closed. The kernel keeps the
/// count, so it holds however a launcher or the daemon ends.
fn take_place(admission: &Admission, kind: &str, most: u32) -> Result<Option<File>, Error> {
    let take = |folder: &Path| {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let path = folder.join(format!("{}-{kind}.lock", admission.credentials.uid));
        let file = File::options().append(true).create(true).open(path)?;
        for place in 0..most {
            if sys::try_lock_byte(&file, place)? {
                return Ok(Some(file));
            }
        }
        io::Result::Ok(None)
    };
    take(&admission.runtime_dir.join(FOLDER)).during(format_args!("count your {kind}"))
}

/// Holds the person's image cache.
fn own_folder(admission: &Admission) -> PathBuf {
    admission.state_dir.join(FOLDER).join(admission.credentials.uid.to_string())
}

/// In the state folder, and in the runtime folder.
const FOLDER: &str = "users";
/// A client sends its task at once.
const PATIENCE: Duration = Duration::from_secs(30);
/// Beside two for each sandbox, since that of a `run` stays until its output is read.
const SPARE_LAUNCHERS: u32 = 8;
/// The daemon takes no larger policy.
const MAX_TASK_BYTES: usize = 8 << 20;
