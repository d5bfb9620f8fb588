//! A page of the manual, in the parts that can be checked.

use std::fs;
use std::path::Path;

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

use super::{GUIDES, REPOSITORY};
use crate::support::{Context, Result};

#[derive(Default)]
pub(super) struct Page {
    /// From the top of the repository.
    pub(super) path: String,
    pub(super) anchors: Vec<String>,
    /// The targets of its links and images.
    pub(super) links: Vec<Text>,
    /// Code within a sentence or a table.
    pub(super) spans: Vec<Text>,
    pub(super) blocks: Vec<Block>,
}

pub(super) struct Text {
    /// `PAGE:LINE`
    pub(super) place: String,
    pub(super) text: String,
}

pub(super) struct Block {
    pub(super) place: String,
    /// What follows the opening fence.
    pub(super) language: String,
    pub(super) text: String,
}

/// One command of an `sh` or `console` block.
pub(super) struct Example {
    /// As a shell reads it, with its comment.
    pub(super) command: String,
    /// The lines below it in a `console` block.
    pub(super) output: Vec<String>,
}

impl Page {
    /// The Markdown files at the top, and in `docs/` and its folders.
    pub(super) fn all() -> Result<Vec<Self>> {
        let mut paths = Vec::new();
        for folder in ["", "docs/", GUIDES, "docs/reference/"] {
            for entry in fs::read_dir(Path::new(REPOSITORY).join(folder))? {
                paths.push(format!("{folder}{}", entry?.file_name().display()));
            }
        }
        paths.sort();
        paths.iter().filter(|path| path.ends_with(".md")).map(|path| Self::read(path)).collect()
    }

    pub(super) fn read(path: &str) -> Result<Self> {
        let source = fs::read_to_string(Path::new(REPOSITORY).join(path));
        Ok(Self::parse(path, &source.with_context(|| format!("cannot read {path}"))?))
    }

    pub(super) fn parse(path: &str, source: &str) -> Self {
        let mut page = Self { path: path.into(), ..Self::default() };
        // The text of the heading or the block that began last.
        let mut words = String::new();
        for (event, range) in Parser::new_ext(source, Options::ENABLE_TABLES).into_offset_iter() {
            let place = || format!("{path}:{}", source[..range.start].matches('\n').count() + 1);
            match event {
                Event::Start(Tag::Heading { .. }) => words.clear(),
                Event::End(TagEnd::Heading(_)) => page.anchors.push(anchor(&words)),
                Event::Start(Tag::CodeBlock(kind)) => {
                    let language = match kind {
                        CodeBlockKind::Fenced(language) => language.into_string(),
                        CodeBlockKind::Indented => String::new(),
                    };
                    page.blocks.push(Block { place: place(), language, text: String::new() });
                    words.clear();
                }
                Event::End(TagEnd::CodeBlock) => {
                    page.blocks.last_mut().expect("it began").text.clone_from(&words);
                }
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(Text { place: place(), text: dest_url.into_string() });
                }
                Event::Code(code) => {
                    words += &code;
                    page.spans.push(Text { place: place(), text: code.into_string() });
                }
                Event::Text(text) => words += &text,
                _ => {}
            }
        }
        page
    }
}

impl Block {
    /// The file that a first line such as `# agent.yaml` tells the reader to save it as.
    pub(super) fn file(&self) -> Option<&str> {
        let name = self.text.lines().next()?.strip_prefix("# ")?;
        let is_file = matches!(
            (&*self.language, name.rsplit('.').next()?),
            ("yaml", "yaml") | ("python", "py")
        );
        (is_file && !name.contains(' ')).then_some(name)
    }

    /// Whether its fence says that the lab cannot run it. Its commands must still parse.
    pub(super) fn is_not_in_lab(&self) -> bool {
        self.language == "sh not-in-lab"
    }

    pub(super) fn examples(&self) -> Vec<Example> {
        let prompt = match &*self.language {
            "sh" | "bash" | "sh not-in-lab" => "",
            "console" => "$ ",
            _ => return Vec::new(),
        };
        let mut examples: Vec<Example> = Vec::new();
        for line in self.text.replace("\\\n", "").lines().filter(|line| !line.trim().is_empty()) {
            match (line.strip_prefix(prompt), examples.last_mut()) {
                (Some(command), _) => {
                    examples.push(Example { command: command.trim().into(), output: Vec::new() });
                }
                (None, Some(last)) => last.output.push(line.into()),
                (None, None) => panic!("{}: a console block starts with `$ `", self.place),
            }
        }
        examples
    }
}

impl Example {
    /// Each program that it calls, with its arguments, and without `sudo` or redirections.
    pub(super) fn calls(&self) -> Vec<Vec<String>> {
        // A substitution is a call like any other.
        let line = match self.command.split_once("=$(") {
            Some((_, inner)) => inner.replacen(')', "", 1),
            None => self.command.clone(),
        };
        let words = shlex::split(&line).unwrap_or_else(|| panic!("an open quote in `{line}`"));
        let is_prefix =
            |word: &&String| *word == "sudo" || word.starts_with('-') || word.contains('=');
        let is_redirection = |word: &&String| word.trim_start_matches('2').starts_with(['<', '>']);
        let calls = words.split(|word| matches!(&**word, "|" | "&&" | "||" | "&" | ";"));
        let bare = |call: &[String]| -> Vec<String> {
            call.iter()
                .skip_while(is_prefix)
                .take_while(|it| !is_redirection(it))
                .cloned()
                .collect()
        };
        calls.map(bare).filter(|call| !call.is_empty()).collect()
    }
}

/// What GitHub makes of a heading.
fn anchor(heading: &str) -> String {
    let kept = heading.chars().filter(|c| c.is_alphanumeric() || matches!(c, ' ' | '-' | '_'));
    kept.collect::<String>().to_lowercase().replace(' ', "-")
}

#[test]
fn a_page_is_read_as_a_person_and_a_shell_read_it() {
    let source = "# `run --learn`, again\n\n[a](b.md#c)\n\n```console\n\
        $ x=$(sudo --preserve-env=K outgate log \\\n  --host 'a b' > out | jq .) # note\nshown\n```";
    let page = Page::parse("page.md", source);
    assert_eq!(page.anchors, ["run---learn-again"]);
    assert_eq!((&*page.links[0].place, &*page.links[0].text), ("page.md:3", "b.md#c"));
    let example = &page.blocks[0].examples()[0];
    assert_eq!(example.calls(), [&["outgate", "log", "--host", "a b"][..], &["jq", "."]]);
    assert_eq!(example.output, ["shown"]);
}
