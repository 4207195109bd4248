//! Which transport a link takes. Both ends run the same steps on the same facts, and so agree.

use super::control::Control;
use super::{Channel, Local, Settings, loopback, tcp};
use crate::Result;
use crate::error::{ensure, error};
use crate::plan::{Mode, Path, Transport};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// What the choice needs to know about one end.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Host {
    asked: Transport,
    /// Equal for all containers of one running kernel, where host names and addresses mislead.
    boot_id: Option<String>,
    rdma_adapters: usize,
}

impl Host {
    pub fn this(asked: Transport) -> Self {
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
        Self { asked, boot_id, rdma_adapters: std::fs::read_dir("/sys/class/infiniband").map_or(0, Iterator::count) }
    }
}

pub(crate) struct Opened {
    /// `None` for a link that carries no cache.
    pub channel: Option<Arc<dyn Channel>>,
    pub transport: Transport,
    pub settings: Settings,
    pub why: String,
}

/// Opens this end of a link between `hosts`: the sender's, then the receiver's.
pub(crate) fn open(
    control: &mut Control,
    local: &Local,
    hosts: [&Host; 2],
    asked: Settings,
    carries_bytes: bool,
) -> Result<Opened> {
    let wanted = wanted(hosts)?;
    let mut apart = None;
    if wanted != Transport::Tcp {
        let settings = Settings { mode: or(asked.mode, Mode::Read), ..asked };
        let channel = match hosts.map(|host| &host.boot_id) {
            [Some(theirs), Some(ours)] if theirs != ours => Err(error!(Unavailable, "the peer is on another host")),
            _ if carries_bytes => loopback::open(control, local, settings)?.map(Some),
            _ => Ok(None),
        };
        let why = if wanted == Transport::Auto {
            "auto chose loopback: the peer is on this host"
        } else {
            "loopback was asked for"
        };
        match channel {
            Ok(channel) => return Ok(Opened { channel, transport: Transport::Loopback, settings, why: why.into() }),
            Err(cause) => apart = Some(cause.to_string()),
        }
    }
    let why = why_tcp(wanted, hosts, apart)?;
    ensure!(
        asked.path != Path::Mapped,
        Unavailable,
        "path \"mapped\" needs transport loopback, but {why}; use another path"
    );
    // Pushing saves a round trip for each chunk.
    let settings = Settings { mode: or(asked.mode, Mode::Write), ..asked };
    let channel = carries_bytes.then(|| tcp::open(control, local, settings)).transpose()?;
    Ok(Opened { channel, transport: Transport::Tcp, settings, why })
}

fn or(mode: Mode, default: Mode) -> Mode {
    if mode == Mode::Auto { default } else { mode }
}

fn wanted(hosts: [&Host; 2]) -> Result<Transport> {
    match hosts.map(|host| host.asked) {
        [Transport::Auto, asked] | [asked, Transport::Auto] => Ok(asked),
        [theirs, ours] if theirs == ours => Ok(ours),
        [theirs, ours] => Err(error!(
            Unavailable,
            "the prefill asks for transport {theirs} and the decode for {ours}; ask for the same, or for auto"
        )),
    }
}

/// `apart` says why loopback cannot be used, if it was tried.
fn why_tcp(wanted: Transport, hosts: [&Host; 2], apart: Option<String>) -> Result<String> {
    let Some(apart) = apart else { return Ok("tcp was asked for".into()) };
    ensure!(
        wanted == Transport::Auto,
        Unavailable,
        "cannot use transport loopback: {apart}; use transport tcp or auto"
    );
    let [theirs, ours] = hosts.map(|host| host.rdma_adapters);
    ensure!(
        theirs == 0 && ours == 0,
        Unavailable,
        "auto does not settle for TCP: {apart}, the prefill's host has {theirs} RDMA adapters and the decode's {ours}, \
         and this build has no transport for them; ask for transport tcp to use it anyway"
    );
    Ok(format!("auto chose tcp: {apart}, and neither host has an RDMA adapter"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_auto_without_adapters_falls_to_tcp() {
        let host = |rdma_adapters| Host { asked: Transport::Auto, boot_id: None, rdma_adapters };
        let choose = |wanted, theirs, ours| why_tcp(wanted, [&host(theirs), &host(ours)], Some("far".into()));
        assert!(choose(Transport::Auto, 0, 0).unwrap().starts_with("auto chose tcp: far"));
        assert!(choose(Transport::Auto, 16, 0).unwrap_err().to_string().contains("16 RDMA adapters"));
        assert!(choose(Transport::Auto, 0, 1).is_err());
        assert!(choose(Transport::Loopback, 0, 0).is_err());
    }
}
