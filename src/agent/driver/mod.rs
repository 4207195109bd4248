//! The progress thread. It owns the state machines and the links, never blocks on a peer, and copies nothing.

mod actions;
mod inbox;
mod links;
mod requests;

pub(super) use inbox::{Command, Fence, Inbox, Input};

use super::LinkStats;
use super::ledger::{Ledger, closed};
use super::setup::{Connected, Established, Setup};
use crate::error::error;
use crate::protocol::{Key, LinkId, Message, Pairing, Receiver, Sender, Session};
use crate::{Code, Error, Result};
use links::Links;
use mio::{Events, Interest, Poll, Token};
use requests::Request;
use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::TcpListener;
use std::os::fd::AsRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

const WAKER: Token = Token(0);
const LISTENER: Token = Token(1);
/// How long `close` waits for its last ACKs to leave, and then for peers to unmap its GPU pool.
const LINGER: Duration = Duration::from_secs(1);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

struct Driver {
    poll: Poll,
    listener: TcpListener,
    /// When to try again, after the process ran out of descriptors.
    accept_again: Option<Instant>,
    inputs: crossbeam_channel::Receiver<Input>,
    inbox: Inbox,
    setup: Arc<Setup>,
    ledger: Arc<Ledger>,
    links: Links,
    requests: BTreeMap<Key, Request>,
    sender: Sender,
    receiver: Receiver,
    /// Once `close` is called, when to stop at the latest.
    closing: Option<Instant>,
}

pub(super) fn spawn(listener: TcpListener, setup: Setup, ledger: Arc<Ledger>) -> io::Result<(Inbox, JoinHandle<()>)> {
    let (poll, (queue, inputs)) = (Poll::new()?, crossbeam_channel::unbounded());
    listener.set_nonblocking(true)?;
    poll.registry().register(&mut mio::unix::SourceFd(&listener.as_raw_fd()), LISTENER, Interest::READABLE)?;
    let inbox = Inbox { queue, waker: Arc::new(mio::Waker::new(poll.registry(), WAKER)?) };
    let mut driver = Driver {
        links: Links::new(poll.registry().try_clone()?, setup.config.peer_timeout, LISTENER.0 + 1),
        poll,
        listener,
        accept_again: None,
        inputs,
        inbox: inbox.clone(),
        setup: Arc::new(setup),
        ledger,
        requests: BTreeMap::new(),
        sender: Sender::default(),
        receiver: Receiver::default(),
        closing: None,
    };
    let thread = std::thread::Builder::new().name("kvferry".into()).spawn(move || {
        let why = unless_panic(|| driver.run()).err().unwrap_or_else(closed);
        driver.finish(&why);
    });
    Ok((inbox, thread?))
}

/// Even a bug of ours must end each request.
fn unless_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(error!(System, "kvferry hit a bug, please report it: {}", text.unwrap_or("a panic")))
    })
}

impl Driver {
    fn run(&mut self) -> Result<()> {
        let mut events = Events::with_capacity(256);
        loop {
            let now = Instant::now();
            let settled = || self.requests.is_empty() && self.links.is_flushed() && !self.receiver.is_connecting();
            if self.closing.is_some_and(|by| by <= now || settled()) {
                return Ok(());
            }
            let timers = [self.sender.next_deadline(), self.receiver.next_deadline(), self.links.next_deadline(now)];
            let deadline = timers.into_iter().chain([self.closing, self.accept_again]).flatten().min();
            match self.poll.poll(&mut events, deadline.map(|at| at.saturating_duration_since(now))) {
                // After a stop and a continue, what peers sent meanwhile must be read before their silence is judged.
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                Err(cause) => return Err(error!(System, "cannot wait for sockets: {cause}")),
                Ok(()) => self.turn(&events, Instant::now()),
            }
        }
    }

    fn turn(&mut self, events: &Events, now: Instant) {
        for event in events {
            match event.token() {
                WAKER => {}
                LISTENER => self.accept_again = Some(now),
                Token(link) => self.links.on_readable(link),
            }
        }
        if self.accept_again.take_if(|at| *at <= now).is_some() {
            self.accept(now);
        }
        // Messages are read first and handled last. So a `cancel` that returned before a peer's last read is handled
        // before that peer's request for confirmation, and an offer before any receive that was started after it.
        let messages = self.links.read(now);
        for _ in 0..self.inputs.len() {
            if let Ok(input) = self.inputs.recv() {
                self.on_input(input, now);
                self.act();
            }
        }
        // No earlier than any of them was sent, which the age of a release relies on.
        let read = Instant::now();
        for (link, message) in messages {
            if let Err(error) = message.and_then(|message| self.on_message(link, message, read)) {
                self.lose(link, &error, now);
            }
            self.act();
        }
        self.sender.on_time(now);
        self.receiver.on_time(now);
        let mut lost = self.links.on_time(now);
        loop {
            lost.drain(..).for_each(|(link, error)| self.lose(link, &error, now));
            self.act();
            lost = self.links.flush();
            if lost.is_empty() {
                break;
            }
        }
    }

    fn on_message(&mut self, link: LinkId, message: Message, now: Instant) -> Result<()> {
        match message {
            Message::Heartbeat => Ok(()),
            Message::Note(note) => self.links.conduit(link).map_or(Ok(()), |conduit| conduit.channel().hear(&note)),
            Message::ToSender(message) => self.sender.on_message(link, message, now),
            Message::ToReceiver(message) => self.receiver.on_message(link, message, now),
        }
    }

