//! The few calls of libibverbs, which UCX runs on, that kvferry makes itself. Their manual pages document them.

use crate::Handle;
use libloading::os::unix::Library;
use std::ffi::{c_char, c_int};

#[derive(Default)]
#[repr(C)]
pub struct ibv_global_route {
    /// In network byte order.
    pub dgid: [u64; 2],
    pub flow_label: u32,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

#[derive(Default)]
#[repr(C)]
pub struct ibv_ah_attr {
    pub grh: ibv_global_route,
    pub dlid: u16,
    pub sl: u8,
    pub src_path_bits: u8,
    pub static_rate: u8,
    pub is_global: u8,
    pub port_num: u8,
}

api! {
    /// `library` must be libibverbs, or have it among its dependencies.
    fn ibv_get_device_list(*mut c_int) -> *mut Handle;
    fn ibv_free_device_list(*mut Handle);
    fn ibv_get_device_name(Handle) -> *const c_char;
    fn ibv_open_device(Handle) -> Handle;
    fn ibv_close_device(Handle) -> c_int;
    fn ibv_alloc_pd(Handle) -> Handle;
    fn ibv_dealloc_pd(Handle) -> c_int;
    fn ibv_create_ah(Handle, *mut ibv_ah_attr) -> Handle;
    fn ibv_destroy_ah(Handle) -> c_int;
}
