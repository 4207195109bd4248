//! The vendors' libraries, and whether an agent could start on them.

use crate::memory::Pool;
use crate::plan::Transport;
use crate::topology::sysfs::{Sysfs, printable};
use crate::topology::{Fault, Topology};
use crate::transport::rdma::{self, Fabric};
use crate::{Config, Result};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// Where a recording keeps it.
pub(super) const FILE: &str = "kvferry-software.json";

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Software {
    pub libraries: Vec<Library>,
    /// The line that an agent logs when it has opened its adapters.
    pub fabric: Option<String>,
    /// Why it cannot.
    pub failure: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Library {
    pub transport: Transport,
    pub found: Option<String>,
    pub error: Option<String>,
}

impl Software {
    pub fn read(sysfs: &Sysfs, config: &Config) -> Self {
        if !sysfs.is_live() {
            let text = sysfs.raw(FILE, 1 << 20).unwrap_or_default();
            return serde_json::from_str(&text).unwrap_or_default();
        }
        let library = |transport| {
            let found = rdma::library(transport);
            Library { transport, error: found.as_ref().err().map(ToString::to_string), found: found.ok() }
        };
        let topology = Topology::this_host();
        let needed = rdma::transport_for(config.transport, &topology).is_some();
        let opened = needed.then(|| open(config, topology).map(|fabric| fabric.description.clone()));
        Self {
            libraries: [Transport::Efa, Transport::Roce].map(library).into(),
            failure: opened.as_ref().and_then(|opened| opened.as_ref().err()).map(ToString::to_string),
            fabric: opened.and_then(Result::ok),
        }
    }

    /// An error ends with its remedy.
    pub fn fault(&self) -> Option<Fault> {
        let failure = printable(self.failure.as_ref()?);
        let (what, fix) = failure.rsplit_once("; ").unwrap_or((&failure, "see the page for that transport"));
        Some(Fault::serious(format!("an agent cannot start: {what}"), fix))
    }
}

/// The adapters, as an agent without a pool has them.
pub(super) fn open(config: &Config, topology: Topology) -> Result<Arc<Fabric>> {
    Fabric::for_agent(config.for_fabric(), topology, &Pool::of_buffers(&[]), None)?
}
