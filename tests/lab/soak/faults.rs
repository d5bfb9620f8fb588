//! What goes wrong. Each fault waits until its effect shows, and then ends.

use std::fs;
use std::io::{ErrorKind, Read};
use std::net::{IpAddr, TcpStream};
use std::sync::atomic::Ordering::SeqCst;

use anyhow::ensure;
use hickory_proto::op::ResponseCode;
use outgate_lab::{PATIENCE, Process};
use rustix::process::{Resource, getrlimit};

use super::guest::Errand;
use super::world::{PASSING, WEB, World, publish};
use super::{Dice, persist};
use crate::support::live::{ECHO, echoes, is_ready, metric, prlimit, user};
use crate::support::signals::{kill, kill_all};
use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fault {
    Kill(Role),
    KillAll,
    /// The process can open nothing more.
    Starve(Role),
    DeadResolver,
    DeadSiem,
    FullDisk,
    ClockJumps,
    /// A reload takes a rule from under an open stream.
    Revocation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    Supervisor,
    Worker,
    Recorder,
    Exporter,
}

impl Fault {
    pub(super) fn all() -> Vec<Self> {
        let others = [
            Self::KillAll,
            Self::DeadResolver,
            Self::DeadSiem,
            Self::FullDisk,
            Self::ClockJumps,
            Self::Revocation,
        ];
        [&Role::ALL.map(Self::Kill)[..], &Role::ALL.map(Self::Starve), &others].concat()
    }

    pub(super) fn strike(self, world: &World, dice: &mut Dice) -> Result<()> {
        match self {
            Self::Kill(Role::Supervisor) => replace_daemon(world, |supervisor| kill(&[supervisor])),
            Self::Kill(role) => kill(&[role.find(world)?]),
            Self::KillAll => replace_daemon(world, kill_all),
            Self::Starve(role) => starve(world, role),
            Self::DeadResolver => silence_resolver(world),
            Self::DeadSiem => world.siem.fail(3),
            Self::FullDisk => fill_disk(world),
            Self::ClockJumps => jump(world, dice),
            Self::Revocation => revoke(world),
        }
    }
}

impl Role {
    pub(super) const ALL: [Self; 4] =
        [Self::Supervisor, Self::Worker, Self::Recorder, Self::Exporter];

    pub(super) fn find(self, world: &World) -> Result<Process> {
        let supervisor = world.daemon().process();
        if self == Self::Supervisor {
            return Ok(supervisor);
        }
        let argument = format!("__{self:?}").to_lowercase();
        persist("a confined child", || {
            let child = supervisor.child(&argument)?;
            ensure!(user(child)? != 0, "it is still root");
            Ok(child)
        })
    }
}

fn replace_daemon(world: &World, kill: fn(Process) -> Result<()>) -> Result<()> {
    let supervisor = Role::Supervisor.find(world)?;
    let children = supervisor.children();
    kill(supervisor)?;
    wait_until("the children leave", || !children.iter().any(|child| child.is_alive()))?;
    more_failures(world)?;
    world.restart()
}

