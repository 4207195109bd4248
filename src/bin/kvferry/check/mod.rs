//! `kvferry check`: plans, moves and verifies a request between every pair of some deployments, in this process.

mod whole;

use crate::deployment::{self, Pair, model_help};
use crate::model::Model;
use crate::text::{self, counted, size};
use crate::trial::{self, Job, Load, Place, Ranks, Side};
use anyhow::{Context, Result, bail, ensure};
use itertools::{Itertools, iproduct};
use kvferry::{Config, Layout, Path, Transport};
use std::net::Ipv4Addr;

const STAGING_BYTES: u64 = 1 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// Deployments that serve on both sides. Each is a shape like tp=8,dcp=8, a directory with a layout file for each
    /// rank, or one rank's file
    #[arg(value_name = "SHAPE")]
    both: Vec<String>,
    #[arg(long, help = model_help())]
    model: Option<String>,
    /// In place of those, a deployment that only prefills; repeat it for more
    #[arg(long, value_name = "SHAPE")]
    prefill: Vec<String>,
    /// A deployment that only decodes; repeat it for more
    #[arg(long, value_name = "SHAPE")]
    decode: Vec<String>,
    /// The tokens of each request, like 1,100,8k [default: 1, and enough to pass every block and window]
    #[arg(long, value_delimiter = ',', value_parser = deployment::tokens)]
    tokens: Vec<u64>,
}

pub fn run(args: &Args) -> Result<()> {
    text::show_warnings();
    trial::raise_file_limit();
    // Elsewhere `--prefill tp=2 block=32` is one shape, and here it would quietly be two.
    ensure!(
        args.both.is_empty() || args.prefill.len() + args.decode.len() == 0,
        "{:?} has no --prefill or --decode before it, but others have; write each deployment as one word, \
         like tp=2,block=32 or a directory, and give all of them a flag or none",
        args.both[0]
    );
    let model = args.model.as_deref().map(Model::load).transpose()?;
    let load = |only: &[String], side: &str| -> Result<Vec<_>> {
        ensure!(
            args.both.len() + only.len() > 0,
            "there is no {side}; list shapes or layout directories, like tp=2 tp=4"
        );
        let named = args.both.iter().chain(only).map(|name| {
            let layouts = deployment::layouts(model.as_ref(), std::slice::from_ref(name));
            Ok((name.clone(), layouts.with_context(|| format!("cannot load the {side} {name:?}"))?))
        });
        named.collect()
    };
    let (prefills, decodes) = (load(&args.prefill, "prefill")?, load(&args.decode, "decode")?);
    let mut failed = 0;
    for ((from, prefill), (to, decode)) in iproduct!(&prefills, &decodes) {
        match Pair::new(prefill.clone(), decode.clone()).and_then(|pair| check(&pair, &args.tokens)) {
            Ok(moved) => text::print(format_args!("ok      {from} to {to}: {moved}"))?,
            Err(cause) => {
                failed += 1;
                text::print(format_args!("FAILED  {from} to {to}: {cause:#}"))?;
            }
        }
    }
    let pairs = counted(prefills.len() * decodes.len(), "pair");
    ensure!(failed == 0, "{failed} of {pairs} failed");
    text::print(format_args!("{pairs} verified"))
}

/// Says what has moved.
fn check(pair: &Pair, tokens: &[u64]) -> Result<String> {
    let tokens = if tokens.is_empty() { &[1, telling_tokens(pair)] } else { tokens };
    let (unmoved, mut most) = (whole::check(pair)?, 0);
    for (&tokens, path) in iproduct!(tokens, [Path::Mapped, Path::Packed]) {
        most = most.max(transfer(pair, tokens, path).with_context(|| counted(tokens, "token"))?);
    }
    ensure!(most > 0, "no byte moves; check --tokens, and that the two sides name their tensors alike");
    let unmoved = unmoved
        .first()
        .map(|first| format!("; only one side has {}, like {first:?}", counted(unmoved.len(), "tensor")));
    Ok(format!("{} tokens, up to {}{}", tokens.iter().join(" and "), size(most), unmoved.unwrap_or_default()))
}

/// A count that leaves every window and every rank's first block behind, and ends inside a block.
fn telling_tokens(pair: &Pair) -> u64 {
    let groups = pair.prefill.iter().chain(&pair.decode).flat_map(Layout::groups).filter_map(|group| group.paged());
    let counts = groups.map(|paged| {
        let round =
            paged.interleave.map_or(paged.block_tokens, |share| share.world * share.step.max(paged.block_tokens));
        let past = round.max(paged.window.unwrap_or(0)).min(deployment::MAX_TOKENS);
        (past + round / 2 + 1).max(25).next_multiple_of(paged.tokens_per_row)
    });
    counts.max().unwrap_or(2).min(deployment::MAX_TOKENS)
}

/// Returns the bytes that arrived, all of which are right.
fn transfer(pair: &Pair, tokens: u64, path: Path) -> Result<u64> {
    let mut config = Config::default();
    (config.transport, config.path, config.staging_bytes) = (Transport::Loopback, path, STAGING_BYTES);
    let job = Job::new(pair, Load { tokens, in_flight: 1, rounds: 0 }, config, Place::Shared);
    let (needed, available) = (job.pool_bytes().saturating_add(job.links * STAGING_BYTES), trial::available_bytes());
    ensure!(
        needed <= available,
        "it needs {} of memory and {} is available; lower --tokens",
        size(needed),
        size(available)
    );

    let open = |side| Ranks::open(&job, side, Ipv4Addr::LOCALHOST.into());
    let (mut prefill, mut decode) = (open(Side::Prefill)?, open(Side::Decode)?);
    prefill.offer(0, |request| request)?;
    for (request, by_rank) in decode.receives(0) {
        decode.receive(&request, prefill.source(), by_rank)?;
    }
    let bytes = decode.wait(None)?.iter().flatten().map(|(event, _)| event.report.bytes).sum();
    prefill.wait(None)?;
    decode.verify(0, bytes)?.map_or(Ok(bytes), |fault| bail!("on the {path} path, {fault}"))
}
