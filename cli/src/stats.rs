//! Reading the lines of counters that `FI_RSMLX_STATS` makes endpoints print.

use std::str::FromStr;

/// How each of them starts.
pub const MARK: &str = "rsmlx: ";

/// The settings that put them on stderr, even where the user's own name a file.
pub const TO_STDERR: [(&str, &str); 2] = [("FI_RSMLX_STATS", "1"), ("FI_RSMLX_STATS_FILE", "none")];

/// The messages that RDMA and TCP have carried.
pub const BY_RDMA: &[&str] = &["ud_sent", "rc_sent"];
pub const BY_TCP: &[&str] = &["tcp_sent"];

/// The sum of `counters` over all endpoints in `output`.
pub fn total(output: &str, counters: &[&str]) -> u64 {
    let fields = Fields::of(output);
    let wanted = fields.numbers().filter(|(name, _)| counters.contains(name));
    wanted.map(|(_, value)| value).fold(0, u64::saturating_add)
}

/// The `name=value` pairs of one line.
pub struct Fields<'a>(Vec<(&'a str, &'a str)>);

impl<'a> Fields<'a> {
    pub fn of(line: &'a str) -> Self {
        Self(line.split_ascii_whitespace().filter_map(|word| word.split_once('=')).collect())
    }

    pub fn text(&self, name: &str) -> Option<&'a str> {
        Some(self.0.iter().find(|pair| pair.0 == name)?.1)
    }

    pub fn get<T: FromStr>(&self, name: &str) -> Option<T> {
        self.text(name)?.parse().ok()
    }

    pub fn numbers(&self) -> impl Iterator<Item = (&'a str, u64)> {
        self.0.iter().filter_map(|&(name, value)| Some((name, value.parse().ok()?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_counters_come_to_stderr_though_the_user_names_a_file() {
        let users = [("FI_RSMLX_STATS", "off"), ("FI_RSMLX_STATS_FILE", "stats.%h")];
        let last = |name: &str| users.iter().chain(&TO_STDERR).rfind(|it| it.0 == name);
        let settings = settings::Settings::read(|name| Some(last(name)?.1.into())).unwrap();
        assert!(settings.stats && settings.stats_file.is_none());
    }
}
