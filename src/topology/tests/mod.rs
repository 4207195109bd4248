mod faults;
mod gids;
mod partial_hosts;
mod rails;
mod reading;

use super::{Family, Topology};
use crate::support::hosts::Host;

fn read(host: &Host) -> Topology {
    Topology::at(host.write().path())
}

/// The names of the rails of a GPU: the near ones, and the others.
fn rails(topology: &Topology, family: Family, gpu: Option<&str>) -> [Vec<String>; 2] {
    let rails = topology.rails(family, gpu, &[]).unwrap();
    assert!(rails.is_sorted_by_key(|rail| !rail.near));
    [true, false]
        .map(|near| rails.iter().filter(|rail| rail.near == near).map(|rail| rail.adapter.name.clone()).collect())
}

/// For each GPU, the names of its near rails, joined by spaces.
fn shares(host: &Host, family: Family) -> Vec<String> {
    let topology = read(host);
    host.gpus.iter().map(|gpu| rails(&topology, family, Some(&gpu.address()))[0].join(" ")).collect()
}

#[track_caller]
fn assert_mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in: {text}");
    }
}
