//! GPU 0 for a test: a real one where there is one, and otherwise the simulated driver in `cuda-sim`.

use cudarc::driver::sys;
use std::io::Write;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::mpsc::{Receiver, Sender, channel};

/// Builds the simulated driver, once, and returns the folder of its `libcuda.so`.
pub fn simulator() -> &'static PathBuf {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let folder = std::env::current_exe().unwrap().with_file_name("cuda-sim");
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/cuda-sim/build.sh");
        assert!(std::process::Command::new("sh").arg(script).arg(&folder).status().unwrap().success());
        folder
    })
}

/// Makes the GPU's context current on this thread. A driver without a GPU, such as a toolkit's stub, fails here.
pub fn bind() {
    static CONTEXT: OnceLock<usize> = OnceLock::new();
    // SAFETY: the library is the driver or our own, and each call writes only its result.
    unsafe {
        let context = CONTEXT.get_or_init(|| {
            if !sys::is_culib_present() {
                // Past the test harness, which hides what a passing test prints.
                let _ =
                    writeln!(std::io::stderr(), "skipped on a GPU, since there is none: using the simulated driver");
                // Its soname makes this the library that a later search for the driver finds.
                let library = std::ffi::CString::new(simulator().join("libcuda.so").to_str().unwrap()).unwrap();
                assert!(!libc::dlopen(library.as_ptr(), libc::RTLD_NOW).is_null());
            }
            let mut context = std::ptr::null_mut();
            sys::cuInit(0).result().and_then(|()| sys::cuDevicePrimaryCtxRetain(&mut context, 0).result()).unwrap();
            context.expose_provenance()
        });
        sys::cuCtxSetCurrent(std::ptr::with_exposed_provenance_mut(*context)).result().unwrap();
    }
}

/// Tests take turns, since freeing GPU memory waits for every stream, and a [`BusyStream`] waits for its test.
pub fn turn() -> parking_lot::MutexGuard<'static, ()> {
    static TURN: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    bind();
    TURN.lock()
}

/// A stream whose work does not finish until this is dropped, and an event recorded behind that work.
pub struct BusyStream {
    pub stream: kvferry::After,
    pub event: kvferry::After,
    _finish: Sender<()>,
}

impl BusyStream {
    pub fn new() -> Self {
        unsafe extern "C" fn wait(finish: *mut std::ffi::c_void) {
            // SAFETY: this is the box made below, and the driver calls us once.
            let _ = unsafe { Box::from_raw(finish.cast::<Receiver<()>>()) }.recv();
        }
        bind();
        let ((finish, finished), mut stream, mut event) = (channel::<()>(), std::ptr::null_mut(), std::ptr::null_mut());
        // SAFETY: the stream and the event are never destroyed.
        unsafe {
            sys::cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32).result().unwrap();
            sys::cuLaunchHostFunc(stream, Some(wait), Box::into_raw(Box::new(finished)).cast()).result().unwrap();
            sys::cuEventCreate(&mut event, 0)
                .result()
                .and_then(|()| sys::cuEventRecord(event, stream).result())
                .unwrap();
            let (stream, event) = (stream.expose_provenance(), event.expose_provenance());
            Self {
                stream: kvferry::After::cuda_stream(stream),
                event: kvferry::After::cuda_event(event),
                _finish: finish,
            }
        }
    }
}
