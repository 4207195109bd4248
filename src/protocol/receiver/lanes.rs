//! Credits: each link has a few lanes, each lane carries one chunk at a time, and receives take turns.
//!
//! A lane's number is also its staging slot on both sides. A lane is reused only after the sender's last word on it,
//! however its request ended, so a late write can land only in a slot that nobody reads.

use crate::Result;
use crate::error::ensure;
use crate::protocol::message::{Chunk, ToSender};
use crate::protocol::{Action, Key, LANES, LinkId, Load};
use std::collections::VecDeque;

/// What is left to fetch of one part in one round.
pub(super) struct Job {
    pub round: usize,
    pub part: usize,
    pub rest: Load,
}

struct Lane {
    chunk: Chunk,
    sender_done: bool,
    receiver_done: bool,
}

pub(super) struct Lanes {
    link: LinkId,
    chunk_bytes: u64,
    lanes: [Option<Lane>; LANES],
    jobs: VecDeque<Job>,
}

impl Lanes {
    pub fn new(link: LinkId, chunk_bytes: u64) -> Self {
        Self { link, chunk_bytes, lanes: Default::default(), jobs: VecDeque::new() }
    }

    pub fn push(&mut self, job: Job) {
        self.jobs.push_back(job);
    }

    pub fn drop_jobs_of(&mut self, key: Key) {
        self.jobs.retain(|job| job.rest.key != key);
    }

    /// Starts a chunk on each free lane.
    pub fn fill(&mut self, actions: &mut Vec<Action>) {
        for (lane, slot) in self.lanes.iter_mut().enumerate() {
            slot.take_if(|lane| lane.sender_done && lane.receiver_done);
            if slot.is_some() {
                continue;
            }
            let Some(mut job) = self.jobs.pop_front() else { return };
            let bytes = job.rest.bytes.start..job.rest.bytes.end.min(job.rest.bytes.start + self.chunk_bytes);
            let chunk = Chunk { ticket: job.rest.key, round: job.round, part: job.part, bytes: bytes.clone() };
            job.rest.bytes.start = bytes.end;
            actions.push(Action::Expect {
                link: self.link,
                lane,
                part: job.part,
                to: Load { bytes, ..job.rest.clone() },
            });
            actions.push(Action::to_sender(self.link, ToSender::Fetch { lane, chunk: chunk.clone() }));
            *slot = Some(Lane { chunk, sender_done: false, receiver_done: false });
            if !job.rest.bytes.is_empty() {
                self.jobs.push_back(job);
            }
        }
    }

    pub fn on_fetched(&mut self, lane: usize) -> Result<()> {
        let state = self.lanes.get_mut(lane).and_then(Option::as_mut);
        let awaited = state.is_some_and(|state| !std::mem::replace(&mut state.sender_done, true));
        ensure!(awaited, Protocol, "the sender answered on lane {lane}, where nothing was asked");
        Ok(())
    }

    /// Returns the chunk whose move has ended.
    pub fn on_moved(&mut self, lane: usize) -> Option<Chunk> {
        let state = self.lanes[lane].as_mut()?;
        state.receiver_done = true;
        Some(state.chunk.clone())
    }
}
