//! Simulated adapters. They move real bytes in pieces and in any order, and land a failed write again whenever its key
//! is valid.

use crate::Result;
use crate::error::error;
use crate::transport::rdma::nic::{Abilities, Key, Memory, Nic, Operation, Peer, Region, Rest, Span, Verb};
use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;
use std::rc::Rc;
use std::time::Duration;

/// How long an operation goes unanswered before it fails.
pub(crate) const GIVE_UP: Duration = Duration::from_millis(100);
pub(super) const LARGEST: u64 = 256;
const LATE_WRITES: usize = 16;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Keys {
    Fresh,
    LowestFree,
    /// Any of the lowest few, so that no decoy can tell which comes next.
    Erratic,
}

#[derive(Default)]
struct Adapter {
    regions: BTreeMap<u64, (Range<u64>, bool)>,
    registrations: u64,
    down_until: Duration,
    ended: Vec<(usize, Result<()>)>,
}

struct Flying {
    id: usize,
    ends: [usize; 2],
    verb: Verb,
    span: Span,
    key: u64,
    unmoved: Range<u64>,
    due: Duration,
    give_up: Option<Duration>,
}

struct LateWrite {
    adapter: usize,
    key: u64,
    address: u64,
    bytes: Vec<u8>,
}

pub(crate) struct Network {
    pub now: Duration,
    pub late_writes: u64,
    keys: Keys,
    latency: Duration,
    adapters: Vec<Adapter>,
    flying: Vec<Flying>,
    late: VecDeque<LateWrite>,
}

impl Network {
    pub fn new(keys: Keys, latency: Duration) -> Rc<RefCell<Self>> {
        let (now, late_writes, adapters, flying, late) = Default::default();
        Rc::new(RefCell::new(Self { now, late_writes, keys, latency, adapters, flying, late }))
    }

    pub fn take_down(&mut self, adapter: usize, until: Duration) {
        self.adapters[adapter].down_until = self.adapters[adapter].down_until.max(until);
    }

    pub fn registrations(&self) -> usize {
        self.adapters.iter().map(|adapter| adapter.regions.len()).sum()
    }

    pub(super) fn has_news(&self, adapter: usize) -> bool {
        !self.adapters[adapter].ended.is_empty()
    }

    pub fn due(&self) -> Option<Duration> {
        self.flying.iter().map(|flying| flying.due).min()
    }

    /// Takes the most overdue operation one step further, and returns its two adapters.
    pub fn step(&mut self) -> [usize; 2] {
        let index = (0..self.flying.len()).min_by_key(|&index| self.flying[index].due).unwrap();
        let mut flying = self.flying.swap_remove(index);
        let ends = flying.ends;
        match self.advance(&mut flying) {
            Some(result) => self.adapters[flying.ends[0]].ended.push((flying.id, result)),
            None => self.flying.push(flying),
        }
        self.land_late_writes();
        ends
    }

    /// The acknowledgement is a step too, so a write may fail after it has had its whole effect.
    fn advance(&mut self, flying: &mut Flying) -> Option<Result<()>> {
        let Flying { ends, verb, span, key, .. } = *flying;
        if ends.iter().any(|&end| self.now < self.adapters[end].down_until) {
            if self.now >= *flying.give_up.get_or_insert(self.now + GIVE_UP) {
                self.delay(flying);
                return Some(Err(error!(PeerLost, "the peer's adapter has stopped answering")));
            }
            flying.due = self.now + GIVE_UP / 3;
            return None;
        }
        if flying.unmoved.is_empty() {
            return Some(Ok(()));
        }
        if !self.allows(ends[1], key, span.remote..span.remote + span.len, verb) {
            return Some(Err(error!(PeerLost, "the peer no longer has that memory registered")));
        }
        let Range { start, end } = flying.unmoved;
        let cut = if fastrand::bool() { start } else { fastrand::u64(start..end) };
        let [local, remote] = [span.local, span.remote].map(|at| with_exposed_provenance_mut::<u8>((at + cut) as _));
        let (from, to) = if verb == Verb::Read { (remote, local) } else { (local, remote) };
        // SAFETY: the remote bytes are registered, and whoever posted keeps the local ones.
        unsafe { to.copy_from(from, (end - cut) as usize) };
        (flying.unmoved, flying.give_up, flying.due) = (start..cut, None, self.later());
        None
    }

