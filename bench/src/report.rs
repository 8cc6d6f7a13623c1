//! Markdown, and the numbers in it.

use std::fmt;

#[derive(Default)]
pub struct Report(String);

impl Report {
    pub fn new(title: &str) -> Self {
        let cpus = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let models: Vec<_> =
            cpus.lines().filter_map(|line| line.strip_prefix("model name\t: ")).collect();
        let model = models.first().unwrap_or(&std::env::consts::ARCH);
        let arguments: Vec<_> = std::env::args().skip(1).collect();
        let command = arguments.join(" ");
        Self(format!("# {title}\n\n`rsmlx-bench {command}` on {} x {model}.\n", models.len()))
    }

    pub fn heading(&mut self, text: &str) {
        self.paragraph(&format!("## {text}"));
    }

    pub fn paragraph(&mut self, text: &str) {
        self.0 += &format!("\n{text}\n");
    }

    /// Pads the columns, since the report is also read in a terminal. No rows, no table.
    pub fn table(&mut self, header: &[impl ToString], rows: &[Vec<String>]) {
        if rows.is_empty() {
            return;
        }
        let header: Vec<_> = header.iter().map(ToString::to_string).collect();
        let widths: Vec<_> = (0..header.len())
            .map(|at| {
                rows.iter().map(|row| row[at].len()).fold(header[at].len().max(3), usize::max)
            })
            .collect();
        let rule = widths.iter().map(|&width| "-".repeat(width)).collect();
        self.0.push('\n');
        for row in [&header, &rule].into_iter().chain(rows) {
            for (cell, width) in row.iter().zip(&widths) {
                self.0 += &format!("| {cell:width$} ");
            }
            self.0 += "|\n";
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A bound that a figure or a ratio should keep.
#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    Under(f64),
}

impl Target {
    /// As in "1.42 (at least 1.3): met". What was not measured is neither met nor missed.
    pub fn judge(self, value: Option<f64>) -> String {
        let Some(value) = value else { return "not measured".into() };
        let (words, bound, met) = match self {
            Self::AtLeast(bound) => ("at least", bound, value >= bound),
            Self::AtMost(bound) => ("at most", bound, value <= bound),
            Self::Under(bound) => ("under", bound, value < bound),
        };
        let verdict = if met { "met" } else { "**missed**" };
        format!("{} ({words} {bound}): {verdict}", number(Some(value)))
    }
}

/// Three significant digits, or a dash for nothing.
pub fn number(value: Option<f64>) -> String {
    match value {
        None => "-".into(),
        Some(0.0) => "0".into(),
        Some(value) => {
            let decimals = (2.0 - value.abs().log10().floor()).max(0.0) as usize;
            format!("{value:.decimals$}")
        }
    }
}

pub fn scaled(value: Option<f64>, unit: f64) -> String {
    number(value.map(|value| value / unit))
}

pub fn ratio(over: Option<f64>, under: Option<f64>) -> Option<f64> {
    Some(over? / under?)
}

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

pub fn size_name(bytes: usize) -> String {
    match bytes {
        MIB.. if bytes.is_multiple_of(MIB) => format!("{} MiB", bytes / MIB),
        KIB.. if bytes.is_multiple_of(KIB) => format!("{} KiB", bytes / KIB),
        _ => format!("{bytes} B"),
    }
}

/// Reads `100`, `64K` or `1MiB`.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let text = text.trim().to_lowercase();
    let (digits, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = match unit.trim() {
        "" | "b" => Some(1),
        "k" | "kib" => Some(KIB),
        "m" | "mib" => Some(MIB),
        _ => None,
    };
    let bytes = digits.parse::<usize>().ok().zip(unit).and_then(|(n, unit)| n.checked_mul(unit));
    bytes
        .filter(|&bytes| bytes <= 1024 * MIB)
        .ok_or("a size is like 100, 64K or 1M, up to 1024M".into())
}

pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let upper = values.get(values.len() / 2)?;
    Some((values[(values.len() - 1) / 2] + upper) / 2.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_judged_before_rounding_and_never_without_a_figure() {
        assert_eq!(Target::AtLeast(1.3).judge(Some(1.2999)), "1.30 (at least 1.3): **missed**");
        assert_eq!(Target::AtMost(96.0).judge(Some(96.0)), "96.0 (at most 96): met");
        assert_eq!(Target::Under(1.0).judge(None), "not measured");
    }

    #[test]
    fn sizes_are_read_as_people_type_them() {
        assert_eq!(["0", "64k", " 1 MiB"].map(parse_size), [Ok(0), Ok(64 * KIB), Ok(MIB)]);
        assert!(["", "k", "1x", "-1", "2048M"].iter().all(|text| parse_size(text).is_err()));
    }
}
