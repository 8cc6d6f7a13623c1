//! What rsmlx offers for a set of hints: a pure function.
//!
//! A hint of zero is a wildcard, and any other must be met or refused (fi_getinfo(3)). An offer
//! that comes back as hints gives the same offer, because MPIs ask in just that way.

use std::ffi::c_int;

use libfabric_sys::*;
use transport::Address;

use crate::limits::*;

/// The attributes of an `fi_info`, asked for or offered. No pointer in them is followed here.
#[derive(Clone, Copy, Default)]
pub struct Attributes {
    pub caps: u64,
    pub tx: fi_tx_attr,
    pub rx: fi_rx_attr,
    pub ep: fi_ep_attr,
    pub domain: fi_domain_attr,
    pub fabric: fi_fabric_attr,
}

impl Attributes {
    /// What a caller that passes no hints is taken to ask for.
    pub fn without_hints() -> Self {
        let domain = fi_domain_attr { mr_mode: BASIC_MR, ..Default::default() };
        Self { domain, ..Default::default() }
    }
}

/// Which hint cannot be met, for the log.
#[derive(Debug)]
pub struct Mismatch(pub String);

const MESSAGE_MODIFIERS: u64 = FI_SEND | FI_RECV;
const RMA_MODIFIERS: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
const TRANSFERS: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;
/// The primary capabilities for hints that name none at all.
const DEFAULT_CAPS: u64 = TRANSFERS | FI_DIRECTED_RECV;
/// These cost nothing when unused, so every offer has them.
const FREE_CAPS: u64 = FI_MULTI_RECV | FI_FENCE | FI_LOCAL_COMM | FI_REMOTE_COMM;

const SHARED_CAPS: u64 = TRANSFERS | FI_COLLECTIVE | FI_TRIGGER;
const TX_CAPS: u64 = SHARED_CAPS | FI_SEND | FI_READ | FI_WRITE | FI_FENCE | FI_NAMED_RX_CTX;
const RX_CAPS: u64 = SHARED_CAPS
    | (FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE)
    | (FI_DIRECTED_RECV | FI_MULTI_RECV | FI_SOURCE | FI_SOURCE_ERR | FI_RMA_EVENT);
const DOMAIN_CAPS: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM | FI_SHARED_AV | FI_AV_USER_ID;
const ALL_CAPS: u64 = TX_CAPS | RX_CAPS | DOMAIN_CAPS;

/// The endpoint types, in the order in which they are offered to hints that name none.
pub const TYPES: [fi_ep_type; 3] = [FI_EP_RDM, FI_EP_MSG, FI_EP_DGRAM];

/// The capabilities that an endpoint of this type can have.
fn possible_caps(ep_type: fi_ep_type) -> u64 {
    let addressed = FI_DIRECTED_RECV | FI_SOURCE | FI_SHARED_AV | FI_AV_USER_ID;
    match ep_type {
        FI_EP_MSG => ALL_CAPS & !(addressed | FI_COLLECTIVE | FI_NAMED_RX_CTX | FI_SOURCE_ERR),
        // An access waits for its answer and for a credit, which a datagram never does.
        FI_EP_DGRAM => FI_MSG | MESSAGE_MODIFIERS | addressed | FI_SOURCE_ERR | FREE_CAPS,
        _ => ALL_CAPS & !FI_SOURCE_ERR,
    }
}

/// The flags that can be a context's default for its operations.
pub const TX_OP_FLAGS: u64 = FI_COMPLETION
    | FI_INJECT
    | FI_INJECT_COMPLETE
    | (FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE);
pub const RX_OP_FLAGS: u64 = FI_COMPLETION | FI_MULTI_RECV;

/// The other orders make large RMA transfers wait for each other, so they must be asked for.
pub const FREE_ORDERS: u64 = FI_ORDER_SAS
    | (FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW);
const ALL_ORDERS: u64 = FREE_ORDERS
    | FI_ORDER_STRICT
    | (FI_ORDER_RMA_RAR | FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAR | FI_ORDER_RMA_WAW);

const BASIC_MR: c_int = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;

/// The top bit marks a provider's own protocol.
const PROTOCOL: u32 = 1 << 31 | u16::from_be_bytes(*b"rs") as u32;

/// 64 fields of one bit, which meets any request for fields. Open MPI needs the top bit set.
const TAG_FORMAT: u64 = 0xaaaa_aaaa_aaaa_aaaa;

