//! The memory and the descriptors of the gateway's processes.

use anyhow::ensure;
use outgate_lab::Process;

use super::faults::Role;
use super::world::World;
use crate::support::*;

/// One process at one moment.
#[derive(Clone, Copy, Debug)]
pub(super) struct Usage {
    process: Process,
    /// Anonymous and resident: the program's own pages come and go with the machine's needs.
    kib: usize,
    /// Without pipes, of which the worker keeps a few at hand.
    descriptors: usize,
    pipes: usize,
}

/// In the order of [`Role::ALL`].
pub(super) type Sample = Vec<Usage>;

pub(super) fn sample(world: &World) -> Result<Sample> {
    let of = |role: Role| {
        let process = role.find(world)?;
        let memory = process.status("RssAnon").context("the process is gone")?;
        let all = process.descriptors();
        let pipes = all.iter().filter(|it| it.starts_with("pipe:")).count();
        let kib = memory.trim_end_matches(" kB").parse()?;
        Ok(Usage { process, kib, descriptors: all.len() - pipes, pipes })
    };
    Role::ALL.into_iter().map(of).collect()
}

/// Both are taken while every sandbox holds one stream and does nothing else.
pub(super) fn check_descriptors(first: &Sample, last: &Sample) -> Result<()> {
    for ((role, first), last) in Role::ALL.iter().zip(first).zip(last) {
        ensure!(
            last.descriptors <= first.descriptors + SPARE_DESCRIPTORS && last.pipes <= SPARE_PIPES,
            "the descriptors of the {role:?} grew from {first:?} to {last:?}"
        );
    }
    Ok(())
}

pub(super) fn print_descriptors(first: &Sample, last: &Sample) {
    for ((role, first), last) in Role::ALL.iter().zip(first).zip(last) {
        let (first, last) = (first.descriptors, last.descriptors);
        println!("{role:?}: {first} descriptors before the faults, {last} at the end");
    }
}

/// The first quarter fills the caches. The last may exceed the second by a little.
pub(super) fn check_memory(samples: &[Sample]) -> Result<()> {
    let mut grown = Vec::<&Role>::new();
    for (index, role) in Role::ALL.iter().enumerate() {
        let series: Vec<_> = samples.iter().map(|sample| sample[index]).collect();
        let is_one = series.iter().all(|it| it.process == series[0].process);
        ensure!(is_one, "the {role:?} was replaced without a fault");
        let quarters = [0, 1, 2, 3].map(|quarter| {
            let part = &series[quarter * series.len() / 4..(quarter + 1) * series.len() / 4];
            part.iter().map(|it| it.kib).sum::<usize>() / part.len()
        });
        println!("{role:?}: {quarters:?} KiB in the quarters of the calm");
        grown.extend((quarters[3] > quarters[1] + quarters[1] / 20 + SPARE_KIB).then_some(role));
    }
    ensure!(grown.is_empty(), "memory grew: {grown:?}");
    Ok(())
}

/// A file that is being read, or a batch under way.
const SPARE_DESCRIPTORS: usize = 4;
/// Both ends of four idle pipes for each of two threads, and as many in use.
const SPARE_PIPES: usize = 32;
const SPARE_KIB: usize = 256;
