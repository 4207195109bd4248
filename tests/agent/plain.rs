//! A deployment of one rank and one tensor of 32-bit words, for sizes at which the oracle is too slow.

use crate::engine::PATIENCE;
use kvferry::{Agent, Blocks, Buffer, Config, Dtype, Ending, Event, Layout, Paged, Role, SharedMemory, Tensor};

pub struct Plain {
    pub agent: Agent,
    pool: SharedMemory,
    block_words: usize,
}

impl Plain {
    /// Each block is one token.
    pub fn new(blocks: usize, block_words: usize, config: &Config) -> Self {
        let (mut layout, pool) = (Layout::new(), kvferry::alloc(blocks * block_words * 4).unwrap());
        let shape = [(Role::Block, blocks as u64), (Role::Token, 1), (Role::Dim, block_words as u64)];
        layout.paged_group("attn", Paged::new(1)).unwrap();
        layout.tensor(Tensor::dense("layers.0", "attn", Dtype::Uint32, &shape)).unwrap();
        // SAFETY: a buffer keeps memory from `alloc` alive.
        let agent =
            Agent::new(layout, vec![unsafe { Buffer::host(pool.as_ptr(), pool.len()) }], config.clone()).unwrap();
        agent.join(&[agent.card()]).unwrap();
        Self { agent, pool, block_words }
    }

    /// Gives every word a value of its own.
    pub fn numbered(self) -> Self {
        // SAFETY: the words lie within the pool, and no request is live.
        (0..self.pool.len() / 4)
            .for_each(|at| unsafe { self.pool.as_ptr().cast::<u32>().add(at).write(at as u32 + 1) });
        self
    }

    /// No live receive may own the block.
    pub fn block(&self, block: usize) -> &[u32] {
        assert!((block + 1) * self.block_words * 4 <= self.pool.len());
        // SAFETY: it lies within the pool, and nothing writes it.
        unsafe {
            std::slice::from_raw_parts(self.pool.as_ptr().cast::<u32>().add(block * self.block_words), self.block_words)
        }
    }

    #[track_caller]
    pub fn ends(&self, kind: Ending) -> Event {
        let event = self.agent.poll(PATIENCE).expect("a request ends");
        assert_eq!(event.kind, kind, "{event:?}");
        event
    }
}

pub fn table(blocks: impl IntoIterator<Item = usize>) -> Blocks {
    Blocks::new().table("attn", blocks.into_iter().map(|block| block as i64))
}
