//! Finds `match` entries that can never decide, because earlier ones take all their packets.

use std::collections::{BTreeSet, HashMap};

use ipnet::IpNet;

use super::{Case, ClassSpec, Family, Match, Range, Section};
use crate::diagnostic::{Code, Diagnostics};

/// A case with more ports than this is filed under none.
const MOST_PORTS_FILED: usize = 64;
/// Bounds the work for one look-up in a policy that the index does not thin out.
const MOST_COMPARED: usize = 2_000;

pub fn report(section: &Section, problems: &mut Diagnostics) {
    let mut earlier = Index::default();
    for class in &section.classes {
        for entry in &class.matches {
            let covers: Option<Vec<Earlier>> =
                entry.cases.iter().flat_map(pieces).map(|piece| earlier.cover(&piece)).collect();
            // A wider entry before `per_host` is how single hosts are excepted from it.
            if let Some([first, ..]) = covers.as_deref()
                && !class.per_host
            {
                let message =
                    format!("this match of `{}` is hidden: `{}` takes its packets first", class.name, first.class.name);
                problems
                    .warn(Code::HiddenMatch, entry.span, message, "move the narrower class up, or remove the entry")
                    .see(first.entry.span, "matched here first");
            }
            entry.cases.iter().for_each(|case| earlier.add(Earlier { class, entry, case }));
        }
    }
}

/// Splits a case by family and port, since several entries can hide it between them.
fn pieces(case: &Case) -> Vec<Case> {
    let split = |ports: &[Range]| -> Vec<Vec<Range>> {
        if (2..=16).contains(&ports.len()) {
            ports.iter().map(|range| vec![*range]).collect()
        } else {
            vec![ports.to_vec()]
        }
    };
    let mut pieces = Vec::new();
    for family in Family::BOTH.into_iter().filter(|family| case.family.is_none_or(|own| own == *family)) {
        for sport in split(&case.sport) {
            pieces.extend(split(&case.dport).into_iter().map(|dport| Case {
                family: Some(family),
                sport: sport.clone(),
                dport,
                ..case.clone()
            }));
        }
    }
    pieces
}

#[derive(Clone, Copy)]
struct Earlier<'a> {
    class: &'a ClassSpec,
    entry: &'a Match,
    case: &'a Case,
}

/// The flags tell a source from a destination.
type Key = (Option<(bool, IpNet)>, Option<(bool, u16)>, Option<u32>);

/// Earlier cases by one address, one port and the user, which keeps the search near linear.
#[derive(Default)]
struct Index<'a> {
    cases: HashMap<Key, Vec<Earlier<'a>>>,
    prefix_lengths: BTreeSet<u8>,
}

fn addresses(case: &Case) -> impl Iterator<Item = (bool, IpNet)> {
    [(true, case.src), (false, case.dst)].into_iter().filter_map(|(is_source, network)| Some((is_source, network?)))
}

impl<'a> Index<'a> {
    fn add(&mut self, earlier: Earlier<'a>) {
        let case = earlier.case;
        let address = addresses(case).max_by_key(|(_, network)| network.prefix_len());
        self.prefix_lengths.extend(address.map(|(_, network)| network.prefix_len()));
        let (is_source, ranges) = if case.dport.is_empty() { (true, &case.sport) } else { (false, &case.dport) };
        let mut ports: Vec<_> = ranges
            .iter()
            .flat_map(|range| range.low..=range.high)
            .take(MOST_PORTS_FILED + 1)
            .map(|port| Some((is_source, port)))
            .collect();
        if ports.is_empty() || ports.len() > MOST_PORTS_FILED {
            ports = vec![None];
        }
        for port in ports {
            self.cases.entry((address, port, case.user)).or_default().push(earlier);
        }
    }

    fn cover(&self, case: &Case) -> Option<Earlier<'a>> {
        let supernets = addresses(case).flat_map(|(is_source, network)| {
            let lengths = self.prefix_lengths.range(..=network.prefix_len());
            lengths.filter_map(move |length| Some((is_source, IpNet::new(network.addr(), *length).ok()?.trunc())))
        });
        let ports = [(true, &case.sport), (false, &case.dport)]
            .into_iter()
            .filter_map(|(is_source, ranges)| Some((is_source, ranges.first()?.low)));
        let ports: Vec<_> = ports.map(Some).chain([None]).collect();
        let users: Vec<_> = case.user.map(Some).into_iter().chain([None]).collect();
        let (ports, users) = (&ports, &users);
        let keys = supernets.map(Some).chain([None]).flat_map(|address| {
            ports.iter().flat_map(move |port| users.iter().map(move |user| (address, *port, *user)))
        });
        keys.filter_map(|key| self.cases.get(&key))
            .flatten()
            .take(MOST_COMPARED)
            .find(|earlier| earlier.case.covers(case))
            .copied()
    }
}
