//! The first-match order of a section, and the class that it gives a packet.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use ipnet::IpNet;

use super::Subject;
use crate::policy::{Case, Family, Match, Packet, Proto, Range, Section, TCP, TcpKind};

/// A case with more ports than this is filed under none.
const MOST_PORTS_FILED: usize = 64;

/// One step of the first-match order.
#[derive(Clone, Copy)]
pub struct Test<'a> {
    pub class: usize,
    pub condition: Condition<'a>,
}

#[derive(Clone, Copy)]
pub enum Condition<'a> {
    Case(&'a Match, &'a Case),
    /// The user's own firewall set this mark.
    Marked(u32),
    /// The default class, after all the others.
    Always,
}

pub fn tests(section: &Section) -> Vec<Test<'_>> {
    let mut tests = Vec::new();
    for (class, leaf) in section.leaves() {
        let marked = leaf.mark.filter(|_| leaf.takes_marked).map(|mark| Condition::Marked(mark.value));
        let cases =
            leaf.matches.iter().flat_map(|entry| entry.cases.iter().map(move |case| Condition::Case(entry, case)));
        tests.extend(marked.into_iter().chain(cases).map(|condition| Test { class, condition }));
    }
    tests.push(Test { class: section.default, condition: Condition::Always });
    tests
}

impl Condition<'_> {
    /// A test of a key that the packet lacks gives `if_unknown`.
    pub fn holds(&self, packet: &Packet, mask: u32, if_unknown: bool) -> bool {
        fn key<W, V>(wanted: Option<W>, value: Option<V>, if_unknown: bool, fits: impl Fn(W, V) -> bool) -> bool {
            wanted.is_none_or(|wanted| value.map_or(if_unknown, |value| fits(wanted, value)))
        }
        let case = match self {
            Self::Always => return true,
            Self::Marked(wanted) => return packet.mark.map_or(if_unknown, |mark| mark & mask == *wanted),
            Self::Case(_, case) => case,
        };
        let family = packet.families().next();
        let is_proto = |wanted: u8, proto| match proto {
            Proto::Number(number) => number == wanted,
            Proto::Icmp => family.or(case.family).unwrap_or(Family::V4).icmp() == wanted,
        };
        let in_range = |range: Range, value: u16| (range.low..=range.high).contains(&value);
        let ports = |ranges: &[Range], port: Option<u16>| {
            ranges.is_empty() || port.map_or(if_unknown, |port| ranges.iter().any(|range| in_range(*range, port)))
        };
        let in_network = |network: IpNet, address: IpAddr| network.contains(&address);
        key(case.family, family, if_unknown, |wanted, family| wanted == family)
            && key(case.proto, packet.proto, if_unknown, is_proto)
            && key(case.src, packet.src, if_unknown, in_network)
            && key(case.dst, packet.dst, if_unknown, in_network)
            && ports(&case.sport, packet.sport)
            && ports(&case.dport, packet.dport)
            && key(case.from.as_ref(), packet.from.as_ref(), if_unknown && packet.user.is_none(), |a, b| a == b)
            && key(case.to.as_ref(), packet.to.as_ref(), if_unknown, |a, b| a == b)
            && key(case.user, packet.user, if_unknown && packet.from.is_none(), |a, b| a == b)
            && key(case.dscp, packet.dscp, if_unknown, |a, b| a == b)
            && key(case.length, packet.length, if_unknown, in_range)
            && key(case.tcp, packet.tcp, if_unknown, |wanted, kind| Some(wanted) == kind)
            && key(case.conn_bytes, packet.conn_bytes, if_unknown, |least, bytes| bytes >= least)
    }
}

