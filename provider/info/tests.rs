//! What each kind of hint gets, and the entry point itself.

use std::ptr::{null, null_mut};

use super::*;
use crate::limits::*;

const API: u32 = version(1, 18);
const BASIC: c_int = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
const ON_REQUEST: u64 =
    FI_SOURCE | FI_RMA_EVENT | FI_TRIGGER | FI_COLLECTIVE | FI_NAMED_RX_CTX | FI_SHARED_AV;

type Edit = fn(&mut Attributes);

fn ask(edit: impl FnOnce(&mut Attributes)) -> Result<Attributes, Mismatch> {
    let mut hints = Attributes::default();
    edit(&mut hints);
    offer(API, &hints)
}

fn summary(offer: &Attributes) -> String {
    let domain = &offer.domain;
    let contexts = [domain.max_ep_tx_ctx, domain.max_ep_stx_ctx, domain.max_ep_srx_ctx];
    let domain = (domain.caps, domain.mr_mode, domain.threading, domain.av_type, contexts);
    format!("{:?}", (offer.caps, offer.tx, offer.rx, offer.ep, domain))
}

#[test]
fn without_hints_mpis_see_what_they_need_and_nothing_they_would_misuse() {
    for api in [0, version(1, 5), version(2, 6)] {
        let offer = offer(api, &Attributes::without_hints()).unwrap();
        let needed = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_MULTI_RECV | FI_DIRECTED_RECV;
        assert_eq!(offer.caps & (needed | ON_REQUEST), needed);
        assert_eq!((offer.domain.mr_mode, offer.domain.max_ep_tx_ctx), (BASIC, 1));
        assert_eq!((offer.domain.threading, offer.domain.av_type), (FI_THREAD_SAFE, FI_AV_MAP));
        assert_eq!(offer.tx.msg_order & FI_ORDER_STRICT, FI_ORDER_SAS);
        assert_eq!(offer.ep.mem_tag_format >> 63, 1);
    }
}

#[test]
fn open_mpis_tagged_endpoint_gets_no_rma_and_no_mr_mode() {
    let offer = ask(|hints| {
        hints.caps = FI_MSG | FI_TAGGED | FI_DIRECTED_RECV | FI_LOCAL_COMM | FI_REMOTE_COMM;
        hints.domain.mr_mode = FI_MR_ALLOCATED;
        hints.domain.threading = FI_THREAD_DOMAIN;
        hints.domain.cq_data_size = 4;
        hints.tx.op_flags = FI_COMPLETION;
    })
    .unwrap();
    assert_eq!(offer.tx.caps, FI_MSG | FI_TAGGED | FI_SEND | FI_FENCE);
    assert_eq!(offer.rx.caps, FI_MSG | FI_TAGGED | FI_RECV | FI_DIRECTED_RECV | FI_MULTI_RECV);
    assert_eq!((offer.domain.mr_mode, offer.domain.threading), (0, FI_THREAD_DOMAIN));
    assert_eq!((offer.domain.cq_data_size, offer.tx.op_flags), (8, FI_COMPLETION));
}

#[test]
fn a_modifier_restricts_only_its_own_kind_of_transfer() {
    let caps = ask(|hints| hints.caps = FI_MSG | FI_RMA | FI_WRITE).unwrap().caps;
    let modifiers = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
    assert_eq!(caps & modifiers, FI_SEND | FI_RECV | FI_WRITE);
}

#[test]
fn extras_come_when_asked_for() {
    assert_eq!(ask(|hints| hints.caps = ON_REQUEST).unwrap().caps & ON_REQUEST, ON_REQUEST);
    assert_eq!(ask(|hints| hints.caps = FI_NAMED_RX_CTX).unwrap().domain.max_ep_rx_ctx, 64);
    assert_eq!(ask(|hints| hints.ep.tx_ctx_cnt = 2).unwrap().domain.max_ep_tx_ctx, 64);
    let shared = ask(|hints| hints.ep.rx_ctx_cnt = FI_SHARED_CONTEXT).unwrap().domain;
    assert_eq!((shared.max_ep_rx_ctx, shared.max_ep_stx_ctx), (1, 0));
    assert!(shared.max_ep_srx_ctx > 1);
    let ordered = ask(|hints| hints.rx.msg_order = FI_ORDER_RAW).unwrap();
    assert_eq!(ordered.tx.msg_order & FI_ORDER_STRICT, FI_ORDER_SAS | FI_ORDER_RAW);
    assert_eq!(ask(|hints| hints.tx.size = MAX_QUEUE_SIZE).unwrap().tx.size, MAX_QUEUE_SIZE);
}

