//! The table's rows, joined by their Circuit ID.

use foldhash::HashMap;
use ipnet::IpNet;

use super::network::Network;
use super::table::{Heading, Sheet, SheetRow, is_formula_error};
use super::{BothWays, MOST_ERRORS, parse_megabits, parse_name};
use crate::diagnostic::Code;
use crate::matching::syntax::parse_network;
use crate::policy::reader::Reader;
use crate::policy::{At, MOST_CLASSES, slips};
use crate::units::{self, UnitError};

pub const TOO_MANY_FIX: &str = "divide the subscribers among several links";
const PLAN: [[Heading; 2]; 2] =
    [[Heading::UploadMin, Heading::DownloadMin], [Heading::UploadMax, Heading::DownloadMax]];

pub struct Circuit {
    pub name: At<String>,
    /// An index into the network's sites; `None` at the top level.
    pub site: Option<usize>,
    /// Min, then Max.
    pub plan: [BothWays; 2],
    pub networks: Vec<At<IpNet>>,
}

pub fn read(path: &str, text: &str, network: Option<&Network>, reader: &mut Reader) -> Option<Vec<Circuit>> {
    let mut table = Sheet::open(path, text, network.is_some(), reader)?;
    let (mut circuits, mut places) = (Vec::<Circuit>::new(), HashMap::<String, usize>::default());
    let (errors_before, mut has_told_of_tree) = (reader.problems.errors(), network.is_some());
    while let Some(row) = table.next_row(reader).filter(|_| reader.problems.errors() < errors_before + MOST_ERRORS) {
        let Some(row) = &row else { continue };
        let mut cells = Cells { table: &table, row, reader };
        let Some(name) = cells.value(Heading::Circuit, parse_id) else { continue };
        let networks = cells.networks();
        if !has_told_of_tree && let Some(parent) = cells.parent(None) {
            let fix = "add `tree: network.json`, or empty the column";
            cells.reader.problems.warn(
                Code::NoEffect,
                parent.span,
                "with no `tree`, no Parent Node has an effect",
                fix,
            );
            has_told_of_tree = true;
        }
        if let Some(&place) = places.get(&name.value) {
            cells.check_agrees_with(&circuits[place], network);
            circuits[place].networks.extend(networks);
        } else if circuits.len() == MOST_CLASSES {
            return reader.refuse(Code::Limit, name.span, "the table has more than 60,000 circuits", TOO_MANY_FIX);
        } else if let (Some(site), Some(plan)) = (cells.site(network), cells.plan()) {
            places.insert(name.value.clone(), circuits.len());
            circuits.push(Circuit { name, site, plan, networks });
        }
    }
    if reader.problems.errors() == errors_before && circuits.is_empty() {
        reader.problems.warn(Code::NoEffect, table.header, "the table has no subscriber", "check the export");
    }
    Some(circuits)
}

fn parse_id(text: &str) -> Result<String, UnitError> {
    let is_rounded = text.split_once("E+").is_some_and(|(start, _)| start.replace(',', ".").parse::<f64>().is_ok());
    match text {
        "" => Err(UnitError::new("this row has no Circuit ID", "give it one; the rows of one subscriber share it")),
        _ if is_rounded || is_formula_error(text) => Err(UnitError::new(
            format!("a spreadsheet has put `{text}` in place of this ID"),
            "export the table again, with the column as text",
        )),
        _ => parse_name(text),
    }
}

struct Cells<'a, 'r> {
    table: &'a Sheet<'a>,
    row: &'a SheetRow,
    reader: &'a mut Reader<'r>,
}

