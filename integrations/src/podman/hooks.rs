//! Which of our hooks Podman will run, by its own rules for `containers.conf` and hook files.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, anyhow};
use outgate_api::kubernetes::ANNOTATION;
use rustix::fs::{Access, access};
use serde::Deserialize;
use serde_json::Value;

/// The folders in which root's Podman looks for hooks when it is given no `--hooks-dir`.
pub(crate) struct HookFolders {
    /// A file hides those of its name in earlier folders.
    read: Vec<PathBuf>,
    /// Those that Podman's manual suggests or an overridden setting names, read or not.
    known: Vec<PathBuf>,
    /// The last file that sets `hooks_dir`.
    setter: Option<PathBuf>,
}

/// A hook file that runs `outgate oci-hook`.
pub(crate) struct HookFile {
    pub(crate) file: PathBuf,
    pub(crate) selection: HookScope,
    content: Content,
}

/// Which containers a hook is run for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum HookScope {
    All,
    Annotated,
    Other,
}

#[derive(Deserialize)]
struct Content {
    hook: Program,
    when: When,
    stages: Vec<String>,
}

#[derive(Deserialize)]
struct Program {
    path: PathBuf,
    #[serde(default)]
    args: Vec<String>,
}

#[derive(Deserialize)]
struct When {
    always: Option<bool>,
    #[serde(default)]
    annotations: BTreeMap<String, String>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

impl HookFolders {
    pub(crate) fn configured() -> anyhow::Result<Self> {
        let known = vec![DEFAULT_FOLDER.into(), "/etc/containers/oci/hooks.d".into()];
        let mut folders = Self { read: vec![DEFAULT_FOLDER.into()], known, setter: None };
        // Once a file asks for it, later ones append too.
        let mut appends = false;
        for file in config_files().into_iter().filter(|file| file.exists()) {
            let text =
                fs::read(&file).with_context(|| format!("cannot read {}", file.display()))?;
            let config: Value = toml::from_str(&outgate_common::text::decode(&text))
                .map_err(|_| anyhow!("{} is not valid TOML", file.display()))?;
            let Some(items) = config["engine"]["hooks_dir"].as_array() else { continue };
            appends = items.iter().find_map(|item| item["append"].as_bool()).unwrap_or(appends);
            if !appends {
                folders.read.clear();
            }
            folders.read.extend(items.iter().filter_map(Value::as_str).map(PathBuf::from));
            folders.known.extend(folders.read.clone());
            folders.setter = Some(file);
        }
        Ok(folders)
    }

    /// Our hooks that Podman reads, or why one of them is not valid.
    pub(crate) fn hooks(&self) -> Vec<anyhow::Result<HookFile>> {
        let files = self.read.iter().flat_map(|folder| files_in(folder, "json"));
        let by_name: BTreeMap<_, _> =
            files.map(|file| (file.file_name().map(OsStr::to_owned), file)).collect();
        by_name.into_values().filter_map(HookFile::read).collect()
    }

    /// Our hooks in the folders that Podman does not read.
    pub(crate) fn unread_hooks(&self) -> impl Iterator<Item = HookFile> {
        let unread = self.known.iter().filter(|folder| !self.read.contains(folder));
        unread.flat_map(|folder| files_in(folder, "json")).filter_map(HookFile::read).flatten()
    }

    /// Where a hook belongs.
    pub(crate) fn advice(&self) -> String {
        match (self.read.last(), &self.setter) {
            (Some(folder), Some(setter)) => format!(
                "put the hook's file in {}, or add its folder to hooks_dir in {}",
                folder.display(),
                setter.display()
            ),
            (None, Some(setter)) => {
                format!("add the hook's folder to hooks_dir in {}", setter.display())
            }
            (_, None) => format!("put the hook's file in {DEFAULT_FOLDER}"),
        }
    }
}

impl HookFile {
    /// Returns `None` if the file is not one of ours.
    fn read(file: PathBuf) -> Option<anyhow::Result<Self>> {
        let is_named_ours = file.file_name()?.to_string_lossy().starts_with("outgate");
        let text = match fs::read(&file) {
            Ok(text) => String::from_utf8_lossy(&text).into_owned(),
            Err(error) => {
                return is_named_ours
                    .then(|| Err(anyhow!("cannot read {}: {error}", file.display())));
            }
        };
        // One with our name may run a script of the operator's.
        if !(is_named_ours || text.contains("outgate") && text.contains("oci-hook")) {
            return None;
        }
        let content = serde_json::from_str(&text)
            .with_context(|| format!("{} is not a valid hook", file.display()));
        Some(content.map(|content: Content| Self {
            selection: content.when.selection(),
            file,
            content,
        }))
    }

    /// Why Podman would start a container without it.
    pub(crate) fn flaw(&self) -> Option<String> {
        let Content { hook, when, stages } = &self.content;
        if !hook.path.exists() {
            Some(format!("it names {}, which is missing", hook.path.display()))
        } else if !stages.iter().any(|stage| stage == "createRuntime" || stage == "prestart") {
            Some("it lacks the stage createRuntime".to_owned())
        } else if when.always == Some(false) {
            Some("its `always` is false".to_owned())
        } else {
            None
        }
    }

    /// Whether Podman itself looks for our binary, and so skips the hook once that is gone.
    pub(crate) fn names_the_binary(&self) -> bool {
        self.content.hook.path.ends_with("outgate")
    }

    /// The `PATH` that the hook gives to `env`, if `outgate` is not on it.
    pub(crate) fn path_without_binary(&self) -> Option<&str> {
        let args = &self.content.hook.args;
        let path = args.iter().find_map(|arg| arg.strip_prefix("PATH="))?;
        let has_binary = |folder: PathBuf| access(folder.join("outgate"), Access::EXEC_OK).is_ok();
        let is_needed = args.iter().any(|arg| arg == "outgate");
        (is_needed && !env::split_paths(path).any(has_binary)).then_some(path)
    }
}

impl When {
    fn selection(&self) -> HookScope {
        if self.annotations.keys().any(|key| key.contains(ANNOTATION)) {
            HookScope::Annotated
        } else if self.annotations.is_empty() && self.others.is_empty() {
            HookScope::All
        } else {
            HookScope::Other
        }
    }
}

/// Each overrides those before it.
fn config_files() -> Vec<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let usual = || {
        let home = variable("HOME").unwrap_or("/root".into());
        let own = variable("XDG_CONFIG_HOME").unwrap_or(home.join(".config"));
        let mut files = vec![PathBuf::from("/usr/share/containers/containers.conf")];
        for folder in [Path::new("/etc"), &own] {
            files.push(folder.join("containers/containers.conf"));
            files.extend(files_in(&folder.join("containers/containers.conf.d"), "conf"));
        }
        files
    };
    let mut files = variable("CONTAINERS_CONF").map_or_else(usual, |file| vec![file]);
    files.extend(variable("CONTAINERS_CONF_OVERRIDE"));
    files
}

/// Sorted by name.
fn files_in(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let files = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut files: Vec<_> =
        files.filter(|file| file.extension().is_some_and(|it| it == extension)).collect();
    files.sort();
    files
}

const DEFAULT_FOLDER: &str = "/usr/share/containers/oci/hooks.d";
