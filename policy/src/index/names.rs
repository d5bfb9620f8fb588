//! A tree of labels, read from the right, so that a lookup costs the name's length.

use crate::pattern::glob_matches;

/// The patterns that end in the labels on the way to this node.
#[derive(Clone, Debug, Default)]
pub(super) struct NameTree {
    /// The rules whose base ends here.
    rules: Vec<usize>,
    literals: HashMap<Box<str>, NameTree>,
    globs: Option<Box<Globs>>,
}

/// Labels with a `*`, keyed by the text before the first star and after the last.
#[derive(Clone, Debug, Default)]
struct Globs {
    /// The lengths of those two texts that occur; a label's own length bounds the useful ones.
    shapes: Vec<(usize, usize)>,
    by_ends: HashMap<Box<str>, HashMap<Box<str>, ByGlob>>,
}

/// A fast hash is safe here: it is seeded at random, and a sandbox can only look keys up.
type HashMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;

type ByGlob = HashMap<Box<str>, NameTree>;

impl NameTree {
    pub(super) fn insert(&mut self, base: &str, rule: usize) {
        let mut node = self;
        for label in base.rsplit_terminator('.') {
            node = match label.split_once('*').zip(label.rsplit_once('*')) {
                None => node.literals.entry(label.into()).or_default(),
                Some(((head, _), (_, tail))) => {
                    let globs = node.globs.get_or_insert_default();
                    if !globs.shapes.contains(&(head.len(), tail.len())) {
                        globs.shapes.push((head.len(), tail.len()));
                    }
                    let by_tail = globs.by_ends.entry(head.into()).or_default();
                    by_tail.entry(tail.into()).or_default().entry(label.into()).or_default()
                }
            };
        }
        node.rules.push(rule);
    }

    /// Calls `found` with each rule whose base ends `name`, and the number of labels left over.
    pub(super) fn visit(&self, name: &str, found: &mut impl FnMut(usize, usize)) {
        if !self.rules.is_empty() {
            let extra = name.split_terminator('.').count();
            self.rules.iter().for_each(|&rule| found(rule, extra));
        }
        if name.is_empty() {
            return;
        }
        // Labels are short, so a plain scan beats the setup of `rsplit_once`.
        let dot = name.bytes().rposition(|byte| byte == b'.');
        let (rest, label) = dot.map_or(("", name), |dot| (&name[..dot], &name[dot + 1..]));
        if let Some(child) = self.literals.get(label) {
            child.visit(rest, found);
        }
        for child in self.globs.iter().flat_map(|globs| globs.matching(label)) {
            child.visit(rest, found);
        }
    }
}

impl Globs {
    fn matching<'a>(&'a self, label: &'a str) -> impl Iterator<Item = &'a NameTree> {
        let with_shape = move |&(head, tail): &(usize, usize)| {
            let (head, rest) = label.split_at_checked(head)?;
            let tail = rest.get(rest.len().checked_sub(tail)?..)?;
            self.by_ends.get(head)?.get(tail)
        };
        let candidates = self.shapes.iter().filter_map(with_shape).flatten();
        candidates.filter(move |(glob, _)| glob_matches(glob, label)).map(|(_, child)| child)
    }
}
