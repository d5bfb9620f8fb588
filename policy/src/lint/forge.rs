//! A forge's API that can change refs, beside a `git` rule that limits pushes to that forge.

use super::cover::sample;
use super::overlap::Overlaps;
use super::{Lint, LintHit};
use crate::body::{Body, Call, CallKind};
use crate::guard::Guard;
use crate::judge::Judge;
use crate::name::Hostname;
use crate::policy::Policy;
use crate::read::Parsed;
use crate::requests::Request;
use crate::rule::{Effect, Rule, Target};
use crate::verdict::Protocol;

impl Overlaps<'_> {
    /// A request that the policy allows, and that gets round the `git` of this live allow.
    pub(super) fn open_forge_api(&self, rule: &Rule) -> Option<LintHit> {
        let (Target::Host(pattern), Some(entry)) = (&rule.target, rule.git().first()) else {
            return None;
        };
        let (forge, repo) = (sample(pattern)?, entry.repo.sample());
        let port = *rule.ports.ranges().next()?.start();
        let own_api = PREFIXES.iter().find_map(|prefix| self.write_to(&forge, port, prefix, &repo));
        let (by, request) =
            own_api.or_else(|| self.write_to(&self.api_host(&forge)?, 443, "", &repo))?;
        let message = format!("{by} allows {request}, which changes refs round this `git` rule");
        Some(Lint::Bypass.risk(message, "list the API's requests with `http` and `graphql`"))
    }

    /// The forge's second host, if it is known to have one, or a rule names one.
    fn api_host(&self, forge: &Hostname) -> Option<Hostname> {
        let api = Hostname::from_wire(format!("api.{forge}").as_bytes()).ok()?;
        let is_named =
            |rule: &&Rule| matches!(&rule.target, Target::Host(it) if *it.base == *api.as_str());
        let is_known = ["github.com", "bitbucket.org"].contains(&forge.as_str())
            || forge.as_str().ends_with(".ghe.com");
        (is_known || self.allow.for_name(&api, self.now).iter().any(is_named)).then_some(api)
    }

    /// The rule that lets one of the known writes reach `host`, and that write.
    fn write_to(
        &self,
        host: &Hostname,
        port: u16,
        prefix: &str,
        repo: &str,
    ) -> Option<(String, String)> {
        let near = |set: &crate::index::RuleSet| {
            set.for_name(host, self.now).into_iter().cloned().collect::<Vec<_>>()
        };
        let deny = [near(&self.deny), near(&self.filters)].concat();
        let policy = Policy::new(Parsed { allow: near(&self.allow), deny, ..Parsed::default() });
        let judge =
            Judge { policy: &policy, ceiling: None, guard: &Guard::default(), now: self.now };
        let rest = WRITES.iter().map(|&(method, path)| (method, path, None));
        let graphql = MUTATIONS.iter().map(|&field| ("POST", "/graphql", Some(field)));
        graphql.chain(rest).find_map(|(method, path, field)| {
            let path = format!("{prefix}{}", path.replace("REPO", repo));
            let path = path.replace("PROJECT", &repo.replace('/', "%2F"));
            let call = field.map(|it| Call::new(CallKind::Mutation, it));
            let body = Body::supposed(call.as_slice(), true);
            let request = Request { method, path: &path, body: Some(&body), ..Request::default() };
            let allowed = judge.request(host, port, Protocol::Tls, &request).ok()?;
            let rule = policy.allow.all().iter().find(|it| it.label == allowed.decision.rule)?;
            let call = call.map(|it| format!(" ({it})")).unwrap_or_default();
            Some((self.cite(rule, Effect::Allow), format!("{method} {host}{path}{call}")))
        })
    }
}

/// Where GitHub Enterprise, GitLab and Gitea have their APIs on the forge's own host.
const PREFIXES: [&str; 4] = ["/api", "/api/v3", "/api/v4", "/api/v1"];
/// Those of GitHub and Gitea, of GitLab, and of Bitbucket.
const WRITES: [(&str, &str); 9] = [
    ("POST", "/repos/REPO/git/refs"),
    ("PATCH", "/repos/REPO/git/refs/heads/main"),
    ("PUT", "/repos/REPO/contents/x"),
    ("POST", "/repos/REPO/merges"),
    ("PUT", "/repos/REPO/pulls/1/merge"),
    ("POST", "/projects/PROJECT/repository/commits"),
    ("POST", "/projects/1/repository/commits"),
    ("PUT", "/projects/1/merge_requests/1/merge"),
    ("POST", "/2.0/repositories/REPO/src"),
];
/// Those of GitHub, and of GitLab.
const MUTATIONS: [&str; 10] = [
    "createCommitOnBranch",
    "createRef",
    "updateRef",
    "updateRefs",
    "deleteRef",
    "mergeBranch",
    "mergePullRequest",
    "commitCreate",
    "createBranch",
    "mergeRequestAccept",
];
