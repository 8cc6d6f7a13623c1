//! The fabtests cases that must pass, from `fabtests.list`.

/// One line of the list.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    /// The command line, for [`Job::fabtest`](crate::Job::fabtest).
    pub command: &'static str,
    /// Whether it has peers and sends to them. The other cases are a single process.
    pub has_peers: bool,
}

/// Every case, in the list's order.
pub fn cases() -> Vec<Case> {
    let case = |line: &'static str| {
        let (kind, command) = line.split_once(' ').expect("a line holds a kind and a command");
        Case { command: command.trim(), has_peers: matches!(kind, "pair" | "group") }
    };
    include_str!("../fabtests.list")
        .lines()
        .filter(|line| !line.starts_with('#'))
        .map(case)
        .collect()
}
