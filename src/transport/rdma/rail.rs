//! One open adapter, with what is registered on it and what is in flight.

use super::nic::{Key, Nic, Operation, Peer, Placement, Span, Verb};
use super::pairing::Ends;
use super::registration::{self, Registered};
use crate::copy::Device;
use crate::error::error;
use crate::memory::{Access, Pool, Space};
use crate::{Result, clock};
use serde::Serialize;
use slab::Slab;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Many packets, so that a path whose MTU is too small fails too.
pub(super) const PROBE_BYTES: u64 = 256 << 10;
/// How many revoked keys are remembered, so that none comes back for the same addresses.
const RETIRED_KEYS: usize = 4096;
/// Five times as long as IP lets a packet live.
const RETIRED_FOR: Duration = Duration::from_secs(600);

/// One of an agent's adapters. The counters cover what this agent posts: reads as a receiver, writes as a sender.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct RailStats {
    /// Its name.
    pub adapter: String,
    /// `false` while it is paired with peers' adapters and none of those pairs works.
    pub up: bool,
    /// The bytes of cache that it has moved.
    pub bytes: u64,
    /// The operations that it was handed for them.
    pub operations: u64,
    /// How often a pair of it has gone down.
    pub failures: u64,
    /// Why a pair of it is down, or empty.
    pub detail: String,
}

#[derive(Clone, Copy)]
pub(super) enum Purpose {
    /// The check at start-up.
    Trial,
    Probe {
        link: u64,
        ends: Ends,
    },
    Move {
        link: u64,
        ends: Ends,
        job: u64,
    },
}

/// An operation, and all that must outlive it.
pub(super) struct Flight {
    pub purpose: Purpose,
    pub verb: Verb,
    pub span: Span,
    pub peer: Peer,
    pub local: Rc<Registered>,
    pub _access: Option<Access>,
}

pub(super) struct Rail {
    /// First, so that it stops before what its operations use is dropped.
    pub nic: Box<dyn Nic>,
    flights: Slab<Flight>,
    pub placement: Placement,
    /// What probes read and write. Nothing depends on its contents.
    pub scratch: Rc<Registered>,
    /// By address.
    pub pool: Vec<Rc<Registered>>,
    retired: VecDeque<(Key, Instant)>,
    /// The bytes in flight.
    pub load: u64,
    pub stats: RailStats,
}

impl Rail {
    pub fn new(placement: Placement, nic: Box<dyn Nic>, scratch: &Arc<Pool>) -> Result<Self> {
        let scratch = Rc::new(register_whole(&*nic, &placement.name, scratch, None, true)?);
        let stats = RailStats { adapter: placement.name.clone(), up: true, ..RailStats::default() };
        Ok(Self {
            nic,
            flights: Slab::new(),
            placement,
            scratch,
            pool: Vec::new(),
            retired: VecDeque::new(),
            load: 0,
            stats,
        })
    }

    pub fn is_idle(&self) -> bool {
        self.flights.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.flights.len() < self.nic.depth()
    }

    /// Returns `false` if it must be tried again later.
    pub fn post(&mut self, flight: Flight, key: &Key) -> Result<bool> {
        let Flight { verb, span, ref peer, ref local, .. } = flight;
        let operation = Operation { verb, peer, span, handle: local.handle, key };
        // SAFETY: the flight holds the peer and the region until `poll` reports it.
        let posted = self.has_room() && unsafe { self.nic.post(self.flights.vacant_key(), &operation)? };
        if posted {
            self.load += span.len;
            self.stats.operations += u64::from(matches!(flight.purpose, Purpose::Move { .. }));
            self.flights.insert(flight);
        }
        Ok(posted)
    }

    /// Returns whether anything happened.
    pub fn poll(&mut self, landed: &mut Vec<(Flight, Result<()>)>) -> bool {
        let mut ended = Vec::new();
        let busy = self.nic.poll(&mut ended) || !ended.is_empty();
        for (flight, result) in
            ended.into_iter().filter_map(|(id, result)| Some((self.flights.try_remove(id)?, result)))
        {
            self.load -= flight.span.len;
            if matches!((flight.purpose, &result), (Purpose::Move { .. }, Ok(()))) {
                self.stats.bytes += flight.span.len;
            }
            landed.push((flight, result));
        }
        busy
    }

    /// Registers a link's staging, under a key that no late write can hold.
    pub fn open_window(
        &mut self,
        staging: &Arc<Pool>,
        device: Option<&dyn Device>,
        writable: bool,
    ) -> Result<Registered> {
        // The staging holds nothing yet, so a late write under one of these does no harm.
        let mut stale = Vec::new();
        while stale.len() < 64 {
            let window = self.try_window(staging, device, writable)?;
            if !writable || !self.is_retired(&window.key) {
                return Ok(window);
            }
            stale.push(window);
        }
        Err(error!(Unavailable, "{} gives out only keys that were revoked", self.placement.name))
    }

    /// Registers staging once. An adapter may give out a revoked key again, so decoys first take those that are next.
    pub fn try_window(&self, staging: &Arc<Pool>, device: Option<&dyn Device>, writable: bool) -> Result<Registered> {
        let (start, spare) = (staging.regions()[0].address, self.scratch.key.range.start);
        let retired = || self.retired.iter().map(|(key, _)| key).filter(|key| writable && key.range.start == start);
        let mut decoys = Vec::new();
        for _ in retired() {
            let decoy = Registered::new(&*self.nic, &self.scratch.pool, spare..spare + 1, None, false)?;
            if retired().all(|key| key.bytes != decoy.key.bytes) {
                break;
            }
            decoys.push(decoy);
        }
        register_whole(&*self.nic, &self.placement.name, staging, device, writable)
    }

    pub fn is_retired(&self, key: &Key) -> bool {
        self.retired.iter().any(|(retired, since)| retired == key && clock::now() < *since + RETIRED_FOR)
    }

    /// Remembers a key that peers may still write with.
    pub fn retire(&mut self, key: &Key) {
        self.retired.retain(|(_, since)| clock::now() < *since + RETIRED_FOR);
        self.retired.truncate(RETIRED_KEYS - 1);
        self.retired.push_front((key.clone(), clock::now()));
    }
}

/// Registers a pool of one region.
fn register_whole(
    nic: &dyn Nic,
    adapter: &str,
    pool: &Arc<Pool>,
    device: Option<&dyn Device>,
    writable: bool,
) -> Result<Registered> {
    let space = pool.regions()[0].space;
    let ranges = registration::ranges(pool, space);
    let registered = Registered::new(nic, pool, ranges[0].clone(), device.filter(|_| space == Space::Gpu), writable);
    let remedy = if space == Space::Gpu {
        ""
    } else {
        ", or lower `staging_bytes`, or free the pool's pages with path \"packed\""
    };
    registered.map_err(|cause| registration::refusal(adapter, &ranges, space, &cause, remedy))
}
