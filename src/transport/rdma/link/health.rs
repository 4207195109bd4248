//! Pairs that fail and come back.
//!
//! A failed write may still land. The sender repeats it on another pair, with the same bytes for the same place, and
//! first tells the receiver, which revokes the failed pair's key. That note goes before the chunk's `Fetched` on one
//! ordered connection, so the fence stands before the slot is read or used again.

use super::{Link, unanswered};
use crate::error::error;
use crate::transport::rdma::engine::Resources;
use crate::transport::rdma::nic::{Key, Verb};
use crate::transport::rdma::pairing::Ends;
use crate::transport::rdma::rail::Purpose;
use crate::{Error, Result};
use serde::{Deserialize, Serialize};
use std::rc::Rc;
use std::time::{Duration, Instant};

/// A busy adapter must not pass for a dead one, however short `peer_timeout` is.
const SHORTEST_STALL: Duration = Duration::from_secs(1);
/// The kernel blocks a first RoCE connection for a second if no neighbour answers for the address.
pub(in crate::transport::rdma) const BLOCKED: Duration = Duration::from_millis(200);
/// A probe that blocked the thread and failed waits this many times as long, so the other pairs lose little.
const REST_FACTOR: u32 = 20;

/// What the two ends tell each other once the link is up. Any change here needs a new wire version.
#[derive(Serialize, Deserialize)]
pub(in crate::transport::rdma) enum Note {
    /// In `write` mode it also asks for the fence, and is answered by `Window`.
    Down {
        ends: Ends,
        cause: Error,
    },
    Up {
        ends: Ends,
    },
    Window {
        ends: Ends,
        key: Key,
    },
    Wrote {
        lane: usize,
        operations: u64,
    },
}

impl Link {
    /// Fails the pairs that have stalled, and takes those that are down a step towards being up.
    pub(super) fn tend(&mut self, resources: &mut Resources, now: Instant) {
        let patience = SHORTEST_STALL.max(self.role.timeout / 2);
        let is_due =
            |pair: &super::Pair| pair.has_stalled(now, patience) || self.step_of(pair).is_some_and(|at| at <= now);
        let due: Vec<_> = self.pairs.iter().filter(|(_, pair)| is_due(pair)).map(|(&ends, _)| ends).collect();
        for ends in due {
            let Some(pair) = self.pairs.get_mut(&ends) else { continue };
            let stepped = match pair.next_step {
                _ if !self.role.posts => self.reopen(resources, ends),
                Some((verb, _)) if !pair.has_stalled(now, patience) => {
                    pair.probe(&mut resources.rails[pair.rail], Purpose::Probe { link: self.id, ends }, verb, now)
                }
                _ => Err(unanswered()),
            };
            let took = crate::clock::now() - now;
            if let Err(cause) = stepped {
                self.fail_pair(resources, ends, cause, now);
                if let Some(pair) = self.pairs.get_mut(&ends).filter(|_| took >= BLOCKED) {
                    pair.postpone(took * REST_FACTOR);
                }
            }
            if took >= BLOCKED {
                return;
            }
        }
    }

    pub fn excuse(&mut self, time: Duration) {
        self.pairs.values_mut().for_each(|pair| pair.excuse(time));
    }

    fn step_of(&self, pair: &super::Pair) -> Option<Instant> {
        pair.next_step.filter(|_| pair.is_idle() && !pair.fenced && self.broken.is_none()).map(|(_, at)| at)
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.pairs.values().filter_map(|pair| self.step_of(pair)).min()
    }

    pub(super) fn on_probed(
        &mut self,
        resources: &mut Resources,
        ends: Ends,
        verb: Verb,
        result: Result<()>,
        now: Instant,
    ) {
        // A probe that was given up has its verdict, and the next one is planned.
        let Some(pair) = self.pairs.get_mut(&ends).filter(|pair| pair.next_step.is_none()) else { return };
        match result.and_then(|()| resources.rails[pair.rail].nic.verify(&pair.peer)) {
            Err(cause) => self.fail_pair(resources, ends, cause, now),
            Ok(()) if verb == Verb::Write => pair.next_step = Some((Verb::Read, now)),
            Ok(()) => {
                pair.come_up();
                resources.health_changed = true;
                match &self.verdicts {
                    Some(verdicts) => drop(verdicts.send((ends, Ok(())))),
                    None => {
                        tracing::info!("rail {:?} is up", pair.name);
                        self.say(Note::Up { ends });
                    }
                }
            }
        }
    }

