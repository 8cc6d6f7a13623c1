//! Listing, opening and querying devices, and their asynchronous events.

use std::ffi::{CStr, OsStr, c_char};
use std::mem::offset_of;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::with_exposed_provenance_mut;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;

use standin::abi::*;
use standin::shared::{CQS, QPS, REGIONS, SRQS};

use super::*;
use crate::place::{Fabric, Place};

/// Devices last as long as the process. Other drivers look behind the C structure to see whether
/// a device is theirs, and find zeros.
#[repr(C)]
struct Device {
    c: ibv_device,
    zeros: [usize; 16],
    fabric: &'static Fabric,
    index: usize,
}

impl Extended for ibv_context {
    type Data = JoinHandle<()>;
}

/// An extended context has a table of newer verbs before it. Ours has a size of 0, so the headers
/// fall back to the oldest form of each verb. Other drivers assume that it is there.
#[repr(C)]
struct Opened {
    extension: [usize; 128],
    object: Of<ibv_context>,
}

impl Device {
    fn find(fabric: &'static Fabric, index: usize) -> *mut ibv_device {
        static KNOWN: Mutex<Vec<&'static Device>> = Mutex::new(Vec::new());
        let mut known = KNOWN.lock().unwrap();
        let same = |device: &&Device| std::ptr::eq(device.fabric, fabric) && device.index == index;
        let device = known.iter().copied().find(same).unwrap_or_else(|| {
            let sysfs = standin::adapter_folder(&fabric.folder, index);
            let c = ibv_device {
                node_type: IBV_NODE_CA,
                transport_type: IBV_TRANSPORT_IB,
                name: text(fabric.shared.ports()[index].name.get().as_bytes()),
                dev_name: text(format!("uverbs{index}").as_bytes()),
                dev_path: text(sysfs.as_os_str().as_bytes()),
                ibdev_path: text(sysfs.as_os_str().as_bytes()),
                ..Default::default()
            };
            known.push(Box::leak(Box::new(Device { c, zeros: [0; 16], fabric, index })));
            known[known.len() - 1]
        });
        std::ptr::from_ref(device).cast_mut().cast()
    }

    fn guid(&self) -> u64 {
        self.fabric.shared.ports()[self.index].guid(self.index).to_be()
    }
}

/// # Safety
/// `path` is a C string that outlives the result.
unsafe fn path<'a>(path: *const c_char) -> &'a Path {
    // SAFETY: the caller's promise.
    OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes()).as_ref()
}

