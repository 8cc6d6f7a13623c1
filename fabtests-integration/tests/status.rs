//! `rsmlx status`, on MPI jobs that hang and on plain libfabric programs.

mod api_cases;
mod cli_support;
mod hung_jobs;

use api_cases::cases;
use fabtests_integration::{Mpi, Outcome, installed, root};
use hung_jobs::script;

cases! {
    status {
        each_queue_is_shown_under_every_threading_model,
        a_process_with_no_helper_thread_is_shown,
        a_setting_hides_a_process,
        a_million_receives_are_counted_and_the_oldest_are_listed,
        an_inject_that_is_refused_again_and_again_waits_for_its_peer,
        a_forked_child_shows_its_own_endpoints_and_never_its_parents,
        traffic_comes_to_no_harm_from_being_watched,
        another_user_sees_nothing_and_root_sees_what_it_names,
        a_line_counts_each_byte_once_and_says_whose_it_is,
    }
}

/// `settle NAME WAITING` prints the status of a job, once that many of its ranks are waiting.
const SETTLE: &str = r#"
settle() {
    local waiting='[.jobs[].processes[] | select(.state == "waiting")] | length'
    until (($(rsmlx status --json "${started[$1]}" | tee "$1.json" | jq "$waiting") == $2)); do
        sleep 0.2
    done
    rsmlx status "${started[$1]}"
}"#;

/// A case of `hang.c` on three ranks: how many of them wait, the first finding, and words about it.
type Hang = (&'static str, u32, &'static str, &'static [&'static str]);

const MISMATCH: Hang = (
    "mismatch",
    3,
    "tag_mismatch",
    &[
        "TAG MISMATCH: rank 1 waits for tag 42 from rank 0, but rank 0 has sent it tag 41; ranks 0,2",
    ],
);
const CYCLE: Hang = (
    "cycle",
    3,
    "wait_cycle",
    &[
        "WAIT CYCLE: ranks 0-2 all wait for each other: rank 0 for rank 1 (a receive of tag 7), rank 1",
    ],
);
const STOPPED: Hang =
    ("stopped", 2, "stopped", &["STOPPED: rank 2 is stopped (", "; ranks 0-1 wait for it."]);
const OTHERS: [Hang; 5] = [
    ("communicator", 3, "communicator_mismatch", &["has sent it tag 41 on communicator "]),
    (
        "sends",
        3,
        "wait_cycle",
        &["rank 0 for rank 1 (a send of tag 8 that needs a matching receive)"],
    ),
    ("ssends", 3, "wait_cycle", &["(a receive of the answer to a synchronous send with tag 8)"]),
    ("asleep", 2, "away", &["AWAY: rank 2 has not polled", "collective's barrier message"]),
    ("wildcards", 3, "any_source", &["posted      any tag from any source, 100 B"]),
];