/// The offer to a caller of version `api`. rsmlx needs no mode bit, so those are not looked at.
pub fn offer(api: u32, asked: &Attributes) -> Result<Attributes, Mismatch> {
    let ep = endpoint(&asked.ep)?;
    let caps = capabilities(asked, possible_caps(ep.type_))?;
    let tx_op_flags = match ep.type_ {
        FI_EP_DGRAM => TX_OP_FLAGS & !(FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE),
        _ => TX_OP_FLAGS,
    };
    let orders = asked.tx.msg_order | asked.rx.msg_order;
    let msg_order = FREE_ORDERS | within("msg_order", orders, ALL_ORDERS)?;
    within("comp_order", asked.tx.comp_order | asked.rx.comp_order, FI_ORDER_NONE)?;
    at_most("prov_version", asked.fabric.prov_version as usize, crate::VERSION as usize)?;

    let context_caps = |asked: u64, relevant: u64| match asked {
        0 => caps & relevant,
        _ => caps & relevant & (with_modifiers(asked) | FREE_CAPS),
    };
    let queue = |name, asked, default: usize| {
        at_most(name, asked, MAX_QUEUE_SIZE).map(|_| default.max(asked))
    };
    let tx = fi_tx_attr {
        caps: context_caps(asked.tx.caps, TX_CAPS),
        op_flags: within("tx op_flags", asked.tx.op_flags, tx_op_flags)?,
        msg_order,
        inject_size: at_most("inject_size", asked.tx.inject_size, INJECT_SIZE)?,
        size: queue("tx size", asked.tx.size, TX_SIZE)?,
        iov_limit: at_most("tx iov_limit", asked.tx.iov_limit, IOV_LIMIT)?,
        rma_iov_limit: at_most("rma_iov_limit", asked.tx.rma_iov_limit, RMA_IOV_LIMIT)?,
        ..Default::default()
    };
    let rx = fi_rx_attr {
        caps: context_caps(asked.rx.caps, RX_CAPS),
        op_flags: within("rx op_flags", asked.rx.op_flags, RX_OP_FLAGS)?,
        msg_order,
        total_buffered_recv: asked.rx.total_buffered_recv,
        size: queue("rx size", asked.rx.size, RX_SIZE)?,
        iov_limit: at_most("rx iov_limit", asked.rx.iov_limit, IOV_LIMIT)?,
        ..Default::default()
    };
    let mr_mode = mr_mode(api, asked.domain.mr_mode, caps);
    let mut domain = fi_domain_attr { mr_mode, ..domain(asked, caps)? };
    if is_from_chapel(asked) {
        (domain.mr_mode, domain.threading) = (0, FI_THREAD_SAFE);
    }
    let fabric = fi_fabric_attr { fabric: asked.fabric.fabric, ..Default::default() };
    Ok(Attributes { caps, tx, rx, ep, domain, fabric })
}

fn capabilities(asked: &Attributes, possible: u64) -> Result<u64, Mismatch> {
    let caps = or(within("caps", asked.caps, possible)?, DEFAULT_CAPS & possible);
    // Applications often give both contexts all of the endpoint's capabilities.
    let tx = within("tx caps", asked.tx.caps, possible)? & TX_CAPS;
    let rx = within("rx caps", asked.rx.caps, possible)? & RX_CAPS;
    let domain = within("domain caps", asked.domain.caps, possible)? & DOMAIN_CAPS;
    if (caps | rx) & (FI_SOURCE | FI_SOURCE_ERR) == FI_SOURCE_ERR {
        return Err(Mismatch("caps has FI_SOURCE_ERR without FI_SOURCE".into()));
    }
    Ok(with_modifiers(with_modifiers(caps) | tx | rx) | domain | FREE_CAPS)
}

/// A primary capability with none of its modifiers has them all.
fn with_modifiers(caps: u64) -> u64 {
    let implied = |primaries: u64, modifiers: u64| {
        if caps & primaries != 0 && caps & modifiers == 0 { modifiers } else { 0 }
    };
    caps | implied(FI_MSG | FI_TAGGED | FI_COLLECTIVE, MESSAGE_MODIFIERS)
        | implied(FI_RMA | FI_ATOMIC, RMA_MODIFIERS)
}

/// Only reliable datagram endpoints are scalable.
fn most_contexts(ep_type: fi_ep_type) -> usize {
    if matches!(ep_type, FI_EP_MSG | FI_EP_DGRAM) { 1 } else { MAX_CONTEXTS }
}

