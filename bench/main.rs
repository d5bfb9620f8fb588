//! Measures the gateway in the lab and prints a Markdown table. `docs/performance.md` has the method.

mod bare;
mod chart;
mod contestant;
mod load;
mod measures;
mod nginx;
mod origin;
mod peers;
mod rig;
mod rounds;
mod server;
mod table;
mod usage;
mod wire;

use anyhow::{Context, Result};
use clap::Parser;
use clap::builder::PossibleValuesParser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

#[derive(Parser)]
#[command(name = "make bench", about = "Measures the gateway in the lab")]
struct Args {
    /// What to measure [default: everything]
    #[arg(value_parser = PossibleValuesParser::new(measures::ALL.iter().map(|(name, _)| name)))]
    measures: Vec<String>,
    /// How many rounds count, after one that warms up
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// The journal's length in `journal` and `export`; `query` also reads ten times as many
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u64).range(10_000..))]
    records: u64,
    /// TCP congestion control for the lab's guests, host and origin [default: the machine's]
    #[arg(long, value_name = "NAME")]
    congestion: Option<String>,
    /// Measure this program instead of the one just built
    #[arg(long, default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/target/release/outgate"))]
    outgate: std::path::PathBuf,
    /// Race only these, where the choice is among proxies of TLS [default: all]
    #[arg(long, value_delimiter = ',', value_name = "NAMES")]
    #[arg(value_parser = PossibleValuesParser::new(contestant::ALL.iter().map(|(name, _)| name)))]
    contestants: Vec<String>,
    /// Also draw the comparisons with peers, as SVG
    #[arg(long, value_name = "FILE")]
    chart: Option<std::path::PathBuf>,
    /// Print one JSON object a row
    #[arg(long)]
    json: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })
        .context("cannot raise the limit on descriptors")?;

    let congestion = args.congestion.map_or_else(usage::congestion_control, Ok)?;
    let setup = rig::Setup {
        outgate: args.outgate,
        rounds: args.rounds.into(),
        records: args.records,
        congestion,
        contestants: args.contestants,
    };
    let load_before = usage::load_average()?;
    if !args.json {
        println!("{}", table::HEADER);
    }
    let mut rows = Vec::new();
    for (name, measure) in measures::ALL {
        if args.measures.is_empty() || args.measures.iter().any(|chosen| chosen == name) {
            for row in measure(&setup).with_context(|| format!("cannot measure `{name}`"))? {
                println!("{}", if args.json { serde_json::to_string(&row)? } else { row.line() });
                rows.push(row);
            }
        }
    }
    if let Some(file) = args.chart {
        std::fs::write(file, chart::draw(&rows)?).context("cannot write the chart")?;
    }
    eprintln!(
        "\n{}; {}; {} rounds; load average {load_before} before, {} after.",
        usage::machine()?,
        setup.congestion,
        setup.rounds,
        usage::load_average()?
    );
    Ok(())
}
