//! What a job did, and the assertions that tests make about it.
//!
//! A failed assertion shows the job's command line and the end of its output.

use std::fmt;

use crate::needs::end_if_lacking;
use crate::{Job, Stats};

/// A finished job.
#[derive(Debug)]
#[must_use = "a job's failure goes unnoticed until its outcome is checked"]
pub struct Outcome {
    /// 124 if the time ran out, 128 + N after signal N, and `None` if the job never ended.
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    command: String,
}

impl Outcome {
    pub(crate) fn new(job: &Job, status: Option<i32>, stdout: &[u8], stderr: &[u8]) -> Self {
        let outcome = Self {
            status,
            stdout: String::from_utf8_lossy(stdout).into_owned(),
            stderr: String::from_utf8_lossy(stderr).into_owned(),
            command: job.command_line(),
        };
        if !outcome.passed() {
            end_if_lacking(&outcome.output());
        }
        outcome
    }

    pub fn passed(&self) -> bool {
        self.status == Some(0)
    }

    /// Both streams. In the lab, host2's errors arrive on the standard output.
    pub fn output(&self) -> String {
        format!("{}\n{}", self.stdout, self.stderr)
    }

    /// The counters of every endpoint that the job closed.
    pub fn stats(&self) -> Stats {
        Stats::parse(&self.output())
    }

    #[track_caller]
    pub fn assert_passed(&self) -> &Self {
        assert!(self.passed(), "the job failed\n{self}");
        self
    }

    /// Asserts that every job passed, and reports all that did not.
    #[track_caller]
    pub fn assert_all_passed(outcomes: &[Self]) {
        let failed: Vec<_> =
            outcomes.iter().filter(|it| !it.passed()).map(ToString::to_string).collect();
        let (count, total) = (failed.len(), outcomes.len());
        assert!(failed.is_empty(), "{}\n{count} of {total} jobs failed", failed.join("\n"));
    }

    /// Asserts that either stream holds `text`.
    #[track_caller]
    pub fn assert_printed(&self, text: &str) -> &Self {
        assert!(self.output().contains(text), "the job did not print {text:?}\n{self}");
        self
    }

    /// Asserts the exit status, and that each of `texts` was printed.
    #[track_caller]
    pub fn assert_ends(&self, status: i32, texts: &[&str]) {
        assert_eq!(self.status, Some(status), "{self}");
        texts.iter().for_each(|text| _ = self.assert_printed(text));
    }

    /// Asserts that a counter is above zero. An MPI can bypass a provider without a word, so
    /// this is the proof that a job used rsmlx, and by which path.
    #[track_caller]
    pub fn assert_counted(&self, counter: &str) -> &Self {
        assert!(self.stats().sum(counter) > Some(0), "{counter} is not above zero\n{self}");
        self
    }

    /// Asserts that a counter was reported, and is zero.
    #[track_caller]
    pub fn assert_zero(&self, counter: &str) -> &Self {
        assert!(self.stats().sum(counter) == Some(0), "{counter} is not zero\n{self}");
        self
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 60;
        writeln!(out, "command: {}", self.command)?;
        match self.status {
            Some(124) => writeln!(out, "status: 124 (the time ran out)")?,
            Some(status) => writeln!(out, "status: {status}")?,
            None => writeln!(out, "status: none (it never ended)")?,
        }
        for (name, stream) in [("stdout", &self.stdout), ("stderr", &self.stderr)] {
            let skipped = stream.lines().count().saturating_sub(SHOWN);
            writeln!(out, "--- {name}, from line {}", skipped + 1)?;
            stream.lines().skip(skipped).try_for_each(|line| writeln!(out, "{line}"))?;
        }
        Ok(())
    }
}
