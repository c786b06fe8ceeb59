//! Hashed look-up for long runs of classes that match by address alone.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashSet};

use ipnet::IpNet;

use super::classify::{self, Turn};
use super::writer::{Treatment, Writer};
use crate::compile::Context;
use crate::matching::{Case, Family, Field, Syntax, Values, syntax};
use crate::model::{Direction, Effect, Guard, Handle, Probe};

/// Below this many addresses, rules are as quick and easier to read.
const SHORTEST_HASHED: usize = 32;

pub struct Run<'a> {
    pub turns: &'a [Turn],
    pub hashed: bool,
}

/// The end and the addresses of a case that looks at nothing else.
pub fn lone_address(case: &Case) -> Option<(Field, &Values)> {
    let mut tests = case.tests().filter(|(field, _)| *field != Field::Family);
    let (field, test) = tests.next().filter(|_| tests.next().is_none())?;
    (field.syntax() == Syntax::Address && !test.negated).then_some((field, &test.values))
}

/// Cuts the turns into runs, keeping their order.
pub fn split(turns: &[Turn]) -> Vec<Run<'_>> {
    let side = |turn: &Turn| Some(lone_address(turn.case.as_ref()?)?.0);
    let size = |turns: &[Turn]| turns.iter().flat_map(|turn| &turn.case).map(Case::size).sum::<usize>();
    let stretches: Vec<&[Turn]> = turns.chunk_by(|a, b| side(a) == side(b)).collect();
    // A long stretch on one side stands alone; short ones, as `host` gives, join up.
    let is_short = |stretch: &[Turn]| side(&stretch[0]).is_some() && size(stretch) < SHORTEST_HASHED;
    let mut runs: Vec<Run> = Vec::new();
    let mut start = 0;
    for joined in stretches.chunk_by(|a, b| is_short(a) && is_short(b)) {
        let end = start + joined.iter().map(|stretch| stretch.len()).sum::<usize>();
        let hashed = side(&turns[start]).is_some() && size(&turns[start..end]) >= SHORTEST_HASHED;
        match runs.last_mut() {
            Some(last) if !hashed && !last.hashed => last.turns = &turns[start - last.turns.len()..end],
            _ => runs.push(Run { turns: &turns[start..end], hashed }),
        }
        start = end;
    }
    runs
}

/// Writes the sets of the section's `number`th hashed run, and their look-ups into `chains`.
/// Returns whether some packets still go through rules.
pub fn write(writer: &mut Writer, context: &Context, turns: &[Turn], number: usize, chains: &[(&str, bool)]) -> bool {
    let is_uplink = context.section.direction == Direction::Uplink;
    let letter = if is_uplink { 'U' } else { 'D' };
    let addresses = reachable(turns);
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
            Some(Treatment {
                mark: ids.mark.unwrap_or(0),
                class,
                chain: writer.name(&format!("{letter}-{:x}", ids.minor)),
            }),
        );
        if two_sided {
            writer.element(keys, network, None);
        }
    }

    let holds_prefixes = writer.abilities().elements_mark;
    for (chain, reversed) in chains {
        let probes = |which: usize| {
            sets.iter().map(move |((Reverse(length), family, is_source), names)| {
                let field = if is_source != reversed { Field::Src } else { Field::Dst };
                let cut = Some(*length).filter(|length| !holds_prefixes && *length < family.address_bits());
                (*family, Probe { set: names[which].clone(), field, cut })
            })
        };
        // With both ends in the run, only the file's order can tell which class comes first.
        if two_sided {
            let in_turn = format!("{chain}{number}");
            classify::in_turn(writer, context, turns, &in_turn, *reversed);
            for (family, source) in probes(1).filter(|(_, probe)| probe.field == Field::Src) {
                for (_, destination) in probes(1).filter(|(own, probe)| *own == family && probe.field == Field::Dst) {
                    let guards = [source.clone(), destination].map(Guard::InSet);
                    writer.rule(chain, &Case::of_family(family), &guards, Effect::Goto(in_turn.clone()), None);
                }
            }
        }
        probes(0).for_each(|(family, probe)| writer.look_up(chain, family, probe, is_uplink));
    }
    two_sided
}

/// Each prefix, with whether it is a source and its class, unless it lies inside an earlier one.
/// Among those, the longest that holds an address is also the first.
fn reachable(turns: &[Turn]) -> Vec<(bool, IpNet, usize)> {
    let mut seen = HashSet::new();
    let mut lengths = BTreeSet::new();
    let mut kept = Vec::new();
    for (class, case) in turns.iter().filter_map(|turn| Some((turn.class, turn.case.as_ref()?))) {
        let Some(((field, addresses), family)) = lone_address(case).zip(case.family()) else { continue };
        for network in addresses.blocks().filter_map(|block| syntax::network(family, block)) {
            let mut supernets =
                lengths.range(..=network.prefix_len()).filter_map(|length| IpNet::new(network.addr(), *length).ok());
            if !supernets.any(|supernet| seen.contains(&(field, supernet.trunc()))) {
                seen.insert((field, network));
                lengths.insert(network.prefix_len());
                kept.push((field == Field::Src, network, class));
            }
        }
    }
    kept
}
