//! Keeps a person's policy to the files that they can read. The gateway reads as root, and both its
//! errors and the sandbox's view of its policy would give a closed file away.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fs;
use std::io;
use std::path::PathBuf;

use outgate_api::broker::Admission;
use outgate_api::control::Layer;
use outgate_common::file::{if_present, open_regular, read_all};
use outgate_policy::{MAX_FILE_BYTES, Preset, PresetStore, Source};

use crate::error::{During, Error};
use crate::unprivileged::act_as;

/// Refuses layers that name a closed policy or preset. Any other mistake is the gateway's to find.
pub(super) fn check(layers: &[Layer], admission: &Admission) -> Result<(), Error> {
    let listed = if_present(fs::read_dir(&admission.preset_dir)).during("list the presets")?;
    let named = |path: PathBuf| Some((path.file_stem()?.to_str()?.to_ascii_lowercase(), path));
    let files = listed.into_iter().flatten().flatten().filter_map(|entry| named(entry.path()));
    let presets = Presets { files: files.collect(), wanted: RefCell::default() };

    for layer in layers {
        let sources = match layer {
            Layer::Text(text) => Vec::from_iter(Source::file("", text.as_bytes())),
            Layer::Allow(rule) => vec![Source::allow(rule)],
            Layer::Ask(rule) => vec![Source::ask(rule)],
            Layer::Deny(rule) => vec![Source::deny(rule)],
            Layer::Mode(_) => Vec::new(),
            Layer::Narrow(narrowing) => Vec::from_iter(narrowing.source()),
            Layer::Name(name) if !name.contains('/') => {
                let files =
                    EXTENSIONS.map(|end| admission.policy_dir.join(format!("{name}.{end}")));
                let texts =
                    read(&files, admission).during(format_args!("read the policy {name:?}"));
                texts?.iter().filter_map(|text| Source::file("", text).ok()).collect()
            }
            Layer::Name(_) | Layer::File(_) => {
                return Err(Error::OnlyForRoot("a policy file that the gateway reads by its path"));
            }
        };
        sources.into_iter().for_each(|source| drop(source.with_presets(&presets, &[])));
    }
    let Presets { files, wanted } = presets;
    let wanted = wanted.into_inner();
    files.into_iter().filter(|(name, _)| wanted.contains(name)).try_for_each(|(name, path)| {
        read(&[path], admission).map(drop).during(format_args!("read the preset {name:?}"))
    })
}

/// Those of `files` that exist, as the person reads them.
fn read(files: &[PathBuf], admission: &Admission) -> io::Result<Vec<Vec<u8>>> {
    let read = |path| if_present(open_regular(path).and_then(|it| read_all(it, MAX_FILE_BYTES)));
    act_as(&admission.credentials, || {
        files.iter().filter_map(|path| read(path).transpose()).collect()
    })
}

/// Notes which of the operator's presets are asked for, and gives an empty one for each.
struct Presets {
    files: Vec<(String, PathBuf)>,
    wanted: RefCell<HashSet<String>>,
}

impl PresetStore for Presets {
    fn names(&self) -> Result<Vec<String>, String> {
        let is_preset =
            |path: &PathBuf| EXTENSIONS.iter().any(|end| path.extension() == Some(end.as_ref()));
        Ok(self.files.iter().filter(|(_, path)| is_preset(path)).map(|it| it.0.clone()).collect())
    }

    fn read(&self, name: &str) -> Result<Preset, String> {
        self.wanted.borrow_mut().insert(name.into());
        Preset::new(name, "", b"allow: []").map_err(|errors| errors.to_string())
    }
}

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];
