//! The CUDA driver's objects, each freed when it is dropped.

use crate::Result;
use crate::error::{ensure, error};
use cudarc::driver::result::DriverError;
use cudarc::driver::sys::{self, CUresult};
use std::ptr;
use std::sync::Arc;

/// The oldest driver that can load the PTX. It also has every call that we make, where a missing one would panic.
const OLDEST_DRIVER: i32 = 12_010;

/// Makes a driver call, whose failure becomes an error with its name. It must stand in an `unsafe` block.
macro_rules! cu {
    ($call:ident($($argument:expr),* $(,)?)) => {
        $crate::copy::cuda::driver::outcome(stringify!($call), cudarc::driver::sys::$call($($argument),*))
    };
}

/// Makes a driver call whose first argument is its result, and returns that.
macro_rules! cu_get {
    ($call:ident($($argument:expr),* $(,)?)) => {{
        let mut result = std::mem::zeroed();
        $crate::copy::cuda::driver::cu!($call(&raw mut result, $($argument),*)).map(|()| result)
    }};
}

pub(super) use {cu, cu_get};

pub(super) fn outcome(call: &str, code: CUresult) -> Result<()> {
    code.result().map_err(|cause: DriverError| {
        error!(
            Device,
            "{call} failed with CUDA error {}: {}",
            code as u32,
            cause.error_string().unwrap_or(c"").to_string_lossy()
        )
    })
}

/// A GPU's primary context, which is the one that PyTorch and the CUDA runtime use.
pub(super) struct Context {
    pub ordinal: i32,
    pub device: sys::CUdevice,
    pub raw: sys::CUcontext,
}

// SAFETY: the driver lets any thread use a context.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// Without an ordinal, the GPU whose context is current.
    pub fn retain(ordinal: Option<u32>) -> Result<Arc<Self>> {
        // SAFETY: the driver is known to be there before it is called, and each call writes only its result.
        unsafe {
            ensure!(
                sys::is_culib_present(),
                Unavailable,
                "GPU memory needs the CUDA driver, and libcuda.so.1 cannot be loaded; install it, or use host memory"
            );
            let version = cu_get!(cuDriverGetVersion())?;
            let (major, minor) = (version / 1000, version % 1000 / 10);
            ensure!(
                version >= OLDEST_DRIVER,
                Unavailable,
                "the driver has CUDA {major}.{minor}; upgrade it to 12.1 or later"
            );
            cu!(cuInit(0))?;
            let ordinal = match ordinal {
                Some(ordinal) => ordinal.try_into().unwrap_or(i32::MAX),
                None => cu_get!(cuCtxGetDevice()).map_err(|error| error.within("no CUDA context is current"))?,
            };
            let count = cu_get!(cuDeviceGetCount())?;
            ensure!(
                ordinal < count,
                Device,
                "there is no GPU {ordinal}: {count} are visible; check CUDA_VISIBLE_DEVICES"
            );
            let device = cu_get!(cuDeviceGet(ordinal))?;
            Ok(Arc::new(Self { ordinal, device, raw: cu_get!(cuDevicePrimaryCtxRetain(device))? }))
        }
    }

    /// Runs `work` with this context current, and then restores the thread's own.
    pub fn with<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the context is retained.
        unsafe { cu!(cuCtxPushCurrent_v2(self.raw))? };
        let result = work();
        // SAFETY: this pops what was pushed above.
        unsafe { cu!(cuCtxPopCurrent_v2(ptr::null_mut())) }.and(result)
    }

    /// Makes an object in this context, and frees it there.
    ///
    /// # Safety
    ///
    /// `free` must be sound to call, once, on what `make` returns.
    pub unsafe fn own<T: Copy>(
        self: &Arc<Self>,
        make: impl FnOnce() -> Result<T>,
        free: unsafe fn(T) -> CUresult,
    ) -> Result<Owned<T>> {
        Ok(Owned { raw: self.with(make)?, free, context: self.clone() })
    }

    /// A stream that does not wait for the default stream.
    pub fn stream(self: &Arc<Self>) -> Result<Owned<sys::CUstream>> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the two calls are a pair.
        unsafe { self.own(|| cu_get!(cuStreamCreate(flags)), sys::cuStreamDestroy_v2) }
    }

    pub fn event(self: &Arc<Self>) -> Result<Owned<sys::CUevent>> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the two calls are a pair.
        unsafe { self.own(|| cu_get!(cuEventCreate(flags)), sys::cuEventDestroy_v2) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this undoes `retain`.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

pub(super) struct Owned<T: Copy> {
    pub raw: T,
    free: unsafe fn(T) -> CUresult,
    context: Arc<Context>,
}

// SAFETY: `T` is always a handle or an address of the driver's, which any thread may use.
unsafe impl<T: Copy> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T: Copy> Sync for Owned<T> {}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the promise made to `own`.
        let _ = self.context.with(|| outcome("freeing", unsafe { (self.free)(self.raw) }));
    }
}

impl Owned<sys::CUevent> {
    /// `None` while the work that it recorded runs. After an error, that work has stopped too.
    pub fn finished(&self) -> Option<Result<()>> {
        // SAFETY: the event is live.
        let code = unsafe { sys::cuEventQuery(self.raw) };
        (code != CUresult::CUDA_ERROR_NOT_READY).then(|| outcome("work on the GPU", code))
    }
}
