//! Whether a network interface has its link now.

use std::path::{Path, PathBuf};

pub(crate) struct Carrier(PathBuf);

impl Carrier {
    pub(super) fn of(sysfs: &Path, netdev: &str) -> Self {
        Self(sysfs.join("class/net").join(netdev).join("operstate"))
    }

    /// It never waits: the kernel answers from memory, where a port's own state is asked of the firmware.
    pub fn is_lost(&self) -> bool {
        std::fs::read_to_string(&self.0).is_ok_and(|state| ["down", "lowerlayerdown"].contains(&state.trim()))
    }
}
