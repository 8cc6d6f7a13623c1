//! The SVG of echo latency and bandwidth against message size: one row of panels a placement.

use crate::job::Stack;
use crate::pair::Figure;
use crate::placement::{Placement, Results};
use crate::report::{KIB, size_name};

const WIDTH: f64 = 1000.0;
const LEGEND_HEIGHT: f64 = 44.0;
const ROW_HEIGHT: f64 = 350.0;
/// The area inside a panel's axes.
const PLOT: (f64, f64) = (410.0, 270.0);
/// Latency is drawn up to this size, and bandwidth from `BANDWIDTH_FROM`.
const LATENCY_TO: usize = 16 * KIB;
const BANDWIDTH_FROM: usize = KIB;
const LIMIT_STYLE: &str = r##"stroke="#555" stroke-width="1.5" stroke-dasharray="6 4""##;

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
fn style(stack: Stack) -> String {
    let (colour, width) = match stack {
        Stack::Rsmlx => ("#D55E00", 3.5),
        Stack::Shm | Stack::Rxm => ("#0072B2", 1.6),
        Stack::Intel | Stack::Rxd => ("#56B4E9", 1.6),
        Stack::Ompi => ("#009E73", 1.6),
        Stack::Ucx => ("#CC79A7", 1.6),
    };
    format!(r#"stroke="{colour}" stroke-width="{width}""#)
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!("<text x=\"{x:.1}\" y=\"{y:.1}\" text-anchor=\"{anchor}\">{words}</text>\n")
}

fn line(style: &str, points: &[(f64, f64)]) -> String {
    let points: Vec<_> = points.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
    format!("<polyline fill=\"none\" {style} points=\"{}\"/>\n", points.join(" "))
}

struct Curve {
    style: String,
    points: Vec<(usize, f64)>,
}

/// Both axes are logarithmic.
struct Panel {
    title: String,
    curves: Vec<Curve>,
    limit: Curve,
    limit_name: &'static str,
}

impl Panel {
    fn new(results: &Results, placement: &Placement, bandwidth: bool) -> Self {
        let mut sizes = results.sizes(Figure::Echo);
        sizes.retain(|&size| {
            if bandwidth { size >= BANDWIDTH_FROM } else { (1..=LATENCY_TO).contains(&size) }
        });
        let curve = |style: String, seconds: &dyn Fn(usize) -> Option<f64>| {
            let value =
                |size: usize, s: f64| if bandwidth { size as f64 * 1e-9 / s } else { s * 1e6 };
            let points = sizes.iter().filter_map(|&size| Some((size, value(size, seconds(size)?))));
            Curve { style, points: points.collect() }
        };
        let of_stack =
            |stack| curve(style(stack), &|size| placement.seconds(stack, Figure::Echo, size));
        let (quantity, limit_name) = if bandwidth {
            ("bandwidth, GB/s", "memcpy on one core")
        } else {
            ("latency, us", "bare cache line")
        };
        let limit = |size| if bandwidth { placement.memcpy_seconds(size) } else { placement.line };
        Self {
            title: format!("{}: {quantity}", placement.name()),
            // Last to first, which puts rsmlx on top.
            curves: results.stacks(Figure::Echo).into_iter().rev().map(of_stack).collect(),
            limit: curve(LIMIT_STYLE.into(), &limit),
            limit_name,
        }
    }

    /// With the top left corner of the axes at the origin. `None` if there is no curve to draw.
    fn draw(&self) -> Option<String> {
        self.curves.iter().find(|curve| curve.points.len() > 1)?;
        let curves = || [&self.limit].into_iter().chain(&self.curves);
        let points = || curves().flat_map(|curve| &curve.points);
        let (first, last) = (points().map(|p| p.0).min()?, points().map(|p| p.0).max()?);
        let low = points().map(|p| p.1).reduce(f64::min)? / 1.3;
        let high = points().map(|p| p.1).reduce(f64::max)? * 1.3;
        let x = |size: usize| PLOT.0 * (size as f64 / first as f64).log(last as f64 / first as f64);
        let y = |value: f64| PLOT.1 * (high / value).log(high / low);

        let grid = r##"stroke="#e4e4e4""##;
        let mut svg =
            format!("<g font-weight=\"bold\">{}</g>", text(0.0, -10.0, "start", &self.title));
        for size in (0..16).map(|n| 1 << (2 * n)).filter(|size| (first..=last).contains(size)) {
            svg += &line(grid, &[(x(size), 0.0), (x(size), PLOT.1)]);
            svg += &text(x(size), PLOT.1 + 17.0, "middle", &size_name(size));
        }
        let ticks = (0..12).flat_map(|n| [1.0, 2.0, 5.0].map(|digit| digit * 10f64.powi(n) / 1e4));
        for tick in ticks.filter(|tick| (low..high).contains(tick)) {
            svg += &line(grid, &[(0.0, y(tick)), (PLOT.0, y(tick))]);
            svg += &text(-6.0, y(tick) + 4.0, "end", &tick.to_string());
        }
        svg += &line(r##"stroke="#888""##, &[(0.0, 0.0), (0.0, PLOT.1), PLOT]);
        svg += &text(PLOT.0 / 2.0, PLOT.1 + 36.0, "middle", "message size");
        for curve in curves() {
            let points: Vec<_> =
                curve.points.iter().map(|&(size, value)| (x(size), y(value))).collect();
            svg += &line(&curve.style, &points);
        }
        if let Some(top) = self.limit.points.iter().map(|p| p.1).reduce(f64::max) {
            svg += &text(PLOT.0, y(top) - 4.0, "end", self.limit_name);
        }
        Some(svg)
    }
}

pub fn draw(results: &Results) -> Option<String> {
    let (mut body, mut height) = (String::new(), LEGEND_HEIGHT);
    for placement in results.placements.iter().filter(|placement| !results.is_rare(placement)) {
        let panels =
            [false, true].map(|bandwidth| Panel::new(results, placement, bandwidth).draw());
        for (left, panel) in [55.0, 55.0 + WIDTH / 2.0].iter().zip(panels.iter().flatten()) {
            body +=
                &format!("<g transform=\"translate({left} {})\">\n{panel}</g>\n", height + 30.0);
        }
        height += if panels.iter().any(Option::is_some) { ROW_HEIGHT } else { 0.0 };
    }
    if body.is_empty() {
        return None;
    }
    for (slot, stack) in results.stacks(Figure::Echo).into_iter().enumerate() {
        let left = 55.0 + 160.0 * slot as f64;
        body += &line(&style(stack), &[(left, 22.0), (left + 30.0, 22.0)]);
        body += &text(left + 37.0, 26.0, "start", stack.title());
    }
    Some(format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {WIDTH} {height}\" fill=\"#222\" \
         font-family=\"sans-serif\" font-size=\"12\" stroke-linejoin=\"round\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{body}</svg>\n"
    ))
}
