//! A compiled policy, written back in the language.

use std::fmt::{self, Write};

use crate::ingress::{Ingress, Peer};
use crate::policy::Policy;
use crate::ports::Ports;
use crate::read::VERSION;
use crate::rule::{Effect, Rule, Target};
use crate::verdict::Mode;

impl Policy {
    /// One file that says all that this policy does, in `mode`. With the policy's own mode it
    /// compiles to the same hash. Presets are expanded; comments and reasons are gone.
    pub fn to_yaml(&self, mode: Mode) -> String {
        let mut text = format!("version: {VERSION}\nmode: {mode}\n");
        self.write_body(&mut text).expect("a string takes any text");
        text
    }

    fn write_body(&self, out: &mut String) -> fmt::Result {
        out.push_str(if self.allow.all().is_empty() { "allow: []\n" } else { "allow:\n" });
        self.allow.all().iter().try_for_each(|rule| write_rule(out, rule, Effect::Allow))?;
        out.extend(self.denies().next().map(|_| "deny:\n"));
        self.denies().try_for_each(|rule| write_rule(out, rule, Effect::Deny))?;
        out.extend((!self.ingress.is_empty()).then_some("ingress:\n"));
        for Ingress { from, ports } in &self.ingress {
            match from {
                Peer::Host => writeln!(out, "  - from: host")?,
                Peer::Net(net) => writeln!(out, "  - from: \"{net}\"")?,
            }
            writeln!(out, "    ports: [{}]", Ports::from_iter([ports.clone()]))?;
        }
        let limits = self.limits();
        let limits = [
            ("connections", limits.connections.map(u64::from), ""),
            ("connections_per_second", limits.connections_per_second.map(u64::from), ""),
            ("upload", limits.upload, " B"),
            ("download", limits.download, " B"),
            ("bandwidth", limits.bandwidth, " B/s"),
            ("wildcard_names", limits.wildcard_names.map(u64::from), ""),
        ];
        out.extend(limits.iter().any(|(_, value, _)| value.is_some()).then_some("limits:\n"));
        out.extend(
            limits.iter().filter_map(|&(key, n, unit)| Some(format!("  {key}: {}{unit}\n", n?))),
        );
        Ok(())
    }
}

fn write_rule(out: &mut String, rule: &Rule, effect: Effect) -> fmt::Result {
    let private: Vec<_> = rule.private.iter().map(|net| format!("\"{net}\"")).collect();
    let extras = [
        rule.depth.map(|depth| format!("    depth: {depth}\n")),
        (!private.is_empty()).then(|| format!("    private: [{}]\n", private.join(", "))),
        rule.expires.map(|expires| format!("    expires: \"{expires}\"\n")),
        rule.id.as_deref().map(|id| format!("    id: {}\n", quoted(id))),
    ];
    let lists = rule.requests.iter().flat_map(|it| it.keys()).map(|key| format!("    {key}\n"));
    let extras: String = extras.into_iter().flatten().chain(lists).collect();
    let short = rule.short_spelling(effect);
    match rule.target {
        _ if extras.is_empty() => writeln!(out, "  - \"{short}\""),
        Target::Host(_) => write!(out, "  - host: \"{short}\"\n{extras}"),
        Target::Cidr(_) => write!(out, "  - cidr: \"{short}\"\n{extras}"),
    }
}

/// In ASCII, since YAML gives a meaning to some characters that JSON leaves bare.
fn quoted(text: &str) -> String {
    let escape = |character| match character {
        '"' | '\\' => format!("\\{character}"),
        ' '..='~' => character.to_string(),
        _ => format!("\\U{:08x}", u32::from(character)),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}
