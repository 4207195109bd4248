//! Offers that ended lately. A receive for one fails at once, and a late ACK is not kept for the id's next use.

use super::Ending;
use super::message::Attempt;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

const MOST: usize = 65_536;

#[derive(Default)]
pub(super) struct Tombstones {
    endings: HashMap<Arc<str>, (Ending, Attempt, Instant)>,
    oldest_first: VecDeque<(Arc<str>, Instant)>,
}

impl Tombstones {
    pub fn add(&mut self, offer: Arc<str>, ending: Ending, attempt: Attempt, until: Instant) {
        self.endings.insert(offer.clone(), (ending, attempt, until));
        self.oldest_first.push_back((offer, until));
        if self.oldest_first.len() > MOST
            && let Some((oldest, until)) = self.oldest_first.pop_front()
            && self.endings.get(&oldest).is_some_and(|&(.., latest)| latest == until)
        {
            self.endings.remove(&oldest);
        }
    }

    /// Returns whether it was there.
    pub fn remove(&mut self, offer: &str) -> bool {
        self.endings.remove(offer).is_some()
    }

    /// How the offer ended, unless `attempt` is known to be another one, whose offer may yet come.
    pub fn get(&self, offer: &str, attempt: Option<Attempt>, now: Instant) -> Option<Ending> {
        let &(ending, ended, until) = self.endings.get(offer)?;
        (now < until && attempt.is_none_or(|attempt| attempt == ended)).then_some(ending)
    }
}
