//! One try of one path: an end on each host, confined to that path, and what their reports mean.
//!
//! The provider reads its settings once, so each try has fresh processes. The far end gets all it
//! needs on its command line and answers on its output, so any remote shell will do.

use std::fmt;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use transport::Fault;

use super::child::Child;
use super::inventory::Inventory;
use super::message::{Event, LARGE, Request, Role, SMALL};
use super::{Options, PEER_TIMEOUT, Path, settings_in_force};
use crate::fabric::Core;
use crate::plugin::this_program;
use crate::{remote, stats};

/// Long enough to type a password, or for a scheduler to start a step.
const START: Duration = Duration::from_secs(60);

/// The other host, and how to start an end there.
pub struct Link<'a> {
    pub host: &'a str,
    pub core: &'a Core,
    pub options: &'a Options,
}

pub struct Attempt {
    pub path: Path,
    /// The settings that confine the near end and the far one.
    pub settings: [Vec<(&'static str, String)>; 2],
    /// The two ends in words, if the settings name them.
    pub between: Option<String>,
    pub timeout: Duration,
    /// How long each size is timed for.
    pub spell: Duration,
}

pub struct Success {
    latency: Duration,
    bytes_per_second: f64,
    /// The lines of counters of both ends.
    pub stats: String,
}

impl fmt::Display for Success {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (micros, megabytes) = (self.latency.as_secs_f64() * 1e6, self.bytes_per_second / 1e6);
        write!(f, "{micros:.2} us for {SMALL} B, {megabytes:.0} MB/s for {} MiB", LARGE >> 20)
    }
}

pub struct Failure {
    pub text: String,
    pub remedy: Option<&'static str>,
    /// Both ends opened, and nothing reached the far one.
    pub leads_nowhere: bool,
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self { text: format!("{error:#}"), remedy: None, leads_nowhere: false }
    }
}

impl Link<'_> {
    pub fn inventory(&self) -> Result<Inventory> {
        let request = Request {
            settings: settings_in_force().collect(),
            libfabric: self.core.file.clone(),
            timeout: self.options.timeout,
            role: Role::List,
        };
        self.start_far(&request)?.expect(START, |event| match event {
            Event::Listed(inventory) => Some(inventory),
            _ => None,
        })
    }

    fn start_far(&self, request: &Request) -> Result<Child> {
        let program = match &self.options.remote_rsmlx {
            Some(program) => program.clone(),
            None => this_program()?.display().to_string(),
        };
        Child::start(self.host, remote::command(&self.options.rsh, self.host, &program)?, request)
    }

    pub fn attempt(&self, attempt: &Attempt) -> Result<Success, Failure> {
        let (host, &Attempt { timeout, spell, .. }) = (self.host, attempt);
        let request = |end: usize, role| {
            let common = [
                (PEER_TIMEOUT, timeout.as_secs_f64().to_string()),
                ("FI_RSMLX_CLOSE_TIMEOUT", "1s".into()),
            ];
            let counters = stats::TO_STDERR.map(|(name, value)| (name, value.to_owned()));
            let ours = attempt.settings[end].iter().cloned().chain(common).chain(counters);
            let settings = settings_in_force().chain(ours.map(|(name, it)| (name.into(), it)));
            Request {
                settings: settings.collect(),
                libfabric: self.core.file.clone(),
                timeout,
                role,
            }
        };
        let call = request(0, Role::Call { spell });
        let mut near = Child::start("this host", Command::new(this_program()?), &call)?;
        let mut far = self.start_far(&request(1, Role::Answer { caller: near.ready(START)? }))?;
        near.tell(&far.ready(START)?)?;

        let outcome = near.next(START + timeout * 4);
        // The far end may be about to give a reason of its own.
        let far_events = far.finish(Duration::from_secs(1));
        near.finish(Duration::from_secs(2));
        let is_stats = |remark: &&str| remark.starts_with(stats::MARK);
        let remarks = || near.remarks().chain(far.remarks());
        let stats: Vec<_> = remarks().filter(is_stats).collect();
        if settings::Settings::from_env().is_ok_and(|it| it.stats) {
            stats.iter().for_each(|line| eprintln!("{line}"));
        }
        let (size, why) = match outcome {
            Some(Event::Measured { latency, bytes_per_second }) => {
                remarks().filter(|it| !is_stats(it)).for_each(|remark| eprintln!("{remark}"));
                return Ok(Success { latency, bytes_per_second, stats: stats.join("\n") });
            }
            Some(Event::Failed { size, why }) => (size, why),
            _ => (None, "the test ended early".into()),
        };
        let far_failure = far_events.iter().find_map(|event| match event {
            Event::Failed { why, .. } if !is_silence(why) => Some(format!("{host}: {why}")),
            _ => None,
        });
        let heard = far_events.iter().any(|event| matches!(event, Event::Heard));
        let explained = explain(host, attempt.path, &why, size, heard);
        let (cause, remedy) = explained.filter(|_| far_failure.is_none()).unzip();
        let leads_nowhere = cause.is_some() && size == Some(SMALL) && !heard;
        let mut lines = Vec::from_iter(cause);
        lines.push(format!("this host: {why}"));
        lines.extend(attempt.between.clone());
        for (name, end) in [("this host", &near), (host, &far)] {
            let news = end.remarks().filter(|it| !is_stats(it) && !it.ends_with(&why));
            lines.extend(news.map(|it| format!("{name}: {it}")));
        }
        lines.extend(far_failure);
        Err(Failure { text: lines.join("\n"), remedy, leads_nowhere })
    }
}

