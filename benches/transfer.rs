//! 256 MiB in shuffled pieces between two processes, beside the contiguous ceiling of each transport.

mod pair;

use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput};
use pair::Pair;
use std::time::{Duration, Instant};

const BYTES: usize = 256 << 20;

fn memcpy(from: &[u8], to: &mut [u8]) -> Duration {
    let (share, start) = (from.len().div_ceil(kvferry::Config::default().threads), Instant::now());
    std::thread::scope(|scope| {
        for (from, to) in from.chunks(share).zip(to.chunks_mut(share)) {
            scope.spawn(|| to.copy_from_slice(from));
        }
    });
    start.elapsed()
}

fn main() {
    pair::serve_if_child();
    let mut criterion = Criterion::default().sample_size(10).warm_up_time(Duration::from_secs(1)).configure_from_args();
    for transport in ["loopback", "tcp"] {
        let (mut group, settings) =
            (criterion.benchmark_group(transport), format!(r#"{{"transport": "{transport}"}}"#));
        group.sampling_mode(SamplingMode::Flat);
        let mut measure = |id: BenchmarkId, bytes: usize, once: &mut dyn FnMut() -> Duration| {
            group.throughput(Throughput::BytesDecimal(bytes as u64));
            group.bench_function(id, |bencher| bencher.iter_custom(|rounds| (0..rounds).map(|_| once()).sum()));
        };
        for piece in [32 << 10, 2 << 10, 576] {
            let mut pair = Pair::new(piece, BYTES, &settings);
            let bytes = pair.decode.bytes().len();
            measure(BenchmarkId::new("kvferry", piece), bytes, &mut || pair.transfer());
            if transport == "tcp" {
                measure(BenchmarkId::new("plain socket", piece), bytes, &mut || pair.stream());
            } else {
                let memory = kvferry::alloc(bytes).unwrap();
                // SAFETY: nothing else knows this memory.
                let source = unsafe { std::slice::from_raw_parts_mut(memory.as_ptr(), bytes) };
                source.fill(1);
                measure(BenchmarkId::new("memcpy", piece), bytes, &mut || memcpy(source, pair.decode.bytes()));
            }
        }
    }
    criterion.final_summary();
}
