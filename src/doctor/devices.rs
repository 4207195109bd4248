//! Adapters and GPUs, as the report shows them.

use super::FAMILIES;
use crate::topology::{Adapter, Gid, Kind, Pci, Topology};
use serde::Serialize;

#[derive(Serialize)]
pub(super) struct Port {
    /// As the `adapters` setting takes it.
    pub name: String,
    pub kind: Kind,
    pub pci: Option<String>,
    pub numa: Option<u32>,
    pub state: Option<String>,
    pub usable: bool,
    pub gbps: Option<f32>,
    pub netdev: Option<String>,
    pub mtu: Option<u32>,
    pub gids: Vec<Gid>,
    pub chosen_gid: Option<u32>,
    pub p2p: Option<String>,
}

impl Port {
    pub fn of(adapter: &Adapter) -> Self {
        Self {
            name: adapter.to_string(),
            kind: adapter.kind,
            pci: adapter.pci.as_ref().map(|pci| pci.address.clone()),
            numa: adapter.pci.as_ref().and_then(|pci| pci.numa),
            state: adapter.state.clone(),
            usable: adapter.kind.family().is_some() && adapter.obstacle().is_none(),
            gbps: adapter.gbps,
            netdev: adapter.netdev.clone(),
            mtu: adapter.mtu,
            gids: adapter.gids.clone(),
            chosen_gid: adapter.gid(None).ok().flatten().map(|gid| gid.index),
            p2p: adapter.p2p.clone(),
        }
    }
}

#[derive(Serialize)]
pub(super) struct Gpu {
    pub pci: String,
    pub numa: Option<u32>,
    /// Those that its rank would use.
    pub adapters: Vec<String>,
}

impl Gpu {
    pub fn of(gpu: &Pci, topology: &Topology) -> Self {
        let rails = FAMILIES.into_iter().flat_map(|family| topology.rails(family, Some(&gpu.address), &[])).flatten();
        let adapters = rails.filter(|rail| rail.near).map(|rail| rail.adapter.to_string()).collect();
        Self { pci: gpu.address.clone(), numa: gpu.numa, adapters }
    }
}
