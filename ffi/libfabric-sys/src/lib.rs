//! The part of libfabric that kvferry uses, under libfabric's own names. Its manual documents them.
//!
//! Only a few set-up calls are exported symbols. The rest are entries in the tables that each object points to.
//! A struct that the library allocates is declared up to the last field that is used.

#![allow(non_camel_case_types, missing_docs)]

mod constants;
mod objects;
mod structs;

pub use constants::*;
pub use objects::*;
pub use structs::*;

use libloading::os::unix::Library;
use std::ffi::{c_char, c_int, c_void};

/// The exported calls. They are valid while their library stays loaded.
pub struct Api {
    pub fi_version: unsafe extern "C" fn() -> u32,
    pub fi_getinfo:
        unsafe extern "C" fn(u32, *const c_char, *const c_char, u64, *const fi_info, *mut *mut fi_info) -> c_int,
    pub fi_dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub fi_freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub fi_fabric: unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
    pub fi_strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Api {
    /// # Safety
    ///
    /// `library` must be libfabric.
    pub unsafe fn new(library: &Library) -> Result<Self, libloading::Error> {
        // SAFETY: each field has the type of its symbol.
        unsafe {
            Ok(Self {
                fi_version: *library.get("fi_version")?,
                fi_getinfo: *library.get("fi_getinfo")?,
                fi_dupinfo: *library.get("fi_dupinfo")?,
                fi_freeinfo: *library.get("fi_freeinfo")?,
                fi_fabric: *library.get("fi_fabric")?,
                fi_strerror: *library.get("fi_strerror")?,
            })
        }
    }
}