fn endpoint(asked: &fi_ep_attr) -> Result<fi_ep_attr, Mismatch> {
    let type_ = one_of("endpoint type", asked.type_, &TYPES)?;
    let longest = if type_ == FI_EP_DGRAM { MAX_DATAGRAM } else { MAX_MSG_SIZE };
    let contexts = |name, asked| match asked {
        FI_SHARED_CONTEXT => Ok(asked),
        _ => at_most(name, asked, most_contexts(type_)).map(|_| asked.max(1)),
    };
    let version = at_most("protocol_version", asked.protocol_version as _, Address::VERSION as _)?;
    Ok(fi_ep_attr {
        type_,
        protocol: one_of("protocol", asked.protocol, &[PROTOCOL])?,
        protocol_version: version as u32,
        max_msg_size: at_most("max_msg_size", asked.max_msg_size, longest)?,
        max_order_raw_size: usize::MAX,
        max_order_war_size: usize::MAX,
        max_order_waw_size: usize::MAX,
        mem_tag_format: TAG_FORMAT,
        tx_ctx_cnt: contexts("tx_ctx_cnt", asked.tx_ctx_cnt)?,
        rx_ctx_cnt: contexts("rx_ctx_cnt", asked.rx_ctx_cnt)?,
        auth_key_size: at_most("auth_key_size", asked.auth_key_size, 0)?,
        ..Default::default()
    })
}

fn domain(hints: &Attributes, caps: u64) -> Result<fi_domain_attr, Mismatch> {
    let (asked, ep) = (&hints.domain, &hints.ep);
    // An MPI that sees scalable or shared contexts takes them up unasked.
    let counts = [ep.tx_ctx_cnt, ep.rx_ctx_cnt, asked.max_ep_tx_ctx, asked.max_ep_rx_ctx];
    let scalable =
        caps & FI_NAMED_RX_CTX != 0 || counts.iter().any(|n| (2..FI_SHARED_CONTEXT).contains(n));
    let contexts = if scalable { most_contexts(ep.type_) } else { 1 };
    // A rejection's data, or the address of an unknown sender.
    let error_data = match ep.type_ {
        FI_EP_MSG => CM_DATA_SIZE,
        FI_EP_DGRAM => Address::LEN,
        _ => 0,
    };
    let sharers = |name, asked, contexts| match (asked, contexts) {
        (1.., _) | (_, FI_SHARED_CONTEXT) => at_most(name, asked, OBJECT_COUNT),
        _ => Ok(0),
    };
    let threadings =
        [FI_THREAD_SAFE, FI_THREAD_FID, FI_THREAD_DOMAIN, FI_THREAD_COMPLETION, FI_THREAD_ENDPOINT];
    let progresses = [FI_PROGRESS_AUTO, FI_PROGRESS_MANUAL, FI_PROGRESS_CONTROL_UNIFIED];
    // SAFETY: the union's members are two names for one integer.
    let progress = unsafe { asked.__bindgen_anon_1.progress };
    one_of("resource_mgmt", asked.resource_mgmt, &[FI_RM_ENABLED, FI_RM_DISABLED])?;
    Ok(fi_domain_attr {
        // Given an open domain back, Open MPI would use the one that it opened for messages for RMA
        // too, under another `mr_mode`.
        domain: std::ptr::null_mut(),
        // MPICH refuses a stronger model than the one it asked for.
        threading: one_of("threading", asked.threading, &threadings)?,
        control_progress: one_of("control_progress", asked.control_progress, &progresses)?,
        __bindgen_anon_1: fi_domain_attr__bindgen_ty_1 {
            progress: one_of(
                "data_progress",
                progress,
                &[FI_PROGRESS_MANUAL, FI_PROGRESS_AUTO, FI_PROGRESS_CONTROL_UNIFIED],
            )?,
        },
        resource_mgmt: FI_RM_ENABLED,
        av_type: one_of("av_type", asked.av_type, &[FI_AV_MAP, FI_AV_TABLE])?,
        mr_key_size: at_most("mr_key_size", asked.mr_key_size, MR_KEY_SIZE)?,
        cq_data_size: at_most("cq_data_size", asked.cq_data_size, CQ_DATA_SIZE)?,
        cq_cnt: at_most("cq_cnt", asked.cq_cnt, OBJECT_COUNT)?,
        ep_cnt: at_most("ep_cnt", asked.ep_cnt, OBJECT_COUNT)?,
        tx_ctx_cnt: at_most("domain tx_ctx_cnt", asked.tx_ctx_cnt, OBJECT_COUNT)?,
        rx_ctx_cnt: at_most("domain rx_ctx_cnt", asked.rx_ctx_cnt, OBJECT_COUNT)?,
        max_ep_tx_ctx: at_most("max_ep_tx_ctx", asked.max_ep_tx_ctx, contexts)?,
        max_ep_rx_ctx: at_most("max_ep_rx_ctx", asked.max_ep_rx_ctx, contexts)?,
        max_ep_stx_ctx: sharers("max_ep_stx_ctx", asked.max_ep_stx_ctx, ep.tx_ctx_cnt)?,
        max_ep_srx_ctx: sharers("max_ep_srx_ctx", asked.max_ep_srx_ctx, ep.rx_ctx_cnt)?,
        cntr_cnt: at_most("cntr_cnt", asked.cntr_cnt, OBJECT_COUNT)?,
        mr_iov_limit: at_most("mr_iov_limit", asked.mr_iov_limit, MR_IOV_LIMIT)?,
        caps: caps & DOMAIN_CAPS,
        auth_key_size: at_most("domain auth_key_size", asked.auth_key_size, 0)?,
        max_err_data: at_most("max_err_data", asked.max_err_data, error_data)?,
        mr_cnt: at_most("mr_cnt", asked.mr_cnt, OBJECT_COUNT)?,
        max_ep_auth_key: at_most("max_ep_auth_key", asked.max_ep_auth_key, 0)?,
        max_group_id: at_most("max_group_id", asked.max_group_id as usize, 0)? as u32,
        ..Default::default()
    })
}