impl<'a> Cells<'a, '_> {
    fn cell(&self, column: Heading) -> At<&'a str> {
        self.table.cell(self.row, column)
    }

    fn value<T>(&mut self, column: Heading, parse: impl FnOnce(&str) -> Result<T, UnitError>) -> Option<At<T>> {
        self.parsed(column, self.cell(column), parse)
    }

    fn parsed<T>(
        &mut self,
        column: Heading,
        At { value, span }: At<&str>,
        parse: impl FnOnce(&str) -> Result<T, UnitError>,
    ) -> Option<At<T>> {
        match parse(value) {
            Ok(value) => Some(At { value, span }),
            Err(error) => self.reader.refuse(Code::BadValue, span, format!("{column}: {}", error.cause), error.fix),
        }
    }

    fn rate(&mut self, column: Heading) -> Option<At<u64>> {
        let decimal = self.table.decimal_sign();
        self.value(column, |text| parse_megabits(text, decimal))
    }

    fn plan(&mut self) -> Option<[BothWays; 2]> {
        let [[up_min, down_min], [up_max, down_max]] = PLAN.map(|columns| columns.map(|column| self.rate(column)));
        let plan = [[up_min?, down_min?], [up_max?, down_max?]];
        for (way, column) in PLAN[1].into_iter().enumerate() {
            let (min, max) = (plan[0][way], plan[1][way]);
            if max.value == 0 {
                let fix = "write the plan's rate; to suspend a subscriber, write a small one such as `0.1`";
                return self.reader.refuse(
                    Code::BadValue,
                    max.span,
                    format!("{column}: this would carry nothing"),
                    fix,
                );
            } else if max.value < min.value {
                let message =
                    format!("{column}: {} is below the Min of {}", units::rate(max.value), units::rate(min.value));
                return self.reader.refuse(Code::CeilBelowRate, max.span, message, "raise it, or lower the Min");
            }
        }
        Some(plan)
    }

    /// LibreQoS writes `none` for the top level.
    fn parent(&self, network: Option<&Network>) -> Option<At<&'a str>> {
        let is_top =
            |name: &str| name.eq_ignore_ascii_case("none") && network.is_none_or(|own| own.named(name).is_err());
        let named = [Heading::Parent, Heading::ParentId].map(|column| self.cell(column));
        named.into_iter().find(|cell| !cell.value.is_empty() && !is_top(cell.value))
    }

    fn site(&mut self, network: Option<&Network>) -> Option<Option<usize>> {
        let Some((network, parent)) = network.zip(self.parent(network)) else { return Some(None) };
        let Some(by_id) = network.with_id(self.cell(Heading::ParentId).value) else {
            return self.parsed(Heading::Parent, parent, |name| network.named(name)).map(|site| site.value);
        };
        if parent.span == self.cell(Heading::Parent).span && network.named(parent.value).is_ok_and(|site| site != by_id)
        {
            let message = format!("Parent Node is `{}`, and Parent Node ID is another node's", parent.value);
            return self.reader.refuse(Code::BadValue, parent.span, message, "make them agree, or empty one");
        }
        Some(by_id)
    }

    fn networks(&mut self) -> Vec<At<IpNet>> {
        let (mut networks, table) = (Vec::new(), self.table);
        for (column, other) in [(Heading::IPv4, Heading::IPv6), (Heading::IPv6, Heading::IPv4)] {
            let parse = |text: &str| match parse_network(text) {
                Ok(network) if network.addr().is_ipv6() == (column == Heading::IPv6) => Ok(network.trunc()),
                Ok(_) => Err(UnitError::new(format!("`{text}` is an {other} address"), "move it to that column")),
                Err(error) => Err(UnitError::new(
                    error.cause,
                    "write addresses or prefixes, such as `100.64.0.1, 100.64.8.0/29` or `2001:db8:0:100::/56`",
                )),
            };
            for item in table.items(self.row, column) {
                let Some(network) = self.parsed(column, item, parse) else { break };
                slips::host_bits(item.value, String::new, item.span, self.reader);
                networks.push(network);
            }
        }
        networks
    }

    /// A later row may leave out what the first has said.
    fn check_agrees_with(&mut self, circuit: &Circuit, network: Option<&Network>) {
        let mut differing = None;
        for (column, first) in PLAN.as_flattened().iter().zip(circuit.plan.as_flattened()) {
            let own = (!self.cell(*column).value.is_empty()).then(|| self.rate(*column)).flatten();
            differing = differing.or(own.filter(|own| own.value != first.value).map(|_| (*column, first.span)));
        }
        if self.parent(network).is_some() && self.site(network).is_some_and(|site| site != circuit.site) {
            differing = Some((Heading::Parent, circuit.name.span));
        }
        if let Some((column, first)) = differing {
            let message = format!("{column}: the rows of the circuit `{}` differ", circuit.name.value);
            let (span, fix) = (self.cell(column).span, "make them agree, or give this row a Circuit ID of its own");
            self.reader.problems.error(Code::BadValue, span, message, fix).see(first, "its first row");
        }
    }
}
