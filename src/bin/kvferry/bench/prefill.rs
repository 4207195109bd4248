//! The prefill's part: it fills and offers requests, and streams the baseline, when the decode asks.

use super::args::Side;
use super::baseline::StreamSource;
use super::channel::{Channel, Message};
use super::geometry::blocks;
use super::job::Job;
use super::ranks::{Rank, Ranks};
use super::summary::Summary;
use anyhow::Result;
use kvferry::Offer;
use std::os::fd::AsFd;

pub fn serve(job: &Job, channel: &mut Channel) -> Result<Summary> {
    serve_with(job, channel, |request| request)
}

/// `values_of` says which request's values a request gets, so that a test can send the wrong ones.
fn serve_with(job: &Job, channel: &mut Channel, values_of: fn(u64) -> u64) -> Result<Summary> {
    channel.agree(job)?;
    let mut ranks = Ranks::open(job, Side::Prefill, channel.local_host()?)?;
    let mut source = StreamSource::default();
    channel.send(&Message::Ready { source: ranks.all[0].pool.agent().identity().into() })?;
    loop {
        match channel.receive()? {
            Message::Offer { round } if round <= job.rounds => {
                ranks.shuffle();
                ranks.all.iter_mut().try_for_each(|rank| fill(job, rank, round, values_of))?;
                ranks.all.iter().try_for_each(|rank| offer(job, rank, round))?;
                channel.send(&Message::Offered)?;
                // The decode is silent until it hears from us, unless it has failed.
                if ranks.wait(Some(channel.as_fd()))?.is_some() {
                    channel.send(&Message::Released)?;
                }
            }
            Message::Stream { bytes } if bytes <= job.round_bytes() => source.stream(job, bytes, channel)?,
            Message::Done(summary) => return Ok(*summary),
            _ => return Err(channel.confused()),
        }
    }
}

fn fill(job: &Job, rank: &mut Rank, round: u64, values_of: fn(u64) -> u64) -> Result<()> {
    rank.pool.edit(|pool| {
        for (request, tables) in job.requests(round).zip(&rank.tables) {
            rank.contents.fill(pool, values_of(request), tables);
        }
    })
}

fn offer(job: &Job, rank: &Rank, round: u64) -> Result<()> {
    for (request, tables) in job.requests(round).zip(&rank.tables) {
        let mut offer = Offer::new(blocks(tables), job.tokens);
        offer.timeout = job.patience();
        rank.pool.agent().offer(&request.to_string(), offer)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::{channel::socket_pair, decode};

    fn run(values_of: fn(u64) -> u64) -> Summary {
        let job = Job::of("--model llama-3.1-8b --tokens 5 --requests 3");
        let [ours, theirs] = socket_pair().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| serve_with(&job, &mut Channel::new(theirs, "decode").unwrap(), values_of).unwrap());
            decode::lead(&job, &mut Channel::new(ours, "prefill").unwrap()).unwrap()
        })
    }

    #[test]
    fn a_timed_request_with_the_bytes_of_the_one_before_is_not_verified() {
        assert!(run(|request| request).figures.verified);
        let stale = run(|request| if request == 2 { 1 } else { request });
        assert!(!stale.figures.verified);
        assert!(stale.fault.unwrap().starts_with("decode rank 0: request 2, tensor"));
    }
}