fn starve(world: &World, role: Role) -> Result<()> {
    let (process, worker) = (role.find(world)?, Role::Worker.find(world)?);
    let log = || fs::read_to_string(world.lab.path("daemon.log")).unwrap_or_default();
    let failed_starts = || log().matches("can be restarted").count();
    let export = |what| format!(r#"outgate_export_{what}_total{{exporter="siem"}}"#);
    let setbacks = || {
        let count = |what| metric(&world.daemon(), &export(what));
        anyhow::Ok(count("failures")? + count("restarts")?)
    };
    let (starts_before, setbacks_before) = (failed_starts(), setbacks()?);

    prlimit(world.lab, process, ["--nofile=3:"])?;
    match role {
        Role::Worker => more_failures(world)?,
        Role::Exporter => {
            wait_until("a setback", || setbacks().is_ok_and(|now| now > setbacks_before))?;
        }
        // These two need new descriptors when a worker starts.
        Role::Supervisor | Role::Recorder => {
            kill(&[worker])?;
            wait_until("a failed start", || {
                failed_starts() > starts_before || !process.is_alive()
            })?;
        }
    }
    let usual = getrlimit(Resource::Nofile).maximum.context("descriptors have no limit")?;
    let restored = prlimit(world.lab, process, [format!("--nofile={usual}:")]);
    // A child may end, and be replaced.
    restored.or_else(|error| wait_until("it end", || !process.is_alive()).map_err(|_| error))
}

fn silence_resolver(world: &World) -> Result<()> {
    let resolver = world.lab.resolver();
    world.origins.iter().for_each(|(name, _)| resolver.fail(name, outgate_lab::Fault::Silence));
    let mut guest = world.guest(0);
    guest.patience = PATIENCE;
    wait_until("SERVFAIL", || {
        guest.ask(WEB).is_ok_and(|reply| reply.metadata.response_code == ResponseCode::ServFail)
    })?;
    world.origins.iter().for_each(|(name, origin)| resolver.set(name, [origin.address()]));
    Ok(())
}

fn fill_disk(world: &World) -> Result<()> {
    world.disk.fill()?;
    wait_until("the daemon notice", || {
        let answer = world.daemon().call("GET", "/readyz", "");
        answer.is_ok_and(|it| it.text().contains("No space left on device"))
    })?;
    more_failures(world)?;
    world.disk.clear()?;
    Ok(wait_until("the daemon recover", || is_ready(&world.daemon()))?)
}

/// Months ahead, which ends a grant; then months back, which must not revive it.
fn jump(world: &World, dice: &mut Dice) -> Result<()> {
    let mut guest = world.guest(0);
    guest.patience = PATIENCE;
    let grant = json!({"rule": format!("{PASSING}:{ECHO}"), "seconds": 3600}).to_string();
    let path = format!("/v1/sandboxes/{}", guest.name);
    world.call("POST", &format!("{path}/grants"), &grant)?;
    let stream = persist("the granted stream", || guest.open(PASSING))?;

    world.clock.set(100 + u8::try_from(dice.below(100))?)?;
    await_reset(&stream)?;
    // The worker follows the clock by itself, or the client would refuse its stale certificate.
    persist("a certificate of that day", || guest.run(world, Errand::Inspected))?;
    wait_until("the grant's end", || {
        world.call("GET", &path, "").is_ok_and(|it| !it.text().contains(PASSING))
    })?;

    world.clock.set(u8::try_from(dice.below(50))?)?;
    ensure_cut(guest.open_at(passing(world))).context("the grant came back")?;
    Ok(())
}

fn revoke(world: &World) -> Result<()> {
    let mut guest = world.guest(0);
    guest.patience = PATIENCE;
    publish(world.lab, "extra", &echoes(&[PASSING]))?;
    let stream = persist("the new rule", || guest.open(PASSING))?;
    publish(world.lab, "extra", "allow: []")?;
    world.call("POST", "/v1/reload", "")?;
    ensure_cut(assert_echoes(&stream, "too late\n")).context("the stream outlived its rule")?;
    ensure_cut(guest.open_at(passing(world))).context("the rule outlived the reload")?;
    Ok(())
}

fn passing(world: &World) -> IpAddr {
    let [.., (_, origin)] = &world.origins;
    origin.address()
}

fn await_reset(mut stream: &TcpStream) -> Result<()> {
    let outcome = stream.read(&mut [0]).map_err(|error| error.kind());
    ensure!(outcome == Err(ErrorKind::ConnectionReset), "the stream gave {outcome:?}");
    Ok(())
}

fn more_failures(world: &World) -> Result<()> {
    let failures = || world.counts.failures.load(SeqCst);
    let goal = failures() + 4;
    Ok(wait_until("allowed traffic fail", || failures() >= goal)?)
}

/// `outcome` failed because the gateway ended its connection.
fn ensure_cut<T>(outcome: Result<T>) -> Result<()> {
    use std::io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};

    let error = outcome.err().context("it succeeded")?;
    let kind = error.chain().find_map(|it| it.downcast_ref()).map(std::io::Error::kind);
    if matches!(kind, Some(BrokenPipe | ConnectionReset | UnexpectedEof)) {
        Ok(())
    } else {
        Err(error)
    }
}
