//! Following the config's `kubernetes` section, for new pods and running ones.

use std::collections::BTreeSet;

use outgate_api::control::Layer;
use outgate_api::kubernetes::{Offer, Pod};
use outgate_api::record::Action;
use tracing::{error, info};

use super::Supervisor;
use crate::error::Refusal;
use crate::kubernetes::Kubernetes;
use crate::policies::{Watch, file};

#[derive(Default)]
pub(super) struct Mapping {
    watch: Watch,
    /// Why pods could not be moved at the last try. Each reason is reported once.
    obstacles: BTreeSet<String>,
}

impl Supervisor {
    pub(crate) fn offer(&self, namespace: &str) -> Offer {
        self.config.kubernetes.offer(namespace)
    }

    pub(super) async fn follow_mapping(&mut self) {
        if !self.mapping.watch.settled([self.config.file.clone()].into()).is_empty() {
            // What is wrong is logged.
            let _ = self.reload_mapping(None).await;
        }
    }

    /// Reads the section again, and gives the pods that it moved.
    pub(super) async fn reload_mapping(&mut self, uid: Option<u32>) -> Result<Vec<String>, String> {
        let section = self.read_mapping().map_err(|error| {
            error!(error, "the config's `kubernetes` section was not taken; the old one stays");
            format!("the old `kubernetes` section stays: {error}")
        })?;
        if section != self.config.kubernetes {
            info!(uid, "the config's `kubernetes` section changed");
            self.config.kubernetes = section;
        }
        let moved = self.move_pods(uid).await;
        match Vec::from_iter(self.mapping.obstacles.iter().map(String::as_str)) {
            obstacles if obstacles.is_empty() => Ok(moved),
            obstacles => Err(format!("some pods keep their policy:\n{}", obstacles.join("\n"))),
        }
    }

    /// Gives each pod the policy that the section has for it now. Tried again and again, this also
    /// catches a pod that was being added during a change, and a policy file that came late.
    pub(super) async fn move_pods(&mut self, uid: Option<u32>) -> Vec<String> {
        let due = self.sandboxes.iter().filter_map(|(name, sandbox)| {
            let pod = sandbox.facts.attachment.pod.as_ref()?;
            let offer = self.offer(&pod.namespace);
            // A choice that was withdrawn leaves nothing: the default may allow more than it did.
            let given = offer.choose(pod.asked.as_deref()).unwrap_or_default();
            (!offer.exempt && given != pod.given)
                .then(|| (name.clone(), Pod { given, ..pod.clone() }))
        });
        let (mut moved, mut obstacles) = (Vec::new(), BTreeSet::new());
        for (name, pod) in due.collect::<Vec<_>>() {
            let Err(refusal) = self.move_pod(&name, pod, uid).await else {
                moved.push(name);
                continue;
            };
            let obstacle = refusal.to_string();
            if let Ok(sandbox) = self.sandbox(&name)
                && !self.mapping.obstacles.contains(&obstacle)
            {
                error!(sandbox = name, error = obstacle, "a pod keeps its old policy");
                let detail = super::reload::abridge(&obstacle);
                self.journal.append(&sandbox.change(Action::Reject, uid, Some(detail)));
            }
            obstacles.insert(obstacle);
        }
        self.mapping.obstacles = obstacles;
        moved
    }

    async fn move_pod(&mut self, name: &str, pod: Pod, uid: Option<u32>) -> Result<(), Refusal> {
        let mut facts = self.sandbox(name)?.facts.clone();
        let policy = pod.given.as_deref().unwrap_or("no policy");
        let detail = format!("{policy}, by the config's `kubernetes` section");
        facts.attachment.policy = pod.given.iter().cloned().map(Layer::Name).collect();
        facts.attachment.pod = Some(pod);
        let base = self.load(&facts.attachment.policy, 0)?;
        self.amend(facts, base)?;
        self.sandboxes.get_mut(name).into_iter().for_each(|sandbox| sandbox.policy_error = None);
        self.apply(name, Action::Update, uid, Some(detail)).await;
        Ok(())
    }

    fn read_mapping(&self) -> Result<Kubernetes, String> {
        let (path, bytes) = (&self.config.file, file::read(&self.config.file));
        // Nothing else in the file is followed, so without the section its faults can wait.
        let mentions = |bytes: &Vec<u8>| String::from_utf8_lossy(bytes).contains("kubernetes");
        let was_empty = self.config.kubernetes == Kubernetes::default();
        if was_empty && !bytes.as_ref().is_ok_and(mentions) {
            return Ok(Kubernetes::default());
        }
        let bytes = bytes.map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        let section = (self.config.parse_kubernetes)(path, &bytes)?;
        // Emptying a file is the first step of rewriting it, and would cut every pod off.
        section.or(was_empty.then(Kubernetes::default)).ok_or_else(|| {
            format!("{} lacks it; to map nothing, write `kubernetes: {{}}`", path.display())
        })
    }
}
