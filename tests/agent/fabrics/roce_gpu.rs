//! GPU pools on UCX's reliable connections, with UCX's own CUDA module on the simulated driver.

use super::roce::{assert_every_small_size_was_read, blocked_threads, read_every_small_size};
use super::{ROCE, adapters, assert_says, isolated, large, line, serve, set_switch};
use crate::engine::{Engine, config};
use crate::support::gpu;
use crate::support::hosts::Host;
use crate::support::pool::{Kind, Pool};
use kvferry::{Agent, Code, Config, Path};
use serde_json::{Value, json};

const MODES: [&str; 2] = ["read", "write"];

/// The simulated adapters cannot reach a real GPU.
fn with_gpus(count: usize, variables: &str, test: impl FnOnce(usize)) -> Vec<String> {
    let case = format!("LD_LIBRARY_PATH={} {variables}", gpu::simulator().display());
    isolated(&vec![case.as_str(); count], test)
}

/// On a host with eight rails, where the simulated GPUs are beside `mlx5_0` and `mlx5_5`.
fn on_eight_rails(count: usize, test: impl FnOnce(usize)) -> Vec<String> {
    let host = Host::roce(1);
    let sysfs = host.write();
    let (root, first_gpu) = (sysfs.path().display(), host.gpus[0].address());
    with_gpus(count, &format!("KVFERRY_SYSFS={root} EFA_SIM_ROCE={root} CUDA_SIM_PCI={first_gpu}"), test)
}

fn within(kinds: &[Kind], config: &Config) -> Engine {
    Engine::within(kinds, &large().0, &large().1, config)
}

/// A prefill and a decode on one rail.
fn pair(kinds: &[Kind], settings: Value) -> [Engine; 2] {
    [0, 2].map(|adapter| within(kinds, &adapters(&[adapter], settings.clone())))
}

#[track_caller]
fn assert_gpudirect(report: &kvferry::Report, path: Path) {
    assert!(report.path == Some(path) && !report.why.contains("through the host"), "{report:?}");
}

#[test]
fn a_gpu_pool_moves_to_a_gpu_pool_by_dma_buf() {
    with_gpus(4, ROCE, |case| {
        let (mode, path) = (MODES[case % 2], [Path::Direct, Path::Packed][case / 2]);
        let [mut prefill, mut decode] = pair(&[Kind::Gpu], json!({"mode": mode, "path": path}));
        assert_gpudirect(&serve(&mut prefill, &mut decode, "r"), path);
    });
}

#[test]
fn the_smallest_reads_reach_gpu_memory() {
    let logs = with_gpus(1, &format!("{ROCE} EFA_SIM_TRACE=1"), |_| read_every_small_size(Kind::Gpu));
    logs.iter().for_each(|log| assert_every_small_size_was_read(log));
}

/// As PyTorch's expandable segments make it. Each tensor reaches just past its first 2 MiB.
#[test]
fn a_pool_that_spans_many_allocations_is_registered_whole() {
    with_gpus(1, &format!("{ROCE} CUDA_SIM_SEGMENT=2097152"), |_| {
        let [mut prefill, mut decode] = pair(&[Kind::Gpu], json!({"path": "direct"}));
        assert_gpudirect(&serve(&mut prefill, &mut decode, "r"), Path::Direct);
    });
}

/// UCX pins host memory that it registers, unless that is pinned already, and CUDA refuses to pin it twice.
#[test]
fn without_gpudirect_a_gpu_pool_is_staged_through_the_host() {
    with_gpus(2, &format!("{ROCE} EFA_SIM_DMABUF=0"), |case| {
        let [mut prefill, mut decode] = pair(&[Kind::Gpu], json!({"mode": MODES[case]}));
        assert_says(&line(&decode.ranks[0].agent), &["without GPUDirect it is staged through the host"]);
        let why = serve(&mut prefill, &mut decode, "r").why;
        assert_says(&why, &["the decode stages its GPU memory through the host"]);
    });
}

#[test]
fn a_pool_with_tensors_in_both_memories_moves_through_staging() {
    with_gpus(2, ROCE, |case| {
        let [mut prefill, mut decode] =
            pair(&[Kind::Gpu, Kind::Ordinary], json!({"mode": MODES[case], "path": "packed"}));
        assert_eq!(serve(&mut prefill, &mut decode, "r").path, Some(Path::Packed));
    });
}

/// UCX maps memory that it cannot export without an error, and gives no adapter a key to it.
#[test]
fn a_gpu_pool_that_ucx_maps_without_a_key_fails_at_the_start_naming_its_allocator() {
    with_gpus(1, ROCE, |_| {
        let layout = large().1.layouts(&large().0).remove(0);
        let spans = layout.tensors().iter().map(|tensor| tensor.span() as usize);
        let kinds = [Kind::Gpu, Kind::GpuUnshareable];
        let pools: Vec<_> = kinds.into_iter().zip(spans).map(|(kind, span)| Pool::new(kind, span)).collect();
        // SAFETY: the pools outlive the attempt.
        let buffers = pools.iter().map(|pool| unsafe { pool.buffer() }).collect();
        let started = Agent::new(layout, buffers, adapters(&[0], json!({})));
        crate::says(started, Code::Unavailable, &["cannot be read", "cuMemCreate", "path \"packed\""]);
    });
}

#[test]
fn a_far_adapter_that_cannot_reach_the_gpu_costs_the_rank_no_gpudirect() {
    on_eight_rails(1, |_| {
        set_switch("no-gpudirect", 7, true);
        let [mut prefill, mut decode] = [(); 2].map(|()| within(&[Kind::Gpu], &config(r#"{"transport": "roce"}"#)));
        assert_says(&line(&decode.ranks[0].agent), &["GPU memory are registered", "mlx5_7"]);
        assert_gpudirect(&serve(&mut prefill, &mut decode, "r"), Path::Direct);
    });
}

#[test]
fn gpus_on_different_rails_use_their_own_adapters_if_those_are_routed_and_otherwise_say_so() {
    let logs = on_eight_rails(2, |case| {
        let routed = case == 0;
        (0..8).filter(|_| routed).for_each(|adapter| set_switch("gateway", adapter, true));
        let [mut prefill, mut decode] =
            [Kind::Gpu, Kind::SecondGpu].map(|kind| within(&[kind], &config(r#"{"transport": "roce"}"#)));
        let report = serve(&mut prefill, &mut decode, "r");
        assert_gpudirect(&report, Path::Direct);
        assert_eq!(report.why.contains("a slower way"), !routed, "{report:?}");
        let rails = decode.ranks[0].agent.stats().rails;
        let used: Vec<_> = rails.iter().filter(|rail| rail.bytes > 0).map(|rail| rail.adapter.as_str()).collect();
        assert_eq!(used, if routed { &["mlx5_5:1"][..] } else { &["mlx5_5:1", "mlx5_0:1"] });
    });
    for log in logs {
        assert!(blocked_threads(&log).iter().all(|&thread| thread == "kvferry-lookup"), "{log}");
    }
}
