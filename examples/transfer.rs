//! Moves one request from a TP2 prefill to a TP1 decode with another block size, and checks every element. All three
//! ranks share this process; in an engine each has its own.

use kvferry::{Agent, Blocks, Buffer, Config, Dtype, Ending, Layout, Offer, Paged, Receive, Result, Role, Tensor};
use std::ops::Range;
use std::time::Duration;

const HEADS: u64 = 4;
const DIM: u64 = 64;
const BLOCKS: u64 = 8;
const TOKENS: u64 = 50;
const TABLE: [i64; 4] = [5, 2, 7, 0];

struct Rank {
    // Fields drop in order, so the agent closes before its pool is freed.
    agent: Agent,
    pool: Vec<u32>,
}

/// The pool of a rank that holds the request, whose elements all differ.
fn holding(heads: Range<u64>, block_tokens: u64) -> Vec<u32> {
    let row = (heads.end - heads.start) * DIM;
    let mut pool = vec![0; (BLOCKS * block_tokens * row) as usize];
    for token in 0..TOKENS {
        let slot = TABLE[(token / block_tokens) as usize] as u64 * block_tokens + token % block_tokens;
        for element in 0..row {
            pool[(slot * row + element) as usize] = (1 + (token * HEADS + heads.start) * DIM + element) as u32;
        }
    }
    pool
}

fn start(mut pool: Vec<u32>, heads: Range<u64>, block_tokens: u64) -> Result<Rank> {
    let held = heads.end - heads.start;
    let shape = [(Role::Block, BLOCKS), (Role::Token, block_tokens), (Role::Head, held), (Role::Dim, DIM)];
    let mut tensor = Tensor::dense("layers.0", "attn", Dtype::Uint32, &shape);
    (tensor.heads, tensor.total_heads) = (Some(heads), Some(HEADS));
    let mut layout = Layout::new();
    layout.paged_group("attn", Paged::new(block_tokens))?;
    layout.tensor(tensor)?;
    let bytes = size_of_val(&pool[..]);
    // SAFETY: the pool outlives the agent, and is next touched after the request's event.
    let buffer = unsafe { Buffer::host(pool.as_mut_ptr().cast(), bytes) };
    Ok(Rank { agent: Agent::new(layout, vec![buffer], Config::default())?, pool })
}

fn main() -> Result<()> {
    let prefill = [start(holding(0..2, 16), 0..2, 16)?, start(holding(2..4, 16), 2..4, 16)?];
    let expected = holding(0..HEADS, 32);
    let decode = start(vec![0; expected.len()], 0..HEADS, 32)?;
    decode.agent.join(&[decode.agent.card()])?;

    let blocks = Blocks::new().table("attn", TABLE);
    for rank in &prefill {
        rank.agent.join(&prefill.each_ref().map(|rank| rank.agent.card()))?;
        rank.agent.offer("req-7", Offer::new(blocks.clone(), TOKENS))?;
    }
    decode.agent.receive("req-7", prefill[0].agent.address(), Receive::new(blocks, TOKENS))?;

    for (rank, ending) in
        [(&decode, Ending::Received), (&prefill[0], Ending::Released), (&prefill[1], Ending::Released)]
    {
        let event = rank.agent.poll(Duration::MAX).expect("every request ends");
        assert_eq!(event.kind, ending, "{:?}", event.error);
    }
    assert!(decode.pool == expected, "an element is wrong");
    println!("{TOKENS} tokens verified");
    Ok(())
}
