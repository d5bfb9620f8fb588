//! Lists, with their filters and their pages.

use axum::Json;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::Value;

use super::{ApiCall, Outcome, show};
use crate::e2b::problem::{Kind, Problem};
use crate::e2b::server::note::Note;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Filter {
    metadata: Option<String>,
    state: Option<String>,
    template: Option<String>,
    started_after: Option<Timestamp>,
    order: Option<SortOrder>,
    limit: Option<usize>,
    next_token: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum SortOrder {
    Asc,
    Desc,
}

/// The first generation lists only what runs, and has no pages.
pub(super) async fn list(call: &ApiCall<'_>, is_v2: bool) -> Outcome {
    let Filter { metadata, state, template, started_after, order, limit, next_token } =
        call.query()?;
    let states = Vec::from_iter(
        state.as_deref().unwrap_or(if is_v2 { "running,paused" } else { "running" }).split(','),
    );
    if !states.iter().all(|it| ["running", "paused"].contains(it)) {
        return Err(Kind::Invalid.because("`state` is running, paused, or both with a comma"));
    }
    // The SDKs encode each key and value, then the pairs as a form, and then that as part of the query.
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let pairs = form_urlencoded::parse(metadata.as_deref().unwrap_or_default().as_bytes());
    let pairs = Vec::from_iter(pairs.map(|(key, value)| (decode(&key), decode(&value))));
    let is_wanted = |note: &Note| {
        note.key.owner == call.key.owner
            && pairs.iter().all(|(key, value)| note.metadata.get(key) == Some(value))
            && template.as_ref().is_none_or(|it| *it == note.template)
            && started_after.is_none_or(|it| note.started.as_microsecond() >= it.as_microsecond())
    };
    let asked = futures_util::stream::iter(call.server.sandboxes(is_wanted));
    let mut asked =
        asked.map(|sandbox| async { (sandbox.status().await, sandbox) }).buffer_unordered(16);
    let mut entries = Vec::new();
    while let Some((status, sandbox)) = asked.next().await {
        match status {
            Ok(status) if states.contains(&if status.paused { "paused" } else { "running" }) => {
                entries.push((
                    position(sandbox.note().started, &sandbox.id),
                    show::listed(&sandbox, &status),
                ));
            }
            Err(problem) if problem != Problem::gone() => return Err(problem),
            Ok(_) | Err(_) => {}
        }
    }
    page(
        entries,
        order.unwrap_or(SortOrder::Desc),
        limit.or((!is_v2).then_some(usize::MAX)),
        next_token,
    )
}

/// Text that sorts by time, and is no other entry's.
pub(super) fn position(time: Timestamp, id: &str) -> String {
    format!("{:020}{}", time.as_nanosecond(), hex::encode(id))
}

/// The entries that follow the position `after`. So one that comes or goes moves no other.
pub(super) fn page(
    mut entries: Vec<(String, Value)>,
    order: SortOrder,
    limit: Option<usize>,
    after: Option<String>,
) -> Result<Response, Problem> {
    let limit = limit.unwrap_or(USUAL_PAGE);
    if limit == 0
        || after.as_ref().is_some_and(|it| !it.bytes().all(|byte| byte.is_ascii_hexdigit()))
    {
        return Err(Kind::Invalid.because("`limit` is 0, or `nextToken` is not one of ours"));
    }
    let compare =
        |a: &String, b: &String| if order == SortOrder::Asc { a.cmp(b) } else { b.cmp(a) };
    entries.retain(|(own, _)| after.as_ref().is_none_or(|after| compare(own, after).is_gt()));
    entries.sort_by(|a, b| compare(&a.0, &b.0));
    let next = entries
        .get(limit - 1)
        .filter(|_| entries.len() > limit)
        .map(|(last, _)| [("x-next-token", last.clone())]);
    Ok((next, Json(Vec::from_iter(entries.into_iter().take(limit).map(|(_, entry)| entry))))
        .into_response())
}

const USUAL_PAGE: usize = 100;
