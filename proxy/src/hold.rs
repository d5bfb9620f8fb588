//! Holds a connection or a request that the policy has under `ask`, until a person decides.
//!
//! Nothing here allows anything. A hold ends well once the attempt is no longer asked about, and its
//! caller then has it judged as any other, by which time an approval is a grant in the policy.

use std::future::pending;
use std::time::Duration;

use outgate_api::approval::{Cause, Standing, Status};
use outgate_api::record::{Action, Entry, Event};
use outgate_policy::{Ask, Attempt, Decision, Hostname, Judge, Protocol, Reason};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::decide;
use crate::flow::Flow;
use crate::route::Route;

/// What may have to wait.
pub(crate) struct Hold<'a> {
    pub(crate) flow: &'a Flow,
    /// The hold ends when this client leaves, so that an approval sends nothing that it gave up on.
    pub(crate) client: Option<&'a TcpStream>,
    /// Builds the record of a decision on it.
    pub(crate) describe: &'a dyn Fn(&Decision) -> Entry,
}

impl Hold<'_> {
    /// Waits for as long as `ask` gives a rule. An error is a denial, which the caller must record.
    /// Otherwise it returns whether there was anything to wait for.
    pub(crate) async fn wait(&self, ask: impl Fn(&Judge) -> Option<Ask>) -> Result<bool, Decision> {
        let Self { flow, client, .. } = *self;
        let ask = || flow.judge(|judge| Ok(ask(judge).and_then(|ask| ask.rule)));
        let Some(rule) = ask()? else { return Ok(false) };
        let _place = flow.sandbox.held.take().ok_or(Reason::QuestionLimit)?;
        let mut interrupted = Interrupted(Some((self, about(Reason::Unanswered, &rule))));
        let hold = flow.shared().host.load().hold;
        // The question is put even if the client has left. If that fails, it is tried again below.
        self.raise(&rule).await.iter().for_each(|question| self.announce(question));
        let outcome = tokio::select! {
            biased;
            () = has_left(client) => None,
            outcome = self.follow(ask) => Some(outcome),
            () = flow.sandbox.hold_ends(hold) => None,
        };
        interrupted.0 = None;
        outcome.unwrap_or_else(|| Err(about(Reason::Unanswered, &rule))).map(|()| true)
    }

    /// Records that this waits for an earlier question, so that whoever runs its step is told.
    fn announce(&self, question: &Standing) {
        let entry = (self.describe)(&about(Reason::Ask, &question.rule));
        if question.status == Status::Pending
            && self.flow.sandbox.needs_announcing(&question.id, entry.step)
        {
            self.flow.record_denial(Entry {
                event: Event::Approval,
                action: Some(Action::Wait),
                question: Some(question.id.clone()),
                verdict: None,
                reason: None,
                ..entry
            });
        }
    }

    /// Looks again after each change. The rule may become another, or its question be withdrawn.
    async fn follow(
        &self,
        ask: impl Fn() -> Result<Option<String>, Decision>,
    ) -> Result<(), Decision> {
        let mut changes = self.flow.sandbox.changes();
        while let Some(rule) = ask()? {
            match self.raise(&rule).await.map(|question| question.status) {
                Ok(Status::Rejected) => return Err(about(Reason::Rejected, &rule)),
                Ok(_) => drop(changes.changed().await),
                // The supervisor has a later policy than ours, under which it is not asked about.
                Err(Reason::NoRule) if timeout(CATCH_UP, changes.changed()).await.is_ok() => {}
                Err(reason) => return Err(reason.into()),
            }
        }
        Ok(())
    }

    async fn raise(&self, rule: &str) -> Result<Standing, Reason> {
        let Entry { method, path, process, step, .. } = (self.describe)(&Reason::Ask.into());
        let cause = Cause { method, path, process, step, reason: None };
        self.flow.sandbox.raise(&self.flow.shared().supervisor, rule, cause).await
    }
}

