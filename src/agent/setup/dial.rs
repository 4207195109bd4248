//! The decode rank's side of bringing links up.

use super::{Established, Greeting, Hello, Setup, Welcome, converse, ways};
use crate::agent::card::{Deployment, Membership, Source};
use crate::error::{ensure, error};
use crate::memory::Space;
use crate::plan::{Plan, Rest, Side};
use crate::protocol::{End, Pairing};
use crate::transport::control::{self, Control};
use crate::transport::{self, Address, Settings};
use crate::{Code, Error, Result};
use std::sync::Arc;
use std::time::Duration;

/// How many links come up side by side.
const AT_ONCE: usize = 16;

/// All of this rank's links to one prefill deployment.
pub(in crate::agent) struct Connected {
    pub links: Vec<Established>,
    pub rest: Vec<Rest>,
}

impl Setup {
    /// Asks whoever listens at `source` for the cards of its deployment.
    pub fn discover(&self, source: &str) -> Result<Deployment> {
        let Source { incarnation, address } = Source::parse(source)?;
        let found = self.call(&address, |control| control.say(&Greeting::Discover).and_then(|()| control.hear()));
        let deployment = found.and_then(|(_, cards)| Deployment::new(cards));
        let deployment = deployment.map_err(|error| unreachable(error, format_args!("the prefill at {address}")))?;
        ensure!(
            incarnation.is_none_or(|wanted| deployment.cards.iter().any(|card| card.incarnation == wanted)),
            PeerLost,
            "the prefill at {address} has restarted since it gave out the identity {source}; its offers are gone"
        );
        Ok(deployment)
    }

    /// Plans against a prefill deployment, and links to each of its ranks, since losing any one loses them all.
    pub fn connect(&self, prefill: &Deployment) -> Result<Connected> {
        let own = self.joined.wait(Duration::ZERO)?;
        let plan = Plan::shared(prefill.layouts.clone(), own.deployment.layouts.clone())?;
        let spaces = self.spaces();
        let used = [Space::Host, Space::Gpu].into_iter().filter(|space| spaces.contains(space));
        let rest = used.map(|space| plan.rest(own.rank, |tensor| spaces[tensor] == space)).collect::<Result<_>>()?;
        let link = |rank| {
            let address = &prefill.addresses[rank];
            let linked = self.link(prefill, rank, &own, &plan);
            linked.map_err(|error| unreachable(error, format_args!("prefill rank {rank} at {address}")))
        };
        let mut links = Vec::new();
        for first in (0..prefill.cards.len()).step_by(AT_ONCE) {
            std::thread::scope(|scope| {
                let start = |rank| std::thread::Builder::new().spawn_scoped(scope, move || link(rank));
                let threads: Vec<_> = (first..prefill.cards.len()).take(AT_ONCE).map(start).collect();
                threads.into_iter().try_for_each(|thread| {
                    let thread = thread.map_err(|cause| error!(System, "cannot start a thread to connect: {cause}"))?;
                    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map(|link| links.push(link))
                })
            })?;
        }
        Ok(Connected { links, rest })
    }

    fn link(&self, prefill: &Deployment, rank: usize, own: &Membership, plan: &Plan) -> Result<Established> {
        let (config, route) = (&self.config, plan.route(rank, own.rank)?);
        let (control, (pairing, conduit, patience)) = self.call(&prefill.addresses[rank], |control| {
            control.say(&Greeting::Link(Hello {
                deployment: own.deployment.id,
                rank: own.rank,
                expected: (prefill.id, prefill.cards[rank].incarnation),
                host: self.host.clone(),
                mode: config.mode,
                path: config.path,
                streams: config.streams,
                chunk_bytes: self.chunk_bytes(),
                timeout: config.peer_timeout,
            }))?;
            let wants_cards: bool = control.hear()?;
            if wants_cards {
                control.say(&own.deployment.cards)?;
            }
            let Welcome { host, chunk_bytes, timeout: patience, spaces: theirs } = control.hear()?;
            ensure!(
                (1..=self.chunk_bytes()).contains(&chunk_bytes),
                Protocol,
                "it wants chunks of {chunk_bytes} bytes"
            );
            let (mode, path, streams, timeout) = (config.mode, config.path, config.streams, config.peer_timeout);
            let asked = Settings { side: Side::Receiver, mode, path, streams, chunk_bytes, timeout };
            let opened = transport::open(control, &self.local, [&host, &self.host], asked, !route.is_empty())?;
            let ours = self.spaces();
            let ways::Choice { ways, pools, why } = ways::choose(&route, &opened, &ours)?;
            let (parts, conduit) = ways::build(&route, &opened, &self.local, [&theirs, &ours], &ways, &pools)?;
            control.say(&(ways, ours, &why))?;
            conduit.iter().try_for_each(|conduit| conduit.share(control))?;
            control.hear::<()>()?;
            let pairing = Pairing {
                deployment: prefill.id,
                rank,
                address: prefill.cards[rank].address.clone(),
                end: End::Decode { acknowledges: plan.senders(own.rank).any(|sender| sender == rank) },
                parts,
                chunk_bytes,
                transport: opened.transport,
                mode: opened.settings.mode,
                why,
            };
            Ok((Arc::new(pairing), conduit, patience))
        })?;
        Ok(Established { control: Box::new(control), pairing, conduit, patience, _plan: None })
    }

    fn call<T>(&self, address: &Address, steps: impl FnOnce(&mut Control) -> Result<T>) -> Result<(Control, T)> {
        let timeout = self.config.peer_timeout;
        let socket = address.connect(timeout).map_err(|cause| {
            error!(Unreachable, "{cause}; check the address, that the agent runs, and its `listen` and `advertise`")
        })?;
        let _listed = self.sockets.list(&socket, timeout, false)?;
        let mut control = control::call(socket, &self.secrets)?;
        converse(&mut control, steps).map(|result| (control, result))
    }
}

/// A peer that goes away before its link is up was never reached.
fn unreachable(error: Error, peer: std::fmt::Arguments<'_>) -> Error {
    let error =
        if matches!(error.code(), Code::PeerLost | Code::Closed) { error!(Unreachable, "{error}") } else { error };
    error.within(format_args!("cannot link to {peer}"))
}
