//! All ranks of one deployment, in this process.

use super::args::Side;
use super::contents::Contents;
use super::geometry::{Geometry, Tables};
use super::job::Job;
use super::pool::Pool;
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use kvferry::{Ending, Event};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

pub struct Rank<'a> {
    geometry: &'a Geometry,
    pub contents: Contents<'a>,
    pub pool: Pool,
    /// For each request of the current round.
    pub tables: Vec<Tables<'a>>,
}

pub struct Ranks<'a> {
    job: &'a Job,
    side: Side,
    random: fastrand::Rng,
    pub all: Vec<Rank<'a>>,
}

impl<'a> Ranks<'a> {
    /// Starts an agent for each rank, on free ports of `host`.
    pub fn open(job: &'a Job, side: Side, host: IpAddr) -> Result<Self> {
        let mut config = job.config.clone();
        config.listen = SocketAddr::new(host, 0).to_string();
        let open = |geometry| -> Result<_> {
            let pool = Pool::open(geometry, job.place, config.clone())?;
            Ok(Rank { geometry, contents: Contents::new(geometry, &job.supplied), pool, tables: Vec::new() })
        };
        let all: Vec<_> = job.ranks(side).iter().map(open).try_collect()?;
        let cards = all.iter().map(|rank| rank.pool.agent().card()).collect_vec();
        all.iter().try_for_each(|rank| rank.pool.agent().join(&cards))?;
        Ok(Self { job, side, random: fastrand::Rng::with_seed(side as u64), all })
    }

    /// Gives every rank new tables for a round.
    pub fn shuffle(&mut self) {
        for rank in &mut self.all {
            rank.tables = rank.geometry.deal(&mut self.random);
        }
    }

    /// Sleeps until each rank has ended all of a round's requests well, and returns the events as they came. Returns
    /// early if `interrupt` becomes readable.
    pub fn wait(&self, interrupt: Option<BorrowedFd>) -> Result<Option<Vec<(Event, Instant)>>> {
        let agents = self.all.iter().map(|rank| rank.pool.agent());
        let files = agents.clone().map(AsFd::as_fd).chain(interrupt);
        let mut files = files.map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN)).collect_vec();
        // Requests end by their own deadline, so this one never passes unless the library is at fault.
        let limit = 2 * self.job.patience();
        let mut events = Vec::new();
        while events.len() < self.all.len() * self.job.in_flight as usize {
            let timeout = Timespec::try_from(limit)?;
            let ready = rustix::io::retry_on_intr(|| poll(&mut files, Some(&timeout))).context("cannot wait")?;
            ensure!(ready > 0, "no request has ended in {limit:?}");
            let readable = files.iter().map(|file| !file.revents().is_empty());
            if interrupt.is_some() && readable.clone().next_back() == Some(true) {
                return Ok(None);
            }
            for (rank, (agent, _)) in agents.clone().zip(readable).enumerate().filter(|(_, (_, readable))| *readable) {
                while let Some(event) = agent.poll(Duration::ZERO) {
                    events.push((self.successful(rank, event)?, Instant::now()));
                }
            }
        }
        Ok(Some(events))
    }

    fn successful(&self, rank: usize, event: Event) -> Result<Event> {
        let side = if self.side == Side::Prefill { "prefill" } else { "decode" };
        match (event.kind, &event.error) {
            (Ending::Received | Ending::Released, _) => Ok(event),
            (_, Some(error)) => bail!("{side} rank {rank}: {error}"),
            (kind, None) => bail!("{side} rank {rank}: request {} ended as {kind}", event.request),
        }
    }
}
