//! Looking at files, moving and removing them, and watching folders. The init's tool does each in the
//! sandbox, so no path ever means anything on the host.

use futures_util::stream::{self, Stream, StreamExt, unfold};
use jiff::Timestamp;
use outgate_common::random;
use outgate_guest::records::{Change, FileEvent, FileInfo};
use rustix::fs::FileType;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc::{self, error::TryRecvError};

use super::stream::{Messages, kept_alive};
use super::{Rpc, unknown};
use crate::e2b::problem::{Kind, Problem};
use crate::e2b::server::sandbox::lock;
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
        "ListDir" => list(run(["list", path, &about.depth.to_string()]).await?).await,
        "CreateWatcher" => {
            let (changes, id) = (changes(rpc, &about).await?, random::id::<8>());
            let (sender, receiver) = mpsc::channel(MAX_WAITING_CHANGES);
            let mut watchers = lock(&sandbox.watchers);
            if watchers.len() >= MAX_WATCHERS {
                return Err(
                    Kind::OverLimit.because(format!("the sandbox has {MAX_WATCHERS} watchers"))
                );
            }
            watchers.insert(id.clone(), receiver);
            tokio::spawn(async move {
                let keep = changes.for_each(async |change| drop(sender.send(change).await));
                tokio::select! { () = keep => {}, () = sender.closed() => {} }
            });
            Ok(json!({ "watcherId": id }))
        }
        "GetWatcherEvents" => {
            let mut watchers = lock(&sandbox.watchers);
            let watcher = watchers.get_mut(&about.watcher_id).ok_or_else(no_watcher)?;
            let mut events = Vec::new();
            while events.len() < MAX_WAITING_CHANGES {
                match watcher.try_recv() {
                    Ok(change) => events.push(change?),
                    Err(TryRecvError::Disconnected) if events.is_empty() => {
                        return Err(no_watcher());
                    }
                    Err(_) => break,
                }
            }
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

async fn list(mut tool: Running) -> Result<Value, Problem> {
    let (mut entries, mut bytes) = (Vec::new(), 0);
    while let Some(info) = tool.record(FileInfo::decode).await? {
        bytes += ENTRY_BYTES + 2 * info.encode().len();
        if bytes > MAX_LIST_BYTES {
            let why =
                format!("the list has more than {} entries; ask for less depth", entries.len());
            return Err(Kind::TooLarge.because(why));
        }
        entries.push(describe(info));
    }
    Ok(json!({ "entries": entries }))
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
/// Of a list in our memory: about 100,000 entries.
const MAX_LIST_BYTES: usize = 128 << 20;
/// What an entry takes there beside its text.
const ENTRY_BYTES: usize = 1 << 10;
/// Of those that a client polls, for each sandbox.
const MAX_WATCHERS: usize = 32;
/// More wait in the sandbox, whose kernel tells when it has to drop some.
const MAX_WAITING_CHANGES: usize = 1024;
/// In the year 9999, where clients' times end.
const MAX_NANOSECONDS: i128 = 253_400_000_000 * 1_000_000_000;
