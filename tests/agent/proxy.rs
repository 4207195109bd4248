//! Stands between a prefill rank and its callers, to delay, cut or overhear what passes.

use crate::engine::{Engine, config};
use crate::oracle::{Spec, tp};
use kvferry::Config;
use parking_lot::{Condvar, Mutex};
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;

#[derive(Default)]
struct State {
    /// How many more bytes may go from the prefill to its callers, or `None` for any number.
    allowance: Option<usize>,
    holding_requests: bool,
    overheard: Vec<u8>,
    sockets: Vec<TcpStream>,
}

#[derive(Clone, Default)]
pub struct Proxy(Arc<(Mutex<State>, Condvar)>);

impl Proxy {
    /// A prefill of one rank that advertises the proxy's address.
    pub fn before(model: &[Spec], settings: &str) -> (Self, Engine) {
        Self::before_one(config(settings), |config| Engine::with(model, &tp(1), &config))
    }

    /// Has `start` make the rank, with settings that put it behind a new proxy.
    pub fn before_one<T>(mut config: Config, start: impl FnOnce(Config) -> T) -> (Self, T) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        // Each proxy's prefill has a loopback address of its own, so the proxy's port is free there.
        let port = listener.local_addr().unwrap().port();
        (config.listen, config.advertise) = (format!("127.0.0.2:{port}"), Some("127.0.0.1".into()));
        let (proxy, prefill) = (Self::default(), start(config.clone()));
        let shared = proxy.clone();
        std::thread::spawn(move || {
            for caller in listener.incoming().map(Result::unwrap) {
                let prefill = TcpStream::connect(&config.listen).unwrap();
                shared.0.0.lock().sockets.push(caller.try_clone().unwrap());
                shared.relay(caller.try_clone().unwrap(), prefill.try_clone().unwrap(), false);
                shared.relay(prefill, caller, true);
            }
        });
        (proxy, prefill)
    }

    fn relay(&self, mut from: TcpStream, mut to: TcpStream, replies: bool) {
        let shared = self.0.clone();
        to.set_nodelay(true).unwrap();
        std::thread::spawn(move || {
            let mut buffer = [0; 16 << 10];
            while let Ok(count @ 1..) = from.read(&mut buffer) {
                let mut state = shared.0.lock();
                if replies {
                    shared.1.wait_while(&mut state, |state| state.allowance == Some(0));
                    state.allowance = state.allowance.map(|bytes| bytes.saturating_sub(count));
                } else {
                    shared.1.wait_while(&mut state, |state| state.holding_requests);
                }
                if state.overheard.len() < 1 << 20 {
                    state.overheard.extend(&buffer[..count]);
                }
                drop(state);
                if to.write_all(&buffer[..count]).is_err() {
                    break;
                }
            }
            let _ = to.shutdown(Shutdown::Write);
        });
    }

    pub fn hold_replies(&self, hold: bool) {
        self.0.0.lock().allowance = hold.then_some(0);
        self.0.1.notify_all();
    }

    pub fn hold_requests(&self, hold: bool) {
        self.0.0.lock().holding_requests = hold;
        self.0.1.notify_all();
    }

    pub fn hold_replies_after(&self, bytes: usize) {
        self.0.0.lock().allowance = Some(bytes);
    }

    pub fn is_holding(&self) -> bool {
        self.0.0.lock().allowance == Some(0)
    }

    /// Cuts the connections from the `first` on, counted in the order that they were made.
    pub fn cut_from(&self, first: usize) {
        self.0.0.lock().sockets[first..].iter().for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }

    pub fn overheard(&self, text: &str) -> bool {
        self.0.0.lock().overheard.windows(text.len()).any(|window| window == text.as_bytes())
    }
}
