//! The SVG of echo latency and bandwidth against message size: one row of panels a placement.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use crate::pair::Figure;
use crate::placement::{Placement, Results};
use crate::report::{KIB, size_name};
use crate::stack::Stack;

const WIDTH: u32 = 1000;
const ROW_HEIGHT: u32 = 370;
/// Latency is drawn up to this size, and bandwidth from `BANDWIDTH_FROM`.
const LATENCY_TO: usize = 16 * KIB;
const BANDWIDTH_FROM: usize = KIB;

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
fn style(stack: Stack) -> ShapeStyle {
    match stack {
        Stack::Rsmlx | Stack::RsmlxTcp => RGBColor(0xd5, 0x5e, 0x00).stroke_width(4),
        Stack::Shm | Stack::Rxm | Stack::Tcp => RGBColor(0x00, 0x72, 0xb2).stroke_width(2),
        Stack::Intel | Stack::Rxd => RGBColor(0x56, 0xb4, 0xe9).stroke_width(2),
        Stack::Ompi | Stack::OmpiTcp => RGBColor(0x00, 0x9e, 0x73).stroke_width(2),
        Stack::Ucx | Stack::UcxTcp => RGBColor(0xcc, 0x79, 0xa7).stroke_width(2),
    }
}

struct Curve {
    name: &'static str,
    style: ShapeStyle,
    points: Vec<(f64, f64)>,
}

/// The machine's limit, and then the stacks from last to first, which puts rsmlx on top.
fn curves(results: &Results, placement: &Placement, bandwidth: bool) -> Vec<Curve> {
    let mut sizes = results.sizes(Figure::Echo);
    sizes.retain(
        |&size| if bandwidth { size >= BANDWIDTH_FROM } else { (1..=LATENCY_TO).contains(&size) },
    );
    let curve = |name, style, seconds: &dyn Fn(usize) -> Option<f64>| {
        let value = |size: usize, s: f64| if bandwidth { size as f64 * 1e-9 / s } else { s * 1e6 };
        let points =
            sizes.iter().filter_map(|&size| Some((size as f64, value(size, seconds(size)?))));
        Curve { name, style, points: points.collect() }
    };
    let limit = match bandwidth {
        true => curve("memcpy on one core", BLACK.into(), &|size| placement.memcpy_seconds(size)),
        false => curve("bare cache line", BLACK.into(), &|_| placement.line),
    };
    let of_stack = |stack: Stack| {
        curve(stack.title(), style(stack), &|size| placement.seconds(stack, Figure::Echo, size))
    };
    [limit]
        .into_iter()
        .chain(results.stacks(Figure::Echo).into_iter().rev().map(of_stack))
        .collect()
}

/// Both axes are logarithmic.
fn draw_panel(area: &DrawingArea<SVGBackend, Shift>, title: &str, curves: &[Curve]) -> Result<()> {
    let range = |axis: fn(&(f64, f64)) -> f64, margin: f64| {
        let values = || curves.iter().flat_map(|curve| &curve.points).map(axis);
        (values().fold(f64::MAX, f64::min) / margin..values().fold(0.0, f64::max) * margin)
            .log_scale()
    };
    let mut chart = ChartBuilder::on(area)
        .caption(title, ("sans-serif", 18))
        .margin(20)
        .set_left_and_bottom_label_area_size(35)
        .build_cartesian_2d(range(|point| point.0, 1.0).base(4.0), range(|point| point.1, 1.3))?;
    let size = |size: &f64| size_name(size.round() as usize);
    chart
        .configure_mesh()
        .x_desc("message size")
        .x_label_formatter(&size)
        .max_light_lines(0)
        .draw()?;
    for &Curve { name, style, ref points } in curves {
        let line = chart.draw_series(LineSeries::new(points.clone(), style))?;
        line.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    Ok(chart.configure_series_labels().position(SeriesLabelPosition::UpperLeft).draw()?)
}

/// `None` if there is no curve to draw.
pub fn draw(results: &Results) -> Result<Option<String>> {
    let mut panels = Vec::new();
    for placement in results.placements.iter().filter(|placement| !results.is_rare(placement)) {
        for (bandwidth, quantity) in [(false, "latency, us"), (true, "bandwidth, GB/s")] {
            let curves = curves(results, placement, bandwidth);
            if curves[1..].iter().any(|curve| curve.points.len() > 1) {
                panels.push((format!("{}: {quantity}", placement.name()), curves));
            }
        }
    }
    let (rows, mut svg) = (panels.len().div_ceil(2), String::new());
    if rows != 0 {
        let size = (WIDTH, ROW_HEIGHT * rows as u32);
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        for (area, (title, curves)) in page.split_evenly((rows, 2)).iter().zip(&panels) {
            draw_panel(area, title, curves)?;
        }
        page.present()?;
    }
    Ok((rows != 0).then_some(svg))
}
