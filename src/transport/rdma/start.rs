//! Start-up on the fabric's thread: opens the adapters, tries what links will need, and registers the pool.

use super::face::Face;
use super::nic::{Adapters, Span, Verb};
use super::rail::{Flight, PROBE_BYTES, Purpose, Rail};
use super::registration::{self, Pages, host_staging};
use super::{Options, efa, roce};
use crate::Result;
use crate::copy::Device;
use crate::error::{ensure, error};
use crate::memory::{Pool, Space};
use crate::plan::{Path, Transport};
use crate::topology::Topology;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Half of what an EFA adapter maps for all its users together.
const MOST_PAGES: u64 = 12 << 20;
const ROOM_FOR_LINKS: usize = 8;
const TRIAL_TIMEOUT: Duration = Duration::from_secs(5);

/// What the operator is told.
#[derive(Default)]
pub(crate) struct Account {
    /// The library, the adapters, what is registered and the warnings.
    pub line: String,
    #[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "only the doctor lists them"))]
    pub warnings: Vec<String>,
}

/// Returns the rails, what peers are told of them, and what the operator is.
pub(super) fn open(
    options: &Options,
    topology: &Topology,
    pool: &Arc<Pool>,
    device: Option<&dyn Device>,
) -> Result<(Vec<Rail>, Face, Account)> {
    // The libraries call CUDA themselves, and would otherwise make a context on GPU 0.
    let gpu = device.map(|device| device.make_current().and_then(|()| device.pci_address())).transpose()?;
    let back_end = if options.transport == Transport::Efa { efa::open } else { roce::open };
    let Adapters { provider, library, rails, gpu_direct, mut warnings } = back_end(options, topology, gpu.as_deref())?;
    let scratch = host_staging(PROBE_BYTES)?;
    let rails = rails.into_iter().map(|(placement, nic)| Rail::new(placement, nic, &scratch));
    let mut rails = rails.collect::<Result<Vec<_>>>()?;

    let gpu_direct = gpu_direct.and_then(|()| try_gpu(&mut rails, device));
    let (registered, notes) = register_pool(options, &mut rails, pool, device, &gpu_direct, &mut warnings)?;

    let face = Face::new(provider, &rails, gpu_direct, registered, pool);
    let emulated: Vec<_> = face.emulated().collect();
    warnings.iter().chain(&emulated).for_each(|warning| tracing::warn!("{warning:?}"));
    let adapters: Vec<_> = rails.iter().map(|rail| rail.placement.to_string()).collect();
    let (transport, adapters, staging) = (options.transport, adapters.join(", "), options.staging_bytes);
    let line =
        format!("{transport} on {adapters}, by provider {provider} of {library}; {staging} bytes of staging a link");
    let line = [vec![line], notes, warnings.clone(), emulated].concat().join("; ");
    Ok((rails, face, Account { line, warnings }))
}

/// Returns whether the pool's host memory is registered and its GPU memory, and that in words.
fn register_pool(
    options: &Options,
    rails: &mut [Rail],
    pool: &Arc<Pool>,
    device: Option<&dyn Device>,
    gpu_direct: &Result<()>,
    warnings: &mut Vec<String>,
) -> Result<([Result<()>; 2], Vec<String>)> {
    // Held while the pool registers, so that the pool leaves room for links.
    let trial = host_staging(options.staging_bytes)?;
    let mut room = rails.iter_mut().map(|rail| rail.open_window(&trial, None, false)).collect::<Result<Vec<_>>>()?;
    for rail in rails.iter_mut().filter(|_| options.path == Path::Auto && !pool.regions().is_empty()) {
        room.extend((1..ROOM_FOR_LINKS).map_while(|_| rail.open_window(&trial, None, false).ok()));
    }
    let (mut registered, mut notes) = ([Ok(()), Ok(())], Vec::new());
    for (space, registered) in [Space::Host, Space::Gpu].into_iter().zip(&mut registered) {
        let ranges = registration::ranges(pool, space);
        let memory = format!("the pool's {} bytes of {space} memory", registration::bytes(&ranges));
        if ranges.is_empty() {
            continue;
        }
        *registered = match (gpu_direct, space) {
            (Err(cause), Space::Gpu) => {
                Err(error!(Unavailable, "without GPUDirect it is staged through the host: {cause}"))
            }
            _ if options.path == Path::Packed => Err(error!(Unavailable, "its agent has path \"packed\"")),
            (_, Space::Gpu) => Ok(register(rails, pool, &ranges, device)?),
            _ => check_pages(&ranges, options.path).and_then(|()| register(rails, pool, &ranges, None)),
        };
        match registered {
            Ok(()) => notes.push(format!("{memory} are registered")),
            Err(cause) if options.path == Path::Direct => {
                return Err(cause.clone().within("path \"direct\" is not available"));
            }
            Err(_) if options.path == Path::Packed && (space == Space::Host || gpu_direct.is_ok()) => {
                notes.push(format!("{memory} take the packed path, as asked"));
            }
            Err(cause) => warnings.push(format!("{memory} take the packed path: {cause}")),
        }
    }
    drop(room);
    rails.iter_mut().for_each(|rail| rail.pool.sort_by_key(|window| window.key.range.start));
    Ok((registered, notes))
}

