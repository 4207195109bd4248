//! The addresses of a RoCE port.

use super::sysfs::Sysfs;
use ipnet::IpNet;
use serde::Serialize;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

/// A used entry of a port's GID table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub(crate) struct Gid {
    pub index: u32,
    pub address: IpAddr,
    /// Without the host's bits. `None` if it is unknown, or the address is link-local.
    pub subnet: Option<IpNet>,
    /// Of RoCE: 1 or 2.
    pub version: u8,
    pub netdev: Option<String>,
}

impl Gid {
    pub(super) fn table(sysfs: &Sysfs, port: &str, interfaces: &[(String, IpNet)]) -> Vec<Self> {
        let entry = |index: u32| {
            let address: Ipv6Addr = sysfs.text(&format!("{port}/gids/{index}"))?.parse().ok()?;
            // Some drivers fill unused entries with the bare link-local prefix.
            if address.is_unspecified() || address == Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0) {
                return None;
            }
            let attribute = |name| sysfs.text(&format!("{port}/gid_attrs/{name}/{index}"));
            let version = if attribute("types").is_some_and(|kind| kind == "RoCE v2") { 2 } else { 1 };
            let gid =
                Self { index, address: address.to_canonical(), subnet: None, version, netdev: attribute("ndevs") };
            Some(Self { subnet: gid.subnet_among(interfaces), ..gid })
        };
        sysfs.numbered(&format!("{port}/gids")).into_iter().filter_map(entry).collect()
    }

    /// The entry most likely to reach another host. A pod may see its host's entries too, and cannot use those: only its
    /// own have a known subnet.
    pub(super) fn best(table: &[Self]) -> Option<&Self> {
        table
            .iter()
            .min_by_key(|gid| (gid.is_link_local(), gid.version != 2, gid.subnet.is_none(), gid.address.is_ipv6()))
    }

    pub fn is_link_local(&self) -> bool {
        match self.address {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        }
    }

    fn subnet_among(&self, interfaces: &[(String, IpNet)]) -> Option<IpNet> {
        // An alias like `eth0:1` has another name than its netdev, so the name only breaks ties.
        let holders = interfaces.iter().filter(|(_, net)| net.addr() == self.address && !self.is_link_local());
        holders.min_by_key(|(name, _)| Some(name) != self.netdev.as_ref()).map(|(_, net)| net.trunc())
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} (v{})", self.index, self.address, self.version)
    }
}
