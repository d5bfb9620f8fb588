//! The rows that have peers, as an SVG of one small bar chart for each measure.

use std::fmt::Write;

use crate::contestant::{OUTGATE, UNFILTERED};
use crate::table::{Row, digits};

pub(crate) fn draw(rows: &[Row]) -> Result<String, std::fmt::Error> {
    let panels = rows.chunk_by(|a, b| a.measure == b.measure);
    let panels: Vec<_> = panels.filter(|rows| rows.iter().any(|row| row.peer.is_some())).collect();
    let (width, height) = (COLUMNS * PANEL_WIDTH, panels.len().div_ceil(COLUMNS) * PANEL_HEIGHT);
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="#1f2328">
<title>Outgate beside its peers: medians, with the range of the rounds</title>
<rect width="100%" height="100%" fill="#fff"/>
"##
    );
    for (index, rows) in panels.into_iter().enumerate() {
        let (x, y) = (index % COLUMNS * PANEL_WIDTH + 12, index / COLUMNS * PANEL_HEIGHT + 22);
        writeln!(svg, r#"<g transform="translate({x} {y})">"#)?;
        panel(&mut svg, rows)?;
        svg.push_str("</g>\n");
    }
    Ok(svg + "</svg>\n")
}

fn panel(svg: &mut String, rows: &[Row]) -> std::fmt::Result {
    let Row { measure, unit, .. } = &rows[0];
    let better = if unit.ends_with("µs") { "less" } else { "more" };
    writeln!(svg, r#"<text font-weight="bold">{measure}</text>"#)?;
    writeln!(svg, r##"<text y="15" fill="#59636e">{unit}; {better} is better</text>"##)?;
    let longest = rows.iter().map(|row| row.figure.value).fold(0.0, f64::max);
    for (place, Row { contestant, figure, .. }) in rows.iter().enumerate() {
        let y = 24 + place * 18;
        let [length, low, high] = [figure.value, figure.low, figure.high]
            .map(|value| (value / longest * BAR).min(BAR * 1.1));
        let colour = match *contestant {
            OUTGATE => "#0969da",
            UNFILTERED => "#d1d9e0",
            _ => "#9198a1",
        };
        let (text, middle, value) = (y + 11, y + 7, digits(figure.value));
        writeln!(
            svg,
            r##"<text y="{text}">{contestant}</text><rect x="66" y="{y}" width="{length:.0}" height="14" fill="{colour}"/><path d="M{:.0} {middle}H{:.0}" stroke="#1f2328"/><text x="270" y="{text}" text-anchor="end">{value}</text>"##,
            66.0 + low,
            66.0 + high,
        )?;
    }
    Ok(())
}

const COLUMNS: usize = 3;
const PANEL_WIDTH: usize = 300;
const PANEL_HEIGHT: usize = 166;
const BAR: f64 = 145.0;
