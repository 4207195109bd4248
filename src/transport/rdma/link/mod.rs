//! A link as the fabric's thread sees it: pairs of rails, a staging pool, and the jobs that wait for them.

mod health;
mod job;
mod pair;
mod posting;

pub(super) use health::{BLOCKED, Note};
pub(super) use job::Job;
pub(super) use pair::{Keys, unanswered};

use super::engine::Resources;
use super::face::RailFace;
use super::nic::Verb;
use super::pairing::Ends;
use crate::copy::Done;
use crate::error::error;
use crate::memory::{Pool, Space};
use crate::protocol::LANES;
use crate::transport::Tell;
use crate::{Error, Result};
use pair::Pair;
use parking_lot::Mutex;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

#[derive(Clone, Copy)]
pub(super) struct Role {
    /// Whether this end is the one that reads or writes.
    pub posts: bool,
    pub verb: Verb,
    /// Whether both ends' adapters do that themselves.
    pub on_device: bool,
    pub abortable: bool,
    pub timeout: Duration,
}

impl Role {
    /// Whether a posted operation ends without the peer's processor. Only such a one may use the pool.
    pub fn ends_alone(self) -> bool {
        self.on_device || self.abortable
    }

    pub fn is_written(self) -> bool {
        !self.posts && self.verb == Verb::Write
    }
}

/// Hears how each probe went, while the link is being set up.
pub(super) type Verdicts = crossbeam_channel::Sender<(Ends, Result<()>)>;

/// Whether a late write may have reached the staging. It is locked while one could, and nobody would know yet.
pub(super) type Trust = Arc<Mutex<Result<()>>>;

pub(super) struct Link {
    id: u64,
    role: Role,
    pairs: BTreeMap<Ends, Pair>,
    verdicts: Option<Verdicts>,
    /// Notes wait until the progress thread has taken the link over.
    tell: Result<Tell, Vec<Note>>,
    staging: Option<Arc<Pool>>,
    jobs: BTreeMap<u64, Job>,
    next_job: u64,
    /// The jobs that have spans left, in turn.
    turns: VecDeque<u64>,
    /// What the first of them has posted in this turn.
    turn_bytes: u64,
    /// Since when jobs have waited with no pair up.
    stranded_since: Option<Instant>,
    /// On the end that is written, the operations that each lane's chunk took.
    written: [u64; LANES],
    /// Why its staging can never be trusted again.
    broken: Option<Error>,
    pub trust: Trust,
}

impl Link {
    pub fn new(id: u64, role: Role, verdicts: Verdicts) -> Self {
        Self {
            id,
            role,
            pairs: BTreeMap::new(),
            verdicts: Some(verdicts),
            tell: Err(Vec::new()),
            staging: None,
            jobs: BTreeMap::new(),
            next_job: 0,
            turns: VecDeque::new(),
            turn_bytes: 0,
            stranded_since: None,
            written: [0; LANES],
            broken: None,
            trust: Arc::new(Mutex::new(Ok(()))),
        }
    }

    /// The end that posts starts to probe the pair at once.
    pub fn add_pair(&mut self, resources: &mut Resources, ends: Ends, tier: usize, theirs: RailFace) -> Result<()> {
        let own = ends[usize::from(!self.role.posts)];
        let rail = &mut resources.rails[own];
        let name = format!("{} to {}", rail.placement.name, theirs.placement.name);
        let mut pair = Pair::new(own, name, tier, rail.nic.connect(&theirs.address)?, theirs.scratch);
        pair.next_step = self.role.posts.then(|| (Verb::Write, crate::clock::now()));
        self.pairs.entry(ends).or_insert(pair);
        Ok(())
    }

    /// Keeps only `chosen`, and returns each one's fault.
    pub fn settle(&mut self, resources: &mut Resources, chosen: &[Ends]) -> Vec<(Ends, Option<Error>)> {
        for (_, pair) in self.pairs.extract_if(.., |ends, _| !chosen.contains(ends)) {
            resources.rails[pair.rail].nic.abort(&pair.peer);
        }
        (self.verdicts, resources.health_changed) = (None, true);
        self.pairs.iter().map(|(&ends, pair)| (ends, pair.fault.clone())).collect()
    }

