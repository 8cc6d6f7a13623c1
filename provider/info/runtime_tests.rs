//! The hints of the runtimes in docs/runtimes.md, as their sources give them, and what each needs
//! of the answer. The MPIs are here too, since a change made for a runtime must not reach them.

use super::*;

const BASIC: c_int = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
const ANYWHERE: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;

/// One call of `fi_getinfo`. Zero is a wildcard, as in the hints.
#[derive(Clone, Copy, Default)]
struct Request {
    api: u32,
    caps: u64,
    mr_mode: c_int,
    threading: u32,
    control_progress: u32,
    data_progress: u32,
    resource_mgmt: u32,
    av_type: u32,
    op_flags: u64,
    msg_order: u64,
    inject_size: usize,
    mr_key_size: usize,
}

impl Request {
    fn hints(self) -> Attributes {
        let Self { caps, mr_mode, threading, control_progress, resource_mgmt, av_type, .. } = self;
        let Self { op_flags, msg_order, inject_size, mr_key_size, .. } = self;
        Attributes {
            caps,
            tx: fi_tx_attr { op_flags, msg_order, inject_size, ..Default::default() },
            rx: fi_rx_attr { msg_order, ..Default::default() },
            ep: fi_ep_attr { type_: FI_EP_RDM, ..Default::default() },
            domain: fi_domain_attr {
                __bindgen_anon_1: fi_domain_attr__bindgen_ty_1 { progress: self.data_progress },
                mr_mode,
                threading,
                control_progress,
                resource_mgmt,
                av_type,
                mr_key_size,
                ..Default::default()
            },
            ..Default::default()
        }
    }

    /// Asserts that the request is met with this `mr_mode` and threading model, and that the answer
    /// stays the same when it comes back as hints.
    #[track_caller]
    fn assert_gets(self, mr_mode: c_int, threading: u32) {
        let first = offer(self.api, &self.hints()).unwrap();
        for Attributes { caps, tx, rx, domain, .. } in [first, offer(self.api, &first).unwrap()] {
            assert_eq!((domain.mr_mode, domain.threading), (mr_mode, threading));
            assert_eq!((caps & self.caps, tx.op_flags), (self.caps, self.op_flags));
            assert_eq!(tx.msg_order & rx.msg_order & self.msg_order, self.msg_order);
            // SAFETY: the union's members are two names for one integer.
            let data_progress = unsafe { domain.__bindgen_anon_1.progress };
            assert!([0, data_progress].contains(&self.data_progress));
            assert!([0, domain.control_progress].contains(&self.control_progress));
        }
    }
}

/// `query_for_fabric` in Sandia OpenSHMEM 1.5.3.
#[test]
fn openshmem_computes_keys_and_offsets() {
    let default = Request {
        api: version(1, 5),
        caps: FI_RMA | FI_ATOMIC | FI_RMA_EVENT,
        threading: FI_THREAD_DOMAIN,
        data_progress: FI_PROGRESS_AUTO,
        resource_mgmt: FI_RM_ENABLED,
        op_flags: FI_DELIVERY_COMPLETE,
        inject_size: 16,
        mr_key_size: 1,
        ..Default::default()
    };
    for threading in [FI_THREAD_DOMAIN, FI_THREAD_SAFE, FI_THREAD_COMPLETION] {
        Request { threading, ..default }.assert_gets(0, threading);
    }
    // The other choices of `--enable-ofi-mr`, and the first of them with `--enable-hard-polling`.
    Request { mr_mode: BASIC, ..default }.assert_gets(0, FI_THREAD_DOMAIN);
    Request { mr_mode: FI_MR_RMA_EVENT, ..default }.assert_gets(0, FI_THREAD_DOMAIN);
    let polling = Request { caps: FI_RMA | FI_ATOMIC, mr_mode: BASIC, ..default };
    polling.assert_gets(BASIC, FI_THREAD_DOMAIN);
}

/// `init_fabric` in the `rdma_dp.c` of ADIOS2 2.10, and of 2.12.
#[test]
fn adios2_gets_the_basic_mode_that_it_assumes() {
    let old = Request {
        api: version(1, 5),
        caps: (FI_MSG | FI_SEND | FI_RECV)
            | (FI_RMA | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE),
        mr_mode: FI_MR_BASIC,
        control_progress: FI_PROGRESS_AUTO,
        data_progress: FI_PROGRESS_AUTO,
        ..Default::default()
    };
    old.assert_gets(FI_MR_BASIC, FI_THREAD_SAFE);
    let new = Request { mr_mode: BASIC | FI_MR_LOCAL, threading: FI_THREAD_SAFE, ..old };
    Request { data_progress: 0, ..new }.assert_gets(BASIC, FI_THREAD_SAFE);
}