    pub(super) fn fail_pair(&mut self, resources: &mut Resources, ends: Ends, cause: Error, now: Instant) {
        let (role, Some(pair)) = (self.role, self.pairs.get_mut(&ends)) else { return };
        let (rail, was_up) = (&mut resources.rails[pair.rail], pair.fault.is_none());
        rail.nic.abort(&pair.peer);
        pair.go_down(cause.clone(), now);
        resources.health_changed = true;
        if let Some(verdicts) = &self.verdicts {
            let _ = verdicts.send((ends, Err(cause)));
        } else if was_up {
            tracing::warn!(cause = ?cause.to_string(), "rail {:?} is down", pair.name);
            rail.stats.failures += 1;
            if !role.on_device && (role.verb == Verb::Write || !role.abortable) {
                let name = &pair.name;
                let cause = error!(PeerLost, "rail {name} failed, and an emulated operation cannot be fenced: {cause}");
                self.give_up(resources, &cause);
            } else if role.posts {
                pair.fenced = role.verb == Verb::Write;
                self.say(Note::Down { ends, cause });
            }
        }
    }

    pub fn hear(&mut self, resources: &mut Resources, note: Note) {
        match note {
            Note::Wrote { lane, operations } => {
                self.written.get_mut(lane).into_iter().for_each(|slot| *slot = operations)
            }
            Note::Window { ends, key } if let Some(pair) = self.pairs.get_mut(&ends) => {
                (pair.theirs.staging, pair.fenced) = (Some(key), false);
            }
            Note::Up { ends } if let Some(pair) = self.pairs.get_mut(&ends) => {
                tracing::info!("rail {:?} is up", pair.name);
                pair.come_up();
                resources.health_changed = true;
            }
            Note::Down { ends, cause } if let Some(pair) = self.pairs.get_mut(&ends) => {
                tracing::warn!(cause = ?cause.to_string(), "rail {:?} is down, says the peer", pair.name);
                resources.rails[pair.rail].stats.failures += 1;
                (pair.fault, resources.health_changed) = (Some(cause), true);
                if self.role.is_written() {
                    pair.next_step = Some((Verb::Write, crate::clock::now()));
                    self.fence(resources, ends);
                }
            }
            _ => {}
        }
    }

    /// Revokes a pair's key to the staging. The end that is written posts nothing, so nothing else holds the window.
    pub(super) fn fence(&mut self, resources: &mut Resources, ends: Ends) {
        let Some(pair) = self.pairs.get_mut(&ends) else { return };
        let Some(mut window) = pair.window.take().and_then(Rc::into_inner) else { return };
        if self.role.on_device {
            resources.rails[pair.rail].retire(&window.key);
        }
        if !window.revoke() {
            let cause = error!(Device, "rail {} cannot be fenced: its adapter does not deregister memory", pair.name);
            self.give_up(resources, &cause);
        }
    }

    fn reopen(&mut self, resources: &mut Resources, ends: Ends) -> Result<()> {
        let Some(pair) = self.pairs.get_mut(&ends) else { return Ok(()) };
        pair.next_step = None;
        let Some(staging) = &self.staging else { return Ok(()) };
        let (rail, mut trust) = (&resources.rails[pair.rail], self.trust.lock());
        let window = rail.try_window(staging, resources.device.as_deref(), true)?;
        if rail.is_retired(&window.key) {
            let cause = error!(PeerLost, "rail {} gave out a revoked key, so a late write may have landed", pair.name);
            *trust = Err(cause.clone());
            drop(trust);
            self.give_up(resources, &cause);
            return Ok(());
        }
        drop(trust);
        let key = pair.window.insert(Rc::new(window)).key.clone();
        self.say(Note::Window { ends, key });
        Ok(())
    }
}
