//! Whether the daemon can do its job under the unit that systemd has loaded, drop-ins included.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use outgate_common::text::escaped;
use outgate_daemon::Options;

use super::Finding;

pub(super) fn check(options: &Options) -> Finding {
    if !outgate_runner::is_under_systemd() {
        return Finding::ok("systemd does not run this machine");
    }
    let shown = Command::new("systemctl").args(["show", UNIT]).output();
    let Some(shown) = shown.ok().filter(|shown| shown.status.success()) else {
        return Finding::warning("systemd does not answer", format!("try `systemctl show {UNIT}`"));
    };
    let text = String::from_utf8_lossy(&shown.stdout);
    let unit = Unit(text.lines().filter_map(|line| line.split_once('=')).collect());
    if matches!(unit.get("LoadState"), "not-found" | "masked") {
        return Finding::ok(format!("there is no {UNIT}; `outgate run` needs none"));
    }
    let is_wanted = unit.get("UnitFileState") == "enabled" || unit.get("ActiveState") != "inactive";
    let file = unit.get("FragmentPath");
    match unit.problem(options) {
        Some((detail, fix)) if is_wanted => Finding::failure(escaped(&detail), escaped(&fix)),
        Some((detail, fix)) => {
            Finding::failure(escaped(&detail), escaped(&fix)).only_for("the daemon")
        }
        None => Finding::ok(escaped(&format!("{} ({file})", unit.get("ActiveState")))),
    }
}

/// The properties that `systemctl show` prints.
struct Unit<'a>(HashMap<&'a str, &'a str>);

impl Unit<'_> {
    /// The first problem, and its fix.
    fn problem(&self, options: &Options) -> Option<(String, String)> {
        let blame = |detail: String, fix: &str| {
            Some((format!("{UNIT} {detail}"), self.hiding_fix().unwrap_or(fix.to_owned())))
        };
        if self.get("NeedDaemonReload") == "yes" {
            let fix = format!("run `systemctl daemon-reload` and `systemctl try-restart {UNIT}`");
            return Some((format!("{UNIT} has changed since systemd read it"), fix));
        }
        let folders = [
            ("state_dir", &options.gateway.state_dir),
            ("runtime_dir", &options.gateway.runtime_dir),
        ];
        if let Some((key, folder)) = folders.iter().find(|(_, folder)| !self.can_write(folder)) {
            let folder = folder.display();
            return blame(
                format!("cannot write the {key} {folder}"),
                &format!("make the folder, and add ReadWritePaths={folder} with `{EDIT}`"),
            );
        }
        let has_commands = options.gateway.secrets.iter().any(|it| it.secret.command.is_some());
        if let Some((loss, setting)) = self.loss_to_commands().filter(|_| has_commands) {
            return blame(
                format!("leaves secret commands {loss}"),
                &format!("add {setting} with `{EDIT}`"),
            );
        }
        let is_failing = self.get("ActiveState") == "failed"
            || self.get("SubState").starts_with("auto-restart")
            // A unit that fails at once spends much of its time starting again.
            || (self.get("ActiveState") == "activating" && self.get("NRestarts") != "0");
        (is_failing || self.get("LoadState") != "loaded").then(|| {
            (format!("{UNIT} does not start"), format!("`journalctl -e -u {UNIT}` says why"))
        })
    }

    /// What the unit takes from secret commands, and the setting that gives it back.
    fn loss_to_commands(&self) -> Option<(&str, &str)> {
        let has_home = !self.get("User").is_empty()
            || self.get("Environment").split(' ').any(|pair| pair.starts_with("HOME="));
        let has_tmp = self.get("PrivateTmp") == "yes" || self.can_write("/tmp".as_ref());
        [
            (has_home, "no HOME", "User=root"),
            (self.can_write("/root".as_ref()), "no writable HOME", "ReadWritePaths=/root"),
            (has_tmp, "no writable /tmp", "ReadWritePaths=/tmp"),
            (self.get("MemoryDenyWriteExecute") != "yes", "no JIT", "MemoryDenyWriteExecute=no"),
        ]
        .into_iter()
        .find_map(|(has_it, loss, setting)| (!has_it).then_some((loss, setting)))
    }

    /// As systemd decides it: the rule for the longest path wins.
    fn can_write(&self, folder: &Path) -> bool {
        let system = match self.get("ProtectSystem") {
            "strict" => "/",
            "full" => "/usr /boot /efi /etc",
            "yes" => "/usr /boot /efi",
            _ => "",
        };
        let homes = match self.get("ProtectHome") {
            "no" | "" => "",
            _ => "/home /root /run/user",
        };
        let rules = [
            ("/", system, false),
            ("/", homes, false),
            ("/", self.get("ReadOnlyPaths"), false),
            ("/", self.get("InaccessiblePaths"), false),
            ("/", self.get("ReadWritePaths"), true),
            ("/var/lib", self.get("StateDirectory"), true),
            ("/run", self.get("RuntimeDirectory"), true),
        ];
        let rules = rules.into_iter().flat_map(|(base, list, is_writable)| {
            let paths = list.split_whitespace().map(|path| path.trim_start_matches(['-', '+']));
            paths.map(move |path| (resolved(&Path::new(base).join(path)), is_writable))
        });
        let folder = resolved(folder);
        let fitting = rules.filter(|(path, _)| folder.starts_with(path));
        fitting.max_by_key(|(path, _)| path.components().count()).is_none_or(|(_, it)| it)
    }

    /// The fix if a copy of the unit hides the packaged one, which upgrades then never reach.
    fn hiding_fix(&self) -> Option<String> {
        let file = Path::new(self.get("FragmentPath"));
        let packaged = ["/usr/local/lib/systemd/system", "/usr/lib/systemd/system"];
        let mut packaged = packaged.into_iter().map(|folder| Path::new(folder).join(UNIT));
        let packaged = packaged.find(|it| it.exists()).filter(|_| file.starts_with("/etc"))?;
        Some(format!(
            "delete {}, which hides {}, and run `systemctl reenable {UNIT}` and `systemctl \
             try-restart {UNIT}`",
            file.display(),
            packaged.display()
        ))
    }

    fn get(&self, property: &str) -> &str {
        self.0.get(property).copied().unwrap_or_default()
    }
}

/// Follows the links in the part of `path` that exists.
fn resolved(path: &Path) -> PathBuf {
    let resolve =
        |start: &Path| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?));
    path.ancestors().find_map(resolve).unwrap_or(path.into())
}

const UNIT: &str = "outgate.service";
const EDIT: &str = "systemctl edit outgate";