/// `gasnetc_ofi_init`, which asks again without provider keys and then for each kind of endpoint.
#[test]
fn gasnet_gets_no_bit_that_it_withdraws() {
    for threading in [FI_THREAD_DOMAIN, FI_THREAD_SAFE] {
        // A segment of all memory cannot be `FI_MR_ALLOCATED`.
        for mode in [BASIC, BASIC & !FI_MR_ALLOCATED] {
            let first = Request {
                api: version(1, 9),
                caps: FI_RMA | FI_MSG | FI_MULTI_RECV,
                mr_mode: mode | FI_MR_ENDPOINT,
                threading,
                control_progress: FI_PROGRESS_MANUAL,
                resource_mgmt: FI_RM_ENABLED,
                ..Default::default()
            };
            first.assert_gets(mode, threading);
            let second = Request { mr_mode: first.mr_mode & !FI_MR_PROV_KEY, ..first };
            second.assert_gets(mode & !FI_MR_PROV_KEY, threading);
            let rma = Request { caps: FI_RMA, op_flags: FI_DELIVERY_COMPLETE, ..second };
            rma.assert_gets(mode & !FI_MR_PROV_KEY, threading);
            let caps = FI_MSG | FI_MULTI_RECV;
            Request { caps, op_flags: FI_INJECT_COMPLETE, ..second }.assert_gets(0, threading);
        }
    }
}

/// `getBaseProviderHints` in Chapel's `comm-ofi.c`, alone and with each of its three ways to keep
/// its memory model.
#[test]
fn chapel_needs_no_fixed_heap_and_gets_locks() {
    for heap in [FI_MR_ALLOCATED, 0] {
        let base = Request {
            api: version(2, 1),
            caps: FI_MSG | FI_MULTI_RECV | FI_RMA | ANYWHERE,
            mr_mode: FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_PROV_KEY | FI_MR_ENDPOINT | heap,
            threading: FI_THREAD_DOMAIN,
            resource_mgmt: FI_RM_ENABLED,
            av_type: FI_AV_TABLE,
            op_flags: FI_COMPLETION,
            msg_order: FI_ORDER_SAS,
            ..Default::default()
        };
        let fenced = FI_ORDER_SAS | FI_ORDER_ATOMIC_WAW | FI_ORDER_RMA_WAW;
        for request in [
            base,
            Request { caps: base.caps | FI_ATOMIC | FI_FENCE, msg_order: fenced, ..base },
            Request {
                msg_order: FI_ORDER_SAS | FI_ORDER_RAW | FI_ORDER_WAW | FI_ORDER_SAW,
                ..base
            },
            Request { op_flags: FI_COMPLETION | FI_DELIVERY_COMPLETE, ..base },
        ] {
            request.assert_gets(0, FI_THREAD_SAFE);
        }
    }
}

/// `backend_ofi.cpp` in LCI 2.
#[test]
fn lci_gets_the_basic_mode() {
    let request = Request {
        api: version(1, 6),
        caps: FI_RMA | FI_MSG,
        mr_mode: BASIC | FI_MR_LOCAL | FI_MR_ENDPOINT,
        threading: FI_THREAD_SAFE,
        control_progress: FI_PROGRESS_MANUAL,
        data_progress: FI_PROGRESS_MANUAL,
        inject_size: 64,
        ..Default::default()
    };
    request.assert_gets(BASIC, FI_THREAD_SAFE);
}

/// `nccl_ofi_sendrecv.cpp` in aws-ofi-nccl.
#[test]
fn nccls_plugin_is_accepted_once_it_gives_up_gpu_memory() {
    let host = Request {
        api: version(1, 6),
        caps: FI_TAGGED | FI_MSG | ANYWHERE,
        mr_mode: BASIC | FI_MR_LOCAL | FI_MR_ENDPOINT,
        threading: FI_THREAD_SAFE,
        msg_order: FI_ORDER_SAS,
        mr_key_size: 2,
        ..Default::default()
    };
    let caps = host.caps | FI_HMEM | FI_RMA | FI_READ;
    let gpu = Request { caps, mr_mode: host.mr_mode | FI_MR_HMEM, ..host };
    assert!(offer(version(1, 18), &gpu.hints()).is_err());
    host.assert_gets(0, FI_THREAD_SAFE);
}

/// `atl_ofi.cpp` in oneCCL 2021.14.
#[test]
fn oneccl_registers_nothing() {
    let request = Request {
        api: version(1, 10),
        caps: FI_TAGGED,
        control_progress: FI_PROGRESS_MANUAL,
        data_progress: FI_PROGRESS_MANUAL,
        resource_mgmt: FI_RM_ENABLED,
        ..Default::default()
    };
    request.assert_gets(0, FI_THREAD_SAFE);
}

#[test]
fn mpis_keep_the_basic_mode_and_stay_without_locks() {
    let echoed = offer(0, &Attributes::without_hints()).unwrap().caps;
    for (name, api, caps, mr_mode) in [
        ("MPICH", version(1, 19), echoed, BASIC | FI_MR_ENDPOINT),
        ("Intel MPI", version(1, 5), echoed, BASIC),
        ("Open MPI's btl", version(1, 18), FI_RMA | FI_ATOMIC, BASIC | FI_MR_ENDPOINT),
    ] {
        println!("{name}");
        let request = Request { api, caps, mr_mode, ..Default::default() };
        Request { threading: FI_THREAD_DOMAIN, ..request }.assert_gets(BASIC, FI_THREAD_DOMAIN);
    }
}
