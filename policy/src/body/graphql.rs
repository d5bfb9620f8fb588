//! Finds the GraphQL documents in a request. Servers differ on whether the URL or the body wins, so
//! both are judged.

use std::collections::BTreeSet;

use sha2::{Digest, Sha256};

use super::document::Documents;
use super::{
    Call, CallKind, CallSite, Json, JsonRef, Kind, Message, Unreadable, message, passes_for,
};

pub(super) fn calls(
    message: &Message,
    json: Result<&Json, Unreadable>,
) -> Result<Vec<CallSite>, Unreadable> {
    let mut documents = Documents::default();
    read_query(message.query.unwrap_or_default(), &mut documents)?;
    let is_document =
        |kind: String| kind.split(';').next().is_some_and(|it| it.trim() == "application/graphql");
    // No text is both JSON and GraphQL, so a server that ignores the type finds nothing else.
    if !message.bytes.is_empty() && message.content_types().any(is_document) {
        documents.add(str::from_utf8(message.bytes).map_err(|_| "it is not UTF-8")?)?;
    } else if let Some(root) = json?.root() {
        root.batch()?.into_iter().try_for_each(|member| read_member(member, &mut documents))?;
    }
    if documents.calls.is_empty() && message.method != "OPTIONS" {
        return Err("it has no GraphQL operation".into());
    }
    Ok(documents.calls.into_iter().map(|call| (call, None)).collect())
}

fn read_query(query: &str, documents: &mut Documents) -> Result<(), Unreadable> {
    if query.contains(';') {
        return Err("its URL has a `;`, at which some servers split a parameter".into());
    }
    let (mut seen, mut text, mut extensions) = (BTreeSet::new(), None, Json::default());
    let mut ids = Vec::new();
    for (key, value) in form_urlencoded::parse(query.as_bytes()) {
        let stem = message::stem(&key);
        // GitLab runs a batch that it finds there, in place of the body.
        if stem == "_json" || (key.contains('[') && stem != "variables") {
            return Err("its URL has a parameter with a structure".into());
        }
        let mut judged = ["query", "extensions"].iter().chain(&IDS);
        let Some(&name) = judged.find(|name| passes_for(stem, name)) else { continue };
        let is_spelled = key == name || IDS.contains(&&*key);
        if !is_spelled || !seen.insert(name) || value.contains(char::REPLACEMENT_CHARACTER) {
            return Err(format!("its URL repeats `{name}`, or spells it oddly").into());
        }
        match name {
            "query" => text = Some(value),
            "extensions" => extensions = Json::read(value.as_bytes())?,
            _ => ids.push(value.into_owned()),
        }
    }
    add(text.as_deref(), ids, extensions.root(), documents)
}

fn read_member(member: JsonRef, documents: &mut Documents) -> Result<(), Unreadable> {
    // A key that we do not know may name a stored document.
    if !member.members().all(|(key, _)| KEYS.contains(&key) || IDS.contains(&key)) {
        return Err(format!("it has a key other than {}", KEYS.join(", ")).into());
    }
    let (text, ids, extensions) =
        (member.text_field("query")?, ids_in(member)?, member.field("extensions")?);
    // Some servers take the operation's name for that of a stored document.
    if text.is_none_or(str::is_empty) && ids.is_empty() && extensions.is_none() {
        return Err("it has no `query`".into());
    }
    add(text, ids, extensions, documents)
}

/// Adds one document, and each id that is not its hash, since a server may run the stored one.
fn add(
    text: Option<&str>,
    mut ids: Vec<String>,
    extensions: Option<JsonRef>,
    documents: &mut Documents,
) -> Result<(), Unreadable> {
    if let Some(extensions) = extensions {
        if !matches!(extensions.kind(), Kind::Object) {
            return Err("its `extensions` is no object".into());
        }
        ids.extend(ids_in(extensions)?);
        if let Some(persisted) = extensions.field("persistedQuery")? {
            let hash = persisted.text_field("sha256Hash")?;
            ids.push(hash.ok_or("its `persistedQuery` has no `sha256Hash`")?.into());
            ids.extend(ids_in(persisted)?);
        }
        if ids.is_empty() && text.is_none_or(str::is_empty) {
            return Err("it has no `query`".into());
        }
    }
    if let Some(text) = text.filter(|text| !text.is_empty()) {
        documents.add(text)?;
        if !ids.is_empty() {
            let hash = hex::encode(Sha256::digest(text));
            ids.retain(|id| id.strip_prefix("sha256:").unwrap_or(id) != hash);
        }
    }
    ids.into_iter().try_for_each(|id| documents.insert(Call::new(CallKind::Persisted, id)))
}

fn ids_in(object: JsonRef) -> Result<Vec<String>, Unreadable> {
    let named = object.members().filter(|(key, _)| IDS.iter().any(|id| passes_for(key, id)));
    let id = |(_, value): (&str, JsonRef)| match value.kind() {
        Kind::Null => None,
        Kind::Text(id) => Some(Ok(id.to_owned())),
        Kind::Number(id) => Some(Ok(id.to_string())),
        _ => Some(Err("the id of its document is no string".into())),
    };
    named.filter_map(id).collect()
}

const KEYS: [&str; 4] = ["query", "variables", "operationName", "extensions"];
/// The keys by which servers are asked for a stored document.
const IDS: [&str; 7] = ["documentId", "id", "doc_id", "docId", "queryId", "operationId", "hash"];
