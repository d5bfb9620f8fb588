//! `outgate top`: what sandboxes are doing now.
//!
//! It follows the journal, which all gateways write. Gateways that can be asked
//! add what no record says: idle sandboxes, open connections, and the bytes of each second.

mod answering;
mod screen;

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use outgate_api::approval::Question;
use outgate_audit::Reader;
use outgate_audit::query::Filter;
use outgate_audit::query::live::{Board, View};
use outgate_common::runtime::block_on;
use outgate_common::text::{columns, escaped};
use outgate_daemon::Options;
use outgate_runner::Registry;

use crate::log::filter::{self, FilterArgs};
use crate::output::print_whole;
use crate::{control, questions};

#[derive(clap::Args)]
#[command(
    after_help = "Counts start 15 minutes ago, unless --since says otherwise. With --until, \
                        or without a terminal, it prints one view and exits."
)]
pub(crate) struct Args {
    #[command(flatten)]
    filter: FilterArgs,
    /// Print one view as a JSON object, and exit
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(Args { filter, json }: Args, options: &Options) -> anyhow::Result<ExitCode> {
    let mut filter = Filter::from(filter);
    let end = filter.until.unwrap_or_else(Timestamp::now);
    let since = *filter.since.get_or_insert(end.checked_sub(LOOK_BACK).unwrap_or(Timestamp::MIN));
    let is_live =
        !json && filter.until.is_none() && screen::is_possible() && io::stdout().is_terminal();
    let mut watch = Watch {
        reader: filter::open(&filter, options)?,
        filter,
        options,
        board: Board::default(),
        questions: Vec::new(),
        since,
    };
    block_on(async {
        if is_live {
            return screen::run(&mut watch).await;
        }
        // Until the time of asking, or a busy journal would never let the view be printed.
        // A record from after `until` may still tell of what happened before it.
        let asked = end.max(Timestamp::now());
        while watch.read()?.is_some_and(|reached| reached <= asked) {}
        watch.ask_gateways().await;
        let view = watch.view(end);
        if json {
            let mut view = serde_json::to_value(view)?;
            view["questions"] = serde_json::to_value(&watch.questions)?;
            return print_whole(&format!("{view}\n"));
        }
        let rows = watch.questions.iter().map(|it| question_cells(it, end));
        let waiting =
            (!watch.questions.is_empty()).then(|| format!("\n{}", columns(QUESTIONS, rows)));
        print_whole(&(view.text() + &waiting.unwrap_or_default()))
    })
}

struct Watch<'a> {
    reader: Reader,
    filter: Filter,
    options: &'a Options,
    board: Board,
    /// Those that wait for an answer now.
    questions: Vec<Question>,
    since: Timestamp,
}

impl Watch<'_> {
    /// Reads for a moment. If there is more to read, returns the time that it has reached.
    fn read(&mut self) -> anyhow::Result<Option<Timestamp>> {
        let started = Instant::now();
        while let Some(line) = self.reader.next_line()? {
            self.board.add(line, &self.filter);
            if started.elapsed() > READ_FOR {
                return Ok(Some(line.time));
            }
        }
        self.reader.refresh()?;
        Ok(None)
    }

    /// Their figures are of all traffic and of the present, so a filtered view does without. So
    /// does one whose user may read the journal but not the control socket.
    async fn ask_gateways(&mut self) {
        let (registry, filter) = (self.registry(), &self.filter);
        if filter.until.is_some() {
            return;
        }
        let pending = tokio::time::timeout(ASK_FOR, control::pending(&registry)).await;
        self.questions = pending.ok().and_then(Result::ok).unwrap_or_default();
        self.questions.retain(|it| {
            filter.sandbox.as_ref().is_none_or(|name| *name == it.sandbox)
                && filter.label.iter().all(|(key, value)| it.labels.get(key) == Some(value))
        });
        if filter.is_only_time() {
            let asked = control::sandboxes(&registry);
            let answer = tokio::time::timeout(ASK_FOR, asked).await.ok().and_then(Result::ok);
            self.board.update(&answer.unwrap_or_default(), Timestamp::now());
        }
    }

    fn registry(&self) -> Registry {
        Registry::new(&self.options.gateway.runtime_dir)
    }

    fn view(&self, now: Timestamp) -> View<'_> {
        View::of(&self.board, self.since, now, self.reader.damaged_lines())
    }
}

fn question_cells(question: &Question, now: Timestamp) -> [String; 6] {
    let Question { id, sandbox, rule, secrets, cause, .. } = question;
    let exe = cause.process.as_ref().and_then(|it| it.exe.as_deref()).unwrap_or("-");
    let secrets = if secrets.is_empty() { "-".into() } else { secrets.join(",") };
    [rule, id, sandbox, exe, &secrets, &questions::age(question, now)].map(escaped)
}

const QUESTIONS: [&str; 6] = ["ASKS FOR", "ID", "SANDBOX", "PROCESS", "SECRETS", ">WAITING"];

/// Long enough to show the run that just failed, short enough to start at once.
const LOOK_BACK: SignedDuration = SignedDuration::from_mins(15);

/// Keys are answered between reads.
const READ_FOR: Duration = Duration::from_millis(200);

/// A stuck daemon must not freeze the screen.
const ASK_FOR: Duration = Duration::from_secs(2);
