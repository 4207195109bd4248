//! Deals a host's adapters out to its GPUs.
//!
//! Every rank works out the same deal from sysfs alone, so ranks spread over the adapters without talking.

use super::pci::{self, Pci};
use super::{Adapter, Choice};
use std::cmp::Reverse;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

/// The fields are in the order of their weight, and less is nearer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Distance {
    front_end: bool,
    shared_bridges: Reverse<usize>,
    other_node: bool,
    /// Beside no GPU, as a storage adapter is. A GPU that has lost its own card does better to borrow a neighbour's.
    stray: bool,
    other_root: bool,
}

/// All of `adapters`, nearest first. Without a `gpu`, those that are near any GPU are near.
pub(super) fn rank<'a>(adapters: &[&'a Adapter], gpus: &[Pci], gpu: Option<&str>) -> Vec<Choice<'a>> {
    let deal = Deal { adapters, gpus };
    let (order, near) = match gpu {
        Some(address) => deal.for_address(address),
        None => deal.for_host(),
    };
    let choice = |(place, index): (usize, usize)| Choice { adapter: adapters[index], near: place < near };
    order.into_iter().enumerate().map(choice).collect()
}

/// A pod lacks the adapters of other pods, and their GPUs with them. So its own GPU is due as many as on the whole host,
/// though it takes none from afar while it has some beside it.
pub(super) fn top_up(choices: &mut [Choice<'_>], gpu: &Pci, due: usize) {
    let has_own = choices.iter().any(|choice| choice.adapter.is_beside(gpu));
    for choice in choices.iter_mut().take(due) {
        choice.near |= !choice.adapter.is_front_end && choice.adapter.is_beside(gpu) == has_own;
    }
}

struct Deal<'a> {
    adapters: &'a [&'a Adapter],
    gpus: &'a [Pci],
}

/// Indexes of adapters, and how many of the first are near.
type Hand = (Vec<usize>, usize);

impl Deal<'_> {
    fn for_host(&self) -> Hand {
        let hands: Vec<_> = (0..self.gpus.len()).map(|gpu| self.for_gpu(gpu)).collect();
        let is_near = |index: &usize| hands.is_empty() || hands.iter().any(|(all, near)| all[..*near].contains(index));
        let (near, far): (Vec<_>, Vec<_>) = (0..self.adapters.len()).partition(is_near);
        ([&near[..], &far].concat(), near.len())
    }

    fn for_address(&self, address: &str) -> Hand {
        let address = pci::normal_address(address);
        if let Some(gpu) = self.gpus.iter().position(|gpu| Some(&gpu.address) == address.as_ref()) {
            return self.for_gpu(gpu);
        }
        // Nothing says where this GPU is, so only its address can set it apart from the others.
        let turn = BuildHasherDefault::<DefaultHasher>::default().hash_one(address) as usize;
        let tiers = self.tiers(&Pci::default());
        let near = tiers.first().map_or(0, |nearest| nearest.len().min(self.fair_share()));
        (tiers.into_iter().flat_map(|tier| rotated(tier, turn)).collect(), near)
    }

    fn for_gpu(&self, index: usize) -> Hand {
        let gpu = &self.gpus[index];
        let mut tiers = self.tiers(gpu).into_iter();
        let Some(nearest) = tiers.next() else { return Hand::default() };
        let distance = self.distance(gpu, nearest[0]);
        // In a pod, the few adapters that are left are the nearest of every GPU, however far away.
        let is_rival = |other: &&Pci| self.tiers(other)[0] == nearest && self.distance(other, nearest[0]) == distance;
        let [place, rivals] = [&self.gpus[..index], self.gpus].map(|gpus| gpus.iter().filter(is_rival).count());
        let [start, end] = [place, place + 1].map(|place| place * nearest.len() / rivals);
        let borrows = distance.shared_bridges.0 == 0 && !distance.stray;
        let near = (end - start).clamp(1, if borrows { self.fair_share() } else { usize::MAX });
        let far = tiers.flat_map(|tier| rotated(tier, index * self.fair_share()));
        (rotated(nearest, start).into_iter().chain(far).collect(), near)
    }

    fn fair_share(&self) -> usize {
        (self.adapters.len() / self.gpus.len().max(1)).max(1)
    }

    /// The adapters in groups of equal distance, nearest first.
    fn tiers(&self, gpu: &Pci) -> Vec<Vec<usize>> {
        let mut all: Vec<_> = (0..self.adapters.len()).map(|index| (self.distance(gpu, index), index)).collect();
        all.sort();
        all.chunk_by(|a, b| a.0 == b.0).map(|tier| tier.iter().map(|(_, index)| *index).collect()).collect()
    }

    fn distance(&self, gpu: &Pci, adapter: usize) -> Distance {
        let (nowhere, front_end) = (Pci::default(), self.adapters[adapter].is_front_end);
        let adapter = self.adapters[adapter].pci.as_ref().unwrap_or(&nowhere);
        let shared = gpu.shared_ancestry(adapter);
        Distance {
            front_end,
            shared_bridges: Reverse(shared.saturating_sub(1)),
            other_node: gpu.numa.is_none() || gpu.numa != adapter.numa,
            stray: !self.gpus.iter().any(|gpu| gpu.is_beside(adapter)),
            other_root: shared == 0,
        }
    }
}

fn rotated(mut tier: Vec<usize>, turn: usize) -> Vec<usize> {
    let turn = turn % tier.len();
    tier.rotate_left(turn);
    tier
}
