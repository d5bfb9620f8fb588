//! What a page points to exists.

use std::fs;
use std::path::Path;

use super::page::{Page, Text};
use super::{REPOSITORY, assert_no_faults};
use crate::support::Result;

#[test]
fn every_link_leads_to_a_file_and_a_heading() -> Result<()> {
    let mut faults = Vec::new();
    for page in Page::all()? {
        for Text { place, text } in page.links.iter().filter(|link| !link.text.contains(':')) {
            let (file, anchor) = text.split_once('#').unwrap_or((text, ""));
            let own = Path::new(&page.path);
            let path = if file.is_empty() { own.into() } else { own.with_file_name(file) };
            if !Path::new(REPOSITORY).join(&path).exists() {
                faults.push(format!("{place}: there is no {}", path.display()));
            } else if !anchor.is_empty() {
                let anchors = Page::read(&path.to_string_lossy())?.anchors;
                if !anchors.iter().any(|it| it == anchor) {
                    faults.push(format!("{place}: {text} is none of #{}", anchors.join(" #")));
                }
            }
        }
    }
    assert_no_faults(&faults);
    Ok(())
}

#[test]
fn the_readme_lists_every_page() -> Result<()> {
    let links = Page::read("README.md")?.links;
    let paths = Page::all()?.into_iter().map(|page| page.path);
    let unlisted =
        paths.filter(|path| path.starts_with("docs/") && links.iter().all(|it| it.text != *path));
    assert_no_faults(&unlisted.map(|path| format!("README.md lacks {path}")).collect::<Vec<_>>());
    Ok(())
}

#[test]
fn every_make_target_and_script_exists() -> Result<()> {
    let makefile = fs::read_to_string(Path::new(REPOSITORY).join("Makefile"))?;
    let is_missing = |call: &[String]| match call {
        [make, target, ..] if make == "make" => !makefile.contains(&format!("\n{target}:")),
        [script, ..] if script.starts_with("scripts/") => {
            !Path::new(REPOSITORY).join(script).exists()
        }
        _ => false,
    };
    let mut faults = Vec::new();
    for page in Page::all()? {
        let mut calls: Vec<(&String, Vec<String>)> = Vec::new();
        for span in &page.spans {
            calls.push((&span.place, span.text.split(' ').map(String::from).collect()));
        }
        for block in &page.blocks {
            let in_block = block.examples().into_iter().flat_map(|example| example.calls());
            calls.extend(in_block.map(|call| (&block.place, call)));
        }
        let missing = calls.iter().filter(|(_, call)| is_missing(call));
        faults.extend(missing.map(|(place, call)| format!("{place}: no `{}`", call.join(" "))));
    }
    assert_no_faults(&faults);
    Ok(())
}

#[test]
fn the_code_names_only_pages_that_exist() -> Result<()> {
    let mut sources = Vec::new();
    gather_sources(Path::new(REPOSITORY), &mut sources)?;
    let mut faults = Vec::new();
    for Text { place, text } in &sources {
        let words = text.split(|c: char| !c.is_alphanumeric() && !"/-.".contains(c));
        for path in words.map(|word| word.trim_end_matches('.')) {
            let is_page = path.starts_with("docs/") && path.ends_with(".md");
            if is_page && !Path::new(REPOSITORY).join(path).exists() {
                faults.push(format!("{place}: there is no {path}"));
            }
        }
    }
    assert_no_faults(&faults);
    Ok(())
}

/// A page names a test by its function, after its crate or as much of its module as helps to find it.
#[test]
fn every_test_that_a_page_cites_exists() -> Result<()> {
    let mut sources = Vec::new();
    gather_sources(Path::new(REPOSITORY), &mut sources)?;
    let exists = |name: &str| {
        let (module, function) = name.rsplit_once("::").unwrap_or_default();
        let is_within = |file: &Text| {
            format!("{}::", module_of(&file.place)).starts_with(&format!("{module}::"))
        };
        sources.iter().any(|file| is_within(file) && has_test(&file.text, function))
    };
    assert!(exists("manual::references::every_test_that_a_page_cites_exists"));
    assert!(exists("manual::the_readme") && !exists("man::the_readme"));
    assert!(!exists("manual::references::has_test") && !exists("tls::the_readme"));

    let spans = Page::all()?.into_iter().flat_map(|page| page.spans);
    let cited: Vec<_> = spans.filter(|span| is_test_name(&span.text)).collect();
    assert!(cited.len() > 40, "only {} tests are cited", cited.len());
    let missing = cited.iter().filter(|it| !exists(&it.text));
    assert_no_faults(&Vec::from_iter(missing.map(|it| format!("{}: no {}", it.place, it.text))));
    Ok(())
}

/// A name of one or two words may be a helper's, and one in `ssl` is Squid's.
fn is_test_name(span: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|it: char| it.is_ascii_lowercase())
            && word.bytes().all(|it| matches!(it, b'a'..=b'z' | b'0'..=b'9' | b'_'))
    };
    let is_sentence = span.rsplit_once("::").is_some_and(|(_, it)| it.matches('_').count() >= 2);
    is_sentence && !span.starts_with("ssl::") && span.split("::").all(is_word)
}

/// A page spells a module as its file's path, less the folders that say nothing.
fn module_of(file: &str) -> String {
    let path = file.trim_start_matches(REPOSITORY).trim_end_matches(".rs");
    let mut parts: Vec<_> = path.split('/').collect();
    parts.retain(|part| !["", "src", "tests", "lab", "mod"].contains(part));
    parts.dedup();
    parts.join("::")
}

pub(super) fn has_test(source: &str, function: &str) -> bool {
    // A macro makes a test of each such function for every runtime.
    source.contains(&format!("fn {function}(rig: &Rig)"))
        || source.contains(&format!("fn {function}(\n    rig: &Rig"))
        || source.split("test]").skip(1).any(|rest| {
            rest.split_once("fn ")
                .is_some_and(|(_, rest)| rest.starts_with(&format!("{function}(")))
        })
}

/// Adds the code and the manifests below `folder`.
fn gather_sources(folder: &Path, sources: &mut Vec<Text>) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let (path, name) = (entry.path(), entry.file_name().display().to_string());
        if entry.file_type()?.is_dir() && name != "target" && !name.starts_with('.') {
            gather_sources(&path, sources)?;
        } else if name.ends_with(".rs") || name.ends_with(".yaml") {
            let text = String::from_utf8_lossy(&fs::read(&path)?).into_owned();
            sources.push(Text { place: path.display().to_string(), text });
        }
    }
    Ok(())
}
