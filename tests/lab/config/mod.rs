//! The daemon's config: checking it, changing it, and mistakes in it.

mod ceiling;
mod check;
mod reload;
mod rollout;

use std::fs;

use crate::support::guests::{cli, cli_json, name_policy, refusal};
use crate::support::live::*;
use crate::support::*;