fn is_silence(why: &str) -> bool {
    why == Fault::TimedOut.to_string() || why.starts_with("nothing arrived")
}

const RDMA_DROPS: &str = "on RoCE, let UDP port 4791 through every firewall and switch; on \
    InfiniBand, check the subnet manager and the partition; to do without a port, list the others \
    in FI_RSMLX_DEVICE";
const TCP_DROPS: &str = "open the firewalls to a range of ports and name it in \
    FI_RSMLX_TCP_PORTS; to do without this network, list the others in FI_RSMLX_NETWORK, or leave \
    tcp out of FI_RSMLX_TRANSPORTS";
const NO_CONTACT: &str = "name only ports and networks that work in FI_RSMLX_DEVICE and \
    FI_RSMLX_NETWORK";

/// What it means that both ends opened, and a message of `size` bytes then failed for this reason.
/// `None` if the reason speaks for itself.
fn explain(
    host: &str,
    path: Path,
    why: &str,
    size: Option<usize>,
    heard: bool,
) -> Option<(String, &'static str)> {
    let is = |fault: Fault| !heard && size.is_some() && why == fault.to_string();
    let remedy = match path {
        Path::Ud | Path::Rc => RDMA_DROPS,
        Path::Tcp => TCP_DROPS,
        Path::Job => NO_CONTACT,
    };
    let cause = match path {
        Path::Job if is(Fault::Gone) || is(Fault::Unreachable) || (is_silence(why) && !heard) => {
            "first contact fails: an endpoint's address names only its first port and its first \
             IP addresses, and none of those answers"
                .into()
        }
        Path::Tcp if is(Fault::Gone) => {
            format!("{host} listens, but the connection is refused, as by a firewall")
        }
        _ if is(Fault::Unreachable) => format!("no route leads to this address of {host}"),
        _ if !is_silence(why) => return None,
        _ if size == Some(LARGE) => {
            return Some((
                "small messages pass, but the link drops large packets".into(),
                "give every switch port on the way an MTU as large as the hosts', or lower theirs",
            ));
        }
        _ if heard => format!("packets reach {host}, but the link drops its answers"),
        Path::Ud => format!(
            "both ports are up, but the link drops UD packets: none reached {host}\n\
             (ib_write_bw and ibv_rc_pingpong use only RC, so they can pass all the same)"
        ),
        Path::Rc => format!("both ports are up, but no RC message reached {host}"),
        Path::Tcp | Path::Job => format!("{host} listens, but the link drops TCP packets"),
    };
    Some((cause, remedy))
}