/// For `standin::Host::enter`.
#[unsafe(no_mangle)]
unsafe extern "C" fn standin_enter(folder: *const c_char, host: u32) {
    // SAFETY: the caller passes a string.
    Place::enter(unsafe { path(folder) }, host);
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_list(count: Option<&mut i32>) -> *mut *mut ibv_device {
    let Some(place) = Place::current() else { return or_null(Err(libc::ENOSYS)) };
    let devices: Vec<_> =
        place.adapters().map(|(index, _)| Device::find(place.fabric, index)).collect();
    if let Some(count) = count {
        *count = devices.len() as i32;
    }
    // SAFETY: the list has room for the devices, and ends with a null.
    unsafe {
        let list = libc::calloc(devices.len() + 1, size_of::<usize>()).cast::<*mut ibv_device>();
        assert!(!list.is_null());
        list.copy_from(devices.as_ptr(), devices.len());
        list
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_free_device_list(list: *mut *mut ibv_device) {
    // SAFETY: it came from `ibv_get_device_list`.
    unsafe { libc::free(list.cast()) }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_name(device: &Device) -> *const c_char {
    device.c.name.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_guid(device: &Device) -> u64 {
    device.guid()
}

/// The kernel has no index for these devices.
#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_index(_: &Device) -> i32 {
    -1
}

#[unsafe(no_mangle)]
extern "C" fn ibv_open_device(device: &'static Device) -> *mut ibv_context {
    or_null(Adapter::open(&device.fabric.shared, device.index).map(|(adapter, thread)| {
        let c = ibv_context {
            device: std::ptr::from_ref(device).cast_mut().cast(),
            ops: work::operations(),
            cmd_fd: -1,
            async_fd: adapter.events.fd(),
            num_comp_vectors: 1,
            abi_compat: std::ptr::without_provenance_mut(usize::MAX),
            ..Default::default()
        };
        let object = Object { c, adapter, source: Arc::default(), data: thread };
        let opened = Box::into_raw(Box::new(Opened { extension: [0; 128], object }));
        opened.wrapping_byte_add(offset_of!(Opened, object)).cast()
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_close_device(context: *mut ibv_context) -> i32 {
    // SAFETY: it came from `ibv_open_device`, and the caller is done with it.
    let opened =
        unsafe { Box::from_raw(context.byte_sub(offset_of!(Opened, object)).cast::<Opened>()) };
    opened.object.adapter.close(opened.object.data);
    0
}

/// The counts of objects are what the stand-in has room for, and not the adapter's.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_device(
    context: &Of<ibv_context>,
    attr: *mut ibv_device_attr,
) -> i32 {
    // SAFETY: every device is one of ours, and is never freed.
    let guid = unsafe { &*context.c.device.cast::<Device>() }.guid();
    let (model, limits) = (context.adapter.model, &context.adapter.model.limits);
    let found = ibv_device_attr {
        fw_ver: text(b"stand-in"),
        node_guid: guid,
        sys_image_guid: guid,
        max_mr_size: u64::MAX,
        page_size_cap: !0xfff,
        vendor_id: model.vendor,
        vendor_part_id: model.part,
        max_qp: QPS as i32,
        max_qp_wr: limits.qp_wr as i32,
        max_sge: limits.sge as i32,
        max_sge_rd: limits.sge as i32,
        max_cq: CQS as i32,
        max_cqe: limits.cqe as i32,
        max_mr: REGIONS as i32,
        max_pd: i32::MAX,
        max_qp_rd_atom: limits.reads_served.into(),
        max_res_rd_atom: i32::from(limits.reads_served) * QPS as i32,
        max_qp_init_rd_atom: limits.reads_issued.into(),
        max_ah: i32::MAX,
        max_srq: if limits.srq_wr > 0 { SRQS as i32 } else { 0 },
        max_srq_wr: limits.srq_wr as i32,
        max_srq_sge: limits.srq_sge as i32,
        max_pkeys: limits.pkeys,
        phys_port_cnt: 1,
        ..Default::default()
    };
    // SAFETY: the caller gave room for it.
    code(context.adapter.alive().map(|()| unsafe { attr.write(found) }))
}

/// Checks a port's number, and an index into one of its tables.
fn entry(adapter: &Adapter, port: u8, index: i32, len: u16) -> Result<u16> {
    adapter.alive()?;
    u16::try_from(index).ok().filter(|&index| port == 1 && index < len).ok_or(libc::EINVAL)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_port(context: &Of<ibv_context>, number: u8, attr: *mut u8) -> i32 {
    const LANES_4: u8 = 2;
    const POLLING: u8 = 2;
    const LINK_UP: u8 = 5;
    let Adapter { port, model, .. } = *context.adapter;
    let (up, roce) = (port.up.load(Relaxed), port.profile().is_roce());
    let found = ibv_port_attr {
        state: if up { IBV_PORT_ACTIVE } else { IBV_PORT_DOWN },
        phys_state: if up { LINK_UP } else { POLLING },
        max_mtu: IBV_MTU_4096,
        active_mtu: port.mtu.load(Relaxed).ilog2() - 7,
        gid_tbl_len: model.limits.gids.into(),
        max_msg_sz: model.limits.message,
        pkey_tbl_len: model.limits.pkeys,
        lid: port.lid.load(Relaxed),
        sm_lid: (!roce).into(),
        max_vl_num: 1,
        active_width: LANES_4,
        active_speed: model.rate.1,
        link_layer: if roce { IBV_LINK_LAYER_ETHERNET } else { IBV_LINK_LAYER_INFINIBAND } as u8,
        flags: roce.into(),
        ..Default::default()
    };
    let len = offset_of!(ibv_port_attr, port_cap_flags2);
    // SAFETY: the caller gave room for the oldest form of the structure, which ends there.
    let write = |_| unsafe { attr.copy_from((&raw const found).cast(), len) };
    code(entry(&context.adapter, number, 0, 1).map(write))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_gid(
    context: &Of<ibv_context>,
    number: u8,
    index: i32,
    gid: *mut [u8; 16],
) -> i32 {
    let Adapter { port, model, .. } = *context.adapter;
    minus_one(entry(&context.adapter, number, index, model.limits.gids).map(|index| {
        // SAFETY: the caller gave room for it.
        unsafe { gid.write(port.gid(index.into()).unwrap_or_default().value.to_be_bytes()) }
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_gid_type(
    context: &Of<ibv_context>,
    number: u8,
    index: i32,
    kind: *mut u32,
) -> i32 {
    let Adapter { port, model, .. } = *context.adapter;
    minus_one(entry(&context.adapter, number, index, model.limits.gids).map(|index| {
        // SAFETY: the caller gave room for it.
        unsafe { kind.write(port.gid(index.into()).unwrap_or_default().roce_v2.into()) }
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_pkey(
    context: &Of<ibv_context>,
    number: u8,
    index: i32,
    key: *mut u16,
) -> i32 {
    let Adapter { port, model, .. } = *context.adapter;
    let index = entry(&context.adapter, number, index, model.limits.pkeys);
    // SAFETY: the caller gave room for it.
    minus_one(index.map(|index| unsafe { key.write(port.pkey(index).to_be()) }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_async_event(
    context: &Of<ibv_context>,
    event: *mut ibv_async_event,
) -> i32 {
    minus_one(context.adapter.events.take().map(|(event_type, address)| {
        let mut found = ibv_async_event { event_type, ..Default::default() };
        match address {
            Some(address) => found.element.qp = with_exposed_provenance_mut(address),
            None => found.element.port_num = (event_type != IBV_EVENT_DEVICE_FATAL).into(),
        }
        // SAFETY: the caller gave room for it.
        unsafe { event.write(found) }
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_ack_async_event(event: &ibv_async_event) {
    // SAFETY: these events name such an object, which lives until they are acknowledged.
    unsafe {
        match event.event_type {
            IBV_EVENT_CQ_ERR => object(event.element.cq).source.acknowledge(1),
            IBV_EVENT_QP_FATAL
            | IBV_EVENT_QP_REQ_ERR
            | IBV_EVENT_QP_ACCESS_ERR
            | IBV_EVENT_QP_LAST_WQE_REACHED => {
                object(event.element.qp).source.acknowledge(1);
            }
            _ => {}
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_sysfs_path() -> *const c_char {
    c"/sys".as_ptr()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_read_sysfs_file(
    folder: *const c_char,
    name: *const c_char,
    buffer: *mut u8,
    size: usize,
) -> i32 {
    // SAFETY: the caller passes two strings, and a buffer of that size.
    unsafe {
        let contents = std::fs::read(path(folder).join(path(name))).ok();
        let Some(line) =
            contents.as_deref().map(<[u8]>::trim_ascii_end).filter(|it| it.len() < size)
        else {
            return -1;
        };
        buffer.copy_from(line.as_ptr(), line.len());
        buffer.add(line.len()).write(0);
        line.len() as i32
    }
}

/// Forking needs no preparation, as on Linux 5.12 and later.
#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> i32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_is_fork_initialized() -> i32 {
    const UNNEEDED: i32 = 2;
    UNNEEDED
}
