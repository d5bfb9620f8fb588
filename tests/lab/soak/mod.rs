//! Sandboxes that come, go and keep sending while one thing after another fails.
//!
//! With `SOAK_MINUTES`, which `make soak` sets, it goes by time. Without, each fault strikes once.
//! `docs/testing.md` says what is shown.

mod direct;
mod faults;
mod guest;
mod machine;
mod records;
mod siem;
mod usage;
mod wire;
mod world;

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{anyhow, ensure};
use outgate_lab::PATIENCE;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sha2::{Digest, Sha256};

use self::faults::{Fault, Role};
use self::guest::Errand;
use self::usage::Sample;
use self::wire::Wire;
use self::world::World;
use crate::support::*;

#[test]
fn nothing_leaks_goes_unrecorded_or_grows_through_every_fault() -> Result<()> {
    let plan = Plan::from_environment()?;
    println!("{plan:?}");
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let lab = Lab::builder(&plan.binary).build()?;
    lab.on_small_disk(|| {
        let world = World::new(&lab, plan.sandboxes)?;
        soak(&world, &plan).inspect_err(|_| {
            let log = world.daemon().log();
            let lines: Vec<_> = log.lines().filter(|line| !line.contains(" INFO ")).collect();
            eprintln!(
                "the daemon's last words:\n{}",
                lines[lines.len().saturating_sub(40)..].join("\n")
            );
        })
    })?
}

#[derive(Debug)]
struct Plan {
    length: Option<Duration>,
    sandboxes: usize,
    seed: u64,
    binary: String,
}

impl Plan {
    fn from_environment() -> Result<Self> {
        let minutes: Option<u16> = variable("SOAK_MINUTES")?;
        let sandboxes = variable("SOAK_SANDBOXES")?.unwrap_or(minutes.map_or(10, |_| 200));
        let kinds = Errand::ALL.len();
        ensure!(sandboxes >= kinds, "SOAK_SANDBOXES must be at least {kinds}, one for each errand");
        Ok(Self {
            length: minutes.map(|minutes| Duration::from_mins(minutes.into())),
            sandboxes,
            seed: variable("SOAK_SEED")?.unwrap_or(1),
            binary: variable("SOAK_BINARY")?.unwrap_or(OUTGATE.into()),
        })
    }

    /// Tells whether this many hundredths of the time have yet to pass from now.
    fn timer(&self, hundredths: u32) -> impl Fn() -> bool {
        let end = Instant::now() + self.length.unwrap_or_default() * hundredths / 100;
        move || Instant::now() < end
    }
}

fn soak(world: &World, plan: &Plan) -> Result<()> {
    let mut wire = Wire::watch(world)?;
    let mut dice = Dice(plan.seed);
    let watch = || {
        wire.drain();
        Ok(())
    };
    let (first, samples, failures) = beside(vec![Box::new(watch)], || {
        world.roll_call()?;
        let first = usage::sample(world)?;
        under_load(world, dice.split(), || storm(world, plan, &mut dice))?;

        world.roll_call()?;
        world.is_calm.store(true, SeqCst);
        let before = world.counts.failures.load(SeqCst);
        let samples = under_load(world, dice.split(), || calm(world, plan))?;
        let failures = world.counts.failures.load(SeqCst) - before;
        world.roll_call()?;
        Ok((first, samples, failures))
    })?;

    let counts = &world.counts;
    let [errands, failed, trespasses, replaced, reloads] = [
        &counts.errands,
        &counts.failures,
        &counts.trespasses,
        &counts.replacements,
        &counts.reloads,
    ]
    .map(|count| count.load(SeqCst));
    println!("{errands} allowed errands; {failed} failed, {failures} of them in the calm");
    println!("{trespasses} denied tries, {replaced} sandboxes replaced, {reloads} reloads");
    let frames = wire.check(world.lab).map(|it| println!("{it} frames, none astray"));
    let descriptors = persist("as few descriptors as at first", || {
        let last = usage::sample(world)?;
        usage::check_descriptors(&first, &last).map(|()| usage::print_descriptors(&first, &last))
    });
    let records = records::check(world);
    // The short form has no time to show a trend, and its machine may be too busy for deadlines.
    if plan.length.is_some() {
        usage::check_memory(&samples)?;
        ensure!(failures == 0, "allowed traffic failed without a fault");
    }
    ensure!(!world.daemon().log().contains("panicked"), "a process panicked");
    frames.and(records).and(descriptors)
}

