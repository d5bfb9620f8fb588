//! A starting policy from the hosts that a project's files name.
//!
//! Files are only read. Of their contents nothing but a checked host and port is ever printed, so
//! no credential can reach the output.

mod apt;
mod cargo;
mod conda;
mod endpoint;
mod files;
mod formats;
mod git;
mod git_url;
mod go;
mod machine;
mod maven;
mod node;
mod python;
mod report;
mod survey;
mod unread;

use std::path::{Path, PathBuf};

use anyhow::Context;

use self::machine::HostFiles;
use self::survey::Survey;
use crate::draft::Draft;

/// A policy for the project in a folder. With a `system_root`, the configuration of this user and
/// of the system below that root counts too.
pub fn draft(project: &Path, system_root: Option<&Path>) -> anyhow::Result<Draft> {
    let machine = system_root.map(folder).transpose()?.map(HostFiles::this).unwrap_or_default();
    let mut survey = Survey::new(folder(project)?, machine);
    // Git comes first, because its rewrites apply to the dependencies that the others find.
    let readers = [
        git::read,
        node::read,
        conda::read,
        python::read,
        cargo::read,
        go::read,
        maven::read,
        apt::read,
        unread::note,
    ];
    for read in readers {
        read(&mut survey);
    }
    let (draft, report) = report::of(&survey);
    Ok(Draft { report, ..draft })
}

fn folder(path: &Path) -> anyhow::Result<PathBuf> {
    std::fs::read_dir(path)
        .and_then(|_| path.canonicalize())
        .with_context(|| format!("cannot read the folder {}", path.display()))
}
