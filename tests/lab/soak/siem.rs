//! A receiver of records that can be switched off.

use std::collections::HashSet;
use std::io::Write;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use crate::support::*;

pub(super) struct Siem {
    pub(super) address: IpAddr,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    is_down: AtomicBool,
    turned_away: AtomicU32,
    lines: Mutex<HashSet<String>>,
}

impl Siem {
    pub(super) fn start(lab: &Lab) -> Result<Self> {
        let (address, state) = (lab.name("siem.example.test"), Arc::<State>::default());
        let shared = Arc::clone(&state);
        // One batch a connection, so that the exporter needs a new descriptor for each.
        lab.serve((address, 80), move |mut exporter| {
            let Some(batch) = exporter.request()? else { return Ok(()) };
            if shared.is_down.load(SeqCst) {
                shared.turned_away.fetch_add(1, SeqCst);
                return exporter.reset();
            }
            let text = String::from_utf8_lossy(&batch.body);
            shared.lines.lock().expect("no holder panics").extend(text.lines().map(Into::into));
            exporter.write_all(&Response::new(200, "").with("Connection", "close").to_bytes())
        })?;
        Ok(Self { address, state })
    }

    pub(super) fn url(&self) -> String {
        format!("http://{}/in", self.address)
    }

    /// Resets the exporter's connections until it has lost this many batches.
    pub(super) fn fail(&self, batches: u32) -> Result<()> {
        let State { is_down, turned_away, .. } = &*self.state;
        let goal = turned_away.load(SeqCst) + batches;
        is_down.store(true, SeqCst);
        wait_until("the exporter try in vain", || turned_away.load(SeqCst) >= goal)?;
        is_down.store(false, SeqCst);
        Ok(())
    }

    pub(super) fn has(&self, line: &str) -> bool {
        self.state.lines.lock().expect("no holder panics").contains(line)
    }

    pub(super) fn records(&self) -> usize {
        self.state.lines.lock().expect("no holder panics").len()
    }
}