#[test]
fn an_offer_given_back_as_hints_is_offered_again() {
    let edits: [Edit; 5] = [
        |_| {},
        |hints| hints.caps = FI_TAGGED | FI_RECV,
        |hints| (hints.caps, hints.tx.caps) = (FI_MSG | FI_RMA | ON_REQUEST, FI_RMA),
        |hints| hints.ep.tx_ctx_cnt = FI_SHARED_CONTEXT,
        |hints| hints.domain.mr_mode = FI_MR_BASIC,
    ];
    for edit in edits {
        let first = ask(edit).unwrap();
        assert_eq!(summary(&offer(API, &first).unwrap()), summary(&first));
    }
}

#[test]
fn mr_mode_follows_the_callers_generation() {
    let (old, new) = (version(1, 4), version(1, 5));
    for (api, offered, expected) in [
        (new, 0, 0),
        (new, !0, BASIC),
        (new, FI_MR_LOCAL | FI_MR_PROV_KEY, FI_MR_PROV_KEY),
        (new, FI_MR_BASIC, FI_MR_BASIC),
        (new, FI_MR_SCALABLE, FI_MR_SCALABLE),
        (old, FI_MR_UNSPEC, FI_MR_BASIC),
        (old, FI_MR_SCALABLE, FI_MR_SCALABLE),
    ] {
        let mut hints = Attributes { caps: FI_RMA, ..Default::default() };
        hints.domain.mr_mode = offered;
        assert_eq!(offer(api, &hints).unwrap().domain.mr_mode, expected, "{offered:#x}");
    }
    assert_eq!([FI_MR_BASIC, FI_MR_SCALABLE].map(mr_mode_bits), [BASIC, 0]);
}

#[test]
fn what_cannot_be_met_is_refused_by_name() {
    let cases: [(&str, Edit); 13] = [
        ("endpoint type", |hints| hints.ep.type_ = FI_EP_RDM + 1),
        ("caps", |hints| hints.caps = FI_MSG | FI_HMEM),
        ("rx caps", |hints| hints.rx.caps = FI_SOURCE_ERR),
        ("tx op_flags", |hints| hints.tx.op_flags = FI_COMMIT_COMPLETE),
        ("comp_order", |hints| hints.rx.comp_order = FI_ORDER_STRICT),
        ("inject_size", |hints| hints.tx.inject_size = INJECT_SIZE + 1),
        ("rx size", |hints| hints.rx.size = MAX_QUEUE_SIZE + 1),
        ("rx_ctx_cnt", |hints| hints.ep.rx_ctx_cnt = MAX_CONTEXTS + 1),
        ("protocol", |hints| hints.ep.protocol = FI_PROTO_RXM),
        ("auth_key_size", |hints| hints.ep.auth_key_size = 8),
        ("cq_data_size", |hints| hints.domain.cq_data_size = 9),
        ("threading", |hints| hints.domain.threading = 99),
        ("data_progress", |hints| hints.domain.__bindgen_anon_1.progress = 9),
    ];
    for (name, edit) in cases {
        assert!(ask(edit).is_err_and(|Mismatch(reason)| reason.starts_with(name)), "{name}");
    }
}

#[test]
fn the_entry_point_works_with_no_core_and_refuses_layering() {
    let mut info = null_mut();
    // SAFETY: every pointer is null or valid, and a result is read only after success.
    unsafe {
        assert_eq!(
            getinfo(API, null(), null(), OFI_CORE_PROV_ONLY, null(), &mut info),
            -FI_ENODATA
        );
        assert_eq!(getinfo(API, null(), null(), 0, &fi_info::default(), &mut info), 0);
        assert_eq!(((*info).src_addrlen, (*info).dest_addrlen), (48, 0));
        assert!((*(*info).fabric_attr).prov_name.is_null());
        assert_eq!(getinfo(API, null(), null(), 0, info, &mut info), 0);
        (*(*info).domain_attr).name = c"mlx5_0".as_ptr().cast_mut();
        assert_eq!(getinfo(API, null(), null(), 0, info, &mut info), -FI_ENODATA);
    }
}
