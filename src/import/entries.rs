//! Cases folded back into `match` entries with lists.

use std::collections::HashMap;

use ipnet::IpNet;

use super::yaml;
use crate::policy::{Case, DSCP_NAMES, Family, Proto, Range, TcpKind, name_of, show_proto};
use crate::units;

/// Places in `NAMES`. The keys after these are never folded.
#[derive(Clone, Copy, PartialEq)]
enum Key {
    Family,
    Proto,
    Src,
    Dst,
    Host,
    Sport,
    Dport,
    Port,
    From,
    User,
    Dscp,
}

#[rustfmt::skip]
const NAMES: [&str; 14] = [
    "family", "proto", "src", "dst", "host", "sport", "dport", "port", "from", "user", "dscp", "length", "tcp",
    "conn_bytes",
];

/// Sorts as a policy sorts the values of a list.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Value {
    network: Option<IpNet>,
    number: u64,
    text: String,
}

type Entry = [Vec<Value>; NAMES.len()];

/// With `keep_order`, the entries expand to exactly these cases in this order, and so compile to
/// the rules that they were read from.
pub fn of(cases: &[Case], keep_order: bool) -> Vec<String> {
    let mut folder = Folder { entries: cases.iter().map(entry).collect(), keep_order };
    // Innermost first, as a policy multiplies its lists out.
    [Key::Dscp, Key::User, Key::From].into_iter().for_each(|key| folder.list(key));
    folder.either_end([Key::Sport, Key::Dport], Key::Port);
    folder.either_end([Key::Src, Key::Dst], Key::Host);
    [Key::Host, Key::Dst, Key::Src, Key::Family, Key::Proto].into_iter().for_each(|key| folder.list(key));
    folder.entries.into_iter().map(text).collect()
}

fn entry(case: &Case) -> Entry {
    let value = |number: u64, text: String| Value { network: None, number, text };
    let address = |network: IpNet| Value { network: Some(network), number: 0, text: yaml::network(network) };
    let range = |range: &Range| value(range.low.into(), range.show('-'));
    let proto = case.proto.map(|number| match case.family.map(Family::icmp) {
        Some(icmp) if icmp == number => value(0, show_proto(Proto::Icmp)),
        _ => value(number.into(), show_proto(Proto::Number(number))),
    });
    let family = case.family.filter(|_| case.src.is_none() && case.dst.is_none());
    [
        Vec::from_iter(family.map(|family| value(family as u64, family.name().into()))),
        Vec::from_iter(proto.filter(|_| case.tcp.is_none())),
        Vec::from_iter(case.src.map(address)),
        Vec::from_iter(case.dst.map(address)),
        Vec::new(),
        case.sport.iter().map(range).collect(),
        case.dport.iter().map(range).collect(),
        Vec::new(),
        Vec::from_iter(case.from.as_ref().map(|name| value(0, name.clone()))),
        Vec::from_iter(case.user.map(|uid| value(uid.into(), uid.to_string()))),
        Vec::from_iter(case.dscp.map(|dscp| value(dscp.into(), name_of(dscp, DSCP_NAMES)))),
        case.length.iter().map(range).collect(),
        Vec::from_iter(case.tcp.map(|kind| value(0, if kind == TcpKind::Syn { "syn" } else { "ack" }.into()))),
        Vec::from_iter(case.conn_bytes.map(|bytes| value(0, units::size_literal(bytes)))),
    ]
}

struct Folder {
    entries: Vec<Entry>,
    keep_order: bool,
}

impl Folder {
    /// Joins entries that differ only in `key`.
    fn list(&mut self, key: Key) {
        let mut places: HashMap<Entry, usize> = HashMap::new();
        for entry in std::mem::take(&mut self.entries) {
            let mut rest = entry.clone();
            let values = std::mem::take(&mut rest[key as usize]);
            // An entry for each family is a rule for each, and only ICMP needs that anyway.
            let is_icmp = rest[Key::Proto as usize].first().is_some_and(|proto| proto.number == 0);
            let follows = |index: &usize| {
                index + 1 == self.entries.len()
                    && self.entries[*index][key as usize].last() < values.first()
                    && (key != Key::Family || is_icmp)
            };
            match places.get(&rest).copied().filter(|index| !values.is_empty() && (!self.keep_order || follows(index)))
            {
                Some(index) => self.entries[index][key as usize].extend(values),
                None => {
                    places.extend((!values.is_empty()).then_some((rest, self.entries.len())));
                    self.entries.push(entry);
                }
            }
        }
        for values in self.entries.iter_mut().map(|entry| &mut entry[key as usize]) {
            values.sort();
            values.dedup();
        }
        if key == Key::Family {
            self.entries
                .iter_mut()
                .map(|entry| &mut entry[key as usize])
                .filter(|both| both.len() > 1)
                .for_each(Vec::clear);
        }
    }

    /// Joins an entry for a source with one for the same destination.
    fn either_end(&mut self, ends: [Key; 2], joint: Key) {
        let mut waiting: HashMap<(Entry, usize), usize> = HashMap::new();
        for entry in std::mem::take(&mut self.entries) {
            let given: Vec<usize> = (0..2).filter(|end| !entry[ends[*end] as usize].is_empty()).collect();
            let [end] = given[..] else {
                self.entries.push(entry);
                continue;
            };
            let mut joined = entry.clone();
            joined.swap(ends[end] as usize, joint as usize);
            let follows = |index: &usize| end == 1 && index + 1 == self.entries.len();
            match waiting.remove(&(joined.clone(), 1 - end)).filter(|index| !self.keep_order || follows(index)) {
                Some(index) => self.entries[index] = joined,
                None => {
                    waiting.insert((joined, end), self.entries.len());
                    self.entries.push(entry);
                }
            }
        }
    }
}

fn text(entry: Entry) -> String {
    let mut texts = entry.map(|values| values.into_iter().map(|value| value.text).collect::<Vec<_>>());
    let has_ports = [Key::Sport, Key::Dport, Key::Port].iter().any(|key| !texts[*key as usize].is_empty());
    if has_ports && texts[Key::Proto as usize] == ["tcp", "udp"] {
        texts[Key::Proto as usize].clear();
    }
    texts[Key::From as usize].iter_mut().for_each(|name| *name = yaml::scalar(name));
    if texts.iter().all(Vec::is_empty) {
        texts[Key::Family as usize] = Family::BOTH.map(|family| family.name().into()).into();
    }
    let given = NAMES.into_iter().zip(texts).filter(|(_, values)| !values.is_empty());
    yaml::mapping(&given.map(|(name, values)| (name, yaml::list(&values))).collect::<Vec<_>>())
}
