//! The `roce` transport's back end: UCX's reliable connections, with one context for each rail.

mod context;
mod neighbour;
mod worker;

use super::Options;
use super::library::{Loaded, Wanted};
use super::nic::{Adapters, Placement};
use crate::error::{ensure, error};
use crate::topology::{Adapter, Choice, Family, Gid, Topology};
use crate::{Provider, Result};
use context::Context;
use kvferry_ucx_sys::Api;
use neighbour::Port;
use parking_lot::Mutex;
use worker::Worker;

type Ucx = &'static Loaded<Api>;
type Settings = Vec<(&'static str, String)>;

/// How one adapter is to be opened.
struct Plan<'a> {
    settings: Settings,
    /// The port and its GID, on RoCE.
    roce: Option<(&'a Adapter, Gid)>,
}

const WANTED: Wanted = Wanted {
    name: "UCX",
    soname: "libucp.so.0",
    variable: "KVFERRY_UCX",
    folders: &[],
    how_to_get: "install it with DOCA-OFED or from conda-forge",
};

/// The first version that can be told never to emulate.
const REFUSES_EMULATION: (u32, u32) = (1, 21);
/// The first version that consults the routing table before it connects.
const CHECKS_ROUTES: (u32, u32) = (1, 19);

pub(super) fn library() -> Result<Ucx> {
    static LOADED: Mutex<Option<Ucx>> = Mutex::new(None);
    let mut loaded = LOADED.lock();
    if let Some(loaded) = *loaded {
        return Ok(loaded);
    }
    // SAFETY: the file has UCX's name and symbols, and each call writes only its results.
    unsafe {
        // Loading UCX takes SIGHUP over for its debugging, after which a hang-up no longer ends the process.
        let mut hang_up = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &raw mut hang_up);
        let library = WANTED.load()?;
        libc::sigaction(libc::SIGHUP, &raw const hang_up, std::ptr::null_mut());

        let api = Api::new(&library).map_err(|cause| WANTED.is_another(cause))?;
        let (mut major, mut minor, symbol) = (0, 0, api.ucp_get_version as _);
        (api.ucp_get_version)(&raw mut major, &raw mut minor, &mut 0);
        let ucx = WANTED.accept((library, api), symbol, (major, minor), (1, 18))?;
        // This loads the transports' modules. Until then UCX refuses their settings as unknown.
        let mut components = std::ptr::null_mut();
        if (ucx.api.uct_query_components)(&raw mut components, &mut 0) == kvferry_ucx_sys::UCS_OK {
            (ucx.api.uct_release_component_list)(components);
        }
        Ok(*loaded.insert(Box::leak(Box::new(ucx))))
    }
}

pub(super) fn open(options: &Options, topology: &Topology, gpu: Option<&str>) -> Result<Adapters> {
    let (ucx, reliable) = (library()?, options.provider != Provider::Tcp);
    let (mut adapters, mut rails) = (Adapters::on_tcp(&ucx.description), Vec::new());
    if reliable {
        adapters = Adapters::new("rc", &ucx.description);
        if ucx.version < REFUSES_EMULATION {
            adapters.gpu_direct =
                Err(error!(Unavailable, "{} may emulate it unnoticed; use 1.21 or later", ucx.description));
        }
        adapters.warnings = [check_environment()?, topology.warnings(Family::Verbs)].concat();
        let cuda = gpu.is_some() && adapters.gpu_direct.is_ok();
        for choice in topology.rails(Family::Verbs, gpu, &options.adapters)? {
            rails.push(rail(&choice, options, cuda, ucx.version)?);
        }
    } else {
        let stand_ins = super::stand_ins(&options.adapters)?.into_iter();
        let plan = || Plan { settings: vec![("TLS", "tcp".into())], roce: None };
        rails.extend(stand_ins.map(|(placement, _)| (placement, plan())));
    }
    let (placements, mut plans): (Vec<_>, Vec<_>) = rails.into_iter().unzip();
    adapters.open_each(placements, !options.adapters.is_empty(), |index, Placement { name, .. }| {
        let Plan { settings, roce } = &mut plans[index];
        // With the cache on, unmapping would not revoke a key.
        settings.extend([("NET_DEVICES", name.clone()), ("RCACHE_ENABLE", "n".into())]);
        let context = Context::new(ucx, settings)?;
        let port = roce.as_ref().map(|(adapter, gid)| Port::open(adapter, gid)).transpose()?;
        Ok(Box::new(Worker::new(context, name.clone(), port, reliable)?))
    })?;
    Ok(adapters)
}

