//! Naming the reasons why a job stands still.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::jobs::STILL;
use super::model::{Cause, Endpoint, Entry, Finding, Job, Process, State, names};
use super::phrases::{label, waiting_for};
use super::tags::{MpiTag, Role};
use super::waits::{Graph, Wait};
use crate::words;

/// How many steps of a cycle are spelt out.
const STEPS_SHOWN: usize = 4;

pub fn of(job: &Job) -> Vec<Finding> {
    let mut survey = Survey { job, graph: Graph::new(job), findings: Vec::new() };
    survey.silent_processes();
    survey.peers_elsewhere();
    survey.idle_peers();
    survey.mismatches();
    survey.cycles();
    survey.wildcards();
    survey.findings.sort_by_key(|finding| finding.kind);
    survey.findings
}

struct Survey<'a> {
    job: &'a Job,
    graph: Graph<'a>,
    findings: Vec<Finding>,
}

/// The verb's form for that many.
fn verb(places: &[usize], one: &'static str, many: &'static str) -> &'static str {
    if places.len() == 1 { one } else { many }
}

impl Survey<'_> {
    fn places(&self, wanted: impl Fn(usize, &Process) -> bool) -> Vec<usize> {
        let all = self.job.processes.iter().enumerate();
        all.filter(|&(place, process)| wanted(place, process)).map(|(place, _)| place).collect()
    }

    fn names(&self, places: &[usize]) -> String {
        names(places.iter().map(|&place| &self.job.processes[place]))
    }

    /// `text` goes on from the names of `places`. Those that wait for them follow it.
    fn report(&mut self, kind: Cause, places: &[usize], text: &str) {
        let (mut text, behind) =
            (format!("{} {text}", self.names(places)), self.graph.behind(places));
        if !behind.is_empty() {
            let (wait, them) = (verb(&behind, "waits", "wait"), verb(places, "it", "them"));
            text += &format!("; {} {wait} for {them}", self.names(&behind));
        }
        let pids = places.iter().map(|&place| self.job.processes[place].pid).collect();
        self.findings.push(Finding { kind, text, pids });
    }

    fn silent_processes(&mut self) {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (place, process) in self.job.processes.iter().enumerate() {
            if matches!(process.state, State::Stopped | State::Unanswered) {
                groups.entry((&process.error, process.tracer.is_some())).or_default().push(place);
            }
        }
        for ((error, _), places) in groups {
            let first = &self.job.processes[places[0]];
            let (kind, text) = match (error, first.tracer, places.len()) {
                (Some(error), _, 1) => (Cause::Unanswered, error.clone()),
                (Some(error), ..) => (Cause::Unanswered, format!("are alike: each {error}")),
                (_, Some(tracer), 1) => {
                    (Cause::Stopped, format!("is stopped by a debugger, process {tracer}"))
                }
                (_, Some(_), _) => (Cause::Stopped, "are stopped by debuggers".into()),
                (.., 1) => {
                    (Cause::Stopped, format!("is stopped (`kill -CONT {}` resumes it)", first.pid))
                }
                _ => (Cause::Stopped, "are stopped by a signal".into()),
            };
            self.report(kind, &places, &text);
        }
    }

    /// Waits for peers that have ended, or that cannot be seen from here.
    fn peers_elsewhere(&mut self) {
        let mut groups = BTreeMap::<_, (BTreeSet<_>, BTreeSet<_>)>::new();
        for (place, waits) in self.graph.waits.iter().enumerate() {
            for peer in waits.iter().filter_map(Wait::peer) {
                if peer.end.is_some() || peer.local.is_none() {
                    let group = groups.entry(peer.end.is_some()).or_default();
                    group.0.insert(place);
                    group.1.insert(peer.name());
                }
            }
        }
        for (has_ended, (places, peers)) in groups {
            let (places, first) =
                (Vec::from_iter(places), peers.first().cloned().unwrap_or_default());
            let wait = verb(&places, "waits", "wait");
            let (whom, has) = match peers.len() - 1 {
                0 => (first, "has"),
                more => (format!("{first} and {more} more"), "have"),
            };
            let (kind, rest) = match has_ended {
                true => (Cause::Ended, format!("which {has} closed or ended")),
                false => (
                    Cause::OtherHost,
                    "which cannot be seen from here: run `rsmlx status` there".into(),
                ),
            };
            self.report(kind, &places, &format!("{wait} for {whom}, {rest}"));
        }
    }

    /// Processes that others wait for, and that wait for nothing themselves.
    fn idle_peers(&mut self) {
        let away = self.places(|place, it| it.state == State::Away && self.graph.is_awaited(place));
        if !away.is_empty() {
            let seconds = away.iter().filter_map(|&place| self.job.processes[place].seconds);
            let time = seconds.reduce(f64::min).map(|it| format!(" for {}", words::duration(it)));
            let (has, is) = (verb(&away, "has", "have"), verb(&away, "is", "are"));
            let text = format!(
                "{has} not polled{}, and {is} computing, asleep or blocked outside libfabric",
                time.unwrap_or_default()
            );
            self.report(Cause::Away, &away, &text);
        }
        let idle = self.places(|place, it| {
            let graph = &self.graph;
            it.state == State::Waiting && graph.waits[place].is_empty() && graph.is_awaited(place)
        });
        if !idle.is_empty() {
            let text = format!(
                "{} with nothing posted, as in a probe, in a one-sided epoch, or in a wait on the \
                 MPI's own shared memory",
                verb(&idle, "polls", "poll")
            );
            self.report(Cause::NothingPosted, &idle, &text);
        }
    }

    /// A job that runs has such pairs all the time, so only those that last are reported.
    fn mismatches(&mut self) {
        for (place, process) in self.job.processes.iter().enumerate() {
            let is_still = |endpoint: &&Endpoint| endpoint.seconds_since_traffic >= STILL;
            let found = process.endpoints.iter().filter(is_still).find_map(|endpoint| {
                [Cause::TagMismatch, Cause::CommunicatorMismatch].into_iter().find_map(|kind| {
                    let (receive, message) = near_miss(endpoint, kind)?;
                    let (wanted, from) = (label(receive), endpoint.peer_name(receive));
                    let (sent, sender) = (label(message), endpoint.peer_name(message));
                    Some((
                        kind,
                        format!("waits for {wanted} from {from}, but {sender} has sent it {sent}"),
                    ))
                })
            });
            found.into_iter().for_each(|(kind, text)| self.report(kind, &[place], &text));
        }
    }

    fn cycles(&mut self) {
        for knot in self.graph.knots() {
            let cycle = self.graph.cycle(knot[0]);
            let mut steps = Vec::from_iter(cycle.iter().take(STEPS_SHOWN).map(|(place, wait)| {
                let (who, peer) = (self.names(&[*place]), wait.endpoint.peer_name(wait.entry));
                format!("{who} for {peer} ({})", waiting_for(wait.entry))
            }));
            if cycle.len() > STEPS_SHOWN {
                steps.push(format!("and so on round {} of them", cycle.len()));
            }
            let whom = verb(&knot, "waits for itself", "all wait for each other");
            let mut text = format!("{whom}: {}", steps.join(", "));
            if let Some(doubt) = knot.iter().find_map(|&place| self.doubt(place)) {
                text += &format!(". It is no deadlock if another process completes {doubt}");
            }
            self.report(Cause::WaitCycle, &knot, &text);
        }
    }

    /// What could still free a process whose named peers never will.
    fn doubt(&self, place: usize) -> Option<String> {
        let process = &self.job.processes[place];
        let mut lists = process.endpoints.iter().flat_map(|it| [&it.posted, &it.waiting]);
        let what = match self.graph.waits[place].iter().any(|wait| wait.entry.peer.is_none()) {
            true => "a receive from any source",
            false => {
                lists.any(|it| it.total > it.listed.len()).then_some("an unlisted operation")?
            }
        };
        Some(format!("{what} of {}", process.name()))
    }

    /// Those that only a stranger could free, in a job where nobody does anything.
    fn wildcards(&mut self) {
        let places = self.places(|place, _| {
            let waits = &self.graph.waits[place];
            !waits.is_empty() && waits.iter().all(|wait| wait.entry.peer.is_none())
        });
        if !places.is_empty() && self.job.processes.iter().all(|it| it.state == State::Waiting) {
            let wait = verb(&places, "waits", "wait");
            let text = format!("{wait} for any source, and no process here is sending");
            self.report(Cause::AnySource, &places, &text);
        }
    }
}

/// A posted receive and an unexpected message from its source that differ only as `kind` says. Had
/// they not differed in that, they would have matched.
fn near_miss(endpoint: &Endpoint, kind: Cause) -> Option<(&Entry, &Entry)> {
    let rest = |entry: &Entry| match (entry.mpi, kind) {
        (Some(MpiTag { role: Role::Message, communicator, .. }), Cause::TagMismatch) => {
            Some(i64::from(communicator))
        }
        (Some(MpiTag { role: Role::Message, tag, .. }), _) => tag.map(i64::from),
        (None, Cause::TagMismatch) => entry.is_tagged().then_some(0),
        _ => None,
    };
    let mut messages = HashMap::new();
    for message in &endpoint.unexpected.listed {
        for source in [message.peer, None] {
            rest(message).map(|rest| messages.entry((source, rest)).or_insert(message));
        }
    }
    let mut receives = endpoint.posted.listed.iter();
    receives.find_map(|receive| Some((receive, *messages.get(&(receive.peer, rest(receive)?))?)))
}

#[cfg(test)]
mod tests;
