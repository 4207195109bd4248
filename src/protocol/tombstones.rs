//! Offers that ended lately. A receive for one fails at once, and a late ACK is not kept for the id's next use.

use super::Ending;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

const MOST: usize = 65_536;

#[derive(Default)]
pub(super) struct Tombstones {
    endings: HashMap<Arc<str>, (Ending, Instant)>,
    oldest_first: VecDeque<(Arc<str>, Instant)>,
}

impl Tombstones {
    pub fn add(&mut self, offer: Arc<str>, ending: Ending, until: Instant) {
        self.endings.insert(offer.clone(), (ending, until));
        self.oldest_first.push_back((offer, until));
        if self.oldest_first.len() > MOST
            && let Some((oldest, until)) = self.oldest_first.pop_front()
            && self.endings.get(&oldest).is_some_and(|&(_, latest)| latest == until)
        {
            self.endings.remove(&oldest);
        }
    }

    /// Returns whether it was there.
    pub fn remove(&mut self, offer: &str) -> bool {
        self.endings.remove(offer).is_some()
    }

    pub fn get(&self, offer: &str, now: Instant) -> Option<Ending> {
        self.endings.get(offer).filter(|&&(_, until)| now < until).map(|&(ending, _)| ending)
    }
}
