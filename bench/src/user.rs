//! Jobs as a user starts them: on an MPI alone, or under `rsmlx run`.

use std::process::Command;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use fabtests_integration::{Stats, root};

use crate::job::name;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Mpi {
    Impi,
    Mpich,
    Ompi,
    Ompi4,
}

impl Mpi {
    pub fn title(self) -> &'static str {
        match self {
            Self::Impi => "Intel MPI",
            Self::Mpich => "MPICH",
            Self::Ompi => "Open MPI",
            Self::Ompi4 => "Open MPI 4",
        }
    }

    /// What makes the MPI give up its core while it waits.
    fn yielding(self) -> &'static [&'static str] {
        match self {
            Self::Impi => &["I_MPI_THREAD_YIELD=2", "I_MPI_SPIN_COUNT=1"],
            Self::Mpich => &[
                "MPIR_CVAR_CH4_PROGRESS_THROTTLE=1",
                "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT=4",
            ],
            Self::Ompi | Self::Ompi4 => &["OMPI_MCA_mpi_yield_when_idle=1"],
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Launch<'a> {
    Alone,
    /// With these settings (`NAME=VALUE`) and flags of `rsmlx run`, separated by spaces.
    Rsmlx(&'a str),
}

impl Launch<'_> {
    /// The program and its arguments are still to be added.
    pub fn command(self, mpi: Mpi, ranks: usize, cpus: &[usize], limit_seconds: u32) -> Command {
        let mut command = Command::new(root().join("bench/launch"));
        command.args([name(&mpi), limit_seconds.to_string(), ranks.to_string()]);
        let list: Vec<_> = cpus.iter().map(usize::to_string).collect();
        command.env("BENCH_CPUS", list.join(",")).env("FI_RSMLX_STATS", "1").arg("env");
        match self {
            Self::Alone if ranks > cpus.len() => command.args(mpi.yielding()),
            Self::Alone => &mut command,
            Self::Rsmlx(words) => {
                let (flags, settings): (Vec<_>, Vec<_>) =
                    words.split_whitespace().partition(|word| word.starts_with('-'));
                command.args(settings).args(["rsmlx", "run"]).args(flags).arg("--")
            }
        };
        command.arg("::");
        command
    }

    /// Holds rsmlx's counters against the `sent` messages that ranks gave each other.
    pub fn check_counters(self, mpi: Mpi, ranks: usize, printed: &str, sent: f64) -> Result<()> {
        let stats = Stats::parse(printed);
        let Self::Rsmlx(words) = self else {
            ensure!(stats.endpoints() == 0, "the job that should be alone ran on rsmlx");
            return Ok(());
        };
        let left_to_mpi =
            words.contains("--mpi-shm") || mpi == Mpi::Mpich && !words.contains("--all-traffic");
        let counted = stats.sum("shm_sent").unwrap_or(0) as f64;
        ensure!(
            left_to_mpi || counted >= sent,
            "the program sent {sent} messages, but rsmlx counted {counted}"
        );
        ensure!(
            words.contains("--mpi-shm") || stats.endpoints() >= ranks,
            "only {} of {ranks} ranks opened rsmlx",
            stats.endpoints()
        );
        Ok(())
    }
}

/// The CPUs that this process may use.
pub fn allowed_cpus() -> Result<Vec<usize>> {
    let allowed = rustix::thread::sched_getaffinity(None)?;
    Ok((0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counters_have_to_show_the_path_that_the_launcher_promises() {
        let check = |launch: Launch, mpi, printed, sent| {
            launch.check_counters(mpi, 2, printed, sent).is_ok()
        };
        let (busy, idle) =
            ("rsmlx: shm_sent=6\nrsmlx: shm_sent=4", "rsmlx: shm_sent=0\n".repeat(2));
        assert!(check(Launch::Rsmlx(""), Mpi::Impi, busy, 10.0));
        assert!(!check(Launch::Rsmlx(""), Mpi::Impi, busy, 11.0));
        assert!(check(Launch::Rsmlx(""), Mpi::Mpich, &idle, 10.0));
        assert!(!check(Launch::Rsmlx(""), Mpi::Mpich, "", 10.0));
        assert!(!check(Launch::Rsmlx("--all-traffic"), Mpi::Mpich, &idle, 10.0));
        assert!(!check(Launch::Alone, Mpi::Ompi, &idle, 10.0));
    }
}
