//! Tells a host's compute rails from its front-end ports, which carry storage and management traffic.
//!
//! The PCI tree cannot: a GB200 tray has no switch between a GPU and its adapter, and other hosts have a front-end card
//! on a GPU's switch. But the compute rails are alike, are the fastest set, and can be shared out evenly.

use super::{Adapter, Family, Kind, Pci};

/// Marks the RoCE and InfiniBand ports that are no compute rails. Where that is not clear, it marks none.
pub(super) fn mark(adapters: &mut [Adapter], gpus: &[Pci]) {
    let ports: Vec<_> = adapters.iter().filter(|adapter| adapter.kind.family() == Some(Family::Verbs)).collect();
    let weight = |model: &&&Adapter| {
        let alike: Vec<_> = ports.iter().filter(|port| port.is_up() && is_like(port, model)).collect();
        let beside = alike.iter().any(|port| gpus.iter().any(|gpu| port.is_beside(gpu)));
        let gbps = model.gbps.unwrap_or(0.0) as u64;
        (beside, gbps * alike.len() as u64, gbps, model.kind == Kind::Infiniband, is_first_port_only(&alike))
    };
    let Some(model) = ports.iter().filter(|port| port.is_up()).max_by_key(weight).map(|&model| model.clone()) else {
        return;
    };
    let count = |up: bool| ports.iter().filter(|port| port.is_up() == up && is_like(port, &model)).count();
    // One rail that has trained to a lower rate leaves an odd number, and must be reported and not put aside.
    let is_even = |rails: usize| rails.is_multiple_of(gpus.len()) || rails > 1 && rails * 2 == gpus.len();
    if (count(true)..=count(true) + count(false)).any(is_even) {
        for adapter in adapters.iter_mut().filter(|adapter| adapter.kind.family() == Some(Family::Verbs)) {
            adapter.is_front_end = !is_like(adapter, &model);
        }
    }
}

/// A port that is down reports no true rate, and one that cannot be read proves nothing.
fn is_like(port: &Adapter, model: &Adapter) -> bool {
    let card = |adapter: &Adapter| (adapter.kind, adapter.pci.as_ref().and_then(|pci| pci.device));
    card(port) == card(model) && (port.gbps == model.gbps || port.gbps.is_none() || !port.is_up())
}

/// Front-end cards have two ports, for a bond. Each is a PCI function.
fn is_first_port_only(ports: &[&&Adapter]) -> bool {
    ports.iter().flat_map(|port| &port.pci).all(|pci| pci.address.ends_with(".0"))
}
