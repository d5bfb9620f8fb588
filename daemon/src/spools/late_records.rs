//! Moves the records that shims made while no daemon ran into the journal.

use std::fs;
use std::path::Path;
use std::time::Duration;

use outgate_api::journal::Journal;
use outgate_api::shim::{LATE_RECORDS, LateRecord};
use outgate_common::lock;
use tokio::time::sleep;
use tracing::error;

use crate::versioned;

/// Appends them at once. The future removes their files when the journal has them.
pub(super) fn collect(parent: &Path, journal: Journal) -> impl Future<Output = ()> + use<> {
    let is_whole = |path: &Path| path.extension().is_some_and(|it| it == "json");
    let mut paths = Vec::new();
    let folder = parent.join(LATE_RECORDS);
    let lock = lock::try_lock(&folder).ok().flatten();
    if lock.is_some() {
        let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
        paths.extend(entries.map(|it| it.path()).filter(|it| is_whole(it)));
    }
    paths.sort();
    paths.retain(|path| match versioned::read::<LateRecord>(path, LateRecord::VERSION) {
        // If the spool is full, the next round takes the rest.
        Ok(record) => journal.try_append(&record.entry).is_ok(),
        Err(error) => {
            error!(path = %path.display(), %error, "cannot read a late record, so it is set aside");
            let _ = fs::rename(path, path.with_extension("unread"));
            false
        }
    });
    async move {
        while !paths.is_empty() && journal.flush().await.is_err() {
            sleep(RETRY).await;
        }
        for path in paths {
            let _ = fs::remove_file(path);
        }
        drop(lock);
    }
}

const RETRY: Duration = Duration::from_secs(1);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_opens_whole() {
        let fixture =
            Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/late-record-v1.json"));
        let stored: serde_json::Value =
            serde_json::from_slice(&fs::read(fixture).unwrap()).unwrap();
        let record: LateRecord = versioned::read(fixture, LateRecord::VERSION).unwrap();
        assert_eq!(serde_json::json!(record), stored);
    }
}
