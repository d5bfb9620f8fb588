//! A question in words, for every command that shows one. All of it is printable ASCII.

use jiff::Timestamp;
use outgate_api::actor::Actor;
use outgate_api::approval::{Cause, Question, Status};
use outgate_common::text::{self, escaped};

/// All that a person needs to decide, on several lines. The rule is last, beside the answer.
pub(crate) fn describe(question: &Question, now: Timestamp) -> String {
    let Question { id, sandbox, labels, cause, secrets, entry, rule, .. } = question;
    let Cause { method, path, process, step, reason } = cause;
    let join = |items: Vec<String>| Some(items.join(", ")).filter(|text| !text.is_empty());
    let process = process.iter().map(|it| {
        format!("{} (pid {})", it.exe.as_deref().map_or("unknown".into(), short), it.pid)
    });
    let rows = [
        (
            "labels",
            join(labels.iter().map(|(key, value)| escaped(&format!("{key}={value}"))).collect()),
        ),
        ("process", join(process.chain(step.map(|step| format!("step {step}"))).collect())),
        (
            "request",
            method.as_ref().zip(path.as_ref()).map(|(it, path)| short(&format!("{it} {path}"))),
        ),
        ("it says", reason.as_deref().map(|reason| format!("\"{}\"", short(reason)))),
        ("ask entry", Some(escaped(entry))),
        (
            "secrets",
            join(secrets.iter().map(|it| escaped(it)).collect())
                .map(|it| it + " would come into reach"),
        ),
        ("would allow", Some(escaped(rule))),
    ];
    let rows = rows.into_iter().filter_map(|(name, text)| Some(format!("  {name:12}{}\n", text?)));
    let heading =
        format!("{id}: {sandbox} asks for {}, {} ago", destination(question), age(question, now));
    escaped(&heading) + "\n" + &String::from_iter(rows)
}

/// What has become of it, on one line.
pub(crate) fn outcome(question: &Question) -> String {
    let Question { id, sandbox, rule, .. } = question;
    let by = question.answered_by.as_ref().map(Actor::name).unwrap_or_default();
    let until = question.expires.map(|expires| format!(" until {expires:.0}")).unwrap_or_default();
    escaped(&match (question.status, &question.detail) {
        (Status::Pending, _) => format!("{id}: {sandbox} still asks for {rule}"),
        (Status::Approved, _) => {
            format!("{id}: {by} approved it; {sandbox} is granted {rule}{until}")
        }
        (Status::Rejected, _) => format!("{id}: {by} rejected it; {sandbox} is refused {rule}"),
        (Status::Withdrawn, None) => format!("{id}: it was withdrawn"),
        (Status::Withdrawn, Some(why)) => format!("{id}: it was withdrawn: {why}"),
    })
}

pub(crate) fn destination(Question { host, port, .. }: &Question) -> String {
    escaped(&if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
}

pub(crate) fn age(question: &Question, now: Timestamp) -> String {
    let seconds = u64::try_from(now.duration_since(question.asked).as_secs()).unwrap_or(0);
    text::duration(seconds.max(1) * 1000)
}

/// The sandbox must not be able to push the rest off the screen.
fn short(text: &str) -> String {
    let text = escaped(text);
    text.get(..MAX_SHOWN).map_or(text.clone(), |start| format!("{start}..."))
}

const MAX_SHOWN: usize = 300;