    fn later(&self) -> Duration {
        self.now + self.latency.mul_f64(fastrand::f64())
    }

    fn allows(&self, adapter: usize, key: u64, bytes: Range<u64>, verb: Verb) -> bool {
        self.adapters[adapter].regions.get(&key).is_some_and(|(range, writable)| {
            range.start <= bytes.start && bytes.end <= range.end && (*writable || verb == Verb::Read)
        })
    }

    fn delay(&mut self, &Flying { ends, verb, span, key, .. }: &Flying) {
        if verb == Verb::Write {
            // SAFETY: the operation has not been reported, so its bytes are kept.
            let bytes =
                unsafe { std::slice::from_raw_parts(with_exposed_provenance_mut(span.local as _), span.len as _) };
            self.late.truncate(LATE_WRITES - 1);
            self.late.push_front(LateWrite { adapter: ends[1], key, address: span.remote, bytes: bytes.to_vec() });
            self.late_writes += 1;
        }
    }

    fn land_late_writes(&self) {
        for &LateWrite { adapter, key, address, ref bytes } in &self.late {
            if self.allows(adapter, key, address..address + bytes.len() as u64, Verb::Write) {
                // SAFETY: those bytes are registered.
                unsafe { with_exposed_provenance_mut::<u8>(address as _).copy_from(bytes.as_ptr(), bytes.len()) };
            }
        }
    }
}

pub(super) struct Card {
    network: Rc<RefCell<Network>>,
    pub number: usize,
    address: [u8; 8],
    depth: usize,
}

impl Card {
    pub fn new(network: &Rc<RefCell<Network>>, depth: usize) -> Self {
        let number = network.borrow().adapters.len();
        network.borrow_mut().adapters.push(Adapter::default());
        Self { network: network.clone(), number, address: (number as u64).to_le_bytes(), depth }
    }
}

fn number(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(bytes.try_into().unwrap_or([u8::MAX; 8]))
}

impl Nic for Card {
    fn address(&self) -> &[u8] {
        &self.address
    }

    fn abilities(&self) -> Abilities {
        Abilities { on_device: [true; 2], abortable: false }
    }

    fn depth(&self) -> usize {
        self.depth
    }

    fn largest(&self) -> u64 {
        LARGEST
    }

    unsafe fn register(&self, Memory { range, writable, .. }: &Memory) -> Result<Region> {
        let (mut network, shared, number) = (self.network.borrow_mut(), self.network.clone(), self.number);
        let skipped = match network.keys {
            Keys::Fresh => network.adapters[number].registrations as usize * 1000,
            Keys::LowestFree => 0,
            Keys::Erratic => fastrand::usize(..3),
        };
        let adapter = &mut network.adapters[number];
        let key = (skipped as u64..).find(|key| !adapter.regions.contains_key(key)).unwrap();
        adapter.regions.insert(key, (range.clone(), *writable));
        adapter.registrations += 1;
        network.land_late_writes();
        let release = Box::new(move || shared.borrow_mut().adapters[number].regions.remove(&key).is_some());
        let key = Key { range: range.clone(), origin: 0, bytes: key.to_le_bytes().into() };
        Ok(Region { handle: std::ptr::null_mut(), key, release })
    }

    fn connect(&mut self, address: &[u8]) -> Result<Peer> {
        Ok(Rc::new(number(address)))
    }

    unsafe fn post(&mut self, id: usize, &Operation { verb, peer, span, key, .. }: &Operation<'_>) -> Result<bool> {
        let (mut network, ends, key) = (self.network.borrow_mut(), [self.number, **peer as usize], number(&key.bytes));
        let due = network.later();
        network.flying.push(Flying { id, ends, verb, span, key, unmoved: 0..span.len, due, give_up: None });
        Ok(true)
    }

    fn poll(&mut self, ended: &mut Vec<(usize, Result<()>)>) -> bool {
        ended.append(&mut self.network.borrow_mut().adapters[self.number].ended);
        false
    }

    fn rest(&self) -> Rest<'_> {
        Rest::For(Duration::MAX)
    }
}

/// What it had on the wire lands after its death.
impl Drop for Card {
    fn drop(&mut self) {
        let mut network = self.network.borrow_mut();
        let orphans: Vec<_> = network.flying.extract_if(.., |flying| flying.ends[0] == self.number).collect();
        orphans.iter().for_each(|flying| network.delay(flying));
        network.take_down(self.number, Duration::MAX);
    }
}
