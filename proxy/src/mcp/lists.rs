//! Takes items out of the lists of tools, resources and prompts in a server's message.

use std::collections::BTreeMap;

use memchr::memmem;
use outgate_policy::{Call, CallKind};
use serde_json::value::{RawValue, to_raw_value};

/// What is kept stays as the server wrote it.
type Object<'a> = BTreeMap<String, &'a RawValue>;
type Shows<'a> = &'a dyn Fn(&Call) -> bool;

/// Returns the message without what `shows` refuses, or `None` if that is nothing.
pub(super) fn filter(message: &[u8], shows: Shows) -> Result<Option<String>, &'static str> {
    if LISTS.iter().all(|(key, ..)| memmem::find(message, key.as_bytes()).is_none()) {
        return Ok(None);
    }
    let mut room = MAX_ITEMS;
    let Ok(batch) = serde_json::from_slice::<Vec<&RawValue>>(message) else {
        return filter_one(message, shows, &mut room);
    };
    let mut members = Vec::new();
    for member in batch {
        room = room.checked_sub(1).ok_or(TOO_LONG)?;
        let filtered = filter_one(member.get().as_bytes(), shows, &mut room)?;
        members.push(filtered.unwrap_or_else(|| member.get().into()));
    }
    Ok(Some(format!("[{}]", members.join(","))))
}

fn filter_one(
    message: &[u8],
    shows: Shows,
    room: &mut usize,
) -> Result<Option<String>, &'static str> {
    let Ok(mut message) = serde_json::from_slice::<Object>(message) else { return Ok(None) };
    let result = message.get("result").and_then(|it| serde_json::from_str::<Object>(it.get()).ok());
    let Some(mut result) = result else { return Ok(None) };
    let mut shorter = Vec::new();
    for (key, kind, name) in LISTS {
        let items = result.get(key).and_then(|it| serde_json::from_str(it.get()).ok());
        let mut items: Vec<&RawValue> = items.unwrap_or_default();
        let all = items.len();
        *room = room.checked_sub(all).ok_or(TOO_LONG)?;
        items.retain(|item| name_of(item, name).is_some_and(|name| shows(&Call { kind, name })));
        if items.len() < all {
            shorter.push((key, to_raw_value(&items).map_err(|_| UNWRITTEN)?));
        }
    }
    if shorter.is_empty() {
        return Ok(None);
    }
    result.extend(shorter.iter().map(|(key, items)| ((*key).to_owned(), &**items)));
    let result = to_raw_value(&result).map_err(|_| UNWRITTEN)?;
    message.insert("result".into(), &result);
    serde_json::to_string(&message).map(Some).map_err(|_| UNWRITTEN)
}

fn name_of(item: &RawValue, key: &str) -> Option<String> {
    let item: Object = serde_json::from_str(item.get()).ok()?;
    serde_json::from_str(item.get(key)?.get()).ok()
}

/// The key of each list in a result, what it lists, and the key that names an item.
const LISTS: [(&str, CallKind, &str); 4] = [
    ("tools", CallKind::Tool, "name"),
    ("resources", CallKind::Resource, "uri"),
    ("resourceTemplates", CallKind::Resource, "uriTemplate"),
    ("prompts", CallKind::Prompt, "name"),
];
/// Each item is judged. Servers send longer lists in pages.
const MAX_ITEMS: usize = 20_000;
const TOO_LONG: &str = "a list of MCP has more than 20,000 items in one page";
const UNWRITTEN: &str = "a list of MCP could not be written again";
