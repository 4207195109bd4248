//! How time and memory grow with ten times the tokens, layers, peers or live requests. Rows are short, so that the
//! bookkeeping counts and not the copying.

mod pair;

use kvferry::{Agent, Blocks, Buffer, Config, Dtype, Ending, Layout, Offer, Paged, Receive, Role, Tensor};
use std::alloc::{self, GlobalAlloc, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

const BLOCK_TOKENS: u64 = 16;

struct Counting;

static HELD: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it only counts what it passes on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: alloc::Layout) -> *mut u8 {
        PEAK.fetch_max(HELD.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: alloc::Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(address, layout) }
    }
}

#[derive(Clone, Copy)]
struct Work {
    /// Of each request.
    blocks: u64,
    layers: u64,
    /// Prefills of one rank, which take the requests in turn.
    peers: u64,
    requests: u64,
}

fn rank(work: Work) -> Agent {
    let blocks = work.blocks * work.requests;
    let (mut layout, layer_bytes) = (Layout::new(), (blocks * BLOCK_TOKENS * 16) as usize);
    let pool = kvferry::alloc(work.layers as usize * layer_bytes).unwrap();
    layout.paged_group("attn", Paged::new(BLOCK_TOKENS)).unwrap();
    let buffers = (0..work.layers as usize).map(|layer| {
        let shape = [(Role::Block, blocks), (Role::Token, BLOCK_TOKENS), (Role::Dim, 16)];
        layout.tensor(Tensor::dense(layer.to_string(), "attn", Dtype::Uint8, &shape)).unwrap();
        // SAFETY: the layer lies within the pool, which the buffer keeps alive.
        unsafe { Buffer::host(pool.as_ptr().add(layer * layer_bytes), layer_bytes) }
    });
    let buffers = buffers.collect();
    let agent = Agent::new(layout, buffers, Config::default()).unwrap();
    agent.join(&[agent.card()]).unwrap();
    agent
}

/// The seconds and the most heap, from the first call to the last ending, first contact included.
fn cost(work: Work) -> [f64; 2] {
    let (prefills, decode) = ((0..work.peers).map(|_| rank(work)).collect::<Vec<_>>(), rank(work));
    let requests = || (0..work.requests).zip(prefills.iter().cycle());
    let table =
        |request| Blocks::new().table("attn", (0..work.blocks).rev().map(|at| (request * work.blocks + at) as i64));
    let (tokens, held, start) = (work.blocks * BLOCK_TOKENS, HELD.load(Relaxed), Instant::now());
    PEAK.store(held, Relaxed);
    for (request, prefill) in requests() {
        prefill.offer(&request.to_string(), Offer::new(table(request), tokens)).unwrap();
    }
    for (request, prefill) in requests() {
        decode.receive(&request.to_string(), prefill.address(), Receive::new(table(request), tokens)).unwrap();
    }
    for (_, prefill) in requests() {
        let endings = [&decode, prefill].map(|agent| agent.poll(Duration::MAX).unwrap().kind);
        assert_eq!(endings, [Ending::Received, Ending::Released]);
    }
    [start.elapsed().as_secs_f64(), (PEAK.load(Relaxed) - held) as f64]
}

fn main() {
    const BASE: Work = Work { blocks: 4, layers: 8, peers: 1, requests: 1 };
    let growths: [(_, fn(u64) -> _); 4] = [
        ("102,400 tokens", |times| Work { blocks: 6400 * times, ..BASE }),
        ("100 layers", |times| Work { layers: 100 * times, blocks: 64, ..BASE }),
        ("10 peers", |times| Work { peers: 10 * times, requests: 10 * times, ..BASE }),
        ("1,000 live requests", |times| Work { requests: 1000 * times, ..BASE }),
    ];
    println!("times the time and the heap, for ten times as much as");
    for (what, work) in growths {
        let runs: Vec<_> = (0..9).map(|_| [1, 10].map(|times| cost(work(times)))).collect();
        let [time, heap] = [0, 1].map(|at| pair::quantile(runs.iter().map(|[one, ten]| ten[at] / one[at]), 0.5));
        println!("  {what:20} time {time:.1}, heap {heap:.1}");
    }
}
