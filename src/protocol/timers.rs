//! One deadline for each key.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

pub(super) struct Timers<K> {
    by_key: BTreeMap<K, Instant>,
    by_time: BTreeSet<(Instant, K)>,
}

impl<K> Default for Timers<K> {
    fn default() -> Self {
        Self { by_key: BTreeMap::new(), by_time: BTreeSet::new() }
    }
}

impl<K: Ord + Clone> Timers<K> {
    pub fn set(&mut self, key: &K, at: Instant) {
        self.remove(key);
        self.by_key.insert(key.clone(), at);
        self.by_time.insert((at, key.clone()));
    }

    pub fn remove(&mut self, key: &K) {
        if let Some((key, at)) = self.by_key.remove_entry(key) {
            self.by_time.remove(&(at, key));
        }
    }

    pub fn next(&self) -> Option<Instant> {
        self.by_time.first().map(|&(at, _)| at)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<K> {
        let (_, key) = self.by_time.first().filter(|&&(at, _)| at <= now)?.clone();
        self.remove(&key);
        Some(key)
    }
}
