//! What first contact costs a rank, for Kimi-K3 with 64 ranks on each side: reading the other side's cards, planning,
//! and making its routes and links.

use kvferry::{Agent, Buffer, Config, Layout};
use memmap2::{MmapMut, MmapOptions};
use std::process::Command;
use std::time::Duration;

const RANKS: usize = 64;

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

fn cpu_seconds() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes only `time`.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// The CPU time of every rank, while one decode rank links to all of the prefill's.
fn link(decode: &Agent, source: &str) -> f64 {
    let before = cpu_seconds();
    decode.hold("r", source, Duration::from_secs(60)).unwrap();
    while decode.stats().links.len() < RANKS {
        std::thread::sleep(Duration::from_millis(5));
    }
    cpu_seconds() - before
}

fn main() {
    println!("CPU milliseconds of first contact, Kimi-K3, 64 ranks to 64");
    for shapes in [["tp=16,pp=4", "tp=32,pp=2"], ["tp=32,pp=2,dcp=8", "tp=32,pp=2,dcp=8"], ["tp=8,pp=8", "tp=32,pp=2"]]
    {
        let [prefill, decode] = shapes.map(deployment);
        // The prefill's ranks plan once, for the first decode rank that calls.
        let [first, second] = [0, 1].map(|rank| 1e3 * link(&decode[rank].0, prefill[0].0.address()));
        let [from, to] = shapes;
        let each = (first - second) / RANKS as f64;
        println!(
            "  {from} to {to}: a prefill rank's plan {each:.0}; a decode rank, with both ends of its links {second:.0}"
        );
    }
}
