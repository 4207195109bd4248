//! How much of an offer may be read.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// For each of a sender's tensors, the tokens that are computed. It never goes back.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Progress {
    floor: u64,
    ahead: BTreeMap<usize, u64>,
}

impl Progress {
    /// The count of a tensor that will not change again.
    pub const WHOLE: u64 = u64::MAX;

    pub fn whole() -> Self {
        Self { floor: Self::WHOLE, ahead: BTreeMap::new() }
    }

    pub fn new(counts: &[u64]) -> Self {
        let floor = counts.iter().copied().min().unwrap_or(Self::WHOLE);
        Self { floor, ahead: counts.iter().copied().enumerate().filter(|&(_, count)| count > floor).collect() }
    }

    pub fn of(&self, tensor: usize) -> u64 {
        self.ahead.get(&tensor).copied().unwrap_or(self.floor)
    }

    pub fn is_whole(&self) -> bool {
        self.floor == Self::WHOLE
    }
}
