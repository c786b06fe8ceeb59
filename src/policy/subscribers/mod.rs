//! `subscribers`: classes from LibreQoS's ShapedDevices.csv and network.json.

mod addresses;
mod circuits;
mod network;
mod table;

use std::rc::Rc;

use super::class::{ClassList, UnratedClass, Written};
use super::mirror::Down;
use super::reader::Reader;
use super::yaml::Node;
use super::{At, ClassSpec, DEFAULT_PRIO, Match, ONLY_CLASS, Queue};
use crate::diagnostic::Code;
use crate::model::Direction;
use crate::units::{self, Share, UnitError};
use circuits::Circuit;
use network::Network;

pub const KEYS: &[&str] = &["file", "tree"];
/// One mistake in an export repeats in every row.
const MOST_ERRORS: usize = 100;

/// In bit/s: the upload's, then the download's.
type BothWays = [At<u64>; 2];

/// Adds nothing if a file has an error, so that no other follows from it.
pub fn expand(node: &Node, list: &mut ClassList, reader: &mut Reader) {
    let errors_before = reader.problems.errors();
    let queue = list.section.queue.clone().unwrap_or_default();
    if list.drafts.is_empty() {
        let class = ClassSpec { leaf: true, ..blank(ONLY_CLASS.into(), list.section.span, &queue) };
        list.drafts.push(UnratedClass { class, rate: Written::Omitted, ceil: Written::Omitted });
    }
    let Some((network, mut circuits)) = read_files(node, reader) else { return };
    circuits.sort_by(|one, other| one.name.value.cmp(&other.name.value));
    let matches = addresses::matches(&circuits, list.section.direction, reader);
    let count = (network.sites.len() + circuits.len()) as u128;
    if reader.problems.errors() > errors_before || !list.has_room(count, node.span, circuits::TOO_MANY_FIX, reader) {
        return;
    }
    let mut members = vec![Vec::new(); network.sites.len() + 1];
    for (circuit, entry) in circuits.iter().zip(matches) {
        members[circuit.site.map_or(0, |site| site + 1)].push((circuit, entry));
    }
    Grafting { list, network: &network, members, queue }.add_children(None, None, 2, reader);
}

fn read_files(node: &Node, reader: &mut Reader) -> Option<(Network, Vec<Circuit>)> {
    let fields = reader.fields(node, "`subscribers`", KEYS)?;
    let table =
        reader.required(fields, "file", "`subscribers`", "ShapedDevices.csv").and_then(|node| open(node, reader));
    let network = match fields.get("tree") {
        Some(node) => Some(open(node, reader).and_then(|(path, text)| Network::read(path, &text, reader))?),
        None => None,
    };
    let (path, text) = table?;
    let circuits = circuits::read(path, &text, network.as_ref(), reader)?;
    Some((network.unwrap_or_default(), circuits))
}

fn open<'n>(node: &'n Node, reader: &mut Reader) -> Option<(&'n str, Rc<str>)> {
    let (path, text) = reader.file(node)?;
    if text.contains('\0') {
        let fix = "save it as CSV or JSON, in UTF-8";
        return reader.refuse(Code::BadValue, node.span, format!("{path} is not UTF-8 text"), fix);
    }
    Some((path, text))
}

fn blank(name: String, span: crate::diagnostic::Span, queue: &Rc<Queue>) -> ClassSpec {
    ClassSpec { name, span, prio: DEFAULT_PRIO, queue: queue.clone(), ..ClassSpec::default() }
}

