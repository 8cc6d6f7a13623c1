//! The findings for jobs whose answers are written out here.

use super::super::{answer, jobs, tags};
use super::*;

const WAITING: &str = "polled_ms=0 quiet_ms=5000";
const WORKING: &str = "polled_ms=0 quiet_ms=0";
const AWAY: &str = "polled_ms=9000 quiet_ms=9000";

/// A job of MPICH. Each rank has its times and its lines, in which a peer's id is its rank, and 99
/// is on another host.
fn findings(ranks: &[(&str, impl AsRef<str>)]) -> Vec<Finding> {
    let peers = String::from_iter((0..ranks.len()).map(|id| format!("peer id={id}\n")));
    let process = |(rank, (times, lines)): (usize, &(&str, _))| {
        let lines: &str = AsRef::as_ref(lines);
        let text = format!(
            "rsmlx-status 1\nprocess rank={rank}\nendpoint id={rank} {times}\n{lines}\n{peers}\
             peer id=99 pid=7 host=far\ndone\n"
        );
        let known = Process { pid: rank as u32, ..Process::default() };
        jobs::answered(known, answer::parse(text.as_bytes()).ok().unwrap())
    };
    let mut job =
        Job { processes: ranks.iter().enumerate().map(process).collect(), ..Job::default() };
    jobs::link_peers(&mut job, &HashMap::new());
    jobs::decode_tags(&mut job, &tags::MPICH);
    of(&job)
}

fn receives(from: &[usize]) -> String {
    from.iter().map(|peer| format!("posted kind=tagged peer={peer} tag=7\n")).collect()
}

fn causes(findings: Vec<Finding>) -> Vec<(Cause, Vec<u32>)> {
    findings.into_iter().map(|finding| (finding.kind, finding.pids)).collect()
}

#[test]
fn neighbours_that_also_wait_for_a_slow_rank_are_in_no_deadlock() {
    let job =
        |third| [(WAITING, receives(&[1])), (WAITING, receives(&[0, 2])), (third, receives(&[]))];
    assert_eq!(causes(findings(&job(WORKING))), []);
    assert_eq!(causes(findings(&job(AWAY))), [(Cause::Away, vec![2])]);
    assert_eq!(causes(findings(&job(WAITING))), [(Cause::NothingPosted, vec![2])]);
    let remote = findings(&[(WAITING, receives(&[1])), (WAITING, receives(&[0, 99]))]);
    assert!(remote[0].text.contains("process 7 on far"));
    assert_eq!(causes(remote), [(Cause::OtherHost, vec![1])]);
}

#[test]
fn a_receive_from_any_source_puts_a_cycle_in_doubt() {
    let job = |more| [(WAITING, receives(&[1]) + more), (WAITING, receives(&[0]))];
    let is_doubted = |more| findings(&job(more))[0].text.contains("no deadlock if");
    assert!(is_doubted("posted kind=tagged tag=7") && !is_doubted("posted kind=untagged"));
}

#[test]
fn a_mismatch_needs_one_peer_one_difference_and_a_standstill() {
    let found = |times, message: &str| {
        let lines = format!("{}unexpected kind=tagged {message}", receives(&[1]));
        let job = [(times, lines), (WORKING, String::new()), (WORKING, String::new())];
        findings(&job).first().map(|finding| finding.kind)
    };
    let (duplicate, collective) = (16u64 << 31, 1u64 << 31);
    assert_eq!(found(WAITING, "peer=1 tag=8"), Some(Cause::TagMismatch));
    let elsewhere = |tag| format!("peer=1 tag={}", duplicate + tag);
    assert_eq!(found(WAITING, &elsewhere(7)), Some(Cause::CommunicatorMismatch));
    assert_eq!(found(WAITING, &elsewhere(8)), None);
    assert_eq!(found(WAITING, &format!("peer=1 tag={}", collective + 8)), None);
    assert_eq!(found(WAITING, "peer=2 tag=8"), None);
    assert_eq!(found(WORKING, "peer=1 tag=8"), None);
}

/// Every graph of three ranks, and a sample of those of five, against the definition of a knot.
#[test]
fn a_cycle_is_reported_for_exactly_those_that_nobody_else_can_free() {
    let graphs = (0..1 << 9).map(|bits| (3, bits));
    let sparse = (0..3000u32)
        .map(|n| (5, n.wrapping_mul(0x9e37_79b9) >> 7 & n.wrapping_mul(0x85eb_ca77) >> 5));
    for (ranks, bits) in graphs.chain(sparse) {
        let edges = |from: usize| {
            Vec::from_iter((0..ranks).filter(|to| bits >> (from * ranks + to) & 1 == 1))
        };
        let reached = |from| {
            (0..ranks).fold(BTreeSet::from_iter(edges(from)), |known, _| {
                known.iter().flat_map(|&it| edges(it)).chain(known.clone()).collect()
            })
        };
        let is_knotted = |&it: &usize| {
            !reached(it).is_empty() && reached(it).iter().all(|&other| reached(other).contains(&it))
        };
        let knots = BTreeSet::from_iter((0..ranks).filter(is_knotted).map(reached));
        let expected = knots.iter().map(|knot| Vec::from_iter(knot.iter().map(|&it| it as u32)));
        let job = Vec::from_iter((0..ranks).map(|rank| (WAITING, receives(&edges(rank)))));
        let cycles = findings(&job).into_iter().filter(|it| it.kind == Cause::WaitCycle);
        assert_eq!(Vec::from_iter(cycles.map(|it| it.pids)), Vec::from_iter(expected), "{bits:b}");
    }
}
