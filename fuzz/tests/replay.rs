//! Every seed and every finding, through the checks that the fuzzer makes.

use std::thread;

use outgate_fuzz::{TARGETS, Target};

#[test]
fn every_seed_is_accepted_and_every_finding_stays_fixed() {
    // Isolation lasts as long as its thread, whose name tells which target failed.
    let start = |target: &'static Target| {
        let thread = thread::Builder::new().name(target.name.into());
        (target.name, thread.spawn(|| replay(target)).unwrap())
    };
    let threads: Vec<_> = TARGETS.iter().map(start).collect();
    let failed = threads.into_iter().filter_map(|(name, thread)| thread.join().err().map(|_| name));
    assert_eq!(Vec::from_iter(failed), [""; 0]);
}

fn replay(target: &Target) {
    let (seeds, findings) = ((target.seeds)(), target.findings());
    target.isolate(false);
    assert!(!seeds.is_empty());
    for seed in seeds {
        assert!((target.check)(&seed).is_some(), "refused: {}", seed.escape_ascii());
    }
    for finding in findings {
        (target.check)(&finding);
    }
}
