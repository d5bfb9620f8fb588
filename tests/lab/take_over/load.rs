//! Many take-overs between two binaries, while clients of every kind are busy.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{env, fs, thread};

use super::*;

#[test]
fn a_hundred_fail_no_request_and_lose_no_record_and_a_stream_lives_through_all() -> Result<()> {
    let lab = lab()?;
    let (good, bad, site) = (echo(&lab, GOOD)?, echo(&lab, BAD)?, lab.site(OTHER)?);
    lab.echo_udp((good.address(), 123))?;
    write_config(&lab, "upstream_ca: shared/ca.pem")?;
    let (builds, mut daemon) = ([other_build(&lab)?, OUTGATE.into()], lab.daemon(&[])?);
    let rules = json!([
        RAW,
        {"host": GOOD, "ports": [123], "protocol": "udp"},
        {"host": OTHER, "http": [{"methods": ["GET"]}]},
    ]);
    let guest = guarded(&lab, "box", 0, &json!({"allow": rules}).to_string())?;
    let (stream, trust) = (open(&guest, GOOD)?, Arc::new(trusting(&lab, cli(&lab, "ca")?)?));
    let datagrams = guest.udp((good.address(), 123))?;

    let clients: [&(dyn Fn() -> Result<()> + Sync); 6] = [
        &|| assert_echoes(&stream, payload(1000)),
        &|| open(&guest, GOOD).map(drop),
        &|| guest.fetch(trust.clone(), OTHER, guest.resolve(OTHER)?).map(drop),
        &|| Ok(datagrams.send(b"tick").and_then(|_| datagrams.recv(&mut [0; 8])).map(drop)?),
        &|| assert_refused(&guest, &bad),
        &|| cli(&lab, "ps").map(drop),
    ];
    let (rounds, done) = (clients.map(|_| AtomicU64::new(0)), AtomicBool::new(false));
    thread::scope(|scope| {
        let repeat = |index: usize| {
            for _ in (0..MAX_ROUNDS).take_while(|_| !done.load(Relaxed)) {
                clients[index]().inspect_err(|_| done.store(true, Relaxed))?;
                rounds[index].fetch_add(1, Relaxed);
                thread::sleep(PAUSE);
            }
            anyhow::Ok(())
        };
        let threads = Vec::from_iter((0..clients.len()).map(|it| scope.spawn(move || repeat(it))));
        let outcome = (builds.iter().cycle().take(100).take_while(|_| !done.load(Relaxed)))
            .try_for_each(|build| lab.take_over(&mut daemon, lab.outgate_at(build)));
        done.store(true, Relaxed);
        for (index, thread) in threads.into_iter().enumerate() {
            thread.join().ok().context("a panic")?.with_context(|| format!("client {index}"))?;
        }
        anyhow::Ok(outcome?)
    })?;

    let rounds = rounds.map(AtomicU64::into_inner);
    println!("rounds of each client: {rounds:?}");
    assert!(rounds.iter().all(|it| (20..MAX_ROUNDS).contains(it)), "{rounds:?}");
    assert_echoes(&stream, "still here\n")?;
    assert_eq!(repeated_syns(&guest)?, 0);
    assert!(bad.visits().is_empty());
    wait_until("one old worker", || {
        metric(&daemon, "outgate_old_workers").is_ok_and(|it| it == 1)
    })?;
    drop(stream);
    wait_until("none", || metric(&daemon, "outgate_old_workers").is_ok_and(|it| it == 0))?;

    drop(daemon);
    assert_eq!(fs::read_dir(lab.path("run/spool"))?.count(), 0);
    let count = |pattern| usize::try_from(lab.journal().count(&pattern));
    assert_eq!(count(json!({"action": "restore"}))?, 100);
    assert_eq!(count(json!({"event": "request", "host": OTHER}))?, site.requests().len());
    for event in ["connect", "close"] {
        let recorded = count(json!({"event": event, "host": GOOD, "port": ECHO}))?;
        assert_eq!(recorded, good.visits().len(), "{event}");
    }
    assert_eq!(count(json!({"event": "gap"}))?, 0);
    cli(&lab, "log verify").map(drop)
}

/// The binary that `make test-upgrade` names, or else a copy of this one.
fn other_build(lab: &Lab) -> Result<PathBuf> {
    let copy = lab.path("other-build");
    programs::copy(lab, env::var("TEST_OTHER_BUILD").unwrap_or(OUTGATE.into()), &copy)?;
    Ok(copy)
}

/// How many connections had to wait a second because their first packet was lost.
fn repeated_syns(guest: &outgate_lab::Namespace) -> Result<u64> {
    let text = guest.enter(|| fs::read_to_string("/proc/thread-self/net/netstat"))??;
    let mut rows = text.lines().map(str::split_whitespace);
    let mut counters = rows.next().into_iter().flatten().zip(rows.next().into_iter().flatten());
    Ok(counters.find(|it| it.0 == "TCPSynRetrans").context("no such counter")?.1.parse()?)
}

const PAUSE: Duration = Duration::from_millis(5);
/// For each client. With the pauses, that is ten minutes at least.
const MAX_ROUNDS: u64 = 120_000;
