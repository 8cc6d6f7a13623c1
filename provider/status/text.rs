//! The answer to `rsmlx status`: lines of a word and `name=value` pairs.

use std::fmt::{self, Write};

use engine::snapshot::{Contact, Kind, Posted, Snapshot, Unexpected, Wait, Waiting};
use transport::{Fault, Path};

use crate::statistics::{Counters, Origin};

/// `busy` is the number of further endpoints that could not be had.
pub fn of(origin: &Origin, endpoints: &[(Snapshot, Counters)], busy: usize) -> String {
    let text = fmt::from_fn(|out| {
        writeln!(out, "{}", settings::STATUS_GREETING)?;
        writeln!(out, "process {origin} busy={busy}")?;
        for (snapshot, counters) in endpoints {
            endpoint(out, snapshot)?;
            writeln!(out, "counters {counters}")?;
        }
        writeln!(out, "done")
    });
    text.to_string()
}

/// ` name=value`, or nothing.
fn optional(name: &str, value: Option<impl fmt::Display>) -> impl fmt::Display {
    fmt::from_fn(move |out| value.iter().try_for_each(|value| write!(out, " {name}={value}")))
}

fn endpoint(out: &mut impl Write, snapshot: &Snapshot) -> fmt::Result {
    let Snapshot { address, since_poll, since_traffic, posted, unexpected, waiting, peers } =
        snapshot;
    writeln!(
        out,
        "endpoint id={} posted={} unexpected={} waiting={} peers={} quiet_ms={}{}",
        address.identity().endpoint,
        posted.total,
        unexpected.total,
        waiting.total,
        peers.total,
        since_traffic.as_millis(),
        optional("polled_ms", since_poll.map(|time| time.as_millis())),
    )?;
    for &Posted { kind, source, tag, ignore, len } in &posted.listed {
        let (kind, peer) = (word(kind), optional("peer", source));
        writeln!(out, "posted kind={kind}{peer} tag={tag} ignore={ignore} len={len}")?;
    }
    for &Unexpected { kind, source, tag, len } in &unexpected.listed {
        writeln!(out, "unexpected kind={} peer={source} tag={tag} len={len}", word(kind))?;
    }
    for &Waiting { kind, peer, message, wait } in &waiting.listed {
        let wait = match wait {
            Wait::Match => "match",
            Wait::Room => "room",
            Wait::Acknowledgement => "acknowledgement",
            Wait::Data => "data",
        };
        let (tag, len) = message.unzip();
        let (tag, len) = (optional("tag", tag), optional("len", len));
        writeln!(out, "waiting kind={} peer={peer} for={wait}{tag}{len}", word(kind))?;
    }
    for Contact { endpoint, address, path, lost } in &peers.listed {
        writeln!(
            out,
            "peer id={endpoint}{}{}{}{}",
            optional("pid", address.and_then(|address| address.process())),
            optional("host", address.as_ref().and_then(|address| address.host_name())),
            optional("path", path.map(|path| Path::NAMES[path as usize])),
            optional("end", lost.map(|it| if it == Fault::Closed { "closed" } else { "lost" })),
        )?;
    }
    Ok(())
}

fn word(kind: Kind) -> &'static str {
    match kind {
        Kind::Tagged => "tagged",
        Kind::Untagged => "untagged",
        Kind::Collective => "collective",
        Kind::Put => "put",
        Kind::Get => "get",
        Kind::Atomic => "atomic",
        Kind::Inject => "inject",
    }
}
