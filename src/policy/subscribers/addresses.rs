//! Which circuit each address belongs to: the one with its longest prefix.

use ipnet::IpNet;

use super::MOST_ERRORS;
use super::circuits::Circuit;
use crate::diagnostic::Code;
use crate::matching::syntax::show_network;
use crate::matching::{Case, Family, Field, Interval, Item, Values};
use crate::model::Direction;
use crate::policy::reader::Reader;
use crate::policy::{At, Match};

/// One for each circuit that has an address. No two have a packet in common.
pub fn matches(circuits: &[Circuit], direction: Direction, reader: &mut Reader) -> Vec<Option<Match>> {
    let Some(owned) = owned(circuits, reader) else { return Vec::new() };
    let field = if direction == Direction::Uplink { Field::Src } else { Field::Dst };
    let entry = |(circuit, owned): (&Circuit, [Vec<Interval>; 2])| {
        let of_family = |(family, own)| Case::of_family(family).and(field, Values::from_iter(own));
        let cases = Vec::from_iter(Family::BOTH.into_iter().zip(owned).filter_map(of_family));
        if cases.is_empty() {
            let message = format!("no packet can reach `{}`, which has no address of its own", circuit.name.value);
            reader.problems.warn(Code::UnusedClass, circuit.name.span, message, "give it one, or remove its row");
            return None;
        }
        let mut networks = Vec::from_iter(circuit.networks.iter().map(|network| network.value));
        networks.sort();
        networks.dedup();
        let list = Vec::from_iter(networks.iter().copied().map(show_network)).join(", ");
        let list = if networks.len() > 1 { format!("[{list}]") } else { list };
        Some(Match { span: circuit.name.span, text: format!("{{{}: {list}}}", field.name()), cases })
    };
    circuits.iter().zip(owned).map(entry).collect()
}

/// For each circuit and family.
fn owned(circuits: &[Circuit], reader: &mut Reader) -> Option<Vec<[Vec<Interval>; 2]>> {
    let listed = circuits.iter().enumerate().flat_map(|(owner, own)| own.networks.iter().map(move |at| (*at, owner)));
    let mut all: Vec<(At<IpNet>, usize)> = listed.collect();
    all.sort_by_key(|(network, _)| (network.value, network.span));
    all.dedup_by_key(|(network, owner)| (network.value, *owner));

    let errors_before = reader.problems.errors();
    for pair in all.windows(2).filter(|pair| pair[0].0.value == pair[1].0.value).take(MOST_ERRORS) {
        let [one, other] = [0, 1].map(|side| &circuits[pair[side].1].name.value);
        let message = format!("{} is in two circuits, `{one}` and `{other}`", show_network(pair[0].0.value));
        let fix = "remove it from one of them, or give both rows one Circuit ID";
        reader.problems.error(Code::DuplicateName, pair[1].0.span, message, fix).see(pair[0].0.span, "first here");
    }
    // Sorted so, a prefix comes just before those inside it.
    let (mut holes, mut enclosing) = (vec![Vec::new(); all.len()], Vec::<usize>::new());
    for (index, (network, _)) in all.iter().enumerate() {
        while enclosing.pop_if(|outer| !all[*outer].0.value.contains(&network.value)).is_some() {}
        enclosing.last().into_iter().for_each(|outer| holes[*outer].push(Item::network(network.value).interval()));
        enclosing.push(index);
    }
    let mut owned = vec![[Vec::new(), Vec::new()]; circuits.len()];
    for ((network, owner), holes) in all.into_iter().zip(holes) {
        let left = Values::from(Item::network(network.value).interval()).without(&Values::from_iter(holes));
        owned[owner][Family::of(network.value) as usize].extend(left.intervals());
    }
    (reader.problems.errors() == errors_before).then_some(owned)
}
