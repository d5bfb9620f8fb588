//! `--image` and `outgate image`, with images that the tests build.

pub(crate) mod build;
mod cache;
mod layers;
mod network;
mod registry;
mod running;
mod trust;

use outgate_lab::Command;
use serde_json::Value;

use crate::support::*;

/// `outgate`, with the lab's Docker configuration and none of the machine's proxies.
fn outgate(lab: &Lab, args: &[&str]) -> Command {
    without_proxy(lab.outgate()).env("DOCKER_CONFIG", lab.path("docker")).args(args)
}

fn without_proxy(command: Command) -> Command {
    let names = ["all_proxy", "https_proxy", "http_proxy"];
    names.iter().fold(command, |command, name| {
        command.with(|it| it.env_remove(name).env_remove(name.to_uppercase()))
    })
}

fn run(lab: &Lab, image: &str) -> Command {
    outgate(lab, &["run", "--image", image])
}

fn pull(lab: &Lab, image: &str) -> Command {
    outgate(lab, &["image", "pull", image])
}

/// The images that `outgate image list` or `prune` reports.
fn report(lab: &Lab, args: &[&str]) -> Result<Vec<Value>> {
    Ok(serde_json::from_str(&outgate(lab, &["image", "--json"]).args(args).read()?)?)
}

#[track_caller]
fn assert_complains(command: Command, complaint: &str) {
    let output = command.output().expect("outgate starts");
    assert!(matches!(output.status.code(), Some(2 | 125)), "{output:?}");
    assert_contains(&String::from_utf8_lossy(&output.stderr), complaint);
}
