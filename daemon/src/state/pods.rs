//! Following the config's `kubernetes` section, for new pods and running ones.

use std::collections::BTreeSet;

use outgate_api::actor::Actor;
use outgate_api::control::Layer;
use outgate_api::kubernetes::Pod;
use outgate_api::record::Action;
use tracing::{error, info};

use super::State;
use crate::config::{Kubernetes, parse_file, without_quotes};
use crate::error::Refusal;
use crate::policies::Watch;
use crate::sandbox::AttachedSandbox;
use crate::whole_file;

#[derive(Default)]
pub(super) struct Following {
    watch: Watch,
    /// Why pods could not be moved at the last try. Each reason is reported once.
    obstacles: BTreeSet<String>,
}

impl State {
    pub(super) fn follow_kubernetes_section(&mut self) {
        if !self.pods.watch.settled([self.config().file.clone()].into()).is_empty() {
            // What is wrong is logged.
            let _ = self.reload_kubernetes_section(None);
        }
    }

    /// Reads the section again, and gives the pods that it moved.
    pub(super) fn reload_kubernetes_section(
        &mut self,
        actor: Option<&Actor>,
    ) -> Result<Vec<String>, String> {
        let section = self.read_kubernetes_section().map_err(|error| {
            error!(error, "the config's `kubernetes` section was not taken; the old one stays");
            format!("the old `kubernetes` section stays: {error}")
        })?;
        if section != self.desired.global.kubernetes {
            info!(uid = actor.map(|it| it.uid), "the config's `kubernetes` section changed");
            self.global_mut().kubernetes = section;
        }
        let moved = self.move_pods(actor);
        match Vec::from_iter(self.pods.obstacles.iter().map(String::as_str)) {
            obstacles if obstacles.is_empty() => Ok(moved),
            obstacles => Err(format!("some pods keep their policy:\n{}", obstacles.join("\n"))),
        }
    }

    /// Gives each pod the policy that the section has for it now. Tried again and again, this also
    /// catches a pod that was being added during a change, and a policy file that came late.
    pub(super) fn move_pods(&mut self, actor: Option<&Actor>) -> Vec<String> {
        let due = self.desired.sandboxes.iter().filter_map(|(name, sandbox)| {
            let pod = sandbox.state.attachment.pod.as_ref()?;
            let offer = self.desired.global.kubernetes.offer(&pod.namespace);
            // A choice that was withdrawn leaves nothing: the default may allow more than it did.
            let given = offer.choose(pod.asked.as_deref()).unwrap_or_default();
            (!offer.exempt && given != pod.given)
                .then(|| (name.clone(), Pod { given, ..pod.clone() }))
        });
        let (mut moved, mut obstacles, mut unreached) =
            (Vec::new(), BTreeSet::new(), BTreeSet::new());
        for (name, pod) in due.collect::<Vec<_>>() {
            let policy = pod.given.clone().unwrap_or_default();
            let Err(refusal) = self.move_pod(&name, pod, actor) else {
                moved.push(name);
                continue;
            };
            let obstacle = refusal.to_string();
            if let Ok(sandbox) = self.desired.sandbox(&name)
                && !self.pods.obstacles.contains(&obstacle)
            {
                error!(sandbox = name, error = obstacle, "a pod keeps its old policy");
                let detail = super::reload::shorten(&obstacle);
                self.parts.journal.append(&sandbox.change(Action::Reject, actor, Some(detail)));
            }
            obstacles.insert(obstacle);
            unreached.insert(policy);
        }
        if unreached != self.desired.global.unreached_policies {
            self.global_mut().unreached_policies = unreached;
        }
        self.pods.obstacles = obstacles;
        moved
    }

    fn move_pod(&mut self, name: &str, pod: Pod, actor: Option<&Actor>) -> Result<(), Refusal> {
        let mut sandbox = self.desired.sandbox(name)?.clone();
        let policy = pod.given.as_deref().unwrap_or("no policy");
        let detail = format!("{policy}, by the config's `kubernetes` section");
        sandbox.state.attachment.policy = pod.given.iter().cloned().map(Layer::Name).collect();
        sandbox.state.attachment.pod = Some(pod);
        let base = self.load(&sandbox.state.attachment.policy, &Actor::default())?;
        let sandbox = self.recompile(AttachedSandbox { base, policy_error: None, ..sandbox })?;
        self.apply(sandbox, Action::Update, actor, Some(detail));
        Ok(())
    }

    fn read_kubernetes_section(&self) -> Result<Kubernetes, String> {
        let (path, bytes) = (&self.config().file, whole_file::read(&self.config().file));
        // Nothing else in the file is followed, so without the section its faults can wait.
        let mentions = |bytes: &Vec<u8>| outgate_common::text::decode(bytes).contains("kubernetes");
        let was_empty = self.desired.global.kubernetes == Kubernetes::default();
        if was_empty && !bytes.as_ref().is_ok_and(mentions) {
            return Ok(Kubernetes::default());
        }
        let bytes = bytes.map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        let section =
            parse_file(path, &bytes).map_err(|it| without_quotes(&it.to_string()))?.kubernetes;
        // Emptying a file is the first step of rewriting it, and would cut every pod off.
        section.or(was_empty.then(Kubernetes::default)).ok_or_else(|| {
            format!("{} lacks it; to map nothing, write `kubernetes: {{}}`", path.display())
        })
    }
}