    fn on_input(&mut self, input: Input, now: Instant) {
        match input {
            Input::Command(command) => self.on_command(command, now),
            Input::Fence(key) => self.on_fence(key, now),
            Input::Moved(id, result) => self.on_moved(id, result, now),
            Input::Note(link, note) => self.links.send(link, &Message::Note(note)),
            Input::Accepted(accepted) => {
                match accepted.and_then(|link| link.map(|link| self.add(*link, now)).transpose()) {
                    Ok(link) => link.into_iter().for_each(|(link, pairing)| self.sender.on_link(link, pairing)),
                    Err(error) => {
                        tracing::warn!(error = ?error.to_string(), "a connection was refused");
                        self.ledger.book().stats.refused_connections += 1;
                    }
                }
            }
            Input::Discovered(source, found) => {
                let id = found.as_ref().map(|deployment| deployment.id).map_err(log_unreachable);
                if self.receiver.on_discovered(&source, id, now)
                    && let Ok(deployment) = found
                {
                    let id = deployment.id;
                    self.aside(move |setup| setup.connect(&deployment), move |links| Input::Connected(id, links));
                }
            }
            Input::Connected(deployment, connected) => {
                let session = connected.and_then(|connected| self.add_all(connected, now));
                self.receiver.on_connected(deployment, session.map_err(|error| log_unreachable(&error)), now);
            }
        }
    }

    /// Runs `work` on a thread of its own, and takes its result as an input.
    fn aside<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Setup) -> Result<T> + Send + 'static,
        report: impl FnOnce(Result<T>) -> Input + Clone + Send + 'static,
    ) {
        let (setup, inbox, report_failure) = (self.setup.clone(), self.inbox.clone(), report.clone());
        let run = move || inbox.send(report(unless_panic(|| work(&setup))));
        if let Err(cause) = std::thread::Builder::new().name("kvferry-connect".into()).spawn(run) {
            self.inbox.send(report_failure(Err(error!(System, "cannot start a thread to connect: {cause}"))));
        }
    }

    fn accept(&mut self, now: Instant) {
        loop {
            match self.listener.accept() {
                Ok((socket, caller)) => {
                    let accept = move |setup: &Setup| setup.accept(socket).map_err(|error| error.within(caller));
                    self.aside(accept, |link| Input::Accepted(link.map(|link| link.map(Box::new))));
                }
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return,
                Err(cause) => {
                    tracing::warn!("cannot accept a connection: {cause}");
                    return self.accept_again = Some(now + ACCEPT_RETRY);
                }
            }
        }
    }

    fn add(&mut self, established: Established, now: Instant) -> Result<(LinkId, Arc<Pairing>)> {
        let (link, pairing) = self.links.add(established, now)?;
        if let Some(conduit) = self.links.conduit(link) {
            let inbox = self.inbox.clone();
            conduit.channel().attach(Box::new(move |note| inbox.send(Input::Note(link, note))));
        }
        let LinkStats { transport, mode, paths, why, .. } = LinkStats::new(&pairing);
        let paths: Vec<_> = paths.iter().map(|path| path.as_str()).collect();
        if paths.is_empty() {
            tracing::debug!("linked to {pairing}, for control only");
        } else {
            tracing::info!(%transport, %mode, ?paths, ?why, "linked to {pairing}");
        }
        self.count_links();
        Ok((link, pairing))
    }

    fn add_all(&mut self, Connected { links, rest }: Connected, now: Instant) -> Result<Session> {
        let mut session = Session { links: Vec::new(), rest };
        for link in links {
            let added = self.add(link, now);
            session
                .links
                .push(added.inspect_err(|error| session.links.iter().for_each(|link| self.lose(link.0, error, now)))?);
        }
        Ok(session)
    }

    fn lose(&mut self, link: LinkId, cause: &Error, now: Instant) {
        let Some(pairing) = self.links.remove(link, &error!(PeerLost, "it dropped the link, saying of us: {cause}"))
        else {
            return;
        };
        if cause.code() == Code::Closed {
            tracing::info!("{pairing} has closed");
        } else {
            tracing::warn!(cause = ?cause.to_string(), "lost {pairing}");
            self.ledger.book().stats.lost_links += 1;
        }
        self.sender.on_link_lost(link, cause, now);
        self.receiver.on_link_lost(link, cause, now);
        self.count_links();
    }

    fn count_links(&self) {
        let links = self.links.pairings().map(LinkStats::new).collect();
        self.ledger.book().stats.links = links;
    }

    fn finish(mut self, why: &Error) {
        // Unlike closing, this frees the port even if a forked child has a copy of the descriptor.
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
        self.setup.sockets.cut_all();
        // CUDA wants exported memory to outlive its importers' mappings. Host memory that is mapped needs no such care.
        self.links.remove_all(why, if self.setup.local.copier.device.is_some() { LINGER } else { Duration::ZERO });
        self.count_links();
        self.ledger.shut(why);
    }
}

/// A `hold` or a `release` has no event to carry the error.
fn log_unreachable(error: &Error) -> Error {
    tracing::warn!(error = ?error.to_string(), "a prefill cannot be used");
    error.clone()
}
