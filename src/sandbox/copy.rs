//! `outgate cp`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{bail, ensure};
use outgate_runner::{Registry, Step};

#[derive(clap::Args)]
pub(crate) struct Cp {
    /// A file or folder: PATH on the host, or NAME:PATH in a sandbox; `/.` at its end means the contents
    source: OsString,
    /// The folder to copy it into, or its new name, on the other side
    destination: OsString,
}

impl Cp {
    pub(super) async fn perform(self, registry: &Registry) -> anyhow::Result<ExitCode> {
        let step = async |name| Step::for_copy(registry, name).await;
        let summary = match (locate(&self.source)?, locate(&self.destination)?) {
            ((None, host), (Some(name), inside)) => step(name).await?.copy_in(host, inside).await,
            ((Some(name), inside), (None, host)) => step(name).await?.copy_out(inside, host).await,
            _ => bail!("exactly one of the two must be NAME:PATH; write a host's `a:b` as `./a:b`"),
        };
        summary?.notes.iter().for_each(|note| anstream::eprintln!("outgate: {note}"));
        Ok(ExitCode::SUCCESS)
    }
}

/// The sandbox that an argument of `cp` names, if any, and the path.
fn locate(text: &OsStr) -> anyhow::Result<(Option<&str>, &Path)> {
    let mut parts = text.as_bytes().splitn(2, |byte| *byte == b':').map(OsStr::from_bytes);
    let name = parts.next().and_then(OsStr::to_str).filter(|name| Registry::is_name(name));
    let (name, path) =
        name.zip(parts.next()).map_or((None, text), |(name, path)| (Some(name), path));
    ensure!(!path.is_empty(), "a path is empty; the working directory is `.`");
    ensure!(
        text != "-",
        "`cp` takes no archive on stdin or stdout; use `outgate exec NAME -- tar`"
    );
    Ok((name, Path::new(path)))
}
