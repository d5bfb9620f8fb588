//! The top-level fields of GraphQL documents, through aliases and fragments.
//!
//! Every operation counts, whichever `operationName` chooses, and so does a field that a directive skips.

use std::collections::{BTreeSet, HashMap};

use apollo_parser::cst::{CstNode, Definition, Name, Selection, SelectionSet};
use apollo_parser::{Lexer, Parser, SyntaxKind, SyntaxNode, TokenKind};

use super::{Call, CallKind, Unreadable};

/// What the documents of one request do.
#[derive(Default)]
pub(super) struct Documents {
    pub(super) calls: BTreeSet<Call>,
    tokens: usize,
}

impl Documents {
    pub(super) fn add(&mut self, text: &str) -> Result<(), Unreadable> {
        self.check_tokens(text)?;
        let tree = Parser::new(text).recursion_limit(MAX_DEPTH).parse();
        if let Some(error) = tree.errors().next() {
            return Err(match error.is_limit() {
                true => format!("its query is nested more than {MAX_DEPTH} deep").into(),
                false => invalid_at(error.index()),
            });
        }
        // The parser lets a name without a value pass.
        let is_pair =
            |it: &SyntaxNode| matches!(it.kind(), SyntaxKind::ARGUMENT | SyntaxKind::OBJECT_FIELD);
        if tree
            .document()
            .syntax()
            .descendants()
            .filter(is_pair)
            .any(|it| it.children().count() != 2)
        {
            return Err(INCOMPLETE.into());
        }
        let (mut fragments, mut open) = (HashMap::new(), Vec::new());
        for definition in tree.document().definitions() {
            match definition {
                Definition::OperationDefinition(operation) => {
                    let kind = match operation.operation_type() {
                        Some(it) if it.mutation_token().is_some() => CallKind::Mutation,
                        Some(it) if it.subscription_token().is_some() => CallKind::Subscription,
                        Some(_) | None => CallKind::Query,
                    };
                    open.push((kind, operation.selection_set()));
                }
                Definition::FragmentDefinition(fragment) => {
                    let name = spelled(fragment.fragment_name().and_then(|it| it.name()))?;
                    if fragments.insert(name, fragment.selection_set()).is_some() {
                        return Err("its query defines a fragment twice".into());
                    }
                }
                _ => return Err("its query has a definition that is not executable".into()),
            }
        }
        if open.is_empty() {
            return Err("it has no GraphQL operation".into());
        }
        self.collect(open, &fragments)
    }

    pub(super) fn insert(&mut self, call: Call) -> Result<(), Unreadable> {
        if call.name.len() > MAX_NAME_BYTES || self.calls.len() == MAX_FIELDS {
            return Err("its query has too many top-level fields, or too long a name".into());
        }
        self.calls.insert(call);
        Ok(())
    }

    /// Each fragment is entered once for each kind of operation, so that cycles end.
    fn collect(
        &mut self,
        mut open: Vec<(CallKind, Option<SelectionSet>)>,
        fragments: &HashMap<String, Option<SelectionSet>>,
    ) -> Result<(), Unreadable> {
        let mut entered = BTreeSet::new();
        while let Some((kind, selections)) = open.pop() {
            for selection in selections.ok_or(INCOMPLETE)?.selections() {
                match selection {
                    Selection::Field(field) => {
                        self.insert(Call::new(kind, spelled(field.name())?))?
                    }
                    Selection::InlineFragment(it) => open.push((kind, it.selection_set())),
                    Selection::FragmentSpread(spread) => {
                        let name = spelled(spread.fragment_name().and_then(|it| it.name()))?;
                        let fragment = fragments.get(&name).ok_or("its query lacks a fragment")?;
                        open.extend(entered.insert((kind, name)).then(|| (kind, fragment.clone())));
                    }
                }
            }
        }
        Ok(())
    }

    /// Bounds the work, and refuses the comments and strings whose end lexers disagree about.
    fn check_tokens(&mut self, text: &str) -> Result<(), Unreadable> {
        for token in Lexer::new(text) {
            let token = token.map_err(|error| invalid_at(error.index()))?;
            self.tokens += 1;
            if self.tokens > MAX_TOKENS {
                return Err(format!("its query has more than {MAX_TOKENS} tokens").into());
            }
            let is_break = |c: char| c.is_control() && c != '\t' || "\u{2028}\u{2029}".contains(c);
            let rest = text.get(token.index() + token.data().len()..).unwrap_or_default();
            let is_ambiguous = match token.kind() {
                TokenKind::Comment => {
                    token.data().contains(is_break)
                        || (rest.starts_with('\r') && !rest.starts_with("\r\n"))
                }
                TokenKind::StringValue if token.data().starts_with(BLOCK_QUOTE) => {
                    token.data().contains(r#"\\""""#) || rest.starts_with('"')
                }
                TokenKind::StringValue => token.data().contains(['\n', '\r']),
                _ => false,
            };
            if is_ambiguous {
                let at = token.index();
                return Err(
                    format!("servers disagree on where its query's token at {at} ends").into()
                );
            }
        }
        Ok(())
    }
}

fn spelled(name: Option<Name>) -> Result<String, Unreadable> {
    let token = name.and_then(|name| name.syntax().first_token());
    Ok(token.ok_or(INCOMPLETE)?.text().to_owned())
}

fn invalid_at(index: usize) -> Unreadable {
    format!("its query is not valid GraphQL at byte {index}").into()
}

const INCOMPLETE: &str = "its query is not valid GraphQL";
const BLOCK_QUOTE: &str = r#"""""#;
/// White space counts. Apollo's router takes 15,000.
const MAX_TOKENS: usize = 200_000;
/// Servers limit a query's depth to 10 or 20, and its values nest less.
const MAX_DEPTH: usize = 100;
const MAX_FIELDS: usize = 1024;
const MAX_NAME_BYTES: usize = 1024;
