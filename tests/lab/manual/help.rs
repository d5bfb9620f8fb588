//! What `--help` prints, taken apart.

use crate::support::*;

#[derive(Default)]
pub(super) struct Help {
    /// The words after `outgate`, such as `policy check`.
    pub(super) command: String,
    /// The sentences that are about the command as a whole.
    pub(super) about: Vec<String>,
    pub(super) usage: String,
    pub(super) subcommands: Vec<String>,
    pub(super) parameters: Vec<Parameter>,
}

/// A flag or an argument.
pub(super) struct Parameter {
    /// As the help spells it, such as `--for <DURATION>`.
    pub(super) signature: String,
    pub(super) lines: Vec<String>,
    /// Whether it is an option of the gateway, which every command takes.
    pub(super) is_global: bool,
}

impl Help {
    /// The help of a command and of all those below it.
    pub(super) fn tree(lab: &Lab, command: &str) -> Result<Vec<Self>> {
        let mut tree = vec![Self::of(lab, command)?];
        for name in tree[0].subcommands.clone() {
            tree.extend(Self::tree(lab, format!("{command} {name}").trim())?);
        }
        Ok(tree)
    }

    pub(super) fn of(lab: &Lab, command: &str) -> Result<Self> {
        // The help shows the values of our variables.
        let outgate = lab.outgate().with(|it| it.env_clear());
        let text = outgate.args(command.split_whitespace()).arg("--help").read()?;
        let (mut help, mut heading) = (Self { command: command.into(), ..Self::default() }, "");
        for line in text.lines().filter(|line| !line.trim().is_empty()) {
            let (indent, words) = (line.len() - line.trim_start().len(), line.trim());
            if let Some(usage) = line.strip_prefix("Usage: ") {
                help.usage = usage.into();
            } else if indent == 0 {
                match words.strip_suffix(':') {
                    Some(next) => heading = next,
                    None => help.about.push(words.into()),
                }
            } else if heading == "Commands" {
                let name = words.split(' ').next().filter(|name| *name != "help");
                help.subcommands.extend(name.map(String::from));
            } else if indent < DESCRIPTION_INDENT {
                // A short help has the description on the same line.
                let (signature, description) = words.split_once("  ").unzip();
                help.parameters.push(Parameter {
                    signature: signature.unwrap_or(words).into(),
                    lines: Vec::from_iter(description.map(|it| it.trim().into())),
                    is_global: matches!(heading, "Places" | "Gateway"),
                });
            } else {
                help.parameters.last_mut().context("a stray line")?.lines.push(words.into());
            }
        }
        Ok(help)
    }
}

impl Parameter {
    /// Its long flag, or the argument's name.
    pub(super) fn name(&self) -> &str {
        let long = self.signature.rsplit(", ").next().unwrap_or_default();
        long.split([' ', '=']).next().unwrap_or_default().trim_end_matches('[')
    }

    /// Its description on one line, without its variable.
    pub(super) fn description(&self) -> String {
        let lines = self.lines.iter().filter(|line| !line.starts_with("[env: "));
        let mut text = String::new();
        for line in lines.filter(|line| *line != "Possible values:") {
            match line.strip_prefix("- ").and_then(|choice| choice.split_once(':')) {
                Some((value, meaning)) => text += &format!(". `{value}`: {}", meaning.trim()),
                None => text += &format!(" {line}"),
            }
        }
        text.trim().into()
    }
}

const DESCRIPTION_INDENT: usize = 10;
