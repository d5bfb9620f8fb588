//! What a subverted child could do, shown by having the live process try it.

mod children;
mod connect_filter;
mod journal;
mod puppet;

use std::fs;

use outgate_lab::Daemon;

use crate::support::live::metric;
use crate::support::*;

const WORKER_UID: u32 = 60701;
const RECORDER_UID: u32 = 60702;
const EXPORTER_UID: u32 = 60703;

/// A daemon with a child of each kind, and a record that all three have had a hand in.
fn daemon_with_exporter(lab: &Lab) -> Result<Daemon> {
    let siem = lab.site("siem.example.test")?;
    let export = json!({"name": "siem", "to": format!("http://{}/in", siem.address())});
    fs::write(lab.path("config.yaml"), json!({"export": [export]}).to_string())?;
    let daemon = lab.daemon(&[])?;
    lab.site(GOOD)?;
    allowing(lab, &[GOOD])?.assert_reaches(lab, GOOD)?;
    let delivered = || metric(&daemon, r#"outgate_export_delivered_total{exporter="siem"}"#);
    wait_until("the exporter deliver", || delivered().is_ok_and(|count| count > 0))?;
    Ok(daemon)
}
