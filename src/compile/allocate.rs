//! Class ids and marks.
//!
//! They come from a hash of the class's name, so they do not depend on its place in the file,
//! and mostly come out the same with no records. The records settle the collisions.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use foldhash::{HashMap, HashSet};

use super::{Carrier, Context, queues};
use crate::model::names::{self, CLASS_MINORS, DEFAULT_MINOR, LINK_MINOR};
use crate::model::{Label, Tree};
use crate::policy::{ClassSpec, Section};

#[derive(Clone, Copy, Default)]
pub struct Ids {
    pub minor: u16,
    pub queue: u8,
    pub mark: Option<u32>,
}

pub fn ids(
    section: &Section,
    carrier: Carrier,
    shapers: u8,
    mask: u32,
    named_marks: &BTreeSet<u32>,
    earlier: Option<&Tree>,
) -> Vec<Ids> {
    let queues = queues::assign(section, shapers, earlier);
    let mut ids = Vec::from_iter(queues.into_iter().map(|queue| Ids { queue, ..Ids::default() }));
    if section.grammar.has_classes() || section.has_tins() {
        let earlier = earlier.into_iter().flat_map(|tree| tree.classes.iter());
        let by_name: HashMap<&str, &Label> = earlier.map(|label| (label.name.as_str(), label)).collect();
        assign_minors(&mut ids, section, &by_name);
        match carrier.uses_marks() {
            true => assign_marks(&mut ids, section, mask, named_marks, &by_name, carrier.is_filtered()),
            false => section.leaves().for_each(|(index, class)| ids[index].mark = class.mark.map(|mark| mark.value)),
        }
    }
    ids
}

/// The minor of the kernel class above `class`.
pub fn parent_minor(class: &ClassSpec, ids: &[Ids]) -> u16 {
    class.parent.map_or(if class.separate { 0 } else { LINK_MINOR }, |parent| ids[parent].minor)
}

/// The kernel can neither move a class nor give a leaf children without a gap, so such a class
/// gets a new id, and is built beside its old self.
fn assign_minors(ids: &mut [Ids], section: &Section, earlier: &HashMap<&str, &Label>) {
    let classes = &section.classes;
    let mut kept = vec![false; classes.len()];
    for (index, class) in classes.iter().enumerate() {
        let Some(label) = earlier.get(class.name.as_str()).filter(|label| CLASS_MINORS.contains(&label.minor)) else {
            continue;
        };
        let same_parent = label.parent.as_ref() == class.parent.map(|parent| &classes[parent].name)
            && class.parent.map_or(label.queue == ids[index].queue, |parent| kept[parent]);
        if same_parent && (label.leaf, label.separate) == (class.leaf, class.separate) && index != section.default {
            kept[index] = true;
            ids[index].minor = label.minor;
        }
    }
    let range = u64::from(*CLASS_MINORS.start())..=u64::from(*CLASS_MINORS.end());
    let in_use = ids.iter().filter(|ids| ids.minor != 0).map(|ids| ids.minor.into()).collect();
    let mut pool = Pool::new(
        range,
        in_use,
        earlier.values().map(|label| label.minor.into()),
        kept.iter().filter(|kept| !**kept).count(),
    );

    // By name within each level, so that file order cannot decide a collision.
    let depth = |index: usize| std::iter::successors(Some(index), |index| classes[*index].parent).count();
    let mut new: Vec<usize> = (0..classes.len()).filter(|index| !kept[*index]).collect();
    new.sort_by_cached_key(|index| (depth(*index), &classes[*index].name));
    for index in new {
        let class = &classes[index];
        ids[index].minor = match index == section.default {
            true => DEFAULT_MINOR,
            false => pool.take(&format!("{}/{}/{}", parent_minor(class, ids), class.leaf, class.name)) as u16,
        };
    }
}

