//! One receive, with a leg to each prefill rank that it acknowledges.
//!
//! Nothing is written until every sender has granted its wish, so a refusal leaves the pool as it was. Each leg then
//! reads what is ready, round by round, and asks its sender to confirm that the offer outlived the reading.

use super::lanes::Job;
use super::peers::Session;
use crate::Error;
use crate::Result;
use crate::error::error;
use crate::layout::Tables;
use crate::plan::{Progress, Side};
use crate::protocol::message::{Tally, ToSender};
use crate::protocol::{Action, Ending, Key, LinkId, Load, Outcome, Pairing, Wish};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// What the engine asked for.
#[derive(Debug)]
pub(crate) struct Order {
    pub source: Arc<str>,
    pub offer: Arc<str>,
    pub wish: Wish,
    pub tables: Tables,
    pub timeout: Duration,
    pub zero_rest: bool,
    /// It wants nothing of the offer, and need not wait for it.
    pub ack_only: bool,
    /// GPU work still uses the blocks.
    pub fenced: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// It reads nothing, and is acknowledged at the end.
    Bystander,
    Opening,
    Reading,
    Confirming,
    Confirmed,
}

struct Leg {
    link: LinkId,
    pairing: Arc<Pairing>,
    stage: Stage,
    /// Round `n` runs from entry `n` to entry `n + 1`.
    rounds: Vec<Arc<Progress>>,
    started: usize,
    /// The sender's.
    tables: Tables,
    unmoved: u64,
    moved: Tally,
}

pub(super) struct Receive {
    key: Key,
    pub order: Order,
    pub deadline: Instant,
    session: Option<Arc<Session>>,
    legs: Vec<Leg>,
    /// How many zeroing moves are under way, once writing has begun.
    zeroing: Option<usize>,
}

impl Receive {
    pub fn new(key: Key, order: Order, now: Instant) -> Self {
        Self { key, deadline: now + order.timeout, order, session: None, legs: Vec::new(), zeroing: None }
    }

    pub fn open(&mut self, session: Arc<Session>, now: Instant, actions: &mut Vec<Action>) {
        let timeout = self.deadline.saturating_duration_since(now);
        for (link, pairing) in session.links.iter().cloned() {
            let wish = (!self.order.ack_only && !pairing.parts.is_empty()).then(|| self.order.wish.clone());
            let stage = if wish.is_some() { Stage::Opening } else { Stage::Bystander };
            let (ticket, offer) = (self.key, self.order.offer.clone());
            actions.push(Action::to_sender(link, ToSender::Open { ticket, offer, timeout, wish }));
            let (rounds, tables, moved) = (vec![Arc::default()], Tables::new(), Tally::default());
            self.legs.push(Leg { link, pairing, stage, rounds, started: 0, tables, unmoved: 0, moved });
        }
        self.session = Some(session);
    }

    pub fn links(&self) -> impl Iterator<Item = LinkId> {
        self.legs.iter().map(|leg| leg.link)
    }

    /// Whether losing `link` fails it. A sender that has confirmed is no longer needed.
    pub fn needs(&self, link: LinkId) -> bool {
        !self.is_confirmed() && self.legs.iter().any(|leg| leg.link == link && leg.stage != Stage::Confirmed)
    }

    fn is_confirmed(&self) -> bool {
        self.legs.iter().all(|leg| matches!(leg.stage, Stage::Bystander | Stage::Confirmed))
    }

    pub fn is_received(&self) -> bool {
        self.zeroing == Some(0) && self.is_confirmed()
    }

    fn leg(&mut self, link: LinkId, stages: &[Stage]) -> Result<&mut Leg> {
        let leg = self.legs.iter_mut().find(|leg| leg.link == link && stages.contains(&leg.stage));
        leg.ok_or_else(|| error!(Protocol, "a sender spoke out of turn"))
    }

    pub fn on_ready(&mut self, link: LinkId, progress: Arc<Progress>, tables: Option<Tables>) -> Result<()> {
        let leg = self.leg(link, &[Stage::Opening, Stage::Reading])?;
        leg.stage = Stage::Reading;
        leg.rounds.push(progress);
        if let Some(tables) = tables {
            leg.tables = tables;
        }
        Ok(())
    }

