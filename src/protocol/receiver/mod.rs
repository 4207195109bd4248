//! Drives a decode rank's receives, holds and releases, over its links to any number of prefill deployments.

mod lanes;
mod peers;
mod receive;

pub(crate) use peers::Session;
pub(crate) use receive::Order;

use super::message::{ToReceiver, ToSender};
use super::timers::Timers;
use super::{Action, DeploymentId, Ending, Key, LinkId, Pairing};
use crate::error::error;
use crate::{Error, Result};
use lanes::Lanes;
use peers::{Intent, Lookup, Peers};
use receive::Receive;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

struct Link {
    pairing: Arc<Pairing>,
    lanes: Lanes,
}

/// All of one rank's receives.
#[derive(Default)]
pub(crate) struct Receiver {
    peers: Peers,
    links: BTreeMap<LinkId, Link>,
    receives: BTreeMap<Key, Receive>,
    timers: Timers<Key>,
    /// Sessions that lost a link. The others close once no receive uses them.
    retired: Vec<Arc<Session>>,
    pub actions: Vec<Action>,
}

impl Receiver {
    pub fn receive(&mut self, key: Key, order: Order, now: Instant) {
        let (source, intent) = (order.source.clone(), Intent::Receive(key, order.offer.clone()));
        let receive = Receive::new(key, order, now);
        self.timers.set(&key, receive.deadline);
        self.receives.insert(key, receive);
        self.pursue(&source, intent, now);
    }

    pub fn hold(&mut self, source: &Arc<str>, offer: Arc<str>, timeout: Duration, now: Instant) {
        self.pursue(source, Intent::Hold(offer, now + timeout), now);
    }

    pub fn release(&mut self, source: &Arc<str>, offer: Arc<str>, now: Instant) {
        self.pursue(source, Intent::Release(offer), now);
    }

    pub fn cancel(&mut self, key: Key) {
        self.end(key, Ok(Ending::Cancelled));
    }

    /// The GPU work that a receive comes after has finished.
    pub fn on_fence(&mut self, key: Key, result: Result<()>) {
        self.step(key, |receive| result.map(|()| receive.order.fenced = false));
    }

    /// Returns whether links to the deployment must now be made.
    pub fn on_discovered(&mut self, source: &Arc<str>, found: Result<DeploymentId>, now: Instant) -> bool {
        let waiting = self.peers.take_discovering(source);
        let Ok(deployment) = found.map_err(|error| self.give_up(&waiting, &error)) else { return false };
        let new = self.peers.learn(source.clone(), deployment);
        waiting.into_iter().for_each(|intent| self.pursue(source, intent, now));
        new
    }

    pub fn on_connected(&mut self, deployment: DeploymentId, session: Result<Session>, now: Instant) {
        match session.map(Arc::new) {
            Ok(session) => {
                for (link, pairing) in session.links.iter().cloned() {
                    self.links.insert(link, Link { lanes: Lanes::new(link, pairing.chunk_bytes), pairing });
                }
                for intent in self.peers.connect(deployment, session.clone()) {
                    self.carry_out(&session, intent, now);
                }
            }
            Err(error) => {
                let waiting = self.peers.forget(&deployment);
                self.give_up(&waiting, &error);
            }
        }
    }

    /// An error means that the link must be dropped.
    pub fn on_message(&mut self, link: LinkId, message: ToReceiver, now: Instant) -> Result<()> {
        let Some(state) = self.links.get_mut(&link) else { return Ok(()) };
        match message {
            ToReceiver::Ready { ticket, progress, tables, published } => {
                if let Some(receive) = self.receives.get_mut(&ticket).filter(|_| published) {
                    receive.deadline = now + receive.order.timeout;
                    self.timers.set(&ticket, receive.deadline);
                }
                self.step(ticket, |receive| receive.on_ready(link, progress, tables));
            }
            ToReceiver::Fetched { lane, result } => {
                state.lanes.on_fetched(lane)?;
                self.actions.push(Action::Arrived { link, lane, result });
                state.lanes.fill(&mut self.actions);
            }
            ToReceiver::Confirmed { ticket } => self.step(ticket, |receive| receive.on_confirmed(link)),
            ToReceiver::Refused { ticket, error } => {
                let error = error.within(format_args!("refused by {}", state.pairing));
                self.step(ticket, |receive| if receive.needs(link) { Err(error) } else { Ok(()) });
            }
        }
        Ok(())
    }

