//! The node's primary network, and our copy of its config.
//!
//! A runtime uses the config whose name sorts first. Ours is a copy under such a name, and not an
//! edit, so that a primary which rewrites its own file never leaves a moment without the plugin.

use std::ffi::OsString;
use std::path::Path;
use std::{fmt, fs};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use super::{BINARY, files};

/// The name of our copy. It sorts before `00-`.
pub(super) const CHAINED: &str = "0-outgate.conflist";

/// A list of plugins, which prints as a `.conflist`.
pub(super) struct PluginList {
    file: OsString,
    /// Everything but `plugins`, known to us or not.
    settings: Map<String, Value>,
    plugins: Vec<Value>,
}

impl PluginList {
    /// The one that a runtime would use if ours were not there.
    pub(super) fn primary(folder: &Path) -> Result<Self> {
        let names = fs::read_dir(folder).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let names = names.with_context(|| format!("cannot list {}", folder.display()))?;
        let is_config = |name: &OsString| {
            let path = folder.join(name);
            let is_known = path.extension().is_some_and(|it| EXTENSIONS.iter().any(|e| it == *e));
            is_known && name != CHAINED && !path.is_dir()
        };
        let Some(file) = names.iter().map(fs::DirEntry::file_name).filter(is_config).min() else {
            bail!("{} has no config of a primary network yet", folder.display());
        };
        let path = folder.join(&file);
        Self::read(&path, file).with_context(|| format!("cannot use {}", path.display()))
    }

    /// Puts ours last, where it sees the finished interface.
    pub(super) fn with_plugin(mut self, entry: Value) -> Self {
        self.plugins.push(entry);
        self
    }

    /// Fails if a runtime would still prefer the original to our copy.
    pub(super) fn check_precedence(&self) -> Result<()> {
        let file = self.file.display();
        ensure!(*self.file > *CHAINED, "{file} sorts before {CHAINED}, so it wins; rename it");
        Ok(())
    }

    fn read(path: &Path, file: OsString) -> Result<Self> {
        let mut settings: Map<String, Value> = serde_json::from_slice(&files::read(path)?)?;
        let mut plugins = if path.extension().is_some_and(|it| it == "conflist") {
            let Some(Value::Array(plugins)) = settings.remove("plugins") else {
                bail!("it has no list of `plugins`");
            };
            plugins
        } else {
            let lifted = ["cniVersion", "name"].map(|key| settings.remove_entry(key));
            vec![std::mem::replace(&mut settings, lifted.into_iter().flatten().collect()).into()]
        };
        // An entry that was added by hand would attach each pod a second time.
        plugins.retain(|plugin| plugin["type"] != BINARY);
        ensure!(settings.get("name").is_some_and(Value::is_string), "it has no `name`");
        ensure!(!plugins.is_empty(), "it has no plugin that makes an interface");
        ensure!(plugins.iter().all(|it| it["type"].is_string()), "a plugin has no `type`");
        Ok(Self { file, settings, plugins })
    }
}

impl fmt::Display for PluginList {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut list = self.settings.clone();
        list.insert("plugins".into(), self.plugins.clone().into());
        writeln!(f, "{:#}", Value::Object(list))
    }
}

const EXTENSIONS: [&str; 3] = ["conf", "conflist", "json"];
