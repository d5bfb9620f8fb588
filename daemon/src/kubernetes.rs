//! The config's `kubernetes` section, which maps namespaces to policies.

use std::collections::BTreeMap;
use std::path::Path;

use outgate_api::kubernetes::Offer;

/// The section.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Kubernetes {
    /// The namespaces whose pods are not guarded, by exact name.
    pub exempt: Vec<String>,
    /// Names of policies, by a namespace's name or by a prefix and `*`. The first is the default.
    pub namespaces: BTreeMap<String, Vec<String>>,
}

/// Finds the section in the text of a config file, or says what is wrong with the file.
pub type ParseKubernetes = fn(&Path, &[u8]) -> Result<Option<Kubernetes>, String>;

impl Kubernetes {
    /// An exemption beats a name, a name beats a prefix, and a longer prefix a shorter one.
    pub(crate) fn offer(&self, namespace: &str) -> Offer {
        if self.exempt.iter().any(|exempt| exempt == namespace) {
            return Offer { exempt: true, policies: Vec::new() };
        }
        let by_prefix = self.namespaces.iter().filter(|(pattern, _)| {
            pattern.strip_suffix('*').is_some_and(|prefix| namespace.starts_with(prefix))
        });
        let by_prefix = by_prefix.max_by_key(|(pattern, _)| pattern.len()).map(|(_, names)| names);
        let policies = self.namespaces.get(namespace).or(by_prefix).cloned().unwrap_or_default();
        Offer { exempt: false, policies }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_specific_entry_wins() {
        let entries = ["*", "ci-*", "ci-gpu-*", "ci-gpu-", "ci-x"];
        let section = Kubernetes {
            exempt: vec!["ci-free".into()],
            namespaces: entries.map(|entry| (entry.into(), vec![entry.into()])).into(),
        };
        for (namespace, entry) in [
            ("ci", "*"),
            ("ci-", "ci-*"),
            ("ci-x", "ci-x"),
            ("ci-xy", "ci-*"),
            ("ci-gpu-", "ci-gpu-"),
            ("ci-gpu-1", "ci-gpu-*"),
        ] {
            assert_eq!(section.offer(namespace).policies, [entry], "{namespace}");
        }
        assert_eq!(section.offer("ci-free"), Offer { exempt: true, policies: Vec::new() });
        assert_eq!(Kubernetes::default().offer("ci"), Offer::default());
    }
}
