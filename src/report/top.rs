//! Who uses the link, as a table and as JSON.

use std::net::{IpAddr, SocketAddr};

use serde::Serialize;

use super::diagnostics::printable;
use super::status::cells;
use super::{DIM, YELLOW};
use crate::error::Warning;
use crate::matching::{Item, PROTOCOLS_WITH_PORTS, Syntax};
use crate::model::Direction;
use crate::monitor::top::{Ranking, Talker, Throughput};
use crate::units::{self, count};

const LONGEST_CLASS: usize = 24;

#[derive(Serialize)]
struct TopJson<'a> {
    interval_seconds: f64,
    tracked_connections: usize,
    uncounted_connections: usize,
    rows: Vec<TalkerJson<'a>>,
}

#[derive(Serialize)]
struct TalkerJson<'a> {
    interface: &'a str,
    host: IpAddr,
    direction: Direction,
    class: Option<&'a str>,
    bits_per_second: u64,
    connections: u32,
    #[serde(flatten)]
    flow: Option<FlowJson>,
}

#[derive(Serialize)]
struct FlowJson {
    protocol: String,
    port: Option<u16>,
    remote: IpAddr,
    remote_port: Option<u16>,
}

fn flow(talker: &Talker) -> Option<FlowJson> {
    let flow = talker.flow?;
    let [port, remote_port] =
        [flow.port, flow.remote_port].map(|port| PROTOCOLS_WITH_PORTS.contains(&flow.protocol).then_some(port));
    Some(FlowJson { protocol: Syntax::Proto.show(Item::one(flow.protocol)), port, remote: flow.remote, remote_port })
}

pub fn json<'a>(ranking: &'a Ranking, most: usize) -> impl Serialize + 'a {
    let rows = ranking.rows.iter().take(most).map(|(talker, throughput)| TalkerJson {
        interface: talker.interface,
        host: talker.host,
        direction: talker.direction,
        class: talker.class,
        bits_per_second: throughput.bits_per_second,
        connections: throughput.connections,
        flow: flow(talker),
    });
    TopJson {
        interval_seconds: ranking.elapsed.as_secs_f64(),
        tracked_connections: ranking.tracked,
        uncounted_connections: ranking.uncounted,
        rows: rows.collect(),
    }
}

/// Why traffic may be missing.
pub fn caveat(ranking: &Ranking) -> Option<Warning> {
    match (ranking.tracked, ranking.uncounted) {
        (0, _) => Some(
            Warning::new("no connection is tracked, so no traffic can show")
                .fix("if the link is in use, add a firewall rule that uses NAT or a connection's state"),
        ),
        (_, 0) => None,
        (_, old) => Some(Warning::new(format!(
            "{} began before nf_conntrack_acct was set, and cannot show",
            count(old, "connection")
        ))),
    }
}

/// Each cell with its column's title.
fn row_cells((talker, throughput): &(Talker, Throughput)) -> Vec<(&'static str, String)> {
    let end = |address: IpAddr, port: Option<u16>| {
        port.map_or(address.to_string(), |port| SocketAddr::new(address, port).to_string())
    };
    let mut row = vec![
        ("bit/s", format!("{:>5}", cells::compact(throughput.bits_per_second))),
        ("link", format!("{} {}", talker.interface, if talker.direction == Direction::Uplink { "up" } else { "down" })),
        ("class", talker.class.map_or("-".into(), |name| cells::shorten(&printable(name), LONGEST_CLASS))),
    ];
    match flow(talker) {
        None => row.extend([("host", talker.host.to_string()), ("connections", throughput.connections.to_string())]),
        Some(flow) => row.extend([
            ("proto", flow.protocol),
            ("host", end(talker.host, flow.port)),
            ("remote", end(flow.remote, flow.remote_port)),
        ]),
    }
    row
}

/// At most `most` rows, with three lines around them.
pub fn table(ranking: &Ranking, most: usize, columns: usize) -> Vec<String> {
    let interval = units::time(ranking.elapsed.as_millis() as u64 / 100 * 100_000);
    let rows = Vec::from_iter(ranking.rows.iter().take(most).map(row_cells));
    let Some(first) = rows.first() else { return vec![cells::clip(&format!("No traffic in {interval}."), columns)] };
    let [up, down] = [Direction::Uplink, Direction::Downlink].map(|direction| {
        let rates = ranking.rows.iter().filter(|(talker, _)| talker.direction == direction);
        cells::compact(rates.map(|(_, throughput)| throughput.bits_per_second).fold(0, u64::saturating_add))
    });
    let titles = Vec::from_iter(first.iter().map(|(title, _)| (*title, title.to_string())));
    let widest =
        |column: usize| rows.iter().chain([&titles]).map(|row| cells::width(&row[column].1)).max().unwrap_or(0);
    let widths = Vec::from_iter((0..titles.len()).map(widest));
    let line = |row: &Vec<(&str, String)>| {
        let padded = row
            .iter()
            .zip(&widths)
            .map(|((_, text), width)| format!("{text}{:1$}", "", width + 2 - cells::width(text)));
        cells::clip(padded.collect::<String>().trim_end(), columns)
    };
    let mut lines = vec![cells::clip(&format!("{up} up and {down} down, in bit/s over {interval}."), columns)];
    lines.push(format!("{DIM}{}{DIM:#}", line(&titles)));
    lines.extend(rows.iter().map(line));
    if let more @ 1.. = ranking.rows.len() - rows.len() {
        lines.push(format!("{DIM}{}{DIM:#}", cells::clip(&format!("and {more} more, no busier"), columns)));
    }
    lines
}

/// The table under any caveat, cut to a window.
pub fn page(ranking: &Ranking, most: usize, (columns, lines): (usize, usize)) -> Vec<String> {
    let text = caveat(ranking).map(|caveat| Vec::from_iter([caveat.message].into_iter().chain(caveat.fix)).join("; "));
    let above = text.iter().flat_map(|text| cells::wrap(text, columns));
    let mut page = Vec::from_iter(above.map(|line| format!("{YELLOW}{line}{YELLOW:#}")));
    page.extend(table(ranking, most.min(lines.saturating_sub(page.len() + 3)).max(1), columns));
    page.truncate(lines);
    page
}
