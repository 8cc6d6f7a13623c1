//! A job as text. A summary has a bounded number of lines, however many ranks there are.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Result, Write};

use transport::Path;

use super::model::{Cause, Endpoint, Entry, Job, Listing, Peer, Process, Rate, State, names};
use super::phrases::{label, waiting_for};
use super::waits;
use crate::words::{self, count};

/// Up to this many are shown one by one without being asked for.
pub const FEW_PROCESSES: usize = 8;
/// Unless all is asked for, the most lines of one list, and the most findings of one kind.
const FEW_LINES: usize = 6;
const FEW_FINDINGS: usize = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    Summary,
    Brief,
    Full,
}

pub fn job(out: &mut impl Write, job: &Job, detail: Detail) -> Result<()> {
    heading(out, job)?;
    findings(out, job, detail)?;
    if detail == Detail::Summary {
        return summary(out, job).and_then(|()| rates(out, job));
    }
    let most = if detail == Detail::Full { usize::MAX } else { FEW_LINES };
    job.processes.iter().try_for_each(|it| process(out, it, most))
}

fn heading(out: &mut impl Write, job: &Job) -> Result<()> {
    let commands = BTreeSet::from_iter(job.processes.iter().map(|it| it.command.as_str()));
    let commands = Vec::from_iter(commands.into_iter().take(FEW_LINES)).join(", ");
    write!(out, "{commands} on {}: {}", job.host, names(&job.processes))?;
    job.ranks.iter().try_for_each(|ranks| write!(out, " of {ranks}"))?;
    job.launcher.iter().try_for_each(|pid| write!(out, ", started by process {pid}"))?;
    job.mpi.iter().try_for_each(|mpi| write!(out, ", under {mpi}"))?;
    writeln!(out, "\n  sent: {}", traffic(&job.processes))
}

fn traffic(processes: &[Process]) -> String {
    let total = |name| processes.iter().map(|it| it.counter(name)).fold(0, u64::saturating_add);
    let used =
        (0..Path::NAMES.len()).filter(|&path| total(Path::COUNTERS[path]) != 0).map(|path| {
            let (sent, bytes) = (total(Path::COUNTERS[path]), total(Path::BYTE_COUNTERS[path]));
            format!(
                "{} and {} by {}",
                count(sent, "operation"),
                words::bytes(bytes),
                Path::NAMES[path]
            )
        });
    Some(Vec::from_iter(used).join(", ")).filter(|it| !it.is_empty()).unwrap_or("nothing".into())
}

fn findings(out: &mut impl Write, job: &Job, detail: Detail) -> Result<()> {
    if !job.findings.is_empty() {
        writeln!(out)?;
    }
    for alike in job.findings.chunk_by(|one, next| one.kind == next.kind) {
        let title = match alike[0].kind {
            Cause::Stopped => "STOPPED",
            Cause::Unanswered => "NO ANSWER",
            Cause::Ended => "PEER ENDED",
            Cause::Away => "AWAY",
            Cause::TagMismatch => "TAG MISMATCH",
            Cause::CommunicatorMismatch => "COMMUNICATOR MISMATCH",
            Cause::WaitCycle => "WAIT CYCLE",
            Cause::NothingPosted => "NOTHING POSTED",
            Cause::OtherHost => "OTHER HOST",
            Cause::AnySource => "ANY SOURCE",
        };
        let most = if detail == Detail::Full { usize::MAX } else { FEW_FINDINGS };
        alike.iter().take(most).try_for_each(|it| writeln!(out, "{title}: {}.", it.text))?;
        if alike.len() > most {
            writeln!(out, "{title}: and {} more.", alike.len() - most)?;
        }
    }
    Ok(())
}

fn state(state: State, seconds: Option<f64>) -> String {
    let word = match state {
        State::Stopped => "stopped",
        State::Unanswered => "no answer",
        State::Away => "away",
        State::Waiting => "waiting",
        State::Working => "working",
    };
    seconds.map_or(word.into(), |seconds| format!("{word} for {}", words::duration(seconds)))
}

/// A line for each set of processes that do the same, the rarest first.
fn summary(out: &mut impl Write, job: &Job) -> Result<()> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for process in &job.processes {
        let first = waits::of(process, job.mpi.is_some()).find(|_| process.state != State::Working);
        let what = first.map(|wait| waiting_for(wait.entry));
        groups.entry((process.state, what)).or_default().push(process);
    }
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|((state, _), members)| (*state, members.len()));
    writeln!(out)?;
    for ((kind, what), members) in groups.iter().take(FEW_LINES) {
        let seconds = members.iter().filter_map(|it| it.seconds).reduce(f64::min);
        let pid =
            if let [only] = members[..] { format!(" (process {})", only.pid) } else { "".into() };
        write!(out, "  {}{pid}: {}", names(members.iter().copied()), state(*kind, seconds))?;
        writeln!(out, "{}", what.as_ref().map(|what| format!(", in {what}")).unwrap_or_default())?;
    }
    if let Some(rest @ [_, ..]) = groups.get(FEW_LINES..) {
        writeln!(out, "  {}: in other states", names(rest.iter().flat_map(|it| it.1.clone())))?;
    }
    let endpoints = || job.processes.iter().flat_map(|process| &process.endpoints);
    let total = |list: fn(&Endpoint) -> usize| endpoints().map(list).fold(0, usize::saturating_add);
    writeln!(
        out,
        "  in all: {} posted, {} unexpected, {} waiting; `rsmlx status PID` shows one process",
        total(|it| it.posted.total),
        total(|it| it.unexpected.total),
        total(|it| it.waiting.total),
    )
}

