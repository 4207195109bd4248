//! What a run moves. Each side works it out alike.

use super::geometry::Geometry;
use super::pool::Place;
use crate::deployment::Pair;
use blake2::{Blake2s256, Digest};
use itertools::Itertools;
use kvferry::{Config, Layout};
use std::collections::HashSet;
use std::ops::Range;
use std::time::Duration;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Side {
    Prefill,
    Decode,
}

/// The fields of a [`Job`] of the same names.
pub struct Load {
    pub tokens: u64,
    pub in_flight: u64,
    pub rounds: u64,
}

pub struct Job {
    pub title: String,
    pub model: Option<String>,
    pub tokens: u64,
    pub in_flight: u64,
    /// How many times `in_flight` requests start together, after round 0, which is a warm-up.
    pub rounds: u64,
    pub config: Config,
    pub place: Place,
    /// The pairs of ranks that talk.
    pub links: u64,
    /// The tensors that the prefill has. A decode's optional tensor may not be among them.
    pub supplied: HashSet<String>,
    /// What the two sides must agree on, by name.
    pub terms: Vec<(String, String)>,
    prefill: Vec<Geometry>,
    decode: Vec<Geometry>,
}

impl Job {
    pub fn new(pair: &Pair, Load { tokens, in_flight, rounds }: Load, config: Config, place: Place) -> Self {
        let fit = |side: &[Layout]| side.iter().map(|layout| Geometry::fit(layout, tokens, in_flight)).collect();
        let terms = [
            ("the version of kvferry", env!("CARGO_PKG_VERSION").into()),
            ("--model", pair.model().unwrap_or("unnamed").into()),
            ("--tokens", tokens.to_string()),
            ("--in-flight", in_flight.to_string()),
            ("--requests", (rounds * in_flight).to_string()),
            ("--prefill", fingerprint(&pair.prefill)),
            ("--decode", fingerprint(&pair.decode)),
        ];
        Self {
            title: pair.title(),
            model: pair.model().map(String::from),
            tokens,
            in_flight,
            rounds,
            config,
            place,
            links: pair.plan.flows.iter().map(|flow| (flow.prefill, flow.decode)).unique().count() as u64,
            supplied: pair.prefill.iter().flat_map(Layout::tensors).map(|tensor| tensor.name.clone()).collect(),
            terms: terms.map(|(name, value)| (name.into(), value)).into(),
            prefill: fit(&pair.prefill),
            decode: fit(&pair.decode),
        }
    }

    pub fn ranks(&self, side: Side) -> &[Geometry] {
        match side {
            Side::Prefill => &self.prefill,
            Side::Decode => &self.decode,
        }
    }

    /// The numbers of one round's requests.
    pub fn requests(&self, round: u64) -> Range<u64> {
        round * self.in_flight..(round + 1) * self.in_flight
    }

    /// The most that one round can move.
    pub fn round_bytes(&self) -> u64 {
        self.decode.iter().map(Geometry::used_bytes).fold(0, u64::saturating_add)
    }

    /// The bytes of both sides' pools.
    pub fn pool_bytes(&self) -> u64 {
        self.prefill.iter().chain(&self.decode).map(|rank| rank.bytes).fold(0, u64::saturating_add)
    }

    /// How long any one step may take: a minute, and the time to get through all pools at 10 MB/s.
    pub fn patience(&self) -> Duration {
        Duration::from_secs((60 + self.pool_bytes() / 10_000_000).min(3600))
    }
}

fn fingerprint(layouts: &[Layout]) -> String {
    let digest = Blake2s256::digest(layouts.iter().map(Layout::to_json).join("\n"));
    format!("{} (layout hash {:02x})", crate::text::counted(layouts.len(), "rank"), digest[..4].iter().format(""))
}

#[cfg(test)]
impl Job {
    pub fn of(flags: &str) -> Self {
        let line = ["kvferry", "bench"].into_iter().chain(flags.split_whitespace());
        let crate::Command::Bench(args) = clap::Parser::parse_from(line) else { unreachable!() };
        args.job().unwrap()
    }
}
