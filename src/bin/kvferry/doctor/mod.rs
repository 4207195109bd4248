//! `kvferry doctor`: what this host has, and what is wrong with it.

use crate::text;
use anyhow::{Result, ensure};
use kvferry::doctor::Host;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Args {
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Examine a recorded host instead of this one
    #[arg(long, value_name = "DIR")]
    sysfs: Option<PathBuf>,
    /// Also save what was read in a new or empty folder, for a bug report
    #[arg(long, value_name = "DIR")]
    record: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let host = Host::open(args.sysfs.as_deref())?;
    let report = host.report();
    if let Some(folder) = &args.record {
        host.record(folder)?;
        text::note(format!("recorded in {0}; `kvferry doctor --sysfs {0}` reads it", folder.display()));
    }
    text::print(if args.json { serde_json::to_string(&report)? } else { report.to_string() })?;
    ensure!(report.problems() == 0, "found {}", text::counted(report.problems(), "problem"));
    Ok(())
}
