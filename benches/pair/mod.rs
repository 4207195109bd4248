//! A decode rank in this process and a prefill rank in a child, each with shuffled blocks of one piece each.
#![allow(dead_code, reason = "each benchmark uses a part")]

use kvferry::{
    Agent, Blocks, Buffer, Config, Dtype, Ending, Layout, Offer, Paged, Receive, Role, SharedMemory, Tensor,
};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

const LAYERS: usize = 64;
const CHILD: &str = "KVFERRY_BENCH_PREFILL";

pub struct Rank {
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
    pub fn bytes(&mut self) -> &mut [u8] {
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

    fn request(&self) -> (Blocks, u64) {
        (Blocks::new().table("attn", self.table.iter().copied()), self.table.len() as u64)
    }
}

/// Every benchmark's `main` starts with this. In the child, it never returns.
pub fn serve_if_child() {
    let Ok(shape) = std::env::var(CHILD) else { return };
    let (piece, bytes, settings): (_, _, String) = serde_json::from_str(&shape).unwrap();
    let mut rank = Rank::new(piece, bytes, &settings);
    rank.pieces(|piece, value| piece.fill(value));
    for (number, line) in std::io::stdin().lines().map(Result::unwrap).enumerate() {
        if line.is_empty() {
            let (blocks, tokens) = rank.request();
            rank.agent.offer(&number.to_string(), Offer::new(blocks, tokens)).unwrap();
            println!("{number} {}", rank.agent.address());
        } else {
            TcpStream::connect(line).unwrap().write_all(rank.bytes()).unwrap();
        }
        while rank.agent.poll(Duration::ZERO).is_some() {}
    }
    std::process::exit(0);
}

pub struct Pair {
    pub decode: Rank,
    pub prefill: Child,
    answers: BufReader<ChildStdout>,
}

impl Pair {
    /// It has already moved one request, so that its link is up.
    pub fn new(piece: usize, bytes: usize, settings: &str) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.env(CHILD, serde_json::to_string(&(piece, bytes, settings)).unwrap());
        let mut prefill = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let answers = BufReader::new(prefill.stdout.take().unwrap());
        let mut pair = Self { decode: Rank::new(piece, bytes, settings), prefill, answers };
        pair.transfer();
        pair
    }

    fn tell(&self, line: &str) {
        writeln!(self.prefill.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    /// The time from `receive` to its event. The pool is wiped before, and every byte is checked after.
    pub fn transfer(&mut self) -> Duration {
        self.decode.bytes().fill(0);
        self.tell("");
        let mut answer = String::new();
        self.answers.read_line(&mut answer).unwrap();
        let ((request, source), (blocks, tokens)) = (answer.split_once(' ').unwrap(), self.decode.request());
        let start = Instant::now();
        self.decode.agent.receive(request, source, Receive::new(blocks, tokens)).unwrap();
        let event = self.decode.agent.poll(Duration::MAX).unwrap();
        let elapsed = start.elapsed();
        assert_eq!(event.kind, Ending::Received, "{event:?}");
        self.decode.pieces(|piece, value| assert!(piece.iter().fold(true, |all, &byte| all & (byte == value))));
        elapsed
    }

    /// The time for the same bytes to cross one plain socket, from pool to pool.
    pub fn stream(&mut self) -> Duration {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        self.tell(&listener.local_addr().unwrap().to_string());
        let (mut socket, start) = (listener.accept().unwrap().0, Instant::now());
        std::io::Read::read_exact(&mut socket, self.decode.bytes()).unwrap();
        start.elapsed()
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        drop(self.prefill.stdin.take());
        self.prefill.wait().unwrap();
    }
}
