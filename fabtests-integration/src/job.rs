//! A command to run against the plugin.
//!
//! Every job runs under `ci/isolate`: it has a time limit and namespaces of its own, so it
//! reaches only loopback, starts with an empty `/dev/shm` and `ipcs`, and leaves no process behind.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::process::{Command, Stdio};

use crate::workspace::{installed, plugin_dir, provider, script};
use crate::{Mpi, Outcome, api_program};

/// For `ci/mpi` and `ci/fabtest`, whose own limit must not end before the job's.
pub(crate) const UNLIMITED: &str = "1000000";

/// A command, its environment and its time limit.
#[derive(Clone, Debug)]
#[must_use = "a job does nothing until it is run"]
pub struct Job {
    words: Vec<String>,
    environment: BTreeMap<String, String>,
    pub(crate) seconds: u32,
}

impl Job {
    /// Any program, with the plugin selected, its counters on, and 120 seconds to finish.
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Self { words: vec![text(program)], environment: BTreeMap::new(), seconds: 120 }
            .env("FI_PROVIDER", provider())
            .env("FI_PROVIDER_PATH", plugin_dir())
            .env("FI_RSMLX_STATS", "1")
    }

    /// A bash script that stops at its first failure. Arguments become `$1` and so on.
    pub fn shell(commands: &str) -> Self {
        Self::new("bash").args(["-euo", "pipefail", "-c", commands, "job"])
    }

    /// The plain libfabric program `api/NAME.c`.
    pub fn api(name: &str) -> Self {
        Self::new(api_program(name))
    }

    /// One case of that program, or with `--lab` all that suit a network, at sizes that suit
    /// emulation and on these `transports` alone.
    pub fn scaled_down(name: &str, case: &str, transports: &str) -> Self {
        let job = Self::api(name).arg(case).env("FI_RSMLX_TRANSPORTS", transports);
        job.env("RSMLX_TEST_SMALL", "1").time_limit(900)
    }

    /// The program `mpi/NAME.c`, with all of its traffic on the provider.
    pub fn mpi(mpi: Mpi, ranks: u32, name: &str) -> Self {
        Self::mpi_command(mpi, ranks, mpi.program(name))
    }

    /// As [`Job::mpi`], for a ready program such as `IMB-MPI1`.
    pub fn mpi_command(mpi: Mpi, ranks: u32, program: impl AsRef<OsStr>) -> Self {
        installed(mpi.name());
        let launcher = Self::new(script("mpi")).arg(mpi.name()).with_script_options();
        launcher.arg(ranks.to_string()).arg(program)
    }

    /// Both ends of a fabtests command line, such as `fi_rdm_pingpong -I 5`.
    pub fn fabtest(case: &str) -> Self {
        installed("fabtests");
        Self::new(script("fabtest")).with_script_options().args(case.split_whitespace())
    }

    fn with_script_options(self) -> Self {
        self.args(["--provider", &provider(), "--timeout", UNLIMITED])
    }

    pub fn arg(self, argument: impl AsRef<OsStr>) -> Self {
        self.args([argument])
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.words.extend(arguments.into_iter().map(text));
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.environment.insert(name.to_owned(), text(value));
        self
    }

    /// Runs the whole job through a wrapper, such as `["valgrind", "-q"]`.
    pub fn under(mut self, wrapper: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.words.splice(..0, wrapper.into_iter().map(text));
        self
    }

    /// Ends the job, with status 124, after this long. It catches a hang; it is no speed target.
    pub fn time_limit(mut self, seconds: u32) -> Self {
        self.seconds = seconds;
        self
    }

    /// Runs the job on this machine.
    pub fn run(&self) -> Outcome {
        let words = self.isolated();
        let output = launcher(&words[0]).args(&words[1..]).output().expect("ci/isolate starts");
        Outcome::new(self, output.status.code(), &output.stdout, &output.stderr)
    }

    /// The job as one line of shell.
    pub fn command_line(&self) -> String {
        self.isolated().iter().map(|word| quoted(word)).collect::<Vec<_>>().join(" ")
    }

    fn isolated(&self) -> Vec<String> {
        let mut words = vec![text(script("isolate")), self.seconds.to_string(), "env".into()];
        words.extend(self.environment.iter().map(|(name, value)| format!("{name}={value}")));
        words.extend(self.words.iter().cloned());
        words
    }
}

/// A command with no input, and without the library path that Cargo gives to a test.
pub(crate) fn launcher(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.stdin(Stdio::null()).env_remove("LD_LIBRARY_PATH");
    command
}

fn text(word: impl AsRef<OsStr>) -> String {
    word.as_ref().to_str().expect("paths and arguments are UTF-8").to_owned()
}

fn quoted(word: &str) -> String {
    let plain = |it: char| it.is_ascii_alphanumeric() || "/._-=:,+".contains(it);
    if !word.is_empty() && word.chars().all(plain) {
        return word.to_owned();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workspace::prepare;

    #[test]
    fn the_shell_reads_a_quoted_word_back_unchanged() {
        for word in ["", "plain", "two words", "it's", "$HOME `id` \\ \" ;*", "a\nb"] {
            let line = format!("printf '<%s>' {}", quoted(word));
            assert_eq!(prepare(Command::new("bash").args(["-c", &line])), format!("<{word}>"));
        }
    }
}
