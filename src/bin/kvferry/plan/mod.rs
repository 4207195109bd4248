//! `kvferry plan`: who sends what to whom.

mod collapse;
mod table;

use crate::deployment::{self, Pair};
use crate::text;
use anyhow::Result;
use kvferry::{Flow, Path, Transport};
use serde_json::{Value, json};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pair: deployment::Flags,
    /// Print every flow as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let pair = Pair::load(&args.pair)?;
    if !args.json {
        return text::print(table::render(&pair));
    }
    let flows: Vec<_> = pair.plan.flows.iter().map(with_paths).collect();
    text::print(json!({ "model": pair.model(), "flows": flows, "ack_sets": pair.plan.ack_sets }))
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
