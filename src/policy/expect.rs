//! `expect`: what the policy's author says that it does.

use super::load::{self, ClassNames, Load, Offer};
use super::reader::{Fields, Reader};
use super::yaml::{Node, Value};
use super::{At, Section, matches};
use crate::diagnostic::{Code, Span};
use crate::matching::Packet;
use crate::model::Direction;
use crate::units::{self, UnitError, word};

pub const KEYS: &[&str] = &["direction", "packet", "load", "class", "at_least", "at_most"];
pub const DIRECTIONS: &[(&str, Direction)] = &[("uplink", Direction::Uplink), ("downlink", Direction::Downlink)];
const WHAT: &str = "an `expect` entry";

#[derive(Clone, Debug)]
pub struct Expectation {
    pub span: Span,
    pub direction: Direction,
    /// An index into that section's classes.
    pub class: usize,
    pub claim: Claim,
}

#[derive(Clone, Debug)]
pub enum Claim {
    /// The class takes this packet.
    Takes(Packet),
    /// The class gets a rate within these bounds, in bit/s.
    Gets { load: Load, at_least: Option<u64>, at_most: Option<u64> },
}

/// `policy` is the top level, which tells a section that was refused from one that is absent.
pub fn read(policy: Fields, sections: &[Section], reader: &mut Reader) -> Vec<Expectation> {
    let Some(node) = policy.get("expect") else { return Vec::new() };
    let sections: Vec<ClassNames> = sections.iter().map(ClassNames::new).collect();
    reader.items(node).iter().filter_map(|item| read_entry(item, policy, &sections, reader)).collect()
}

fn read_entry(node: &Node, policy: Fields, sections: &[ClassNames], reader: &mut Reader) -> Option<Expectation> {
    let fields = reader.fields(node, WHAT, KEYS)?;
    let direction = match fields.get("direction") {
        Some(node) => reader.value(node, |text| word(text, "direction", DIRECTIONS))?,
        None => {
            At { value: if policy.has("uplink") { Direction::Uplink } else { Direction::Downlink }, span: node.span }
        }
    };
    if fields.has("direction") && !policy.has(&direction.value.to_string()) {
        let message = format!("the policy has no `{}`", direction.value);
        return reader.refuse(Code::WrongDirection, direction.span, message, "add one, or remove this entry");
    }
    let names = sections.iter().find(|names| names.section.direction == direction.value)?;
    let class = reader.required(fields, "class", WHAT, "web").and_then(|node| {
        let name = reader.text(node)?;
        find_class(name, node.span, names, reader)
    });
    let claim = match (fields.get("packet"), fields.get("load")) {
        (Some(packet), _) => {
            reader.forbid(fields, &["load", "at_least", "at_most"], "beside `packet`", "give it an entry of its own");
            if let Some(class) = class.map(|index| &names.section.classes[index]).filter(|class| !class.leaf) {
                let message = format!("`{}` has children, and only a leaf can hold packets", class.name);
                reader.problems.error(Code::BadValue, node.span, message, "name one of its leaves");
            }
            read_packet(packet, direction.value, reader).map(Claim::Takes)
        }
        (None, Some(load)) => read_rates(load, fields, names, reader),
        (None, None) => reader.refuse(
            Code::MissingKey,
            node.span,
            format!("{WHAT} needs `packet` or `load`"),
            "add `packet: {proto: tcp, dport: 22}`, or `load: max` with `at_least` or `at_most`",
        ),
    };
    Some(Expectation { span: node.span, direction: direction.value, class: class?, claim: claim? })
}

fn refuse<T>(result: Result<T, UnitError>, code: Code, span: Span, reader: &mut Reader) -> Option<T> {
    result.map_or_else(|error| reader.refuse(code, span, error.cause, error.fix), Some)
}

fn find_class(name: &str, span: Span, names: &ClassNames, reader: &mut Reader) -> Option<usize> {
    refuse(names.find(name), Code::UnknownClass, span, reader)
}

fn read_packet(node: &Node, direction: Direction, reader: &mut Reader) -> Option<Packet> {
    let (mut packet, names) = (Packet::default(), reader.names);
    for entry in reader.mapping(node, "`packet`")?.entries {
        let Some(field) = refuse(Packet::field(&entry.key), Code::UnknownKey, entry.span, reader) else { continue };
        for node in matches::spellings(&entry.node, field.syntax(), reader).iter() {
            reader.value(node, |text| packet.set(&entry.key, text, names));
        }
    }
    refuse(reader.sets.clone().settle(&mut packet), Code::BadValue, node.span, reader)?;
    refuse(packet.check(direction == Direction::Downlink), Code::ImpossibleMatch, node.span, reader).map(|()| packet)
}

fn read_rates(node: &Node, fields: Fields, names: &ClassNames, reader: &mut Reader) -> Option<Claim> {
    let [at_least, at_most] = ["at_least", "at_most"]
        .map(|key| reader.optional(fields, key, |text| load::parse_part_of_link(text, names.section)));
    if !fields.has("at_least") && !fields.has("at_most") {
        let message = "`load` needs `at_least` or `at_most`";
        reader.problems.error(Code::MissingKey, fields.span, message, "add `at_least: 1mbit`");
    }
    if let Some((least, most)) = at_least.zip(at_most).filter(|(least, most)| least.value > most.value) {
        let message =
            format!("no rate is at least {} and at most {}", units::rate(least.value), units::rate(most.value));
        reader.problems.error(Code::BadValue, most.span, message, "swap the bounds");
    }
    let [at_least, at_most] = [at_least, at_most].map(|bound| bound.map(|bound| bound.value));
    Some(Claim::Gets { load: read_load(node, names, reader)?, at_least, at_most })
}

fn read_load(node: &Node, names: &ClassNames, reader: &mut Reader) -> Option<Load> {
    if matches!(&node.value, Value::Text(word) if word.eq_ignore_ascii_case("max")) {
        return Some(Load::Full);
    }
    let entries = reader.mapping(node, "a `load` other than `max`")?.entries;
    let offers = entries.iter().filter_map(|entry| {
        let class = find_class(&entry.key, entry.span, names, reader);
        let offer = reader.value(&entry.node, |text| Offer::parse(text, names.section));
        Some((class?, offer?.value))
    });
    Some(Load::Of(offers.collect()))
}
