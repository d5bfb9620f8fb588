//! The policies in `examples/` stay fit to copy.

use std::fs;
use std::path::Path;

use crate::Folder;

#[test]
fn every_example_is_free_of_warnings_and_passes_its_tests() {
    let (folder, names) = examples();
    assert!(names.len() >= 3, "{names:?}");
    for command in ["check --strict", "test"] {
        let output = folder.policy(&format!("{command} {}", names.join(" ")));
        assert_eq!(output.status, 0, "{}{}", output.stdout, output.stderr);
    }
}

#[test]
fn the_example_ceiling_has_room_for_the_other_examples() {
    let (folder, _) = examples();
    for question in [
        "coding-agent.yaml api.anthropic.com",
        "coding-agent.yaml mirror.example.com",
        "data-job.yaml warehouse.corp.example.com:5432 --resolves-to 10.20.0.9",
        "data-job.yaml 10.30.4.7:9092",
    ] {
        let output = folder.policy(&format!("explain --ceiling ceiling.yaml --policy {question}"));
        assert_eq!(output.status, 0, "{}{}", output.stdout, output.stderr);
    }
}

/// A copy of the policies in `examples/`, and their names.
fn examples() -> (Folder, Vec<String>) {
    let folder = Folder::with(&[]);
    let mut names = Vec::new();
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples");
    let entries = [examples.join("compose/policies"), examples].map(|it| fs::read_dir(it).unwrap());
    for entry in entries.into_iter().flatten().map(Result::unwrap).filter(|it| it.path().is_file())
    {
        let name = entry.file_name().into_string().unwrap();
        folder.write(&name, fs::read(entry.path()).unwrap());
        names.push(name);
    }
    (folder, names)
}
