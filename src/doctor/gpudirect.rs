//! Whether adapters can reach GPU memory, as far as sysfs tells. Only a registration proves it.

use crate::topology::sysfs::Sysfs;
use crate::topology::system::System;
use crate::topology::{Adapter, Family, Fault, Topology};

/// The first kernel that registers a dma-buf for RDMA.
const DMA_BUF_KERNEL: (u32, u32) = (5, 12);

#[derive(Clone, serde::Serialize)]
pub(super) struct GpuDirect {
    pub kernel: Option<String>,
    /// Whether the kernel is new enough. The GPU's driver must be the open one, too.
    pub dma_buf: Option<bool>,
    pub nvidia_peermem: bool,
}

impl GpuDirect {
    pub fn read(sysfs: &Sysfs, system: &System) -> Self {
        let version = system.kernel.as_ref().and_then(|kernel| {
            let mut numbers = kernel.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().ok());
            numbers.next()?.zip(numbers.next()?)
        });
        Self {
            kernel: system.kernel.clone(),
            dma_buf: version.map(|version| version >= DMA_BUF_KERNEL),
            nvidia_peermem: sysfs.resolve("module/nvidia_peermem").is_some(),
        }
    }

    pub fn fault(&self, topology: &Topology, family: Family) -> Option<Fault> {
        let has_peer_memory = |adapter: &&Adapter| match family {
            Family::Efa => adapter.p2p.as_ref().is_some_and(|provider| !provider.is_empty()),
            Family::Verbs => self.nvidia_peermem,
        };
        if topology.gpus.is_empty() || self.dma_buf? || topology.carriers(family).iter().all(has_peer_memory) {
            return None;
        }
        let (lack, remedy) = match family {
            Family::Efa => ("the efa driver names no p2p provider", "install AWS's efa driver with its EFA installer"),
            Family::Verbs => ("nvidia_peermem is not loaded", "run `modprobe nvidia_peermem`"),
        };
        let kernel = self.kernel.as_ref()?;
        Some(Fault::serious(
            format!(
                "the {family} adapters cannot reach GPU memory: kernel {kernel} has no dma-buf for RDMA, and {lack}"
            ),
            &format!("{remedy}, or use kernel 5.12 or later with NVIDIA's open kernel modules"),
        ))
    }
}
