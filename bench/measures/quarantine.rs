//! How long a sandbox can still send after a request to quarantine it, while the daemon is busy.

use std::io::{Read, Write};
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::rig::{Gateway, Setup};
use crate::table::{Row, Spread};

pub(super) fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let lab = setup.lab()?;
    let (guest, _busy) = (setup.guest(&lab, "guest", 0)?, setup.guest(&lab, "busy", 1)?);
    let (gateway, last_byte) = (Gateway::start(&lab)?, Arc::new(Mutex::new(Instant::now())));
    let heard = Arc::clone(&last_byte);
    lab.serve_in(lab.host(), SINK, move |mut client| {
        while client.read(&mut [0; 4096])? > 0 {
            *heard.lock().unwrap_or_else(PoisonError::into_inner) = Instant::now();
        }
        Ok(())
    })?;
    let passthrough = format!("{}:{}", SINK.0, SINK.1);
    let attachment = json!({ "interface": "guest", "passthrough": [passthrough] });
    gateway.call("PUT", "/v1/sandboxes/guest", Some(attachment))?;

    let round = || {
        let mut stream = guest.connect(SINK)?;
        stream.set_nodelay(true)?;
        let send = move || {
            (0..MAX_BYTES).any(|_| {
                thread::sleep(PAUSE);
                stream.write_all(b"x").is_err()
            })
        };
        let sender = thread::spawn(send);
        thread::sleep(LEAD);
        let asked = Instant::now();
        gateway.call("PUT", QUARANTINE, None)?;
        let answered = asked.elapsed();
        ensure!(sender.join().is_ok_and(|was_cut| was_cut), "the flow was not cut");
        let last = *last_byte.lock().unwrap_or_else(PoisonError::into_inner);
        gateway.call("DELETE", QUARANTINE, None)?;
        Ok([last.saturating_duration_since(asked), answered].map(|it| it.as_secs_f64() * 1e3))
    };
    let done = AtomicBool::new(false);
    let keep_busy = || {
        (0..MAX_POLICIES).take_while(|_| !done.load(Relaxed)).try_for_each(|serial| {
            let rules = Vec::from_iter((0..RULES).map(|it| format!("h{it}.p{serial}.test")));
            gateway.attach_with("busy", &json!({ "allow": rules }).to_string())
        })
    };
    let samples = thread::scope(|scope| {
        let other = scope.spawn(keep_busy);
        let samples = (0..4 * setup.rounds).map(|_| round()).collect::<Result<Vec<_>>>();
        done.store(true, Relaxed);
        other.join().ok().context("a thread panicked")?.and(samples)
    })?;
    let measures = [
        format!("A quarantine beside the setting of {RULES} rules, to the last byte"),
        "The same, to the API's answer".into(),
    ];
    let row = |(index, measure): (usize, String)| {
        Row::alone(measure, Spread::of(samples.iter().map(|it| it[index])), "ms")
    };
    Ok(measures.into_iter().enumerate().map(row).collect())
}

const QUARANTINE: &str = "/v1/sandboxes/guest/quarantine";
const SINK: (Ipv4Addr, u16) = (Ipv4Addr::new(10, 200, 0, 1), 7000);
const RULES: usize = 50_000;
const MAX_POLICIES: usize = 10_000;
/// One byte is sent after each pause.
const MAX_BYTES: usize = 100_000;
const PAUSE: Duration = Duration::from_micros(200);
const LEAD: Duration = Duration::from_millis(100);
