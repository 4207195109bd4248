//! What `kvferry doctor` finds out about a host.
//!
//! This is public only so that the command can reach it. It is no part of the stable interface.

mod devices;
mod gpudirect;
mod matrix;
mod pinning;
mod record;
mod software;
mod text;

pub use matrix::Matrix;

use crate::error::ensure;
use crate::topology::sysfs::Sysfs;
use crate::topology::system::{Memlock, System};
use crate::topology::{Family, Fault, Topology};
use crate::{Config, Result};
use devices::{Gpu, Port};
use gpudirect::GpuDirect;
use pinning::HugePages;
use software::{Library, Software};
use std::path::Path;

const FAMILIES: [Family; 2] = [Family::Efa, Family::Verbs];
/// What tells a sysfs from any other folder.
const LANDMARKS: [&str; 2] = ["class", "devices"];

/// A host under examination, live or recorded. Everything is read once, when it is opened.
pub struct Host {
    sysfs: Sysfs,
    system: System,
    topology: Topology,
    gpudirect: GpuDirect,
    huge_pages: Vec<HugePages>,
    software: Software,
    ignored_adapters: Option<Fault>,
}

/// It serializes for programs, and displays for people.
#[derive(serde::Serialize)]
pub struct Report {
    adapters: Vec<Port>,
    gpus: Vec<Gpu>,
    libraries: Vec<Library>,
    fabric: Option<String>,
    gpudirect: GpuDirect,
    huge_pages: Vec<HugePages>,
    memlock: Option<Memlock>,
    problems: Vec<Fault>,
    notes: Vec<Fault>,
}

impl Host {
    /// Reads the sysfs at `root`, or the one that the library would read. A live host also opens its adapters.
    pub fn open(root: Option<&Path>, config: &Config) -> Result<Self> {
        config.check()?;
        let root = root.map_or_else(Sysfs::default_root, Path::to_owned);
        let sysfs = Sysfs::at(&root);
        ensure!(
            sysfs.is_live() || LANDMARKS.iter().all(|name| root.join(name).is_dir()),
            Config,
            "{} is not a sysfs, which has the folders `class` and `devices`; give --sysfs or KVFERRY_SYSFS a folder \
             that `kvferry doctor --record` wrote",
            root.display()
        );
        let system = System::of(&sysfs)?;
        let topology = Topology::read(&sysfs, &system);
        let (gpudirect, huge_pages) = (GpuDirect::read(&sysfs, &system), HugePages::read(&sysfs));
        let (software, ignored_adapters) =
            (Software::read(&sysfs, config), config.for_fabric().ignored_adapters(&topology));
        Ok(Self { sysfs, system, topology, gpudirect, huge_pages, software, ignored_adapters })
    }

    /// What the host has, and what is wrong with it.
    pub fn report(&self) -> Report {
        let (problems, notes) = self.faults().into_iter().partition(|fault| fault.serious);
        Report {
            adapters: self.topology.adapters.iter().map(Port::of).collect(),
            gpus: self.topology.gpus.iter().map(|gpu| Gpu::of(gpu, &self.topology)).collect(),
            libraries: self.software.libraries.clone(),
            fabric: self.software.fabric.clone(),
            gpudirect: self.gpudirect.clone(),
            huge_pages: self.huge_pages.clone(),
            memlock: self.system.memlock,
            problems,
            notes,
        }
    }

    fn faults(&self) -> Vec<Fault> {
        let mut faults = FAMILIES.map(|family| self.topology.faults(family)).concat();
        faults.extend(FAMILIES.into_iter().filter_map(|family| self.gpudirect.fault(&self.topology, family)));
        faults.extend(self.ignored_adapters.clone());
        // Only adapters need pinned memory.
        if FAMILIES.into_iter().any(|family| !self.topology.carriers(family).is_empty()) {
            faults.extend(self.system.memlock.and_then(pinning::memlock_fault));
            faults.extend(pinning::huge_pages_fault(&self.huge_pages));
        }
        // An agent's warnings repeat what sysfs shows.
        let is_new = |fault: &Fault| faults.iter().all(|known| !fault.what.starts_with(&known.what));
        faults.extend(self.software.faults().filter(is_new).collect::<Vec<_>>());
        faults
    }
}

impl Report {
    /// How many things need mending. Notes do not count.
    pub fn problems(&self) -> usize {
        self.problems.len()
    }
}