    /// On the end that does not post: takes the other's word for which pairs there are, and how they fare.
    pub fn adopt(&mut self, resources: &mut Resources, faults: Vec<(Ends, Option<Error>)>) {
        self.settle(resources, &faults.iter().map(|&(ends, _)| ends).collect::<Vec<_>>());
        for (ends, fault) in faults {
            self.pairs.entry(ends).and_modify(|pair| (pair.fault, pair.next_step) = (fault, None));
        }
    }

    pub fn set_staging(&mut self, resources: &mut Resources, staging: Arc<Pool>) -> Result<()> {
        for pair in self.pairs.values_mut() {
            let rail = &mut resources.rails[pair.rail];
            match rail.open_window(&staging, resources.device.as_deref(), self.role.is_written()) {
                Ok(window) => pair.window = Some(Rc::new(window)),
                // A dead adapter may refuse this too, and the others must still serve.
                Err(_) if pair.fault.is_some() => pair.fenced = true,
                Err(error) => return Err(error),
            }
        }
        self.staging = Some(staging);
        Ok(())
    }

    /// In the order of the pairs, which both ends share.
    pub fn keys(&self, resources: &Resources, with_pool: bool) -> Vec<Keys> {
        let keys = |pair: &Pair| Keys {
            staging: pair.window.as_ref().map(|window| window.key.clone()),
            pool: resources.rails[pair.rail]
                .pool
                .iter()
                .filter(|_| with_pool)
                .map(|window| window.key.clone())
                .collect(),
        };
        self.pairs.values().map(keys).collect()
    }

    pub fn set_keys(&mut self, keys: Vec<Keys>) {
        let staged = keys.iter().any(|keys| keys.staging.is_some());
        for (pair, keys) in self.pairs.values_mut().zip(keys) {
            pair.fenced |= staged && keys.staging.is_none();
            pair.theirs = keys;
        }
    }

    pub fn attach(&mut self, tell: Tell) {
        self.broken.iter().for_each(|error| tell(Err(error.clone())));
        if let Err(waiting) = std::mem::replace(&mut self.tell, Ok(tell)) {
            waiting.into_iter().for_each(|note| self.say(note));
        }
    }

    fn say(&mut self, note: Note) {
        match &mut self.tell {
            Ok(tell) => tell(Ok(postcard::to_stdvec(&note).expect("a note is plain data"))),
            Err(waiting) => waiting.push(note),
        }
    }

    /// The sender's word that a lane's chunk is written. Every fence that it asked for before has been made.
    pub fn landed(&mut self, resources: &mut Resources, lane: usize, result: Result<()>, done: Done) {
        let on_gpu = self.staging.as_ref().is_some_and(|staging| staging.regions()[0].space == Space::Gpu);
        let result = self.broken.clone().map_or(result, Err).and_then(|()| resources.show_writes(on_gpu));
        let operations = std::mem::take(&mut self.written[lane]);
        resources.finished.push((done, result.map(|()| operations)));
    }

    /// Each pair's rail, and its name and fault if it is down.
    pub fn health(&self) -> impl Iterator<Item = (usize, Option<String>)> {
        let settled = self.pairs.values().filter(|_| self.verdicts.is_none());
        settled.map(|pair| (pair.rail, pair.fault.as_ref().map(|fault| format!("{}: {fault}", pair.name))))
    }

    /// Fences the staging. Returns it if the peer's emulated operations may still reach it.
    pub fn close(mut self, resources: &mut Resources) -> Option<Arc<Pool>> {
        for ends in self.pairs.keys().copied().collect::<Vec<_>>() {
            resources.rails[self.pairs[&ends].rail].nic.abort(&self.pairs[&ends].peer);
            if self.role.is_written() {
                self.fence(resources, ends);
            }
        }
        resources.health_changed = true;
        self.staging.filter(|_| !self.role.posts && !self.role.on_device)
    }

    /// Fails every job, and has the agent drop the link now, so that the next request connects afresh.
    fn give_up(&mut self, resources: &mut Resources, cause: &Error) {
        let error = self.broken.get_or_insert(error!(PeerLost, "{cause}"));
        self.tell.iter().for_each(|tell| tell(Err(error.clone())));
        self.turns.clear();
        resources
            .finished
            .extend(std::mem::take(&mut self.jobs).into_values().map(|job| (job.done, Err(error.clone()))));
    }
}
