//! Finds the first of thousands of cases that a packet satisfies.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::{Case, Field, Interval, Packet, Values};

/// A field, how many low bits of its value are ignored, and the others.
type Block = (Field, u32, u128);

/// Each case is filed under the blocks that hold its values for one field.
#[derive(Default)]
pub struct CaseIndex<'a> {
    cases: Vec<&'a Case>,
    filed: HashMap<Block, Vec<usize>>,
    sizes: BTreeSet<(Field, u32)>,
    unfiled: Vec<usize>,
}

fn blocks(field: Field, values: &Values) -> impl Iterator<Item = Block> {
    values.intervals().iter().map(move |(low, high): &Interval| {
        let ignored = u128::BITS - (low ^ high).leading_zeros();
        (field, ignored, low.unbounded_shr(ignored))
    })
}

impl<'a> CaseIndex<'a> {
    pub fn push(&mut self, case: &'a Case) {
        let place = self.cases.len();
        self.cases.push(case);
        // The least crowded field is the one that tells this case from the others.
        let crowd = |(field, values): &(Field, &Values)| -> usize {
            blocks(*field, values).map(|block| 1 + self.filed.get(&block).map_or(0, Vec::len)).sum()
        };
        let required = case.tests().filter(|(_, test)| !test.negated).map(|(field, test)| (field, &test.values));
        let Some((field, values)) = required.min_by_key(crowd) else { return self.unfiled.push(place) };
        for block in blocks(field, values) {
            self.sizes.insert((field, block.1));
            self.filed.entry(block).or_default().push(place);
        }
    }

    /// Its place among those pushed, and the case.
    pub fn first(&self, packet: &Packet) -> Option<(usize, &'a Case)> {
        let list = |&(field, ignored): &(Field, u32)| {
            self.filed.get(&(field, ignored, packet.value(field)?.unbounded_shr(ignored)))
        };
        let lists = self.sizes.iter().filter_map(list).chain([&self.unfiled]);
        let place = lists.filter_map(|places| places.iter().find(|place| self.cases[**place].holds(packet))).min()?;
        Some((*place, self.cases[*place]))
    }
}
