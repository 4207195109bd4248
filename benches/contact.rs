//! What first contact costs a rank, for Kimi-K3 with 64 ranks on each side: reading the other side's cards, planning,
//! and making its routes and links.

use kvferry::{Agent, Buffer, Config, Layout};
use memmap2::{MmapMut, MmapOptions};
use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};
use std::time::Duration;

const RANKS: usize = 64;
/// The shape of the prefill, in the child that holds its ranks.
const CHILD: &str = "KVFERRY_BENCH_PREFILL";

/// The pools are never touched, so every tensor has addresses and no pages.
fn deployment(shape: &str) -> Vec<(Agent, Vec<MmapMut>)> {
    let (folder, mut command) = (tempfile::tempdir().unwrap(), Command::new(env!("CARGO_BIN_EXE_kvferry")));
    command.args(["layouts", "--model", "kimi-k3", "--shape", shape, "--out"]).arg(folder.path());
    assert!(command.output().unwrap().status.success(), "{command:?}");
    let rank = |rank| {
        let file = folder.path().join(format!("rank-{rank:02}.json"));
        let layout = Layout::from_json(&std::fs::read_to_string(file).unwrap()).unwrap();
        let reserve = |bytes| MmapOptions::new().len(bytes as usize).no_reserve_swap().map_anon().unwrap();
        let mut pools: Vec<_> = layout.tensors().iter().map(|tensor| reserve(tensor.span())).collect();
        // SAFETY: the pools are dropped after their agent.
        let buffers = pools.iter_mut().map(|pool| unsafe { Buffer::host(pool.as_mut_ptr(), pool.len()) }).collect();
        let config = Config::from_json(r#"{"transport": "tcp", "peer_timeout": 60}"#).unwrap();
        (Agent::new(layout, buffers, config).unwrap(), pools)
    };
    let ranks: Vec<_> = (0..RANKS).map(rank).collect();
    let cards: Vec<_> = ranks.iter().map(|(agent, _)| agent.card()).collect();
    ranks.iter().for_each(|(agent, _)| agent.join(&cards).unwrap());
    ranks
}

/// With that of threads that have ended.
fn cpu_milliseconds(process: u32) -> f64 {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: they write only `clock` and `time`.
    let failed =
        unsafe { libc::clock_getcpuclockid(process as i32, &mut clock) | libc::clock_gettime(clock, &mut time) };
    assert_eq!(failed, 0);
    time.tv_sec as f64 * 1e3 + time.tv_nsec as f64 / 1e6
}

/// The CPU time of one decode rank that links to all of the prefill's, and that of a prefill rank on average.
fn link(decode: &Agent, source: &str, prefill: u32) -> [f64; 2] {
    let spent = || [std::process::id(), prefill].map(cpu_milliseconds);
    let before = spent();
    decode.hold("r", source, Duration::from_secs(60)).unwrap();
    while decode.stats().links.len() < RANKS {
        std::thread::sleep(Duration::from_millis(5));
    }
    let after = spent();
    [after[0] - before[0], (after[1] - before[1]) / RANKS as f64]
}

fn main() {
    if let Ok(shape) = std::env::var(CHILD) {
        let prefill = deployment(&shape);
        println!("{}", prefill[0].0.address());
        return drop(std::io::stdin().read(&mut [0]));
    }
    println!("CPU milliseconds of first contact, Kimi-K3, 64 ranks to 64");
    for [from, to] in
        [["tp=16,pp=4", "tp=32,pp=2"], ["tp=32,pp=2,dcp=8", "tp=32,pp=2,dcp=8"], ["tp=8,pp=8", "tp=32,pp=2"]]
    {
        let mut command = Command::new(std::env::current_exe().unwrap());
        let mut prefill = command.env(CHILD, from).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let source = BufReader::new(prefill.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let decode = deployment(to);
        // The prefill's ranks plan once, for the first decode rank that calls, and only link to the others.
        let [[ours, first], [_, later]] = [0, 1].map(|rank| link(&decode[rank].0, &source, prefill.id()));
        println!(
            "  {from} to {to}: a decode rank {ours:.0}; a prefill rank {first:.0}, and {later:.1} for a later link"
        );
        prefill.wait().unwrap();
    }
}