/// Chapel cannot have its hints echoed. Given any of the basic bits, it needs a fixed heap, for which
/// it touches most of the node's memory, or else ends. And it asks for `FI_THREAD_DOMAIN`, but its
/// threads use their endpoints of one domain at once. fi_getinfo(3) allows both answers to anyone.
fn is_from_chapel(asked: &Attributes) -> bool {
    let modes = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
    asked.caps & (FI_MULTI_RECV | FI_RMA | FI_TAGGED) == FI_MULTI_RECV | FI_RMA
        && asked.domain.mr_mode & !FI_MR_ALLOCATED == modes
}

/// Any mode works, but without the basic bits MPICH and Intel MPI register their whole address
/// space, and with them Open MPI refuses an endpoint for tagged messages. Many programs that offer
/// the bits never read the answer, and only a region that is `FI_MR_ALLOCATED` can be pinned.
fn mr_mode(api: u32, offered: c_int, caps: u64) -> c_int {
    // Intel MPI's first call names version 0, and the rest a version with mode bits.
    let before_bits = (version(1, 0)..version(1, 5)).contains(&api);
    match offered {
        // Programs that count remote writes, as SHMEM does, compute their peers' keys and offsets
        // instead of exchanging them.
        _ if caps & FI_RMA_EVENT != 0 && offered & FI_MR_BASIC == 0 && !before_bits => 0,
        // The two old modes are choices, which fi_mr(3) does not let a provider clear.
        mode if mode & (FI_MR_BASIC | BASIC_MR) == FI_MR_BASIC => FI_MR_BASIC,
        mode if mode & (FI_MR_SCALABLE | BASIC_MR) == FI_MR_SCALABLE => FI_MR_SCALABLE,
        _ if before_bits => FI_MR_BASIC,
        _ if caps & (FI_RMA | FI_ATOMIC) == 0 => 0,
        _ => offered & BASIC_MR,
    }
}

/// An offered `mr_mode` as plain bits, with the old modes spelt out.
pub fn mr_mode_bits(mr_mode: c_int) -> c_int {
    if mr_mode & FI_MR_BASIC != 0 { BASIC_MR } else { mr_mode & BASIC_MR }
}

fn or(asked: u64, default: u64) -> u64 {
    if asked == 0 { default } else { asked }
}

/// The limit, if that is enough.
fn at_most(name: &str, asked: usize, limit: usize) -> Result<usize, Mismatch> {
    let refusal = || Mismatch(format!("{name} is {asked}, and the limit is {limit}"));
    (asked <= limit).then_some(limit).ok_or_else(refusal)
}

/// The bits that were asked for, if all are supported.
fn within(name: &str, asked: u64, supported: u64) -> Result<u64, Mismatch> {
    match asked & !supported {
        0 => Ok(asked),
        extra => Err(Mismatch(format!("{name} has the unsupported bits {extra:#x}"))),
    }
}

/// The choice that was asked for, or the first if none was.
fn one_of(name: &str, asked: u32, choices: &[u32]) -> Result<u32, Mismatch> {
    match asked {
        0 => Ok(choices[0]),
        _ if choices.contains(&asked) => Ok(asked),
        _ => Err(Mismatch(format!("{name} is {asked}, which is not among {choices:?}"))),
    }
}
