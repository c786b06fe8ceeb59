//! Round trips as an SVG.

use crate::support::RoundTrips;

/// Okabe and Ito's, which readers with any colour vision can tell apart.
const COLOURS: [&str; 7] = ["#000000", "#d55e00", "#e69f00", "#cc79a7", "#56b4e9", "#009e73", "#0072b2"];
const LEFT: f64 = 60.0;
const TOP: f64 = 44.0;
const WIDTH: f64 = 500.0;
const HEIGHT: f64 = 260.0;

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!(r#"<text x="{x:.0}" y="{y:.0}" text-anchor="{anchor}">{words}</text>"#)
}

fn line(points: impl IntoIterator<Item = (f64, f64)>, colour: &str, width: u8) -> String {
    let points: Vec<String> = points.into_iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
    format!(r#"<polyline points="{}" fill="none" stroke="{colour}" stroke-width="{width}"/>"#, points.join(" "))
}

/// The share of probes within each delay above `base`, from 0.1 to 1,000 ms on a log scale.
pub fn latency_cdf(curves: &[(&str, RoundTrips)], base: f64) -> String {
    let x = |delay: f64| LEFT + WIDTH * (delay.clamp(0.1, 1000.0).log10() + 1.0) / 4.0;
    let y = |percent: usize| TOP + HEIGHT * (1.0 - percent as f64 / 100.0);
    let mut parts = vec![
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="760" height="356" viewBox="0 0 760 356" font-family="sans-serif" font-size="13">"#.into(),
        r#"<rect width="760" height="356" fill="white"/>"#.into(),
        text(LEFT, 24.0, "start", "Share of probes answered within a delay, under four TCP flows each way"),
        text(LEFT + WIDTH / 2.0, TOP + HEIGHT + 40.0, "middle", &format!("delay above the path's {base} ms, in ms")),
        text(LEFT + WIDTH + 186.0, TOP + 10.0, "end", "p99, ms"),
    ];
    for delay in [0.1, 1.0, 10.0, 100.0, 1000.0] {
        parts.extend([
            line([(x(delay), y(0)), (x(delay), y(100))], "#ddd", 1),
            text(x(delay), y(0) + 18.0, "middle", &delay.to_string()),
        ]);
    }
    for percent in (0..=100).step_by(25) {
        parts.extend([
            line([(LEFT, y(percent)), (LEFT + WIDTH, y(percent))], "#ddd", 1),
            text(LEFT - 8.0, y(percent) + 4.0, "end", &format!("{percent}%")),
        ]);
    }
    for (row, ((name, trips), colour)) in curves.iter().zip(COLOURS).enumerate() {
        let (key_x, key_y) = (LEFT + WIDTH + 20.0, TOP + 32.0 + 22.0 * row as f64);
        parts.extend([
            line((0..=100).map(|percent| (x(trips.percentile(percent) - base), y(percent))), colour, 2),
            line([(key_x, key_y - 4.0), (key_x + 22.0, key_y - 4.0)], colour, 3),
            text(key_x + 30.0, key_y, "start", name),
            text(key_x + 166.0, key_y, "end", &format!("{:.1}", trips.percentile(99) - base)),
        ]);
    }
    parts.join("\n") + "\n</svg>"
}
