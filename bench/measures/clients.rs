//! Real TLS: curl makes a full handshake with nginx for each page.

use anyhow::{Result, ensure};

use crate::contestant::Field;
use crate::nginx::{self, PAGE_BYTES};
use crate::origin::Origin;
use crate::rig::Setup;
use crate::rounds::{Figure, Turn, Work};
use crate::table::Row;

pub(super) fn measure(setup: &Setup) -> Result<Vec<Row>> {
    let field = Field::with(setup, |lab| nginx::origin(lab, 443))?;
    let turns = field.turns(|lane| {
        lane.count(FETCHES);
        Turn::take(lane.processes(), || {
            let pages = lane.guests[0]
                .command("curl")
                .args(["--silent", "--show-error", "--fail", "--http1.1", "--no-sessionid"])
                .args(["--parallel", "--parallel-immediate", "--parallel-max", "16"])
                .args(["--header", "Connection: close", "--max-time", "60"])
                .args(["--resolve", &format!("{}:443:{}", Origin::NAME, lane.address.ip())])
                .args(["--capath", "/dev/null", "--cacert"])
                .arg(lane.lab.path("cert.pem"))
                .arg(format!("https://{}/[1-{FETCHES}]", Origin::NAME))
                .read()?;
            ensure!(pages.len() == FETCHES * PAGE_BYTES, "curl got {} bytes", pages.len());
            Ok(())
        })
    })?;
    let work = Work {
        measure: "Fetches by curl, with TLS".into(),
        amount: FETCHES as f64,
        figure: Figure::Rate("a second"),
        cpu: ("µs each", 1e6),
    };
    let rows = work.rows(&field.names(), &turns);
    field.finish().map(|()| rows)
}

const FETCHES: usize = 500;
