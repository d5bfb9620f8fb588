//! Looking at files, moving and removing them, and watching folders. The init's tool does each in the
//! sandbox, so no path ever means anything on the host.

use std::iter;
use std::pin::Pin;

use futures_util::FutureExt;
use futures_util::stream::{self, Stream, StreamExt, unfold};
use jiff::Timestamp;
use outgate_common::random;
use outgate_common::sync::lock;
use outgate_guest::records::{Change, FileEvent, FileInfo};
use rustix::fs::FileType;
use serde::Deserialize;
use serde_json::{Value, json};

use super::stream::{Messages, kept_alive};
use super::{Rpc, encode, unknown};
use crate::e2b::problem::{Kind, Problem};
use crate::e2b::server::body::Share;
use crate::e2b::server::tool::Running;

/// Any request of the service.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct About {
    path: String,
    source: String,
    destination: String,
    depth: u32,
    recursive: bool,
    watcher_id: String,
}

pub(super) async fn answer(rpc: &mut Rpc<'_>, method: &str) -> Result<Value, Problem> {
    let about: About = rpc.body.json(MAX_REQUEST_BYTES).await?;
    let (sandbox, user, path) = (rpc.sandbox, rpc.user()?, &*about.path);
    let run = async |words| Running::on_file(sandbox, user.as_deref(), words).await;
    let entry = |info| json!({ "entry": describe(info) });
    let no_watcher =
        || Kind::NotFound.because("there is no such watcher; none outlives the server");
    match method {
        "Stat" => match run(["stat", path, ""]).await?.outcome().await {
            // Below a file there is nothing.
            Err(Problem(Kind::Invalid, why)) if why.contains("Not a directory") => {
                Err(Kind::NotFound.because(why))
            }
            found => found.map(entry),
        },
        "MakeDir" => run(["mkdir", path, ""]).await?.outcome().await.map(entry),
        "Move" => {
            run(["move", &about.source, &about.destination]).await?.outcome().await.map(entry)
        }
        "Remove" if path.is_empty() => Err(Kind::Invalid.because("the path is empty")),
        "Remove" => run(["remove", path, ""]).await?.finish().await.map(|_| json!({})),
        "CreateWatcher" => {
            let (changes, id) = (changes(rpc, &about).await?, random::id::<8>());
            let mut watchers = lock(&sandbox.watchers);
            if watchers.len() >= MAX_WATCHERS {
                return Err(
                    Kind::OverLimit.because(format!("the sandbox has {MAX_WATCHERS} watchers"))
                );
            }
            // Changes wait in the sandbox, whose kernel tells when it has to drop some.
            watchers.insert(id.clone(), changes.boxed().peekable());
            Ok(json!({ "watcherId": id }))
        }
        "GetWatcherEvents" => {
            let mut watchers = lock(&sandbox.watchers);
            let mut watcher = Pin::new(watchers.get_mut(&about.watcher_id).ok_or_else(no_watcher)?);
            let mut events = match watcher.next().now_or_never() {
                Some(first) => vec![first.ok_or_else(no_watcher)??],
                None => Vec::new(),
            };
            // An error waits for the next poll, so that the changes before it are not lost.
            let more = || watcher.as_mut().next_if(Result::is_ok).now_or_never()??.ok();
            events.extend(iter::from_fn(more).take(MAX_POLLED_CHANGES));
            Ok(json!({ "events": events }))
        }
        "RemoveWatcher" => lock(&sandbox.watchers)
            .remove(&about.watcher_id)
            .map(|_| json!({}))
            .ok_or_else(no_watcher),
        _ => Err(unknown(method)),
    }
}

pub(super) async fn watch(rpc: &mut Rpc<'_>) -> Result<Messages, Problem> {
    let about = rpc.first().await?;
    let changes =
        changes(rpc, &about).await?.map(|it| it.map(|change| json!({ "filesystem": change })));
    Ok(kept_alive(
        rpc,
        json!({ "keepalive": {} }),
        stream::iter([Ok(json!({ "start": {} }))]).chain(changes),
    ))
}

