//! The latency of a 2 MiB request while one of 2 GiB moves from the same peer.

mod pair;

use pair::{Pair, quantile};
use std::time::Duration;

const SMALL: u64 = 2 << 20;

/// Starts small requests one after another for as long as a large one lasts.
fn behind_a_large_one(pair: &mut Pair) -> Vec<f64> {
    let (large, mut times) = (pair.offer(1..pair.tokens()), Vec::new());
    pair.receive(large);
    loop {
        std::thread::sleep(Duration::from_millis(10));
        let report = pair.transfer(0..1);
        if report.bytes != SMALL {
            times.push(pair.received().seconds);
            return times;
        }
        times.push(report.seconds);
    }
}

fn main() {
    pair::serve_if_child();
    println!("milliseconds for 2 MiB, idle and behind 2 GiB from the same peer");
    for settings in
        [r#"{"transport": "loopback"}"#, r#"{"transport": "loopback", "path": "packed"}"#, r#"{"transport": "tcp"}"#]
    {
        let mut pair = Pair::new(32 << 10, (2 << 30) + SMALL as usize, settings).warm();
        let idle = 1e3 * quantile((0..200).map(|_| pair.transfer(0..1).seconds), 0.5);
        let behind: Vec<_> = (0..5).flat_map(|_| behind_a_large_one(&mut pair)).collect();
        let [median, slow] = [0.5, 0.9].map(|share| 1e3 * quantile(behind.iter().copied(), share));
        println!("  {settings:44} idle {idle:.2}; behind: median {median:.2}, 90th percentile {slow:.2}");
        pair.check();
    }
}