/// Those of each path, and then those of the busiest processes.
fn rates(out: &mut impl Write, job: &Job) -> Result<()> {
    let measured = || job.processes.iter().filter_map(|it| Some((it, it.rates.as_ref()?)));
    if measured().next().is_none() {
        return Ok(());
    }
    let add = |sum: Rate, rate: &Rate| Rate {
        operations_per_second: sum.operations_per_second + rate.operations_per_second,
        bytes_per_second: sum.bytes_per_second + rate.bytes_per_second,
    };
    let paths = Path::NAMES.map(|path| {
        (path.to_owned(), measured().filter_map(|it| it.1.get(path)).fold(Rate::default(), add))
    });
    let mut busiest = Vec::from_iter(
        measured().map(|(it, rates)| (it.name(), rates.values().fold(Rate::default(), add))),
    );
    busiest.retain(|(_, rate)| rate.operations_per_second > 0.0);
    busiest.sort_by(|one, other| other.1.bytes_per_second.total_cmp(&one.1.bytes_per_second));
    writeln!(out, "\n  {:<16}{:>14}{:>14}", "", "operations/s", "bytes/s")?;
    for (name, rate) in paths.into_iter().chain(busiest.into_iter().take(FEW_LINES)) {
        let bytes = words::bytes(rate.bytes_per_second as u64);
        writeln!(out, "  {name:<16}{:>14.0}{bytes:>14}", rate.operations_per_second)?;
    }
    Ok(())
}

fn process(out: &mut impl Write, process: &Process, most: usize) -> Result<()> {
    write!(out, "\n{}", process.rank.map(|rank| format!("rank {rank}, ")).unwrap_or_default())?;
    let Process { pid, host, state: kind, seconds, .. } = process;
    writeln!(out, "process {pid} on {host}: {}", state(*kind, *seconds))?;
    for endpoint in &process.endpoints {
        let size = |entry: &Entry| entry.bytes.map(|it| format!(", {}", words::bytes(it)));
        let arrival = |entry: &Entry| {
            let (label, peer) = (label(entry), endpoint.peer_name(entry));
            format!("{label} from {peer}{}", size(entry).unwrap_or_default())
        };
        list(out, "posted", &endpoint.posted, most, arrival)?;
        list(out, "unexpected", &endpoint.unexpected, most, arrival)?;
        list(out, "waiting", &endpoint.waiting, most, |entry| {
            let (what, size) = (waiting_for(entry), size(entry).unwrap_or_default());
            format!("for {}: {what}{size}", endpoint.peer_name(entry))
        })?;
        peers(out, &endpoint.peers, most)?;
    }
    Ok(())
}

/// Entries in a row that are alike share a line.
fn list(
    out: &mut impl Write,
    title: &str,
    listing: &Listing<Entry>,
    most: usize,
    describe: impl Fn(&Entry) -> String,
) -> Result<()> {
    let mut left = listing.total;
    for run in listing.listed.chunk_by(|one, next| one == next).take(most) {
        let times = if run.len() == 1 { "".into() } else { format!(", {} times", run.len()) };
        writeln!(out, "  {title:<11} {}{times}", describe(&run[0]))?;
        left = left.saturating_sub(run.len());
    }
    if left == 0 { Ok(()) } else { writeln!(out, "  {title:<11} and {left} more") }
}

/// A line for each host and path.
fn peers(out: &mut impl Write, listing: &Listing<Peer>, most: usize) -> Result<()> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for peer in &listing.listed {
        let way = match (&peer.end, &peer.path) {
            (Some(end), _) => end.clone(),
            (_, Some(path)) => format!("by {path}"),
            _ => "not contacted yet".into(),
        };
        let host = peer.host.as_deref().unwrap_or("an unknown host");
        groups.entry((host, way, peer.rank.is_some())).or_default().push(peer);
    }
    let mut left = listing.total;
    for ((host, way, have_ranks), peers) in groups.into_iter().take(most) {
        let pids = words::ranges(peers.iter().filter_map(|peer| peer.pid));
        let who = match peers.len() {
            _ if have_ranks => words::ranks(peers.iter().filter_map(|peer| peer.rank)),
            number if pids.is_empty() => count(number, "endpoint"),
            1 => format!("process {pids}"),
            _ => format!("processes {pids}"),
        };
        writeln!(out, "  {:<11} {who} on {host}, {way}", "peers")?;
        left = left.saturating_sub(peers.len());
    }
    if left == 0 { Ok(()) } else { writeln!(out, "  {:<11} and {left} more", "peers") }
}
