//! A sandbox's life as the command line sees it: create, exec and remove.

mod command;
mod control;
mod foreground;
mod signals;
mod stdio;
mod terminal;
mod warnings;

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use outgate_api::channel::{self, Receiver, Sender};
use outgate_api::control::Sandbox;
use outgate_api::roles::Access;
use tokio::process::Command;

pub use self::command::{Exec, Step};
pub use self::control::{Call, Shim};
use self::signals::Signals;
use self::warnings::Warnings;
use crate::error::{During, Error};
use crate::exit::Exit;
use crate::image::Image;
use crate::launcher::{Order, Task};
use crate::registry::{REMOVED, Registry, Verb};
use crate::shim::messages::{Create, Event, GatewayChoice, MAX_MESSAGE_BYTES, PROGRAM};
use crate::spec::SandboxSpec;

/// Starts a sandbox that stays until it is removed, and returns once it takes commands.
pub async fn create(
    registry: &Registry,
    spec: SandboxSpec,
    gateway: GatewayChoice,
) -> Result<Sandbox, Error> {
    let mut shim = ShimProcess::spawn(registry, spec, gateway).await?;
    let sandbox = shim.ready().await;
    shim.warnings.finish().await;
    sandbox
}

/// Creates a sandbox, runs one command in it, and removes it. `on_ready` is called in between the
/// first two. The sandbox also ends if this process does.
pub async fn run(
    registry: &Registry,
    mut spec: SandboxSpec,
    gateway: GatewayChoice,
    exec: Exec,
    on_ready: impl AsyncFnOnce(Sandbox),
) -> Result<Exit, Error> {
    exec.validate()?;
    spec.attachment.one_command = true;
    let mut signals = Signals::listen().during("handle signals")?;
    let (name, mut shim) = (spec.name.clone(), ShimProcess::spawn(registry, spec, gateway).await?);
    let start = async {
        on_ready(shim.ready().await?).await;
        Step::begin(registry.call(&name, Verb::Run, Access::Use)?)
            .await
            .during(format_args!("reach {name}"))
    };
    let started = tokio::select! {
        started = start => started.map_err(Err),
        signal = signals.next_fatal() => Err(Ok(Exit::Signal(signal.number()))),
    };
    let mut exit = match started {
        Ok(step) => step.exec_with(exec, &mut signals).await,
        Err(early) => {
            shim.abort();
            early
        }
    };
    // The shim removes the sandbox when the command has ended, and that may take a while.
    while shim.is_running {
        tokio::select! {
            ended = shim.next() => if let (Err(failure), true) = (ended, shim.requests.is_some()) {
                exit = Err(failure);
            },
            signal = signals.next_fatal(), if shim.requests.is_some() => {
                exit = Ok(Exit::Signal(signal.number()));
                shim.abort();
            }
        }
    }
    shim.warnings.finish().await;
    exit
}

/// Ends a sandbox, and returns once it is gone and its records are written. It blocks.
pub fn remove(registry: &Registry, name: &str) -> Result<(), Error> {
    registry.sweep();
    match io::read_to_string(registry.call(name, Verb::Remove, Access::Manage)?)
        .unwrap_or_default()
        .as_str()
    {
        REMOVED => Ok(()),
        "" => Err(Error::Reported(format!("{name} was already ending"))),
        failure => Err(Error::Reported(format!("{name} is removed, but: {failure}"))),
    }
}

/// A shim that was started by this process, or for it.
struct ShimProcess<'a> {
    registry: &'a Registry,
    /// Dropping it aborts a sandbox that is starting, or a run's.
    requests: Option<Sender<Create>>,
    events: Receiver<Event>,
    is_running: bool,
    warnings: Warnings,
    /// Keeps the image from being pruned before the shim has its own lock.
    _image: Option<Image>,
}

impl<'a> ShimProcess<'a> {
    async fn spawn(
        registry: &'a Registry,
        spec: SandboxSpec,
        gateway: GatewayChoice,
    ) -> Result<Self, Error> {
        registry.folder(&spec.name)?;
        spec.validate()?;
        if !Registry::is_privileged() {
            return Self::launch(registry, &spec).await;
        }
        let spawn = async {
            let ((ours, theirs), (warnings, stderr)) = (UnixStream::pair()?, Warnings::forward()?);
            let mut command = Command::new("/proc/self/exe");
            command.arg0(PROGRAM).arg(&spec.name).stdin(OwnedFd::from(theirs));
            command.stdout(Stdio::null()).stderr(stderr).spawn()?;
            drop(command);
            let (mut requests, events) = channel::open(ours.into(), MAX_MESSAGE_BYTES)?;
            let (runtime_dir, claim) = (registry.runtime_dir.clone(), registry.claim());
            let create = Create { spec, gateway, runtime_dir, claim };
            requests.send(&create, &[]).await.map_err(io::Error::other)?;
            let _image = create.spec.image;
            io::Result::Ok(Self {
                registry,
                requests: Some(requests),
                events,
                is_running: true,
                warnings,
                _image,
            })
        };
        spawn.await.during("start the sandbox's shim")
    }

    /// Has the daemon start the shim, since we are not root.
    async fn launch(registry: &'a Registry, spec: &SandboxSpec) -> Result<Self, Error> {
        let launcher = registry.launch(&Task::Create(Order::of(spec)?.into()))?;
        let open = async {
            let (requests, mut events) = channel::open(launcher.into(), MAX_MESSAGE_BYTES)?;
            let first = events.recv().await.map_err(io::Error::other)?;
            let pipe = first.and_then(|(_, pipe)| <[OwnedFd; 2]>::try_from(pipe).ok());
            let [reader, writer] = pipe.ok_or(io::Error::other("its launcher has ended"))?;
            io::Result::Ok(Self {
                registry,
                requests: Some(requests),
                events,
                is_running: true,
                warnings: Warnings::from_pipe(reader.into(), writer.into())?,
                _image: None,
            })
        };
        open.await.during("start the sandbox's shim")
    }

    async fn ready(&mut self) -> Result<Sandbox, Error> {
        self.next()
            .await?
            .ok_or_else(|| Error::Reported("the sandbox ended before it was ready".into()))
    }

    /// The sandbox if it has become ready, or `None` if it has ended well. Cancel-safe.
    async fn next(&mut self) -> Result<Option<Sandbox>, Error> {
        let event = self.events.recv().await.ok().flatten().map(|(event, _)| event);
        self.is_running = matches!(event, Some(Event::Ready(_)));
        match event {
            Some(Event::Ready(sandbox)) => Ok(Some(*sandbox)),
            Some(Event::Ended(outcome)) => outcome.map(|()| None).map_err(Error::Reported),
            Some(Event::Warnings) | None => {
                self.registry.sweep();
                Err(Error::Reported("the sandbox's shim has died".into()))
            }
        }
    }

    fn abort(&mut self) {
        self.requests = None;
    }
}
