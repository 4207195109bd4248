//! The engine's commands, and the GPU work that some of them wait for.

use super::{Command, Driver, Fence, LINGER};
use crate::agent::ledger::Ticket;
use crate::protocol::{Key, Snapshot};
use std::collections::VecDeque;
use std::time::Instant;

pub(super) struct Request {
    pub ticket: Ticket,
    /// In the order of the calls: each step's fence, and what it publishes. A receive's only step publishes nothing.
    steps: VecDeque<(Option<Fence>, Option<Snapshot>)>,
}

impl Driver {
    pub(super) fn on_command(&mut self, command: Command, now: Instant) {
        match command {
            Command::Offer { ticket, terms, snapshot, fence } => {
                let (at_once, later) =
                    if fence.is_some() { (Snapshot::default(), Some(snapshot)) } else { (snapshot, None) };
                self.sender.offer(&ticket.id, terms, at_once, ticket.started);
                self.track(ticket, fence, later, now);
            }
            Command::Receive { ticket, order, fence } => {
                self.receiver.receive(ticket.key, order, ticket.started);
                self.track(ticket, fence, None, now);
            }
            Command::Publish { key, snapshot, fence } => {
                self.requests.entry(key).and_modify(|request| request.steps.push_back((fence, Some(snapshot))));
                self.on_fence(key, now);
            }
            Command::Hold { source, offer, timeout } => self.receiver.hold(&source, offer, timeout, now),
            Command::Release { source, offer, called } => self.receiver.release(&source, offer, called, now),
            Command::Cancel(key) => self.cancel(key, now),
            Command::Close => {
                self.closing = Some(now + LINGER);
                self.requests.keys().copied().collect::<Vec<_>>().into_iter().for_each(|key| self.cancel(key, now));
            }
        }
    }

    fn track(&mut self, ticket: Ticket, fence: Option<Fence>, snapshot: Option<Snapshot>, now: Instant) {
        let (key, steps) = (ticket.key, fence.map(|fence| (Some(fence), snapshot)).into_iter().collect());
        self.requests.insert(key, Request { ticket, steps });
        self.on_fence(key, now);
    }

    /// Takes the steps whose fences, and those of all earlier steps, have passed.
    pub(super) fn on_fence(&mut self, key: Key, now: Instant) {
        let Some(Request { ticket, steps }) = self.requests.get_mut(&key) else { return };
        let passed =
            |(fence, _): &(Option<Fence>, _)| fence.as_ref().map_or(Some(Ok(())), |fence| fence.get().cloned());
        while let Some(result) = steps.front().and_then(passed) {
            match (steps.pop_front().and_then(|(_, snapshot)| snapshot), result) {
                (None, result) => self.receiver.on_fence(key, result, now),
                (Some(snapshot), Ok(())) => self.sender.publish(&ticket.id, snapshot, now),
                (Some(_), Err(error)) => self.sender.fail(&ticket.id, error, now),
            }
        }
    }

    fn cancel(&mut self, key: Key, now: Instant) {
        match self.requests.get(&key).map(|request| &request.ticket) {
            Some(ticket) if ticket.sending => self.sender.cancel(&ticket.id, now),
            _ => self.receiver.cancel(key, now),
        }
    }
}
