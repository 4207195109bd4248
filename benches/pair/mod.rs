//! A decode rank in this process and a prefill rank in a child, each with shuffled blocks of one piece each.
#![allow(dead_code, reason = "each benchmark uses a part")]

use kvferry::{
    Agent, Blocks, Buffer, Config, Dtype, Ending, Layout, Offer, Paged, Receive, Report, Role, SharedMemory, Tensor,
};
use std::io::{BufRead, BufReader, Write};
use std::ops::Range;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

const LAYERS: usize = 64;
const CHILD: &str = "KVFERRY_BENCH_PREFILL";

struct Rank {
    agent: Agent,
    pool: SharedMemory,
    table: Vec<u32>,
    piece: usize,
}

impl Rank {
    fn new(piece: usize, bytes: usize, settings: &str) -> Self {
        let (blocks, mut layout) = (bytes / LAYERS / piece, Layout::new());
        let pool = kvferry::alloc(LAYERS * blocks * piece).unwrap();
        layout.paged_group("attn", Paged::new(1)).unwrap();
        let buffers = (0..LAYERS).map(|layer| {
            let shape = [(Role::Block, blocks as u64), (Role::Token, 1), (Role::Dim, piece as u64)];
            layout.tensor(Tensor::dense(layer.to_string(), "attn", Dtype::Uint8, &shape)).unwrap();
            // SAFETY: the layer lies within the pool, which the agent keeps alive.
            unsafe { Buffer::host(pool.as_ptr().add(layer * blocks * piece), blocks * piece) }
        });
        let buffers = buffers.collect();
        let agent = Agent::new(layout, buffers, Config::from_json(settings).unwrap()).unwrap();
        agent.join(&[agent.card()]).unwrap();
        let mut table: Vec<_> = (0..blocks as u32).collect();
        fastrand::shuffle(&mut table);
        Self { agent, pool, table, piece }
    }

    /// Only while no request is live.
    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the agent touches the pool only for a live request, which needs `self` too.
        unsafe { std::slice::from_raw_parts_mut(self.pool.as_ptr(), self.pool.len()) }
    }

    /// Calls `visit` with each piece, and the value that its bytes have in the request.
    fn pieces(&mut self, mut visit: impl FnMut(&mut [u8], u8)) {
        let (table, piece) = (self.table.clone(), self.piece);
        for (layer, bytes) in self.bytes().chunks_mut(table.len() * piece).enumerate() {
            for (token, &block) in table.iter().enumerate() {
                visit(&mut bytes[block as usize * piece..][..piece], ((layer * 7 + token) % 251 + 1) as u8);
            }
        }
    }

    /// A request for some of the pool's tokens.
    fn request(&self, part: Range<usize>) -> (Blocks, u64) {
        (Blocks::new().table("attn", self.table[part.clone()].iter().copied()), part.len() as u64)
    }
}

/// Every benchmark's `main` starts with this. In the child, it never returns.
pub fn serve_if_child() {
    let Ok(shape) = std::env::var(CHILD) else { return };
    let (piece, bytes, settings): (_, _, String) = serde_json::from_str(&shape).unwrap();
    let mut rank = Rank::new(piece, bytes, &settings);
    rank.pieces(|piece, value| piece.fill(value));
    for (number, line) in std::io::stdin().lines().map(Result::unwrap).enumerate() {
        let (blocks, tokens) = rank.request(serde_json::from_str(&line).unwrap());
        rank.agent.offer(&number.to_string(), Offer::new(blocks, tokens)).unwrap();
        println!("{number} {}", rank.agent.address());
        while rank.agent.poll(Duration::ZERO).is_some() {}
    }
    std::process::exit(0);
}

pub struct Pair {
    decode: Rank,
    pub prefill: Child,
    answers: BufReader<ChildStdout>,
}

impl Pair {
    pub fn new(piece: usize, bytes: usize, settings: &str) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.env(CHILD, serde_json::to_string(&(piece, bytes, settings)).unwrap());
        let mut prefill = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let answers = BufReader::new(prefill.stdout.take().unwrap());
        Self { decode: Rank::new(piece, bytes, settings), prefill, answers }
    }

    /// How many tokens the pools hold.
    pub fn tokens(&self) -> usize {
        self.decode.table.len()
    }

    pub fn offer(&mut self, part: Range<usize>) -> Offered {
        writeln!(self.prefill.stdin.as_ref().unwrap(), "{}", serde_json::json!(part)).unwrap();
        let mut answer = String::new();
        self.answers.read_line(&mut answer).unwrap();
        let ((request, source), (blocks, tokens)) = (answer.split_once(' ').unwrap(), self.decode.request(part));
        Offered { request: request.into(), source: source.into(), receive: Receive::new(blocks, tokens) }
    }

    pub fn receive(&self, Offered { request, source, receive }: Offered) {
        self.decode.agent.receive(&request, &source, receive).unwrap();
    }

    /// Waits for the next ending.
    pub fn received(&self) -> Report {
        let event = self.decode.agent.poll(Duration::MAX).unwrap();
        assert_eq!(event.kind, Ending::Received, "{event:?}");
        event.report
    }

    pub fn transfer(&mut self, part: Range<usize>) -> Report {
        let offered = self.offer(part);
        self.receive(offered);
        self.received()
    }

    /// Every token must have been received.
    pub fn check(&mut self) {
        self.decode.pieces(|piece, value| assert!(piece.iter().fold(true, |all, &byte| all & (byte == value))));
    }

    /// It has moved its whole pool once, so that its link is up.
    pub fn warm(mut self) -> Self {
        self.transfer(0..self.tokens());
        self.check();
        self
    }
}

pub struct Offered {
    request: String,
    source: String,
    receive: Receive,
}

impl Drop for Pair {
    fn drop(&mut self) {
        drop(self.prefill.stdin.take());
        self.prefill.wait().unwrap();
    }
}

/// The CPU time of those of a process's threads whose names start with `prefix`.
pub fn cpu_seconds(process: u32, prefix: &str) -> f64 {
    let threads = std::fs::read_dir(format!("/proc/{process}/task")).unwrap().map(|thread| thread.unwrap().path());
    let read = |file| std::fs::read_to_string(file).unwrap_or_default();
    let named = threads.filter(|thread| read(thread.join("comm")).starts_with(prefix));
    named.filter_map(|thread| read(thread.join("schedstat")).split(' ').next()?.parse::<f64>().ok()).sum::<f64>() / 1e9
}

/// The value that this share of the others lies below.
pub fn quantile(values: impl Iterator<Item = f64>, share: f64) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() as f64 * share) as usize]
}
