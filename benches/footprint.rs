//! What an agent costs besides its copies: memory beyond the pools as requests grow, and CPU time while idle.

mod pair;

use pair::{Pair, cpu_seconds};
use std::time::Duration;

const IDLE: Duration = Duration::from_secs(10);

fn peak_mib(process: u32) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0
}

fn main() {
    pair::serve_if_child();
    println!("peak resident memory of the whole process, less its pool, in MiB (packed path, pieces of 2 KiB)");
    for transport in ["tcp", "loopback"] {
        for mib in [64, 512, 4096] {
            // Resets the peak.
            std::fs::write("/proc/self/clear_refs", "5").unwrap();
            let pair =
                Pair::new(2 << 10, mib << 20, &format!(r#"{{"transport": "{transport}", "path": "packed"}}"#)).warm();
            let [prefill, decode] = [pair.prefill.id(), std::process::id()].map(|id| peak_mib(id) - mib as f64);
            println!("  {transport:8} request of {mib:4} MiB: prefill {prefill:5.1}, decode {decode:5.1}");
        }
    }
    println!("share of one core while linked and idle for {IDLE:?}");
    for transport in ["tcp", "loopback"] {
        let pair = Pair::new(2 << 10, 64 << 20, &format!(r#"{{"transport": "{transport}"}}"#)).warm();
        let before = [pair.prefill.id(), std::process::id()].map(|id| (id, cpu_seconds(id, "")));
        std::thread::sleep(IDLE);
        let [prefill, decode] = before.map(|(id, before)| 100.0 * (cpu_seconds(id, "") - before) / IDLE.as_secs_f64());
        println!("  {transport:8} prefill {prefill:.3}%, decode {decode:.3}%");
    }
}