fn assign_marks(
    ids: &mut [Ids],
    section: &Section,
    mask: u32,
    named: &BTreeSet<u32>,
    earlier: &HashMap<&str, &Label>,
    marks_default: bool,
) {
    let gather = |mark| gather(mark, mask);

    // Where there is room, the default class has one too, so that no mark means that no rule saw the packet.
    let needed = section.leaves().filter(|(index, _)| section.needs_automatic_mark(*index)).count() + named.len();
    let has_spare = marks_default && (needed as u64) < gather(mask) && section.classes[section.default].mark.is_none();
    let is_automatic = |index| section.needs_automatic_mark(index) || (index == section.default && has_spare);
    let mut new = Vec::new();
    for (index, class) in section.leaves() {
        let before = earlier
            .get(class.name.as_str())
            .and_then(|label| label.mark)
            .filter(|mark| mark & !mask == 0 && !named.contains(mark));
        ids[index].mark = if is_automatic(index) { before } else { class.mark.map(|mark| mark.value) };
        if is_automatic(index) && before.is_none() {
            new.push((index == section.default, &class.name, index));
        }
    }
    let in_use = ids.iter().filter_map(|ids| ids.mark).chain(named.iter().copied()).map(gather).collect();
    let mut pool = Pool::new(
        1..=gather(mask).max(1),
        in_use,
        earlier.values().filter_map(|label| label.mark).map(gather),
        new.len(),
    );
    new.sort();
    for (_, name, index) in new {
        ids[index].mark = Some(spread(pool.take(name), mask));
    }
}

/// One that no class has for each key; `None` if there are too few.
pub fn spare_marks<'a>(context: &Context, keys: impl ExactSizeIterator<Item = &'a String>) -> Option<Vec<u32>> {
    let mask = context.mask;
    let taken = context.ids.iter().filter_map(|ids| ids.mark).chain(context.named_marks.iter().copied());
    let mut pool = Pool { range: 1..=gather(mask, mask), taken: taken.map(|mark| gather(mark, mask)).collect() };
    ((pool.taken.len() + keys.len()) as u64 <= pool.size())
        .then(|| keys.map(|key| spread(pool.take(key), mask)).collect())
}

fn bits(mask: u32) -> impl Iterator<Item = (usize, u32)> {
    (0..32).filter(move |bit| mask >> bit & 1 == 1).enumerate()
}

/// The number's bits in the mask's places.
pub fn spread(number: u64, mask: u32) -> u32 {
    bits(mask).fold(0, |mark, (place, bit)| mark | (number as u32 >> place & 1) << bit)
}

fn gather(mark: u32, mask: u32) -> u64 {
    bits(mask).fold(0, |number, (place, bit)| number | u64::from(mark >> bit & 1) << place)
}

struct Pool {
    range: RangeInclusive<u64>,
    taken: HashSet<u64>,
}

impl Pool {
    /// Keeps clear of `retiring` numbers where there is room: queues, counters and open
    /// connections still carry them.
    fn new(
        range: RangeInclusive<u64>,
        in_use: HashSet<u64>,
        retiring: impl Iterator<Item = u64>,
        wanted: usize,
    ) -> Self {
        let mut pool = Self { range, taken: in_use };
        let cautious: HashSet<u64> = pool.taken.iter().copied().chain(retiring).collect();
        if (cautious.len() + wanted) as u64 <= pool.size() {
            pool.taken = cautious;
        }
        pool
    }

    fn size(&self) -> u64 {
        self.range.end() - self.range.start() + 1
    }

    /// A full pool gives a number twice; validation has refused that policy.
    fn take(&mut self, key: &str) -> u64 {
        let (first, size) = (*self.range.start(), self.size());
        let start = names::hash(key) % size;
        let tries = if (self.taken.len() as u64) < size { size } else { 0 };
        (0..tries).map(|step| first + (start + step) % size).find(|number| self.taken.insert(*number)).unwrap_or(first)
    }
}
