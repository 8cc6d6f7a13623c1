//! Queue pairs and completion queues: sending, waking, failing, their limits and their release.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use verbs_device::*;

use crate::loopback::{Loopback, SIZES, next, signalled, success};
use crate::pages::{LEN, monitor_threads, private};
use crate::{eventually, sh};

#[test]
#[ignore = "needs an RDMA device"]
fn datagrams_fill_a_long_batch_of_receives_in_order() {
    let Loopback { port, route, sends, receives, .. } = &Loopback::open().unwrap();
    let (mtu, qkey) = (route.mtu.bytes(), 0x8000_0001);
    let mut pool = Pool::new(port, 131, GRH_LEN + mtu).unwrap();
    let (to, qp) = (
        AddressHandle::new(port, route).unwrap(),
        UdQp::new(port, sends, receives, SIZES, qkey).unwrap(),
    );
    // SAFETY: each slot is read only after its completion.
    unsafe { qp.receive((0..130).map(|n| (n as u64, pool.span(n, GRH_LEN + mtu)))) }.unwrap();
    for n in 0..130 {
        let inline = n % 2 == 0;
        let data = vec![n as u8; if inline { 64 } else { mtu }];
        pool.slot_mut(130)[..data.len()].copy_from_slice(&data);
        let spans = match inline {
            true => vec![Span::unregistered(&data[..8]), Span::unregistered(&data[8..])],
            false => vec![pool.span(130, mtu)],
        };
        let work = Work { id: n, spans: &spans, signalled: !inline, inline };
        // SAFETY: we wait for the datagram.
        unsafe {
            qp.send(Recipient { port: &to, queue_pair: qp.number(), solicited: false }, work)
        }
        .unwrap();
        assert_eq!(success(receives), (n, Some(GRH_LEN + data.len())));
        assert_eq!(pool.slot(n as usize)[GRH_LEN..][..data.len()], data);
        if !inline {
            assert_eq!(success(sends), (n, None));
        }
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn only_a_solicited_datagram_wakes_a_queue_that_is_armed_for_those() {
    let Loopback { port, route, sends, receives, pool, .. } = &Loopback::open().unwrap();
    let to = AddressHandle::new(port, route).unwrap();
    let qp = UdQp::new(port, sends, receives, SIZES, 1).unwrap();
    receives.arm(Wake::Solicited).unwrap();
    for solicited in [false, true] {
        let recipient = Recipient { port: &to, queue_pair: qp.number(), solicited };
        // SAFETY: we wait for both completions.
        unsafe {
            qp.receive([(5, pool.span(0, LEN))]).unwrap();
            qp.send(recipient, signalled(6, &[pool.span(1, 8)])).unwrap();
        }
        assert_eq!((success(receives).0, success(sends).0), (5, 6));
        eventually(|| (receives.take_wakeups() == solicited).then_some(()));
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn an_rc_send_wakes_an_armed_queue_also_after_a_reset() {
    let mut lab = Loopback::open().unwrap();
    for round in 1..=3 {
        lab.pool.slot_mut(1).fill(round);
        lab.receives.arm(Wake::Any).unwrap();
        assert!(!lab.receives.take_wakeups());
        // SAFETY: we wait for both completions.
        unsafe {
            lab.srq.receive([(5, lab.pool.span(0, LEN))]).unwrap();
            lab.near.send(signalled(6, &[lab.pool.span(1, LEN)])).unwrap();
        }
        let (fd, patience) = (lab.receives.fd(), Timespec { tv_sec: 20, tv_nsec: 0 });
        assert_eq!(poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&patience)), Ok(1));
        assert!(lab.receives.take_wakeups());
        assert_eq!((success(&lab.receives), success(&lab.sends)), ((5, Some(LEN)), (6, None)));
        assert!(lab.pool.slot(0) == [round; LEN]);
        lab.near.fail().unwrap();
        lab.reconnect();
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_silent_peer_ends_in_a_timeout_and_the_rest_is_flushed() {
    let lab = Loopback::open().unwrap();
    lab.near.reset().and(lab.far.reset()).unwrap();
    let retry = Retry { timeout: 14, resends: 7, ..Retry::default() };
    lab.near.connect(&lab.route, lab.far.number(), 0, 0, retry).unwrap();
    // SAFETY: nothing writes the slot.
    let send = |id| unsafe { lab.near.send(signalled(id, &[lab.pool.span(1, 8)])) };
    let posted = (0..1000).take_while(|&id| send(id).is_ok()).count() as u32;
    assert!(matches!(send(0), Err(Error::QueueFull)) && posted >= lab.near.sizes().sends);
    assert!(next(&lab.sends).1.is_timeout());
    assert!((1..posted).all(|_| next(&lab.sends).1.is_flushed()));
}

#[test]
#[ignore = "needs an RDMA device"]
fn sizes_beyond_the_adapter_are_clamped() {
    let port = Port::open(&crate::loopback::best_port()).unwrap();
    let (cq, srq) = (Cq::new(&port, u32::MAX).unwrap(), Srq::new(&port, 1).unwrap());
    assert_eq!(cq.capacity(), port.limits().cq_entries);
    let asked = QueueSizes { sends: 4, receives: 4, spans: u32::MAX, inline: u32::MAX };
    let got = RcQp::new(&port, &cq, &cq, &srq, asked).unwrap().sizes();
    assert_eq!((got.spans, got.inline), (2, 512));
    let deep = UdQp::new(&port, &cq, &cq, QueueSizes { receives: u32::MAX, ..SIZES }, 1).unwrap();
    assert_eq!(deep.sizes().receives, port.limits().queue_depth);
    assert_eq!(Srq::new(&port, u32::MAX).unwrap().depth(), port.limits().srq_depth);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_hundred_opens_and_closes_leave_nothing() {
    let in_use = || {
        // The stand-in keeps this count in place of the kernel.
        let pinned = match std::env::var_os("STANDIN_HOST") {
            Some(_) => sh("standin 0 counters | grep -o ' pinned_bytes=[0-9]*'"),
            None => sh(&format!("grep VmPin /proc/{}/status", std::process::id())),
        };
        let fds = std::fs::read_dir("/proc/self/fd").unwrap().count();
        (sh("rdma resource show"), pinned, fds, monitor_threads())
    };
    let (before, buffer) = (in_use(), private(LEN));
    for round in 0..100 {
        let lab = Loopback::open().unwrap();
        let _ud = UdQp::new(&lab.port, &lab.sends, &lab.receives, SIZES, 1).unwrap();
        let _to = AddressHandle::new(&lab.port, &lab.route).unwrap();
        let registrar = Registrar::new(&lab.port, true);
        registrar.acquire(buffer, MemoryAccess::RemoteRead).unwrap();
        if round == 0 {
            let now = in_use();
            assert!(now.0 != before.0 && now.1 != before.1 && now.2 > before.2 && now.3 == 1);
        }
        // The port and the queues go before what was made from them.
        drop(lab);
    }
    eventually(|| (in_use() == before).then_some(()));
}
