//! An endpoint's table of peers' adapters.
//!
//! Provider `efa` shakes hands once for each entry, and holds operations back until then. So an entry whose first
//! packet was lost must be made anew, and any other must stay: a peer that remembers us would not answer again.

use super::objects::Object;
use crate::error::ensure;
use crate::transport::rdma::nic::Peer;
use crate::{Provider, Result};
use kvferry_libfabric_sys::fid_av;
use std::collections::HashMap;
use std::rc::Rc;

pub(super) struct Peers {
    av: Object<fid_av>,
    provider: Provider,
    entries: HashMap<u64, Entry>,
    next_peer: u64,
    /// The operations that wait for each handshake.
    held: HashMap<u64, Vec<usize>>,
}

struct Entry {
    peer: Peer,
    address: Vec<u8>,
    /// What libfabric knows it by.
    number: Option<u64>,
    needs_handshake: bool,
}

impl Peers {
    pub fn new(av: Object<fid_av>, provider: Provider) -> Self {
        Self { av, provider, entries: HashMap::new(), next_peer: 0, held: HashMap::new() }
    }

    /// `address` has the provider's length. Inserting a known one would give its old number, so links share the entry.
    pub fn add(&mut self, address: &[u8]) -> Result<Peer> {
        let known = self.entries.values().find(|entry| entry.address == address).map(|entry| entry.peer.clone());
        let peer = known.unwrap_or_else(|| {
            if self.provider == Provider::EfaDirect {
                let unused = self.entries.extract_if(|_, entry| Rc::strong_count(&entry.peer) == 1);
                unused.for_each(|(_, mut entry)| entry.remove(&self.av));
            }
            self.next_peer += 1;
            let (peer, needs_handshake) = (Rc::new(self.next_peer), self.provider == Provider::Efa);
            self.entries
                .insert(*peer, Entry { peer: peer.clone(), address: address.into(), number: None, needs_handshake });
            peer
        });
        self.number(&peer).map(|_| peer)
    }

    pub fn number(&mut self, peer: &Peer) -> Result<u64> {
        let entry = self.entries.get_mut(peer).expect("a peer is held");
        entry.number.map_or_else(|| entry.insert(&self.av), Ok)
    }

    /// `id` is `None` for an operation that must be tried again, which starts the handshake all the same.
    pub fn on_post(&mut self, peer: &Peer, id: Option<usize>) {
        if self.entries[peer].needs_handshake {
            self.held.entry(**peer).or_default().extend(id);
        }
    }

    pub fn on_end(&mut self, id: usize) {
        for (peer, _) in self.held.extract_if(|_, held| held.contains(&id)) {
            self.entries.entry(peer).and_modify(|entry| entry.needs_handshake = false);
        }
    }

    /// Gives up a handshake that is under way. Returns its operations, which libfabric drops without a word.
    pub fn abort(&mut self, peer: &Peer) -> Vec<usize> {
        let (Some(held), Some(entry)) = (self.held.remove(peer), self.entries.get_mut(peer)) else { return Vec::new() };
        entry.remove(&self.av);
        // At once, since the peer's own operations need the entry. The next post reports a failure.
        let _ = entry.insert(&self.av);
        held
    }
}

impl Entry {
    fn insert(&mut self, av: &Object<fid_av>) -> Result<u64> {
        let (address, mut number) = (self.address.as_ptr().cast(), 0);
        // SAFETY: the table is live, and the address has the provider's length.
        let inserted = unsafe { ((*(*av.0).ops).insert)(av.0, address, 1, &raw mut number, 0, std::ptr::null_mut()) };
        ensure!(
            inserted == 1,
            Unreachable,
            "the adapter refuses the peer's address; keep both hosts in one availability zone"
        );
        Ok(*self.number.insert(number))
    }

    fn remove(&mut self, av: &Object<fid_av>) {
        if let Some(mut number) = self.number.take() {
            // SAFETY: the table is live. At most probes are in flight, and their memory lasts as long as the endpoint.
            unsafe { ((*(*av.0).ops).remove)(av.0, &raw mut number, 1, 0) };
        }
    }
}
