//! Real agents on loopback, against members that do not keep to the protocol.

mod garbled;
mod released;
mod rogue;

use crate::{Agent, Blocks, Buffer, Config, Dtype, Ending, Layout, Offer, Paged, Receive, Role, SharedMemory, Tensor};
use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(30);
const BLOCKS: usize = 8;
const BLOCK_TOKENS: u64 = 4;
const BLOCK_BYTES: usize = 4096;
/// What the one block that is offered holds, and what the prefill's others do.
const OFFERED: u8 = 0xaa;
const PRIVATE: u8 = 0x55;
/// The block that every request here uses, on both sides.
const BLOCK: usize = 2;

struct Rank {
    agent: Agent,
    pool: SharedMemory,
}

impl Rank {
    fn new(config: Config) -> Self {
        let (mut layout, pool) = (Layout::new(), crate::alloc(BLOCKS * BLOCK_BYTES).unwrap());
        let shape = [(Role::Block, BLOCKS as u64), (Role::Token, BLOCK_TOKENS), (Role::Dim, 1024)];
        layout.paged_group("attn", Paged::new(BLOCK_TOKENS)).unwrap();
        layout.tensor(Tensor::dense("layers.0", "attn", Dtype::Uint8, &shape)).unwrap();
        let agent = Agent::new(layout, Self::buffers(&pool), config).unwrap();
        agent.join(&[agent.card()]).unwrap();
        Self { agent, pool }
    }

    fn buffers(pool: &SharedMemory) -> Vec<Buffer> {
        // SAFETY: a buffer keeps memory from `alloc` alive.
        vec![unsafe { Buffer::host(pool.as_ptr(), pool.len()) }]
    }

    fn prefill(config: Config) -> Self {
        let rank = Self::new(config);
        // SAFETY: the lengths are equal, and no request is live.
        unsafe { rank.pool.as_ptr().copy_from(filled(OFFERED, PRIVATE).as_ptr(), rank.pool.len()) };
        rank
    }

    fn memory(&self) -> Vec<u8> {
        // SAFETY: the pool has these bytes, and no receive is live.
        unsafe { std::slice::from_raw_parts(self.pool.as_ptr(), self.pool.len()) }.to_vec()
    }

    fn offer(&self, request: &str) {
        self.agent.offer(request, Offer::new(table(), BLOCK_TOKENS)).unwrap();
    }

    /// Its pool is as it was, and it has a decode that keeps to the protocol served.
    fn assert_unharmed(&self) {
        let decode = Self::new(Config::default());
        self.offer("honest");
        decode.agent.receive("honest", self.agent.address(), Receive::new(table(), BLOCK_TOKENS)).unwrap();
        let event = decode.agent.poll(PATIENCE).unwrap();
        assert_eq!(event.kind, Ending::Received, "{event:?}");
        assert!(decode.memory() == filled(OFFERED, 0) && self.memory() == filled(OFFERED, PRIVATE));
    }
}

fn table() -> Blocks {
    Blocks::new().table("attn", [BLOCK as i64])
}

fn filled(block: u8, others: u8) -> Vec<u8> {
    (0..BLOCKS).flat_map(|index| [if index == BLOCK { block } else { others }; BLOCK_BYTES]).collect()
}

fn config(transport: &str, mode: &str, path: &str) -> Config {
    let settings = serde_json::json!({"transport": transport, "mode": mode, "path": path, "staging_bytes": "64KiB"});
    Config::from_json(&settings.to_string()).unwrap()
}
