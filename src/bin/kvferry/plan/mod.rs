//! `kvferry plan`: who sends what to whom.

mod collapse;
mod estimate;
mod table;

use crate::deployment::{self, Pair};
use crate::text;
use anyhow::Result;
use estimate::{Estimate, Host};
use kvferry::{Flow, Path, Transport};
use serde_json::{Value, json};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pair: deployment::Flags,
    /// Also estimate a request's transfer time between hosts of this shape, with a GPU for each rank
    #[arg(long, ignore_case = true)]
    host: Option<Host>,
    /// The tokens of that request; 8k is 8192
    #[arg(long, default_value = "8192", value_parser = deployment::tokens, requires = "host")]
    tokens: u64,
    /// Print every flow as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let pair = Pair::load(&args.pair)?;
    let estimate = args.host.map(|host| Estimate::new(&pair, host, args.tokens)).transpose()?;
    if !args.json {
        return text::print(
            table::render(&pair) + &estimate.map_or(String::new(), |estimate| format!("\n\n{estimate}")),
        );
    }
    let flows: Vec<_> = pair.plan.flows.iter().map(with_paths).collect();
    text::print(json!({ "model": pair.model(), "flows": flows, "ack_sets": pair.plan.ack_sets, "estimate": estimate }))
}

fn with_paths(flow: &Flow) -> Value {
    let mut value = json!(flow);
    value["paths"] = json!({
        "loopback_shared": Path::Mapped,
        "loopback": Transport::Loopback.cheaper_path(flow.piece_bytes),
        "tcp": Transport::Tcp.cheaper_path(flow.piece_bytes),
        "efa": Transport::Efa.cheaper_path(flow.piece_bytes),
        "roce": Transport::Roce.cheaper_path(flow.piece_bytes),
    });
    value
}