/// Holds a connection for which `route` is a denial, if it is asked about, and then has it routed
/// `again`. `names` are those that it may be for.
pub(crate) async fn connection(
    flow: &Flow,
    client: Option<&TcpStream>,
    (names, spoken): (&[Hostname], Protocol),
    route: Result<Route, Decision>,
    again: impl FnOnce() -> Result<Route, Decision>,
) -> Result<Route, Decision> {
    if route.is_ok() || !flow.sandbox.may_ask() {
        return route;
    }
    let hold = Hold { flow, client, describe: &|decision| flow.entry(Event::Connect, decision) };
    let attempt =
        Attempt { connection: Some((flow.destination.port(), spoken)), ..Attempt::default() };
    // It is boxed, so that no other connection carries its size.
    Box::pin(hold.wait(|judge| ask(flow, judge, names, attempt))).await?;
    again()
}

/// The same, for a client that sends no name.
pub(crate) async fn by_pins(
    flow: &Flow,
    client: Option<&TcpStream>,
    spoken: Protocol,
    route: Result<Route, Decision>,
) -> Result<Route, Decision> {
    if route.is_ok() || !flow.sandbox.may_ask() {
        return route;
    }
    let pinned = decide::names_of_destination(flow);
    let again = || decide::by_pins(flow, &pinned, spoken).map_err(|(denial, _)| denial);
    let route = connection(flow, client, (&pinned, spoken), route, again).await?;
    flow.set_host(route.name().map(Hostname::as_str));
    Ok(route)
}

/// Whether the flow's requests to `name` are asked about one by one, and nothing else allows them.
pub(crate) fn is_by_request(flow: &Flow, name: &Hostname, spoken: Protocol) -> bool {
    asked(flow, std::slice::from_ref(name), spoken).is_some_and(|ask| ask.rule.is_none())
}

/// What a person would be asked if the client spoke this protocol to one of `names`.
pub(crate) fn asked(flow: &Flow, names: &[Hostname], spoken: Protocol) -> Option<Ask> {
    let connection = flow.sandbox.may_ask().then_some((flow.destination.port(), spoken))?;
    let attempt = Attempt { connection: Some(connection), ..Attempt::default() };
    flow.judge(|judge| Ok(ask(flow, judge, names, attempt))).ok()?
}

/// Asks about `attempt` for one of `names`, or else for the flow's address. Whichever of them allows
/// it, nobody is asked.
pub(crate) fn ask(flow: &Flow, judge: &Judge, names: &[Hostname], attempt: Attempt) -> Option<Ask> {
    let (port, spoken) = attempt.connection?;
    let refusals = Vec::from_iter(names.iter().map(|name| judge.name(name, port, spoken).err()));
    if judge.address(flow.destination, spoken, names.first()).is_ok()
        || (attempt.request.is_none() && refusals.contains(&None))
    {
        return None;
    }
    let by_name = names.iter().find_map(|name| judge.ask(&Attempt { name: Some(name), ..attempt }));
    by_name.or_else(|| {
        let is_unlisted =
            |it: &Option<Decision>| it.as_ref().is_some_and(|it| it.reason == Reason::NoRule);
        let addresses = &[flow.destination.ip()];
        let attempt = Attempt { addresses, connection: attempt.connection, ..Attempt::default() };
        refusals.iter().all(is_unlisted).then(|| judge.ask(&attempt))?
    })
}

/// A denial that names the rule of its question, by which [advice](crate::sandbox) finds that.
fn about(reason: Reason, rule: &str) -> Decision {
    Decision { rule: Some(rule.into()), ..reason.into() }
}

/// Resolves when the client has closed or reset, whatever of its bytes is still unread.
async fn has_left(client: Option<&TcpStream>) {
    match client {
        // tokio counts a close as priority readiness, and never registers a socket for urgent data.
        Some(client) => drop(client.ready(Interest::PRIORITY | Interest::ERROR).await),
        None => pending().await,
    }
}

/// Records the denial when dropped, so that a hold which is cut short has a record too.
struct Interrupted<'a>(Option<(&'a Hold<'a>, Decision)>);

impl Drop for Interrupted<'_> {
    fn drop(&mut self) {
        if let Some((hold, denial)) = &self.0 {
            let denial = hold.flow.judge(|_| Ok(())).err().unwrap_or_else(|| denial.clone());
            hold.flow.record_denial((hold.describe)(&denial));
        }
    }
}

/// How long a change may take from the supervisor to the worker.
const CATCH_UP: Duration = Duration::from_secs(2);
