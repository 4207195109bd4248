//! The fabric thread's time to post and complete one operation, through the real libfabric, on a simulated EFA device
//! that moves nothing. `run.sh costs` sets that up.

mod pair;

use pair::{Pair, cpu_seconds, quantile};

fn main() {
    pair::serve_if_child();
    if std::env::var_os("EFA_SIM_HOLLOW").is_none() {
        return println!("skipped: the cost of an adapter's operation, which needs `benches/run.sh costs`");
    }
    println!("microseconds of the fabric's thread for one operation, libfabric's share included");
    for provider in ["efa-direct", "efa"] {
        let settings = format!(r#"{{"transport": "efa", "provider": "{provider}", "mode": "read", "path": "direct"}}"#);
        let mut pair = Pair::new(1 << 10, 128 << 20, &settings);
        let spent = || cpu_seconds(std::process::id(), "kvferry-rdma");
        let once = |_| {
            let (before, report) = (spent(), pair.transfer(0..pair.tokens()));
            (spent() - before) * 1e6 / report.operations as f64
        };
        println!("  {provider:10} {:.2}", quantile((0..15).map(once), 0.5));
    }
}