/// Rounds of every fault in a random order. After each, every sandbox must get through again.
fn storm(world: &World, plan: &Plan, dice: &mut Dice) -> Result<()> {
    let (goes_on, is_early) = (plan.timer(60), plan.timer(40));
    let (mut struck, mut round) = (BTreeMap::<_, u32>::new(), Fault::all());
    while !round.is_empty() {
        let fault = round.swap_remove(dice.below(round.len()));
        let started = Instant::now();
        fault.strike(world, dice).with_context(|| format!("during {fault:?}"))?;
        world
            .call("GET", "/readyz", "")
            .and_then(|_| world.roll_call())
            .context(format!("after {fault:?}"))?;
        println!("{fault:?}: over in {:.1?}", started.elapsed());
        *struck.entry(fault).or_default() += 1;

        if goes_on() {
            thread::sleep(Duration::from_millis(dice.below(4000).try_into()?));
            if round.is_empty() {
                round = Fault::all();
                // The last supervisor outlives many children, so that what each costs it shows.
                round.retain(|it| {
                    is_early() || !matches!(it, Fault::Kill(Role::Supervisor) | Fault::KillAll)
                });
            }
        }
    }
    println!("{struck:?}");
    Ok(())
}

/// Only traffic, churn and reloads, so that the processes live long enough for a leak to show.
fn calm(world: &World, plan: &Plan) -> Result<Vec<Sample>> {
    let (goes_on, mut samples) = (plan.timer(40), Vec::new());
    let replaced = || world.counts.replacements.load(SeqCst);
    while samples.len() < 8 || goes_on() {
        let before = replaced();
        wait_until("more churn", || replaced() > before)?;
        samples.push(usage::sample(world)?);
    }
    Ok(samples)
}

fn under_load<T>(world: &World, mut dice: Dice, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut chores: Vec<Chore> = Vec::new();
    for mut dice in [(); CLIENTS].map(|()| dice.split()) {
        chores.push(Box::new(move || {
            world.stir(&mut dice);
            Ok(())
        }));
    }
    chores.push(Box::new(move || {
        world.direct.exchange(world.lab);
        Ok(())
    }));
    chores.push(Box::new(move || {
        thread::sleep(CHURN_PAUSE);
        if world.counts.replacements.load(SeqCst).is_multiple_of(10) {
            world.reload()?;
        }
        world.replace_one(&mut dice)
    }));
    beside(chores, work)
}

type Chore<'a> = Box<dyn FnMut() -> Result<()> + Send + 'a>;

/// Repeats each chore on a thread of its own for as long as `work` runs.
fn beside<T>(chores: Vec<Chore>, work: impl FnOnce() -> Result<T>) -> Result<T> {
    struct Ending<'a>(&'a AtomicBool);
    impl Drop for Ending<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }
    let is_over = &AtomicBool::new(false);
    thread::scope(|scope| {
        let ending = Ending(is_over);
        let start = |mut chore: Chore<'_>| {
            while !is_over.load(SeqCst) {
                chore()?;
                thread::sleep(PAUSE);
            }
            anyhow::Ok(())
        };
        let threads: Vec<_> = chores.into_iter().map(|it| scope.spawn(move || start(it))).collect();
        let outcome = work();
        drop(ending);
        for thread in threads {
            let done = thread.join().map_err(|_| anyhow!("a chore panicked"))?;
            done.with_context(|| format!("meanwhile: {:?}", outcome.as_ref().err()))?;
        }
        outcome
    })
}

/// Tries until it works, or else gives the last error.
fn persist<T>(what: &str, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt() {
            Err(_) if Instant::now() < deadline => thread::sleep(PAUSE),
            outcome => return outcome.with_context(|| format!("gave up on {what}")),
        }
    }
}

/// The seed fixes each thread's choices, though not how the threads interleave.
struct Dice(u64);

impl Dice {
    fn below(&mut self, bound: usize) -> usize {
        usize::try_from(self.split().0 % bound as u64).expect("it is below a usize")
    }

    fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())]
    }

    fn split(&mut self) -> Self {
        let hash = Sha256::digest(self.0.to_le_bytes());
        let (words, _) = hash.as_chunks();
        self.0 = u64::from_le_bytes(words[0]);
        Self(u64::from_le_bytes(words[1]))
    }
}

fn variable<T: FromStr>(name: &str) -> Result<Option<T>> {
    let parse = |text: String| text.parse().map_err(|_| anyhow!("{name} cannot be {text:?}"));
    env::var(name).ok().map(parse).transpose()
}

const CLIENTS: usize = 3;
const PAUSE: Duration = Duration::from_millis(50);
const CHURN_PAUSE: Duration = Duration::from_millis(300);