/// Gives the packet the keys that every packet has a likely value for. The others stay out, and
/// so satisfy no test.
pub fn completed(packet: &Packet, full_length: u16) -> Packet {
    let is_icmpv6 = packet.proto == Some(Proto::Number(Family::V6.icmp()));
    let family = packet.families().next().unwrap_or(if is_icmpv6 { Family::V6 } else { Family::V4 });
    let looks_like_tcp = packet.tcp.is_some() || packet.sport.or(packet.dport).is_some();
    let proto = packet.proto.or(looks_like_tcp.then_some(Proto::Number(TCP)));
    // With the options that Linux sends.
    let length = match packet.tcp.flatten() {
        Some(TcpKind::Syn) => family.header_length() + 40,
        Some(TcpKind::Ack) => family.header_length() + 32,
        None => full_length,
    };
    Packet {
        family: Some(family),
        proto,
        dscp: packet.dscp.or(Some(0)),
        length: packet.length.or(Some(length)),
        tcp: packet.tcp.or((proto == Some(Proto::Number(TCP))).then_some(None)),
        ..packet.clone()
    }
}

/// The flags tell a source from a destination.
#[derive(PartialEq, Eq, Hash)]
enum Key {
    Network(bool, IpNet),
    Port(bool, u16),
    User(u32),
    Mark(u32),
    None,
}

/// Tests filed under one value that their packets must have, so that thousands of packets can be
/// tried against thousands of classes.
pub struct Classifier<'a> {
    pub tests: Vec<Test<'a>>,
    filed: HashMap<Key, Vec<usize>>,
    prefix_lengths: BTreeSet<u8>,
    mask: u32,
}

impl<'a> Classifier<'a> {
    pub fn new(subject: &Subject<'a>) -> Self {
        let tests = tests(subject.section);
        let (mut filed, mut prefix_lengths) = (HashMap::<Key, Vec<usize>>::new(), BTreeSet::new());
        for (place, test) in tests.iter().enumerate() {
            for key in keys(test.condition) {
                if let Key::Network(_, network) = key {
                    prefix_lengths.insert(network.prefix_len());
                }
                filed.entry(key).or_default().push(place);
            }
        }
        Self { tests, filed, prefix_lengths, mask: subject.policy.mark_mask }
    }

    /// The place among the tests of the first that a `completed` packet satisfies.
    pub fn first_match(&self, packet: &Packet) -> usize {
        let mut keys = vec![Key::None];
        for (is_source, address, port) in [(true, packet.src, packet.sport), (false, packet.dst, packet.dport)] {
            let networks = self.prefix_lengths.iter().filter_map(|length| IpNet::new(address?, *length).ok());
            keys.extend(networks.map(|network| Key::Network(is_source, network.trunc())));
            keys.extend(port.map(|port| Key::Port(is_source, port)));
        }
        keys.extend(packet.user.map(Key::User));
        keys.extend(packet.mark.map(|mark| Key::Mark(mark & self.mask)));
        let holds = |place: &usize| self.tests[*place].condition.holds(packet, self.mask, false);
        let firsts = keys.iter().filter_map(|key| self.filed.get(key)?.iter().copied().find(holds));
        firsts.min().unwrap_or(self.tests.len() - 1)
    }
}

fn keys(condition: Condition) -> Vec<Key> {
    let case = match condition {
        Condition::Case(_, case) => case,
        Condition::Marked(mark) => return vec![Key::Mark(mark)],
        Condition::Always => return vec![Key::None],
    };
    let network = [(true, case.src), (false, case.dst)]
        .into_iter()
        .filter_map(|(is_source, network)| Some((is_source, network?)))
        .max_by_key(|(_, network)| network.prefix_len());
    let (is_source, ranges) = if case.dport.is_empty() { (true, &case.sport) } else { (false, &case.dport) };
    let ports: Vec<Key> = (ranges.iter().flat_map(|range| range.low..=range.high))
        .take(MOST_PORTS_FILED + 1)
        .map(|port| Key::Port(is_source, port))
        .collect();
    let has_few_ports = (1..=MOST_PORTS_FILED).contains(&ports.len());
    match network {
        Some((is_source, network)) if !has_few_ports || network.prefix_len() == network.max_prefix_len() => {
            vec![Key::Network(is_source, network)]
        }
        _ if has_few_ports => ports,
        _ => vec![case.user.map_or(Key::None, Key::User)],
    }
}
