//! A compiled policy, written back in the language.

use std::fmt::{self, Write};

use crate::ingress::{Ingress, Peer};
use crate::name::unmistakable;
use crate::policy::Policy;
use crate::ports::Ports;
use crate::read::VERSION;
use crate::rule::{Effect, Rule};
use crate::verdict::Mode;
use crate::yaml::yaml_string;

impl Policy {
    /// One file that says all that this policy does, in `mode`. With the policy's own mode it
    /// compiles to the same hash, unless it has a grant, whose id is only a comment. Presets are expanded; comments and reasons are gone.
    pub fn to_yaml(&self, mode: Mode) -> String {
        let mut text = format!("version: {VERSION}\nmode: {mode}\n");
        self.write_body(&mut text).expect("a string takes any text");
        text
    }

    fn write_body(&self, out: &mut String) -> fmt::Result {
        out.push_str(if self.rule_counts().0 == 0 { "allow: []\n" } else { "allow:\n" });
        self.every_allow().try_for_each(|rule| write_rule(out, rule, Effect::Allow))?;
        out.extend(self.asks_anything().then_some("ask:\n"));
        self.every_ask().try_for_each(|rule| write_rule(out, rule, Effect::Allow))?;
        out.extend(self.every_deny().next().map(|_| "deny:\n"));
        self.every_deny().try_for_each(|rule| write_rule(out, rule, Effect::Deny))?;
        if let Some(only) = &self.only {
            let entries =
                only.entries().iter().map(|it| yaml_string(&unmistakable(it.to_string())));
            writeln!(out, "only: [{}]", Vec::from_iter(entries).join(", "))?;
        }
        out.extend((!self.ingress.is_empty()).then_some("ingress:\n"));
        for Ingress { from, ports } in &self.ingress {
            match from {
                Peer::Host => writeln!(out, "  - from: host")?,
                Peer::Net(net) => writeln!(out, "  - from: \"{net}\"")?,
            }
            writeln!(out, "    ports: [{}]", Ports::from_iter([ports.clone()]))?;
        }
        let limits = self.limits().by_key();
        out.extend(limits.iter().any(|(_, value)| value.is_some()).then_some("limits:\n"));
        let unit = |key| match key {
            "upload" | "download" => " B",
            "bandwidth" => " B/s",
            _ => "",
        };
        out.extend(
            limits.iter().filter_map(|&(key, n)| Some(format!("  {key}: {}{}\n", n?, unit(key)))),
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
        rule.id.as_deref().map(|id| format!("    id: {}\n", yaml_string(id))),
    ];
    let lists = rule.requests.iter().flat_map(|it| it.keys()).map(|key| format!("    {key}\n"));
    let extras: String = extras.into_iter().flatten().chain(lists).collect();
    let short = rule.short_spelling(effect);
    rule.grant.iter().try_for_each(|id| writeln!(out, "  # grant {}", yaml_string(id)))?;
    if extras.is_empty() {
        return writeln!(out, "  - \"{short}\"");
    }
    write!(out, "  - {}\n{extras}", rule.keyed(&short))
}
