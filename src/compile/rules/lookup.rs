//! Hashed look-up for long runs of classes that match by address alone.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashSet};

use ipnet::IpNet;

use super::classify::{self, Test};
use super::writer::{Action, Guard, Outcome, Probe, Writer};
use crate::compile::Context;
use crate::model::{Direction, Handle};
use crate::policy::{Case, Family};

/// Below this many addresses, rules are as quick and easier to read.
const SHORTEST_HASHED: usize = 32;

pub struct Run<'a> {
    pub tests: &'a [Test<'a>],
    pub hashed: bool,
}

/// Whether it is the source, and the prefix, of a test that looks at nothing else.
fn lone_address(test: &Test) -> Option<(bool, IpNet)> {
    let case = test.case?;
    let rest = Case { family: None, src: None, dst: None, ..case.clone() };
    match (case.src, case.dst) {
        (Some(network), None) | (None, Some(network)) if rest == Case::default() => Some((case.src.is_some(), network)),
        _ => None,
    }
}

/// Cuts the tests into runs, keeping their order.
pub fn split<'a>(tests: &'a [Test<'a>]) -> Vec<Run<'a>> {
    let side = |test: &Test| lone_address(test).map(|(is_source, _)| is_source);
    let stretches: Vec<&[Test]> = tests.chunk_by(|a, b| side(a) == side(b)).collect();
    // A long stretch on one side stands alone; short ones, as `host` gives, join up.
    let is_short = |stretch: &[Test]| side(&stretch[0]).is_some() && stretch.len() < SHORTEST_HASHED;
    let mut runs: Vec<Run> = Vec::new();
    let mut start = 0;
    for joined in stretches.chunk_by(|a, b| is_short(a) && is_short(b)) {
        let end = start + joined.iter().map(|stretch| stretch.len()).sum::<usize>();
        let hashed = side(&tests[start]).is_some() && end - start >= SHORTEST_HASHED;
        match runs.last_mut() {
            Some(last) if !hashed && !last.hashed => last.tests = &tests[start - last.tests.len()..end],
            _ => runs.push(Run { tests: &tests[start..end], hashed }),
        }
        start = end;
    }
    runs
}

/// Writes the sets of the section's `number`th hashed run, and their look-ups into `chains`.
/// Returns whether some packets still go through rules.
pub fn write(writer: &mut Writer, context: &Context, tests: &[Test], number: usize, chains: &[(&str, bool)]) -> bool {
    let is_uplink = context.section.direction == Direction::Uplink;
    let letter = if is_uplink { 'U' } else { 'D' };
    let addresses = reachable(tests);
    let two_sided = addresses.iter().any(|(is_source, ..)| *is_source != addresses[0].0);

    // Each side, family and prefix length has a map and, if two-sided, a set of its keys.
    let mut sets: BTreeMap<(Reverse<u8>, Family, bool), [String; 2]> = BTreeMap::new();
    for (is_source, network, class) in addresses {
        let (family, length) = (Family::of(network), network.prefix_len());
        let [map, keys] = sets.entry((Reverse(length), family, is_source)).or_insert_with(|| {
            ["", "k"].map(|suffix| {
                writer.name(&format!(
                    "{letter}{number}{}{}-{length}{suffix}",
                    if is_source { 's' } else { 'd' },
                    &family.name()[3..]
                ))
            })
        });
        let ids = context.ids[class];
        let class = is_uplink.then_some(Handle::new(context.handle(), ids.minor));
        writer.element(
            map,
            network,
            Some(Outcome {
                mark: ids.mark.unwrap_or(0),
                class,
                chain: writer.name(&format!("{letter}-{:x}", ids.minor)),
            }),
        );
        if two_sided {
            writer.element(keys, network, None);
        }
    }

    for (chain, reversed) in chains {
        let probes = |which: usize| {
            sets.iter().map(move |((Reverse(length), family, is_source), names)| Probe {
                set: &names[which],
                family: *family,
                is_source: is_source != reversed,
                prefix_length: *length,
            })
        };
        let only = |family| Case { family: Some(family), ..Case::default() };
        // With both ends in the run, only the file's order can tell which class comes first.
        if two_sided {
            let in_turn = format!("{chain}{number}");
            classify::in_turn(writer, context, tests, &in_turn, *reversed);
            for source in probes(1).filter(|probe| probe.is_source) {
                for destination in probes(1).filter(|probe| !probe.is_source && probe.family == source.family) {
                    writer.rule(
                        chain,
                        &only(source.family),
                        &[Guard::InSet(source), Guard::InSet(destination)],
                        Action::Goto(&in_turn),
                        None,
                    );
                }
            }
        }
        probes(0)
            .for_each(|probe| writer.rule(chain, &only(probe.family), &[], Action::LookUp(probe, is_uplink), None));
    }
    two_sided
}

/// Drops each prefix that lies inside an earlier one. Among the rest, the longest that holds an
/// address is also the first.
fn reachable(tests: &[Test]) -> Vec<(bool, IpNet, usize)> {
    let mut seen = HashSet::new();
    let mut lengths = BTreeSet::new();
    let mut kept = Vec::new();
    for (test, (is_source, network)) in tests.iter().filter_map(|test| Some((test, lone_address(test)?))) {
        let mut supernets =
            lengths.range(..=network.prefix_len()).filter_map(|length| IpNet::new(network.addr(), *length).ok());
        if !supernets.any(|supernet| seen.contains(&(is_source, supernet.trunc()))) {
            seen.insert((is_source, network));
            lengths.insert(network.prefix_len());
            kept.push((is_source, network, test.class));
        }
    }
    kept
}
