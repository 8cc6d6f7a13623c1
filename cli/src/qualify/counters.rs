//! Judging a job by its output. An MPI can bypass a provider in silence, or pick one unasked, so
//! only rsmlx's counters tell what carried the messages.

use super::runner::Ending;
use crate::stats::{BY_RDMA, BY_TCP, total};

pub fn used_rsmlx(output: &str) -> bool {
    [&["shm_sent"], BY_RDMA, BY_TCP].iter().any(|counters| total(output, counters) > 0)
}

pub fn finished(output: &str, program: &str) -> Ending {
    let passed = output.contains(&format!("PASS {program}"));
    passed.then_some(()).ok_or_else(|| "the program did not report a pass".into())
}

/// The program passed, one of `counters` is above 0, and TCP did not stand in for their path.
pub fn judge_job(output: &str, program: &str, counters: &[&str]) -> Ending {
    finished(output, program)?;
    match (total(output, counters), total(output, BY_TCP)) {
        (_, by_tcp @ 1..) if counters != BY_TCP => {
            Err(format!("{by_tcp} messages fell back from RDMA to TCP"))
        }
        (0, _) => Err(format!("rsmlx counted no {}", counters.join(" or "))),
        _ => Ok(()),
    }
}

/// rsmlx counted nothing.
pub fn judge_baseline(output: &str) -> Ending {
    if used_rsmlx(output) { Err("the MPI sent its messages through rsmlx".into()) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDLE: &str = "PASS p2p\nrsmlx: shm_sent=0 ud_sent=0 rc_sent=0 ud_packets=3\n";
    const LOCAL: &str = "PASS p2p\nrsmlx: shm_sent=9 ud_sent=0 rc_sent=0\n";
    const ON_UD: &str = "[0] PASS p2p\n[1] rsmlx: shm_sent=0 ud_sent=10 rc_sent=0\n";
    const ON_TCP: &str = "PASS p2p\nrsmlx: shm_sent=0 ud_sent=0 rc_sent=0 tcp_sent=7\n";

    #[test]
    fn tcp_passes_only_where_it_was_asked_for() {
        let fell_back = Err("7 messages fell back from RDMA to TCP".into());
        assert_eq!(judge_job(&format!("{ON_UD}{ON_TCP}"), "p2p", BY_RDMA), fell_back);
        assert_eq!(judge_job(ON_TCP, "p2p", BY_TCP), Ok(()));
        assert!(judge_job(ON_UD, "p2p", BY_TCP).is_err() && judge_baseline(ON_TCP).is_err());
    }

    #[test]
    fn a_job_needs_a_pass_and_traffic_on_its_path() {
        let verdicts = ["PASS p2p", IDLE, LOCAL, ON_UD].map(|it| judge_job(it, "p2p", BY_RDMA));
        assert_eq!(verdicts.map(|it| it.is_ok()), [false, false, false, true]);
        assert_eq!(judge_job(ON_UD, "p2p", &["rc_sent"]), Err("rsmlx counted no rc_sent".into()));
        assert!(judge_job(ON_UD, "matching", BY_RDMA).is_err());
    }

    #[test]
    fn a_baseline_has_no_traffic_on_any_path() {
        let verdicts = ["PASS p2p", IDLE, LOCAL, ON_UD].map(judge_baseline);
        assert_eq!(verdicts.map(|it| it.is_ok()), [true, true, false, false]);
    }
}