/// Where an adapter is, and UCX's settings for it.
fn rail<'a>(choice: &Choice<'a>, options: &Options, cuda: bool, version: (u32, u32)) -> Result<(Placement, Plan<'a>)> {
    let mut placement = Placement { name: choice.adapter.to_string(), near: choice.near, subnet: None, gid: None };
    let mut settings = vec![("TLS", if cuda { "rc,cuda_copy" } else { "rc" }.into())];
    // Left to its own estimates, UCX may copy every byte through its buffers.
    settings.push(("ZCOPY_THRESH", "1k".into()));
    settings.extend((version >= REFUSES_EMULATION).then(|| ("PROTO_EMULATION_ENABLE", "n".into())));
    settings.extend(options.traffic_class.map(|class| ("IB_TRAFFIC_CLASS", class.to_string())));
    let gid = choice.adapter.gid(options.gid_index)?;
    if let Some(gid) = &gid {
        (placement.subnet, placement.gid) = (gid.subnet, Some(format!("GID {}, {}", gid.index, gid.address)));
        // UCX refuses a list of subnets beside an index.
        settings.extend([("IB_GID_INDEX", gid.index.to_string()), ("IB_ROCE_SUBNETS", "all".into())]);
        // Otherwise only the interface with the best route may reach an address. Probes find out what really works.
        settings.extend((version >= CHECKS_ROUTES).then(|| ("IB_ROCE_REACHABILITY_MODE", "all".into())));
    }
    Ok((placement, Plan { settings, roce: gid.map(|gid| (choice.adapter, gid)) }))
}

/// kvferry's own settings override UCX's variables. Returns a warning for each that would have changed the path.
fn check_environment() -> Result<Vec<String>> {
    let get = |name| std::env::var(name).ok().filter(|value| !["", "all", "auto"].contains(&value.trim()));
    if let Some(list) = get("UCX_TLS") {
        ensure!(
            allows_rc(&list),
            Config,
            "UCX_TLS={list:?} rules out the reliable connections that transport roce needs; unset it or add rc, or ask \
             for transport tcp"
        );
    }
    let replaced =
        [("UCX_NET_DEVICES", "adapters"), ("UCX_IB_GID_INDEX", "gid_index"), ("UCX_IB_ROCE_SUBNETS", "adapters")];
    let warn = |(name, setting)| Some(format!("{name}={:?} is ignored; kvferry's setting is `{setting}`", get(name)?));
    Ok(replaced.into_iter().filter_map(warn).collect())
}

fn allows_rc(list: &str) -> bool {
    let list = list.trim();
    let names = |wanted: &[&str]| {
        list.trim_start_matches('^').split(',').any(|name| wanted.contains(&name.trim().trim_start_matches('\\')))
    };
    match list.starts_with('^') {
        true => !names(&["rc", "ib"]),
        false => names(&["all", "ib", "rc", "rc_x", "rc_v", "rc_mlx5", "rc_verbs"]),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_list_of_transports_is_read_as_ucx_reads_it() {
        for list in ["rc_x,cuda_copy", "^tcp", "sm, ib", "^cuda_ipc,rc_verbs", "\\rc_mlx5,ud"] {
            assert!(super::allows_rc(list), "{list}");
        }
        for list in ["tcp", "tcp,cuda_copy,cuda_ipc", "^ib", "^sm,rc", "dc,ud", "srd"] {
            assert!(!super::allows_rc(list), "{list}");
        }
    }
}
