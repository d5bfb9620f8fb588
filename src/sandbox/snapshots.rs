//! `outgate snapshot` and `outgate snapshots`.

use std::process::ExitCode;

use outgate_common::text::{self, escaped};
use outgate_runner::{Registry, Shim, Snapshot, Snapshots};
use serde_json::{Value, json};

use crate::control::Output;
use crate::flags::ReasonArg;
use crate::output::conclude;

#[derive(clap::Args)]
pub(crate) struct Take {
    /// The sandbox
    name: String,
    /// The snapshot's name, for --image snapshot:TAG
    tag: String,
    #[command(flatten)]
    pub(super) why: ReasonArg,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
pub(crate) struct Manage {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Remove snapshots; the sandboxes and snapshots that came from them keep their files
    Rm {
        #[arg(required = true, value_name = "TAG")]
        tags: Vec<String>,
    },
}

impl Take {
    pub(super) async fn perform(self, registry: &Registry) -> anyhow::Result<()> {
        let Self { name, tag, output, .. } = &self;
        Shim { registry, name }.snapshot(tag).await?;
        let image = format!("snapshot:{tag}");
        output.show(&json!({ "name": name, "tag": tag, "image": image }), image)
    }
}

impl Manage {
    pub(super) fn perform(self, store: &Snapshots) -> anyhow::Result<ExitCode> {
        if let Some(Command::Rm { tags }) = self.command {
            let failures = tags.iter().filter_map(|tag| store.remove(tag).err());
            return Ok(failures.fold(ExitCode::SUCCESS, |_, error| conclude(Err(error.into()), 1)));
        }
        let all = store.list()?;
        let table = text::columns(["TAG", "OF", "KIND", "CREATED", ">SIZE"], all.iter().map(row));
        self.output.show(&Vec::from_iter(all.iter().map(describe)), table.trim_end().into())?;
        Ok(ExitCode::SUCCESS)
    }
}

fn row(snapshot: &Snapshot) -> [String; 5] {
    let Snapshot { tag, manifest, .. } = snapshot;
    let created = format!("{:.0}", manifest.created);
    [
        tag.clone(),
        escaped(&manifest.sandbox),
        kind(snapshot).into(),
        created,
        text::size(snapshot.size()),
    ]
}

fn describe(snapshot: &Snapshot) -> Value {
    let Snapshot { tag, manifest, .. } = snapshot;
    json!({
        "tag": tag,
        "sandbox": manifest.sandbox,
        "kind": kind(snapshot),
        "created": manifest.created,
        "size": snapshot.size(),
        "layers": manifest.layers,
        "image": manifest.image,
    })
}

fn kind(snapshot: &Snapshot) -> &'static str {
    if snapshot.manifest.microvm { "microvm" } else { "container" }
}