/// Trying would pin the whole pool first, which takes minutes, and could leave other ranks no pages.
fn check_pages(ranges: &[Range<u64>], path: Path) -> Result<()> {
    if path != Path::Direct && registration::bytes(ranges) / 4096 > MOST_PAGES {
        let pages = Pages::of(ranges);
        ensure!(
            pages.count <= MOST_PAGES,
            Unavailable,
            "it has {pages}, and at most {MOST_PAGES} pages are registered; for the direct path, take it from \
             kvferry.alloc with huge pages reserved (vm.nr_hugepages)"
        );
    }
    Ok(())
}

/// On every rail, or on none.
pub(super) fn register(
    rails: &mut [Rail],
    pool: &Arc<Pool>,
    ranges: &[Range<u64>],
    gpu: Option<&dyn Device>,
) -> Result<()> {
    let on_rail = |rail: &Rail| {
        registration::in_windows(&*rail.nic, pool, ranges, gpu).map_err(|cause| {
            let packed = ", or set path \"packed\", which registers no pool";
            let Some(device) = gpu else {
                return registration::refusal(&rail.placement.name, ranges, Space::Host, &cause, packed);
            };
            let remedy = format!("; it comes from {}; allocate it with cudaMalloc{packed}", device.allocator(ranges));
            registration::refusal(&rail.placement.name, ranges, Space::Gpu, &cause, &remedy)
        })
    };
    let windows = rails.iter().map(on_rail).collect::<Result<Vec<_>>>()?;
    rails.iter_mut().zip(windows).for_each(|(rail, windows)| rail.pool.extend(windows.into_iter().map(Rc::new)));
    Ok(())
}

/// Has each adapter read GPU memory from itself, since UCX accepts a registration that the adapter cannot use.
fn try_gpu(rails: &mut [Rail], device: Option<&dyn Device>) -> Result<()> {
    let device = device.ok_or_else(|| error!(Unavailable, "the agent has no GPU"))?;
    let memory = device.alloc(2 << 20)?;
    device.show_adapters_writes()?;
    for rail in rails {
        ensure!(rail.nic.abilities().on_device[Verb::Read as usize], Unavailable, "the adapters' reads are emulated");
        let (window, address) = (Rc::new(rail.open_window(&memory, Some(device), false)?), rail.nic.address().to_vec());
        let (peer, start) = (rail.nic.connect(&address)?, window.key.range.start);
        let span = Span { local: start, remote: start + PROBE_BYTES, len: PROBE_BYTES };
        let (deadline, mut posted, mut landed) = (Instant::now() + TRIAL_TIMEOUT, false, Vec::new());
        while landed.is_empty() && Instant::now() < deadline {
            let (peer, local) = (peer.clone(), window.clone());
            let flight = Flight { purpose: Purpose::Trial, verb: Verb::Read, span, peer, local, _access: None };
            posted = posted || rail.post(flight, &window.key)?;
            if !rail.poll(&mut landed) {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
        rail.nic.abort(&peer);
        let result = landed.pop().map_or_else(|| Err(error!(Unavailable, "it did not finish")), |(_, result)| result);
        result.map_err(|cause| cause.within(format_args!("a trial read of GPU memory on {}", rail.placement.name)))?;
    }
    Ok(())
}