    pub fn on_moved(&mut self, link: LinkId, part: usize, bytes: u64, operations: u64) -> Result<()> {
        let leg = self.leg(link, &[Stage::Reading])?;
        leg.unmoved -= bytes;
        leg.moved.count(leg.pairing.parts[part].way.path, bytes);
        leg.moved.operations += operations;
        Ok(())
    }

    pub fn on_zeroed(&mut self) {
        self.zeroing = self.zeroing.map(|moves| moves - 1);
    }

    pub fn on_confirmed(&mut self, link: LinkId) -> Result<()> {
        self.leg(link, &[Stage::Confirming]).map(|leg| leg.stage = Stage::Confirmed)
    }

    /// Starts whatever can start. What needs lanes is returned.
    pub fn advance(&mut self, actions: &mut Vec<Action>) -> Result<Vec<(LinkId, Job)>> {
        let (key, order, mut jobs) = (self.key, &self.order, Vec::new());
        let granted = self.legs.iter().all(|leg| leg.stage != Stage::Opening);
        let Some(session) = self.session.as_ref().filter(|_| granted && !order.fenced) else { return Ok(jobs) };
        if self.zeroing.is_none() {
            let rests = if order.zero_rest { &session.rest[..] } else { &[] };
            for rest in rests {
                actions.push(Action::Zero(Load::whole(key, rest.view(&order.wish.tokens, &order.tables)?)));
            }
            self.zeroing = Some(rests.len());
        }
        for leg in self.legs.iter_mut().filter(|leg| leg.stage == Stage::Reading) {
            while leg.started + 1 < leg.rounds.len() {
                leg.start_round(key, order, actions, &mut jobs)?;
            }
            if leg.unmoved == 0 && leg.rounds[leg.started].is_whole() {
                leg.stage = Stage::Confirming;
                actions.push(leg.ack(key, true));
            }
        }
        Ok(jobs)
    }

    /// Acknowledges every sender that is still waiting, whatever the ending.
    pub fn end(self, result: Result<Ending>, actions: &mut Vec<Action>) {
        let mut moved = Tally::default();
        for leg in &self.legs {
            moved.add(&leg.moved);
            if !matches!(leg.stage, Stage::Confirming | Stage::Confirmed) {
                actions.push(leg.ack(self.key, false));
            }
        }
        let via = self.legs.into_iter().map(|leg| leg.pairing).min_by_key(|pairing| pairing.parts.is_empty());
        actions.push(Action::End(self.key, Outcome { result, moved, via }));
    }

    /// Says what it was waiting for when its deadline passed.
    pub fn timed_out(&self) -> Error {
        let Order { source, offer, timeout, .. } = &self.order;
        let first_at = |stage| self.legs.iter().find(|leg| leg.stage == stage);
        let cause = match (first_at(Stage::Opening), first_at(Stage::Reading)) {
            _ if self.session.is_none() => format!("{source} has not answered; check the address"),
            (Some(leg), _) => format!("{} has no offer {offer:?}; check the id, and that all ranks offer", leg.pairing),
            _ if self.order.fenced => "the GPU work that it comes after has not finished".into(),
            (_, Some(leg)) if leg.unmoved == 0 => format!("{} has not published every token", leg.pairing),
            _ => "its bytes were still moving; give it a longer timeout".into(),
        };
        error!(Timeout, "the receive timed out after {timeout:?}: {cause}")
    }
}

impl Leg {
    fn start_round(
        &mut self,
        key: Key,
        order: &Order,
        actions: &mut Vec<Action>,
        jobs: &mut Vec<(LinkId, Job)>,
    ) -> Result<()> {
        let (link, round) = (self.link, self.started);
        let progress = [&*self.rounds[round], &*self.rounds[round + 1]];
        for (index, part) in self.pairing.parts.iter().enumerate() {
            let view = |side, tables: &Tables| part.route.view(side, &order.wish.tokens, progress, tables);
            let to = Load::whole(key, view(Side::Receiver, &order.tables)?);
            self.unmoved += to.bytes.end;
            match part.way.one_sided {
                _ if to.bytes.is_empty() => {}
                true => actions.push(Action::Pull { link, part: index, from: view(Side::Sender, &self.tables)?, to }),
                false => jobs.push((link, Job { round, part: index, rest: to })),
            }
        }
        self.started += 1;
        Ok(())
    }

    fn ack(&self, ticket: Key, confirm: bool) -> Action {
        Action::to_sender(self.link, ToSender::Ack { ticket, moved: self.moved.clone(), confirm })
    }
}