/// Every change from when this returns.
async fn changes(
    rpc: &mut Rpc<'_>,
    about: &About,
) -> Result<impl Stream<Item = Result<Value, Problem>> + use<>, Problem> {
    let words = ["watch", &about.path, if about.recursive { "recursive" } else { "" }];
    let mut tool = Running::on_file(rpc.sandbox, rpc.user()?.as_deref(), words).await?;
    tool.info().await?;
    Ok(unfold(Some(tool), async |tool| {
        let mut tool = tool?;
        let FileEvent { change, name } = match tool.record(FileEvent::decode).await {
            Ok(event) => event?,
            Err(problem) => return Some((Err(problem), None)),
        };
        let kind = match change {
            Change::Create => "EVENT_TYPE_CREATE",
            Change::Write => "EVENT_TYPE_WRITE",
            Change::Remove => "EVENT_TYPE_REMOVE",
            Change::Rename => "EVENT_TYPE_RENAME",
            Change::Chmod => "EVENT_TYPE_CHMOD",
        };
        Some((Ok(json!({ "name": name, "type": kind })), Some(tool)))
    }))
}

/// The answer, in JSON.
pub(super) async fn list(rpc: &mut Rpc<'_>, share: &mut Share) -> Result<Vec<u8>, Problem> {
    let About { path, depth, .. } = rpc.body.json(MAX_REQUEST_BYTES).await?;
    let words = ["list", &path, &depth.to_string()];
    let mut tool = Running::on_file(rpc.sandbox, rpc.user()?.as_deref(), words).await?;
    let (mut text, mut count) = (br#"{"entries":["#.to_vec(), 0);
    while let Some(info) = tool.record(FileInfo::decode).await? {
        if text.len() > MAX_LIST_BYTES {
            let why = format!("the list has more than {count} entries; ask for less depth");
            return Err(Kind::TooLarge.because(why));
        }
        text.extend((count > 0).then_some(b','));
        text.extend(encode(&describe(info), share)?);
        count += 1;
    }
    text.extend(b"]}");
    Ok(text)
}

pub(super) fn name_of(path: &str) -> &str {
    path.rsplit('/').next().filter(|name| !name.is_empty()).unwrap_or(path)
}

pub(in crate::e2b::server) fn describe(info: FileInfo) -> Value {
    let FileInfo { path, mode, size, owner, group, modified, target } = info;
    let (kind, letter) = match FileType::from_raw_mode(mode) {
        FileType::Directory => ("FILE_TYPE_DIRECTORY", 'd'),
        FileType::Symlink => ("FILE_TYPE_SYMLINK", 'L'),
        _ => ("FILE_TYPE_FILE", '-'),
    };
    let bits = "rwxrwxrwx"
        .chars()
        .zip((0..9).rev())
        .map(|(it, bit)| if mode >> bit & 1 == 1 { it } else { '-' });
    let modified =
        Timestamp::from_nanosecond(modified.clamp(0, MAX_NANOSECONDS)).unwrap_or_default();
    json!({
        "name": name_of(&path),
        "type": kind,
        "path": path,
        "size": size.min(i64::MAX.cast_unsigned()).to_string(),
        "mode": mode & 0o777,
        "permissions": String::from_iter([if target.is_some() { 'L' } else { letter }].into_iter().chain(bits)),
        "owner": owner,
        "group": group,
        "modifiedTime": modified,
        "isSymlink": target.is_some(),
        "symlinkTarget": target,
    })
}

const MAX_REQUEST_BYTES: usize = 1 << 20;
/// About 200,000 entries.
const MAX_LIST_BYTES: usize = 64 << 20;
/// Of those that a client polls, for each sandbox.
const MAX_WATCHERS: usize = 32;
/// More wait for the next poll.
const MAX_POLLED_CHANGES: usize = 1024;
/// In the year 9999, where clients' times end.
const MAX_NANOSECONDS: i128 = 253_400_000_000 * 1_000_000_000;