/// The two files on their way into the section's classes.
struct Grafting<'a, 'l> {
    list: &'a mut ClassList<'l>,
    network: &'a Network,
    /// The circuits at the top level, then those of each site.
    members: Vec<Vec<(&'a Circuit, Option<Match>)>>,
    queue: Rc<Queue>,
}

impl Grafting<'_, '_> {
    fn add_children(&mut self, site: Option<usize>, parent: Option<usize>, level: usize, reader: &mut Reader) {
        let network = self.network;
        for &child in site.map_or(&network.top, |site| &network.sites[site].children) {
            let own = &network.sites[child];
            let index = self.add(&own.name, parent, [own.rates; 2], None);
            self.list.check_level(level, own.name.span, reader);
            self.add_children(Some(child), Some(index), level + 1, reader);
        }
        let members = std::mem::take(&mut self.members[site.map_or(0, |site| site + 1)]);
        members.first().into_iter().for_each(|(first, _)| self.list.check_level(level, first.name.span, reader));
        for (circuit, entry) in members {
            self.add(&circuit.name, parent, circuit.plan, entry);
        }
    }

    /// `plan` is the rate and the ceiling.
    fn add(&mut self, name: &At<String>, parent: Option<usize>, plan: [BothWays; 2], entry: Option<Match>) -> usize {
        let written = |way: usize| {
            plan.map(|both| Written::Given(At { value: Share::Bits(both[way].value), span: both[way].span }))
        };
        let is_uplink = self.list.section.direction == Direction::Uplink;
        let [rate, ceil] = written(usize::from(!is_uplink));
        let class = ClassSpec {
            parent,
            leaf: true,
            from_table: true,
            down: is_uplink.then(|| Rc::new(Down::with_rates(name.span, written(1)))),
            matches: Vec::from_iter(entry),
            ..blank(name.value.clone(), name.span, &self.queue)
        };
        parent.into_iter().for_each(|parent| self.list.drafts[parent].class.leaf = false);
        self.list.drafts.push(UnratedClass { class, rate, ceil });
        self.list.drafts.len() - 1
    }
}

/// Names and rates are compared whatever their letter case and punctuation.
fn simplified(word: &str) -> String {
    word.chars().filter(char::is_ascii_alphanumeric).map(|letter| letter.to_ascii_lowercase()).collect()
}

fn parse_name(text: &str) -> Result<String, UnitError> {
    if text.contains(char::REPLACEMENT_CHARACTER) {
        return Err(UnitError::new("this name is not in UTF-8", "save the file as UTF-8"));
    }
    // Those that have no width, or turn the text around. The joiners are part of some scripts' spelling.
    let is_hidden = |c: &char| matches!(c, '\u{200b}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{feff}');
    if let Some(hidden) = text.chars().find(is_hidden) {
        return Err(UnitError::new(
            format!("this name has an invisible character, U+{:04X}", hidden as u32),
            "type it anew",
        ));
    }
    super::class::parse_name(text)
}

/// `decimal` is the sign that is known to start a fraction in this file, if one is.
fn parse_megabits(text: &str, decimal: Option<char>) -> Result<u64, UnitError> {
    let lower = text.to_ascii_lowercase();
    let number = lower.trim_end_matches("mbps").trim_end_matches("mbit").trim_end();
    if let Some((whole, fraction)) = number.split_once(['.', ','])
        && !decimal.is_some_and(|sign| number.contains(sign))
        && (fraction.len() == 3 && (1..=3).contains(&whole.len()) && !whole.starts_with('0'))
    {
        let fix = format!("write `{whole}{fraction}` for thousands, or `{number}0` for a fraction");
        return Err(UnitError::new(format!("the separator in `{text}` could group digits or start a fraction"), fix));
    }
    let is_number = number.bytes().all(|byte| byte.is_ascii_digit() || b".,".contains(&byte));
    match units::parse_share(&format!("{}mbit", number.replace(',', "."))) {
        Ok(Share::Bits(bits)) if is_number => Ok(bits),
        _ if text.is_empty() => Err(UnitError::new("the rate is missing", "write it in Mbit/s, such as `25`")),
        _ => Err(UnitError::new(
            format!("`{text}` is not a rate in Mbit/s"),
            "write a number with no grouping, such as `2.5` or `1000`",
        )),
    }
}
