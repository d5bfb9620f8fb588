use outgate_api::record::{Action, Entry, Event, Verdict};
use tempfile::tempdir;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

use crate::rig::*;

#[tokio::test]
async fn followers_get_what_they_chose_until_their_sandbox_goes() {
    let dir = tempdir().unwrap();
    let mut recorder = Recorder::start(dir.path(), ROOMY).await;
    let everything = recorder.follow(None, false).await;
    let denials = recorder.follow(None, true).await;
    let of_one = recorder.follow(Some("a"), false).await;
    let denials_of_one = recorder.follow(Some("a"), true).await;
    drop(recorder.follow(None, false).await);

    let journal = recorder.journal().await;
    let entries = [
        ("a", Event::Sandbox, None, Some(Action::Attach)),
        ("a", Event::Connect, Some(Verdict::Allow), None),
        ("a", Event::Dns, Some(Verdict::Deny), None),
        ("b", Event::Dns, Some(Verdict::Deny), None),
        ("b", Event::Sandbox, None, Some(Action::Detach)),
        ("a", Event::Connect, Some(Verdict::WouldDeny), None),
        ("a", Event::Gap, None, None),
        ("a", Event::Sandbox, None, Some(Action::Detach)),
        ("a", Event::Close, None, None),
    ];
    for ((id, event, verdict, action), port) in entries.into_iter().zip(0..) {
        let sandbox_id = Some(id.into());
        journal.append(&Entry { event, sandbox_id, verdict, action, ..numbered(port) });
    }
    assert_eq!(ports(&to_end(of_one).await), [0, 1, 2, 5, 6, 7]);
    assert_eq!(ports(&to_end(denials_of_one).await), [0, 2, 5, 6, 7]);

    recorder.stop().await.unwrap();
    assert_eq!(ports(&to_end(denials).await), [0, 2, 3, 4, 5, 6, 7]);
    assert_eq!(to_end(everything).await, stored(dir.path()));
}

#[tokio::test]
async fn a_stalled_follower_is_closed_and_delays_nobody() {
    let dir = tempdir().unwrap();
    let mut recorder = Recorder::start(dir.path(), ROOMY).await;
    let stalled = recorder.follow(None, false).await;
    let reading = tokio::spawn(to_end(recorder.follow(None, false).await));
    let journal = recorder.journal().await;
    for port in 0..150 {
        journal.append(&Entry { path: Some("a".repeat(40_000)), ..numbered(port) });
        settle(&journal).await;
    }
    let text = stored(dir.path());
    let seen = to_end(stalled).await;
    assert!(seen.len() < text.len() && text.starts_with(&seen));
    recorder.stop().await.unwrap();
    assert!(reading.await.unwrap() == text);
}

async fn to_end(mut follower: UnixStream) -> String {
    let mut text = String::new();
    soon(follower.read_to_string(&mut text)).await.unwrap();
    text
}
