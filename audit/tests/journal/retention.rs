use std::fs;
use std::path::Path;

use tempfile::tempdir;

use crate::rig::*;

const LIMIT: u64 = 256 << 10;

#[tokio::test]
async fn the_oldest_files_go_but_never_a_live_or_a_foreign_one() {
    let dir = tempdir().unwrap();
    fs::write(dir.path().join("0-foreign.jsonl"), "").unwrap();
    let mut quiet = Recorder::start(dir.path(), LIMIT).await;
    write(&quiet.journal().await, [60_000]).await;

    let mut busy = Recorder::start(dir.path(), LIMIT).await;
    write(&busy.journal().await, 0..5000).await;
    until(|| size(dir.path()) <= LIMIT).await;
    busy.stop().await.unwrap();

    assert!((LIMIT / 2..=LIMIT).contains(&size(dir.path())));
    assert!(dir.path().join("0-foreign.jsonl").exists());
    let kept = ports(&stored(dir.path()));
    assert_eq!(kept[0], 60_000);
    assert!(kept[1..].iter().copied().eq(kept[1]..5000));
}

#[tokio::test]
async fn many_short_runs_stay_under_the_limit_even_with_a_damaged_tally() {
    let dir = tempdir().unwrap();
    let limit = 64 << 10;
    for run in 0..40 {
        if run == 20 {
            fs::write(dir.path().join(".tally"), "?").unwrap();
        }
        let mut recorder = Recorder::start(dir.path(), limit).await;
        write(&recorder.journal().await, [run]).await;
        recorder.stop().await.unwrap();
        assert!(files(dir.path()).len() as u64 * 4096 <= limit);
    }
    let kept = ports(&stored(dir.path()));
    assert!(kept.len() >= 12 && kept.iter().copied().eq(kept[0]..40), "{kept:?}");
}

#[tokio::test]
async fn a_fresh_tally_of_version_1_spares_the_measuring() {
    let dir = tempdir().unwrap();
    let path = dir.path().join(".tally");
    let now = jiff::Timestamp::now().as_second();
    for (measured, is_believed) in [(now, true), (now - 3600, false)] {
        let tally = format!(r#"{{"v":1,"bytes":12345,"measured":{measured}}}"#);
        fs::write(&path, &tally).unwrap();
        Recorder::start(dir.path(), ROOMY).await.stop().await.unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap().trim_end() == tally, is_believed);
    }
}

fn size(dir: &Path) -> u64 {
    files(dir).iter().filter_map(|path| path.metadata().ok()).map(|file| file.len()).sum()
}
