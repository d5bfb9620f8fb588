//! `outgate approvals`, `approve` and `reject`, over the daemon and every on-demand gateway.

use std::collections::HashMap;
use std::io::{Write, stdout};
use std::time::Duration;

use futures_util::future::join_all;
use jiff::Timestamp;
use outgate_api::actor::Claim;
use outgate_api::approval::{Answer, Question, Status};
use outgate_api::client::{self, Client};
use outgate_runner::Registry;
use tokio::time::sleep;

use super::{Output, everywhere};
use crate::questions;

#[derive(clap::Args)]
pub(crate) struct List {
    /// Go on, and show each question as it comes and as it ends
    #[arg(short, long)]
    follow: bool,
    #[command(flatten)]
    output: Output,
}

impl List {
    pub(super) async fn perform(self, registry: &Registry) -> anyhow::Result<()> {
        if self.follow {
            return self.follow(registry).await;
        }
        let (all, now) = (pending(registry).await?, Timestamp::now());
        let text = Vec::from_iter(all.iter().map(|it| questions::describe(it, now))).join("\n");
        let end = match all.is_empty() {
            true => "no question is waiting",
            false => "\nanswer with `outgate approve ID [--for DURATION]` or `outgate reject ID`",
        };
        self.output.show(&all, text + end)
    }

    /// On-demand gateways come and go, and a daemon restarts, so this asks them all again and again.
    async fn follow(self, registry: &Registry) -> anyhow::Result<()> {
        let mut known = HashMap::<String, Question>::new();
        loop {
            let all = match pending(registry).await {
                Ok(all) => all,
                Err(client::Error::NoDaemon(_)) => Vec::new(),
                Err(client::Error::Broken(_)) => known.values().cloned().collect(),
                Err(error) => return Err(error.into()),
            };
            let ended = known.extract_if(|id, _| all.iter().all(|it| it.id != *id));
            for (id, last) in Vec::from_iter(ended) {
                let gone = Question { status: Status::Withdrawn, ..last };
                self.print(&find(registry, &id).await.map_or(gone, |(_, question)| question))?;
            }
            for question in all {
                if known.insert(question.id.clone(), question.clone()).as_ref() != Some(&question) {
                    self.print(&question)?;
                }
            }
            sleep(POLL).await;
        }
    }

    fn print(&self, question: &Question) -> std::io::Result<()> {
        let text = match question.status {
            _ if self.output.json => serde_json::to_string(question)?,
            Status::Pending => questions::describe(question, Timestamp::now()),
            _ => questions::outcome(question) + "\n",
        };
        writeln!(stdout(), "{text}")
    }
}

/// The questions that wait, the oldest first.
pub(crate) async fn pending(registry: &Registry) -> Result<Vec<Question>, client::Error> {
    let mut all = everywhere(registry, Client::questions).await?;
    all.sort_by_key(|question| question.asked);
    Ok(all)
}

pub(crate) async fn answer(
    registry: &Registry,
    id: &str,
    answer: Answer,
    claim: Claim,
) -> Result<Question, client::Error> {
    find(registry, id).await?.0.acting_for(claim).answer(id, answer).await
}

/// The gateway that has a question. If none has, the error is that of one which is running.
async fn find(registry: &Registry, id: &str) -> Result<(Client, Question), client::Error> {
    let ask =
        async |gateway: Client| gateway.question(id).await.map(|question| (gateway, question));
    let (first, others) = tokio::join!(
        ask(registry.daemon()),
        join_all(registry.on_demand_gateways().into_iter().map(ask))
    );
    others.into_iter().fold(first, |best, next| match (&best, &next) {
        (Err(_), Ok(_)) | (Err(client::Error::NoDaemon(_)), Err(client::Error::Refused(_))) => next,
        _ => best,
    })
}

/// A person takes it for at once.
const POLL: Duration = Duration::from_millis(200);
