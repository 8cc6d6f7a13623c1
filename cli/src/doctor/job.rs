//! The doctor's checks of the MPI, and of what would keep its jobs off rsmlx.

use std::ffi::OsString;
use std::path::Path;

use super::report::{Report, Status};
use crate::bypass::{self, Changes, Job};
use crate::environment::OnNode;
use crate::mpi::{Kind, Mpi};

/// Returns the MPI of `command`, or else the one on PATH.
pub fn check(report: &mut Report, command: &[OsString], plugin: Option<&Path>) -> Option<Mpi> {
    let mpi = Mpi::of_command(command).or_else(Mpi::on_path);
    match mpi.as_ref().map(|mpi| (mpi, mpi.obstacle())) {
        None => _ = report.add(Status::Note, "MPI", "there is no known mpiexec on PATH"),
        Some((_, Some(obstacle))) => _ = report.add(Status::Warning, "MPI", obstacle),
        Some((mpi, None)) => {
            report.add(Status::Ok, "MPI", mpi);
            if mpi.kind == Kind::Mpich {
                let text = "this MPI keeps traffic within a node on its own shared memory, unless \
                            `rsmlx run` is given --all-traffic";
                report.add(Status::Note, "on-node path", text);
            }
        }
    }
    if let Some(plugin) = plugin {
        let kinds = Kind::candidates(mpi.as_ref(), mpi.is_some());
        let job = Job { plugin, kinds: &kinds, on_node: OnNode::WhereHarmless };
        check_bypass(report, &job, &Changes::of_job(command, mpi.as_ref()));
    }
    mpi
}

fn check_bypass(report: &mut Report, job: &Job, changes: &Changes) {
    if let Some(warning) = bypass::despite_run(job, changes) {
        report.add(Status::Warning, "bypass", warning);
    } else if let Some(warning) = bypass::without_run(job) {
        report
            .add(Status::Warning, "bypass", warning)
            .remedy("start jobs with `rsmlx run`, which overrules the environment");
    }
}
