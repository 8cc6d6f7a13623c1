//! An entry of a queue in words, for the findings and for the lists of the screen.

use super::model::Entry;
use super::tags::{MpiTag, Role};

/// What a message is, or what a receive asks for.
pub fn label(entry: &Entry) -> String {
    let Some(MpiTag { role, tag, communicator, collective }) = entry.mpi else {
        return match (entry.tag, entry.ignore.filter(|ignore| ignore.0 != 0)) {
            (Some(tag), Some(ignore)) => format!("tag {tag} ignoring {ignore}"),
            (Some(tag), None) => format!("tag {tag}"),
            _ if entry.kind == "untagged" => "an untagged message".into(),
            _ => format!("a {} message", entry.kind),
        };
    };
    let tag = tag.map_or("any tag".into(), |tag| format!("tag {tag}"));
    let what = match (role, collective) {
        (Role::Message, _) => tag,
        (Role::Acknowledgement, _) => format!("the answer to a synchronous send with {tag}"),
        (Role::Collective, Some(name)) => format!("a collective's {name} message"),
        (Role::Collective, None) => "a collective's message".into(),
        (Role::Internal, _) => "a message of the MPI's own".into(),
    };
    if communicator == 0 { what } else { format!("{what} on communicator {communicator}") }
}

/// A posted receive or an operation that waits, without its peer.
pub fn waiting_for(entry: &Entry) -> String {
    let what = match entry.kind.as_str() {
        "put" | "get" => format!("a {}", entry.kind),
        "atomic" | "inject" => format!("an {}", entry.kind),
        _ => format!("a send of {}", label(entry)),
    };
    match entry.waits_for.as_deref() {
        None => format!("a receive of {}", label(entry)),
        Some("data") => format!("a receive of {} that needs the rest of its data", label(entry)),
        Some("match") => format!("{what} that needs a matching receive"),
        Some("room") => format!("{what} that needs room at its peer"),
        Some(_) => format!("{what} that needs an acknowledgement"),
    }
}
