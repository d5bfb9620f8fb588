//! What scripts and clients depend on, kept in files so that a change shows in review.
//! The manual's reference pages do that for the commands, the config, the metrics and the reasons.

use std::path::Path;
use std::{env, fs};

use crate::support::*;

#[test]
fn the_description_of_the_api_is_as_it_was() -> Result<()> {
    let lab = lab()?;
    let body = lab.daemon(&[])?.call("GET", "/v1/openapi.json", "")?.body;
    let mut description: serde_json::Value = serde_json::from_slice(&body)?;
    description.sort_all_objects();
    compare("tests/snapshots/openapi.json", &format!("{description:#}\n"))
}

/// The schema is written by hand, so its source is its snapshot.
#[test]
fn the_policy_schema_is_as_it_was() -> Result<()> {
    compare("policy/schema.json", &lab()?.outgate().args(["policy", "schema"]).read()?)
}

/// Fails unless the file holds `now`. Under `make snapshots`, writes it instead.
pub(crate) fn compare(name: &str, now: &str) -> Result<()> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(name);
    let kept = fs::read_to_string(&path).with_context(|| format!("cannot read {name}"))?;
    if kept == now {
        return Ok(());
    }
    if env::var_os("RENEW_SNAPSHOTS").is_some() {
        return Ok(fs::write(path, now)?);
    }
    let same = kept.lines().zip(now.lines()).take_while(|(kept, now)| kept == now).count();
    let [kept, now] = [&kept, now].map(|text| text.lines().nth(same).unwrap_or("(the end)"));
    anyhow::bail!(
        "{name}:{} differs; if that is meant, run `make snapshots`\n-{kept}\n+{now}",
        same + 1
    )
}
