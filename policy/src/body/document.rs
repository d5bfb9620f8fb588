//! The top-level fields of GraphQL documents, through aliases and fragments.
//!
//! Every operation counts, whichever `operationName` chooses, and so does a field that a directive skips.

use std::collections::{BTreeMap, BTreeSet};

use bluejay_core::executable::OperationDefinition;
use bluejay_core::{AsIter, OperationType};
use bluejay_parser::ast::executable::{ExecutableDocument, Selection};
use bluejay_parser::ast::{Parse, ParseOptions};

use super::{Call, CallKind, Unreadable};

/// What the documents of one request do.
#[derive(Default)]
pub(super) struct Documents {
    pub(super) calls: BTreeSet<Call>,
    bytes: usize,
}

impl Documents {
    /// About the most memory that parsing a body of this size takes. The parser keeps each error.
    pub(super) fn most_size(bytes: usize) -> usize {
        160 * bytes.min(MAX_BYTES)
    }

    pub(super) fn add(&mut self, text: &str) -> Result<(), Unreadable> {
        self.bytes += text.len();
        if self.bytes > MAX_BYTES {
            let most = MAX_BYTES >> 10;
            return Err(
                format!("its query has more than {most} KiB; send data as variables").into()
            );
        }
        check_token_ends(text)?;
        let options = ParseOptions { max_depth: MAX_DEPTH, ..ParseOptions::default() };
        let parsed = ExecutableDocument::parse_with_options(text, options).result;
        // The parser's own messages quote the text.
        self.collect(
            &parsed.map_err(|_| "its query is not valid GraphQL, or is nested too deeply")?,
        )
    }

    pub(super) fn insert(&mut self, call: Call) -> Result<(), Unreadable> {
        if self.calls.len() == MAX_FIELDS {
            return Err("its query has too many top-level fields".into());
        }
        self.calls.insert(call);
        Ok(())
    }

    /// Each fragment is entered once for each kind of operation, so that cycles end.
    fn collect(&mut self, document: &ExecutableDocument) -> Result<(), Unreadable> {
        let defined = document.fragment_definitions();
        let fragments = BTreeMap::from_iter(defined.iter().map(|it| (it.name().as_str(), it)));
        if fragments.len() < defined.len() {
            return Err("its query defines a fragment twice".into());
        }
        let operations = document.operation_definitions().iter().map(OperationDefinition::as_ref);
        let mut open =
            Vec::from_iter(operations.map(|it| (kind_of(it.operation_type()), it.selection_set())));
        if open.is_empty() {
            return Err("it has no GraphQL operation".into());
        }
        let mut entered = BTreeSet::new();
        while let Some((kind, selections)) = open.pop() {
            for selection in selections.iter() {
                match selection {
                    Selection::Field(field) => {
                        self.insert(Call::new(kind, field.name().as_str()))?
                    }
                    Selection::InlineFragment(it) => open.push((kind, it.selection_set())),
                    Selection::FragmentSpread(spread) => {
                        let name = spread.name().as_str();
                        let fragment = fragments.get(name).ok_or("its query lacks a fragment")?;
                        open.extend(
                            entered.insert((kind, name)).then(|| (kind, fragment.selection_set())),
                        );
                    }
                }
            }
        }
        Ok(())
    }
}

fn kind_of(operation: OperationType) -> CallKind {
    match operation {
        OperationType::Query => CallKind::Query,
        OperationType::Mutation => CallKind::Mutation,
        OperationType::Subscription => CallKind::Subscription,
    }
}

/// Refuses what some lexers take for the end of a comment or of a block string, and others do not.
fn check_token_ends(text: &str) -> Result<(), Unreadable> {
    let is_break = |c: char| c.is_control() && c != '\t' || "\u{2028}\u{2029}".contains(c);
    let mut comments = text.lines().filter_map(|line| Some(line.split_once('#')?.1));
    if comments.any(|comment| comment.contains(is_break)) || text.contains(r#"\\""""#) {
        return Err("servers disagree on where a comment or a string of its query ends".into());
    }
    Ok(())
}

/// Of all the documents in one request. The largest that clients generate have a tenth of this.
const MAX_BYTES: usize = 512 << 10;
/// The parser takes three steps for each level of a query, which servers limit to 10 or 20.
const MAX_DEPTH: usize = 200;
const MAX_FIELDS: usize = 1024;
