//! Whether Podman runs our hook at every start. It says nothing when it skips one.

pub(crate) mod hooks;

use std::env;

use anyhow::Result;
use outgate_api::kubernetes::ANNOTATION;
use outgate_common::text::escaped;

use self::hooks::{HookFile, HookFolders, HookScope};

/// What [`check`] found. The texts are printable ASCII.
pub enum Diagnosis {
    /// Nothing is wrong, as the text describes.
    Ok(String),
    /// What could go wrong, and how to fix it.
    Warning(String, String),
    /// Why containers run unguarded or do not start, and how to fix it.
    Failure(String, String),
}

/// Looks at the hooks that root's Podman would run.
pub fn check() -> Diagnosis {
    let path = env::var_os("PATH").unwrap_or_default();
    if !env::split_paths(&path).any(|folder| folder.join("podman").is_file()) {
        return Diagnosis::Ok("Podman is not installed".into());
    }
    examine().unwrap_or_else(|error| {
        Diagnosis::Failure(escaped(&format!("{error:#}")), "correct that file".into())
    })
}

fn examine() -> Result<Diagnosis> {
    let folders = HookFolders::configured()?;
    let hooks = folders.hooks().into_iter().collect::<Result<Vec<_>>>()?;
    for hook in &hooks {
        let file = hook.file.display();
        if let Some(flaw) = hook.flaw() {
            let detail = format!("Podman starts containers without {file}, since {flaw}");
            return Ok(Diagnosis::Failure(escaped(&detail), REPLACE.into()));
        }
        if let Some(path) = hook.path_without_binary() {
            let detail = format!("the containers of {file} cannot start: outgate is not in {path}");
            return Ok(Diagnosis::Failure(escaped(&detail), "install outgate there".into()));
        }
    }
    let selecting = |selection| hooks.iter().find(|hook| hook.selection == selection);
    let widest = [HookScope::All, HookScope::Other, HookScope::Annotated];
    let widest = widest.into_iter().find_map(selecting);
    let is_missed =
        |hook: &HookFile| selecting(HookScope::All).or(selecting(hook.selection)).is_none();
    if let Some(hook) = folders.unread_hooks().find(is_missed) {
        let detail = format!("Podman does not read {}, and so runs unguarded", hook.file.display());
        return Ok(Diagnosis::Failure(escaped(&detail), escaped(&folders.advice())));
    }
    if let Some(hook) = hooks.iter().find(|hook| hook.names_the_binary()) {
        let detail = format!("Podman would skip {} if the binary moved", hook.file.display());
        return Ok(Diagnosis::Warning(escaped(&detail), REPLACE.into()));
    }
    let Some(hook) = widest else {
        let fix = format!("{} (see docs/docker.md)", escaped(&folders.advice()));
        return Ok(Diagnosis::Warning(
            "none is installed; needed only for Podman's containers".into(),
            fix,
        ));
    };
    let containers = match hook.selection {
        HookScope::All => "every container".to_owned(),
        HookScope::Annotated => format!("only containers with the annotation {ANNOTATION}"),
        HookScope::Other => "only the containers that its `when` selects".to_owned(),
    };
    Ok(Diagnosis::Ok(escaped(&format!("guards {containers} ({})", hook.file.display()))))
}

const REPLACE: &str = "replace it with the package's share/outgate/podman/outgate.json, or the \
    source's deploy/podman/outgate.json, and keep your --offer";
