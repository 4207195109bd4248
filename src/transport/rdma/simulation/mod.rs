//! The fabric's engine, links and channel over simulated adapters, with no thread. Only start-up and first contact are
//! left out.

mod network;
mod staging;

pub(crate) use network::{GIVE_UP, Keys, Network};

use super::channel::Rdma;
use super::engine::{Command, Engine};
use super::face::Face;
use super::link::Role;
use super::meeting::Handle;
use super::nic::{Placement, Verb};
use super::rail::Rail;
use super::{Fabric, Shared, registration, start};
use crate::error::error;
use crate::memory::{Pool, Space};
use crate::plan::{Mode, Side, Transport};
use crate::transport::Settings;
use network::Card;
use parking_lot::Mutex;
use rustix::event::EventfdFlags;
use staging::{Heap, Staged};
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

/// One rank's adapters.
pub(crate) struct Host {
    /// Their numbers in the network.
    pub adapters: Vec<usize>,
    engine: Engine,
    commands: crossbeam_channel::Receiver<Command>,
    fabric: Arc<Fabric>,
    heap: Heap,
}

impl Host {
    pub fn new(network: &Rc<RefCell<Network>>, rails: usize, depth: usize, pool: &Arc<Pool>) -> Self {
        let cards: Vec<_> = (0..rails).map(|_| Card::new(network, depth)).collect();
        let (adapters, heap) = (cards.iter().map(|card| card.number).collect(), Heap::default());
        let scratch = heap.take(network::LARGEST);
        let rail = |card: Card| {
            let placement = Placement { name: format!("card {}", card.number), near: true, subnet: None, gid: None };
            Rail::new(placement, Box::new(card), &scratch).unwrap()
        };
        let mut rails: Vec<_> = cards.into_iter().map(rail).collect();
        start::register(&mut rails, pool, &registration::ranges(pool, Space::Host), None).unwrap();
        let face = Face::new("simulated", &rails, Err(error!(Unavailable, "no GPU")), [Ok(()), Ok(())], pool);
        let bell = rustix::event::eventfd(0, EventfdFlags::NONBLOCK).unwrap();
        let (shared, (queue, commands)) =
            (Arc::new(Shared { bell, rails: Mutex::default() }), crossbeam_channel::unbounded());
        let (engine, account, thread) =
            (Engine::new(rails, None, shared.clone()), Default::default(), Mutex::default());
        let fabric = Fabric { transport: Transport::Efa, account, face, commands: queue, shared, thread };
        Self { adapters, engine, commands, fabric: Arc::new(fabric), heap }
    }

    pub fn is_woken(&self, network: &Network) -> bool {
        !self.commands.is_empty() || self.adapters.iter().any(|&adapter| network.has_news(adapter))
    }

    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        if self.engine.is_working() { Some(now) } else { self.engine.next_deadline() }
    }

    pub fn turn(&mut self) {
        self.engine.turn(&self.commands);
    }

    /// How many links' staging it holds.
    pub fn staging(&self) -> usize {
        self.heap.taken() - 1
    }

    /// This end of a link, with every pair up. Both ends then `share`.
    pub fn open(&mut self, peer: &Self, settings: Settings) -> Arc<Staged> {
        let verb = if settings.mode == Mode::Read { Verb::Read } else { Verb::Write };
        let posts = (settings.side == Side::Receiver) == (verb == Verb::Read);
        let role = Role { posts, verb, on_device: true, abortable: false, timeout: settings.timeout };
        let (id, theirs) = (self.engine.open_link(role, crossbeam_channel::unbounded().0), &peer.fabric.face);
        let (link, resources) = self.engine.link(id).unwrap();
        let pairs = (0..self.adapters.len().max(peer.adapters.len())).map(|pair| {
            let mut ends = [pair % self.adapters.len(), pair % peer.adapters.len()];
            let face = theirs.rails[ends[1]].clone();
            ends.rotate_left(usize::from(!posts));
            link.add_pair(resources, ends, 0, face).map(|()| (ends, None)).unwrap()
        });
        let pairs = pairs.collect();
        link.adopt(resources, pairs);
        let handle = Handle { fabric: self.fabric.clone(), id };
        let rdma = Rdma::new(handle, link.trust.clone(), role, settings, None, theirs.clone());
        Arc::new(Staged::new(rdma, id, self.heap.clone(), settings))
    }

    /// Registers the staging of both ends, and gives the first, which posts, the other's keys.
    pub fn share(ends: [(&mut Self, &Staged); 2], pool_is_read: bool) {
        let [(poster, _), (_, keys)] = ends.map(|(host, channel)| {
            let (link, resources) = host.engine.link(channel.id).unwrap();
            channel.staging.get().into_iter().for_each(|staging| link.set_staging(resources, staging.clone()).unwrap());
            (channel, link.keys(resources, pool_is_read))
        });
        poster.rdma.take_keys(keys);
    }
}