/// The jobs run side by side, so each must also be told from the others.
fn causes_are_named(mpi: Mpi, prelude: &str, hangs: &[Hang]) {
    installed("apt");
    let mut commands = format!("{SETTLE}\n{prelude}");
    for (case, ..) in hangs {
        let job = format!(r#""${{launch[@]}}" -n 3 "$hang" --case {case} --scale 1"#);
        commands += &format!("\nstart {case} rsmlx run --all-traffic -- {job}; ready {case} 3");
    }
    for (case, waiting, ..) in hangs {
        let first = format!(r#"jq -r '"{case}: \(.jobs[].findings[0].kind)"' {case}.json"#);
        commands += &format!("\nsettle {case} {waiting}; {first}");
    }
    let outcome = script(mpi, &commands).run();
    outcome.assert_passed().assert_printed(" by shm\n");
    for (case, _, kind, words) in hangs {
        outcome.assert_printed(&format!("{case}: {kind}\n"));
        words.iter().for_each(|words| _ = outcome.assert_printed(words));
    }
    assert!(!outcome.output().contains("confidential"), "{outcome}");
}

#[test]
fn a_mismatch_a_cycle_and_a_stopped_rank_are_named_under_intel_mpi() {
    causes_are_named(Mpi::Intel, "", &[MISMATCH, CYCLE, STOPPED]);
}

#[test]
fn a_mismatch_a_cycle_and_a_stopped_rank_are_named_under_mpich() {
    causes_are_named(Mpi::Mpich, "", &[MISMATCH, CYCLE, STOPPED]);
}

#[test]
fn a_mismatch_a_cycle_and_a_stopped_rank_are_named_under_open_mpi() {
    causes_are_named(Mpi::OpenMpi, "", &[MISMATCH, CYCLE, STOPPED]);
}

#[test]
#[ignore = "40 jobs take over a minute"]
fn every_cause_is_named_under_every_mpi() {
    for mpi in Mpi::ALL {
        causes_are_named(mpi, "", &[MISMATCH, CYCLE, STOPPED]);
        causes_are_named(mpi, "", &OTHERS);
    }
}

#[test]
#[ignore = "more of the same"]
fn every_cause_is_named_in_the_layout_that_intel_mpi_has_by_itself() {
    let prelude = r#"launch=(env -u MPIR_CVAR_CH4_OFI_ENABLE_DATA "${launch[@]}")"#;
    causes_are_named(Mpi::Intel, prelude, &[MISMATCH, CYCLE, STOPPED]);
    causes_are_named(Mpi::Intel, prelude, &OTHERS);
}

#[test]
#[ignore = "more of the same"]
fn a_layout_that_is_not_known_is_left_undecoded() {
    let raw: Hang = ("mismatch", 3, "tag_mismatch", &["rank 1 waits for tag 0x"]);
    causes_are_named(Mpi::Intel, "export MPIR_CVAR_CH4_OFI_ENABLE_DATA=0", &[raw]);
}

#[test]
fn a_job_that_runs_has_rates_and_no_findings() {
    installed("apt");
    let commands = r#"
        start busy rsmlx run --all-traffic -- "${launch[@]}" -n 2 "$hang" --case busy; ready busy 2
        rsmlx status --watch --interval 0.2 | sed -E '/^  shm +[1-9]/q'
        rsmlx status --watch --json --interval 0.2 | sed -n '2{p;q}' | jq -c '.jobs[] | [.findings,
            (.processes[].rates.shm | .bytes_per_second / .operations_per_second | round)]'"#;
    let outcome = script(Mpi::Mpich, commands).run();
    outcome.assert_passed().assert_printed("ranks 0-1: working").assert_printed("[[],100,100]");
}

#[test]
fn a_peer_on_another_host_is_named_with_its_path() {
    let commands = r#"
        start cycle rsmlx run -- "$1/bin/mpirun" -hosts host1,host2 -n 2 "$hang" --case cycle
        until rsmlx status | grep -q 'OTHER HOST'; do sleep 0.2; done
        rsmlx status"#;
    let outcome =
        script(Mpi::Mpich, commands).under(["2"]).under([root().join("ci/veth-hosts")]).run();
    outcome.assert_passed().assert_printed("OTHER HOST: rank 0 waits for process ");
    outcome.assert_printed(" on host2, by tcp");
}

fn lines_between<'a>(outcome: &'a Outcome, first: &str, last: &str) -> Vec<&'a str> {
    let rest = outcome.stdout.lines().skip_while(|line| !line.starts_with(first));
    rest.take_while(|line| !line.starts_with(last)).collect()
}

/// It also prints the CPU time, of the command and of all the ranks' status threads.
#[test]
#[ignore = "takes about a minute on a small machine"]
fn a_stopped_rank_among_260_is_named_in_one_screen() {
    installed("apt");
    let commands = r#"
        job=(-n 260 "$hang" --case stopped --scale 1 --all-pairs yes)
        start all rsmlx run --all-traffic -- "${launch[@]}" "${job[@]}"
        ready all 260
        settle all 259
        threads=$(grep -lx rsmlx-status /proc/[0-9]*/task/*/comm | sed 's/comm$/schedstat/')
        used() { awk '{ sum += $1 } END { printf "%d", sum / 1e6 }' $threads; }
        for _ in 1 2 3; do
            before=$(used) TIMEFORMAT='measured: %U s user, %S s system, %R s in all'
            { time rsmlx status >/dev/null; } 2>&1
            echo "measured: $(($(used) - before)) ms in the ranks"
        done"#;
    let outcome = script(Mpi::Intel, &format!("{SETTLE}{commands}")).time_limit(900).run();
    outcome.assert_passed().assert_printed("STOPPED: rank 259 is stopped");
    outcome.assert_printed("; ranks 0-258 wait for it.");
    assert!((3..24).contains(&lines_between(&outcome, "hang on", "measured").len()), "{outcome}");
    println!("{}", outcome.stdout);
}