    pub fn on_expected(&mut self, link: LinkId, lane: usize, result: Result<u64>) {
        let Some(chunk) = self.links.get_mut(&link).and_then(|link| link.lanes.on_moved(lane)) else { return };
        self.on_pulled(link, chunk.ticket, chunk.part, chunk.bytes.end - chunk.bytes.start, result);
        self.links.entry(link).and_modify(|link| link.lanes.fill(&mut self.actions));
    }

    pub fn on_pulled(&mut self, link: LinkId, key: Key, part: usize, bytes: u64, result: Result<u64>) {
        self.step(key, |receive| receive.on_moved(link, part, bytes, result?));
    }

    pub fn on_zeroed(&mut self, key: Key, result: Result<u64>) {
        self.step(key, |receive| result.map(|_| receive.on_zeroed()));
    }

    pub fn on_link_lost(&mut self, link: LinkId, cause: &Error) {
        let Some(Link { pairing, .. }) = self.links.remove(&link) else { return };
        if let Some(session) = self.peers.current(&pairing.deployment, link) {
            self.peers.forget(&pairing.deployment);
            self.retired.push(session);
        }
        let failed = self.receives.iter().filter(|(_, receive)| receive.needs(link)).map(|(&key, _)| key);
        for key in failed.collect::<Vec<_>>() {
            self.end(key, Err(error!(PeerLost, "lost {pairing}: {cause}")));
        }
        self.close_retired();
    }

    pub fn on_time(&mut self, now: Instant) {
        while let Some(key) = self.timers.pop_due(now) {
            self.step(key, |receive| Err(receive.timed_out()));
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.timers.next()
    }

    /// Whether some call, perhaps an ACK, still waits for a connection.
    pub fn is_connecting(&self) -> bool {
        self.peers.is_waiting()
    }

    fn pursue(&mut self, source: &Arc<str>, intent: Intent, now: Instant) {
        match self.peers.look_up(source, intent) {
            Lookup::Up(session, intent) => self.carry_out(&session, intent, now),
            Lookup::Waiting => {}
            Lookup::Unknown => self.actions.push(Action::Discover(source.clone())),
        }
    }

    fn carry_out(&mut self, session: &Arc<Session>, intent: Intent, now: Instant) {
        let message = match intent {
            Intent::Receive(key, _) if let Some(receive) = self.receives.get_mut(&key) => {
                receive.open(session.clone(), now, &mut self.actions);
                return self.step(key, |_| Ok(()));
            }
            // A receive that ended while its links came up still owes its ACK.
            Intent::Receive(_, offer) | Intent::Release(offer) => ToSender::Release { offer },
            Intent::Hold(offer, until) => ToSender::Hold { offer, timeout: until.saturating_duration_since(now) },
        };
        self.actions.extend(session.links.iter().map(|&(link, _)| Action::to_sender(link, message.clone())));
    }

    fn give_up(&mut self, waiting: &[Intent], error: &Error) {
        for intent in waiting {
            if let Intent::Receive(key, _) = intent {
                self.end(*key, Err(error.clone()));
            }
        }
    }

    /// Applies `change` to a receive that is still live, and takes it as far as it can go. An error fails it.
    fn step(&mut self, key: Key, change: impl FnOnce(&mut Receive) -> Result<()>) {
        let Some(receive) = self.receives.get_mut(&key) else { return };
        match change(receive).and_then(|()| receive.advance(&mut self.actions)) {
            Err(error) => self.end(key, Err(error)),
            Ok(_) if receive.is_received() => self.end(key, Ok(Ending::Received)),
            Ok(jobs) => {
                for (link, job) in jobs {
                    if let Some(link) = self.links.get_mut(&link) {
                        link.lanes.push(job);
                        link.lanes.fill(&mut self.actions);
                    }
                }
            }
        }
    }

    fn end(&mut self, key: Key, result: Result<Ending>) {
        let Some(receive) = self.receives.remove(&key) else { return };
        self.timers.remove(&key);
        if result != Ok(Ending::Received) {
            for link in receive.links() {
                self.links.entry(link).and_modify(|link| link.lanes.drop_jobs_of(key));
            }
        }
        receive.end(result, &mut self.actions);
        self.close_retired();
    }

    fn close_retired(&mut self) {
        for session in self.retired.extract_if(.., |session| Arc::strong_count(session) == 1) {
            for (link, _) in session.links.iter().filter(|(link, _)| self.links.remove(link).is_some()) {
                self.actions.push(Action::Close(*link, error!(PeerLost, "it lost another rank of this deployment")));
            }
        }
    }
}
