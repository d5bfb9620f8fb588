//! The state and runtime folders of a config file that is invalid as a whole.

use std::path::PathBuf;

use outgate_common::text;
use outgate_policy::from_yaml;
use serde::Deserialize;

use super::settings::Settings;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Folders {
    #[serde(alias = "state-dir")]
    state_dir: Option<PathBuf>,
    #[serde(alias = "runtime-dir")]
    runtime_dir: Option<PathBuf>,
}

/// Ignores the other keys. If the file is not even YAML, each of its lines is read by itself.
pub(super) fn read(file: &[u8]) -> Settings {
    let (text, mut settings) = (text::decode(file), Settings::default());
    let parse = |part: &str| from_yaml::<Folders>("", part.as_bytes()).ok();
    let parts =
        parse(&text).map_or_else(|| text.lines().filter_map(parse).collect(), |it| vec![it]);
    for Folders { state_dir, runtime_dir } in parts {
        settings.state_dir = settings.state_dir.or(state_dir);
        settings.runtime_dir = settings.runtime_dir.or(runtime_dir);
    }
    settings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_folders_are_found_beside_any_mistake() {
        for text in [
            "exprot: []\nstate_dir: /s\nruntime-dir: /r\n",
            "state_dir: /s # here\nexport: [{to: x\nruntime_dir: '/r'\n",
            "state_dir: /s\r\n\tthreads: 0\r\nruntime_dir: /r\r\nstate_dir: /other\r\n",
            r#"{"state_dir": "/s", "runtime_dir": "/r", "threads": {"a": [0]}}"#,
        ] {
            let Settings { state_dir, runtime_dir, .. } = read(text.as_bytes());
            assert_eq!([state_dir, runtime_dir], ["/s", "/r"].map(|it| Some(it.into())), "{text}");
        }
    }
}
