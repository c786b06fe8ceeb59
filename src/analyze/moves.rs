//! The traffic that two policies give to different classes.
//!
//! The space of packets is halved until one test of each policy takes a whole part. A part is
//! dropped as soon as it meets only tests that both policies have in the same order, so the work
//! follows the size of the edit.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use serde::Serialize;

use super::Subject;
use super::classify::{self, Condition};
use super::region::{Axis, Bounds, Region};
use crate::policy::{Family, Packet};

/// Some pairs of policies cut the space into exponentially many parts, so the search may look at
/// each test only so often.
const WORK_FOR_EACH_TEST: usize = 300;
const LEAST_WORK: usize = 2_000_000;

#[derive(Serialize)]
pub struct Move {
    pub from: String,
    pub to: String,
    /// As arguments for `explain`.
    pub example: String,
}

struct Rule<'a> {
    class: &'a str,
    bounds: Bounds,
    /// Its place on its own side.
    place: usize,
    /// The other side has it too, in the same order among the stable rules.
    stable: bool,
}

type Rules<'a> = [Vec<&'a Rule<'a>>; 2];

/// One move for each pair of classes, and whether those are known to be all.
pub fn between(old: &Subject, new: &Subject) -> (Vec<Move>, bool) {
    let tests = [old, new].map(|subject| (subject, classify::tests(subject.section)));
    let cases = tests.iter().flat_map(|(_, tests)| tests).filter_map(|test| match test.condition {
        Condition::Case(_, case) => Some(case),
        _ => None,
    });
    let mut interfaces: Vec<&str> =
        cases.flat_map(|case| [&case.from, &case.to]).flatten().map(String::as_str).collect();
    interfaces.sort();
    interfaces.dedup();

    let [mut before, mut after] = tests.each_ref().map(|(subject, tests)| {
        let rule = |(place, test): (usize, &classify::Test)| Rule {
            class: subject.name(test.class),
            bounds: Bounds::of(test.condition, &interfaces),
            place,
            stable: false,
        };
        tests.iter().enumerate().map(rule).collect::<Vec<_>>()
    });
    for (earlier, later) in common_order(&before, &after) {
        before[earlier].stable = true;
        after[later].stable = true;
    }

    let mut search = Search {
        interfaces: &interfaces,
        full_length: new.full_length(),
        work_left: LEAST_WORK.max(WORK_FOR_EACH_TEST * (before.len() + after.len())),
        seen: HashSet::new(),
        found: BTreeMap::new(),
    };
    let rules = [before.iter().collect(), after.iter().collect()];
    Family::BOTH.into_iter().for_each(|family| search.visit(Region::whole(family), &rules));

    let mut found: Vec<_> = search.found.into_iter().collect();
    found.sort_by_key(|(_, (places, _))| *places);
    let moves = found.into_iter().map(|((from, to), (_, example))| Move {
        from: from.into(),
        to: to.into(),
        example: example.to_string(),
    });
    (moves.collect(), search.work_left > 0)
}

/// The places, on each side, of a longest sequence of rules that both sides have.
fn common_order(old: &[Rule], new: &[Rule]) -> Vec<(usize, usize)> {
    let places: HashMap<_, usize> = old.iter().rev().map(|rule| ((rule.class, &rule.bounds), rule.place)).collect();
    let pairs: Vec<(usize, usize)> =
        new.iter().filter_map(|rule| Some((*places.get(&(rule.class, &rule.bounds))?, rule.place))).collect();
    // Patience sorting: `ends[n]` is the pair that ends the best rising sequence of n + 1.
    let (mut ends, mut previous) = (Vec::<usize>::new(), Vec::new());
    for (index, (place, _)) in pairs.iter().enumerate() {
        let length = ends.partition_point(|end| pairs[*end].0 < *place);
        previous.push(length.checked_sub(1).map(|shorter| ends[shorter]));
        match ends.get_mut(length) {
            Some(end) => *end = index,
            None => ends.push(index),
        }
    }
    std::iter::successors(ends.last().copied(), |index| previous[*index]).map(|index| pairs[index]).collect()
}

struct Search<'a> {
    interfaces: &'a [&'a str],
    full_length: u16,
    work_left: usize,
    /// Digests of the parts visited.
    seen: HashSet<u64>,
    /// By the old and the new class.
    found: BTreeMap<(&'a str, &'a str), Found>,
}

/// The places of the new and the old rule, and a packet that they take.
type Found = ((usize, usize), Packet);

impl<'a> Search<'a> {
    fn visit(&mut self, region: Region, candidates: &Rules<'a>) {
        self.work_left = self.work_left.saturating_sub(candidates[0].len() + candidates[1].len());
        if self.work_left == 0 {
            return;
        }
        let rules = candidates.each_ref().map(|rules| deciding(&region, rules));
        let all = || rules.iter().flatten();
        if all().all(|rule| rule.stable) || all().all(|rule| rule.class == rules[0][0].class) {
            return;
        }
        if let [[old], [new]] = rules.each_ref().map(Vec::as_slice) {
            return self.record(&region, old, new);
        }
        // Below rules that both sides start with, one pair of classes needs only one example.
        let shared = rules[0].iter().zip(&rules[1]).take_while(|(old, new)| old.stable && new.stable).count();
        if let [[old], [new]] = rules.each_ref().map(|rules| &rules[shared..])
            && self.found.contains_key(&(old.class, new.class))
        {
            return;
        }
        if !self.seen.insert(digest(&region, &rules)) {
            return;
        }
        // An edited rule's axes come first, since everything outside it can then be dropped.
        let open_axis = |rule: &&Rule| region.open_axes(&rule.bounds).next();
        let axis = all().filter(|rule| !rule.stable).find_map(open_axis).or_else(|| all().find_map(open_axis));
        if let Some(axis) = axis {
            region.split(axis, middle_cut(&region, axis, &rules)).into_iter().for_each(|half| self.visit(half, &rules));
        }
    }

    fn record(&mut self, region: &Region, old: &'a Rule, new: &'a Rule) {
        let Some(example) = region.example([&old.bounds, &new.bounds], self.interfaces, self.full_length) else {
            return;
        };
        let key = (old.class, new.class);
        if self.found.get(&key).is_none_or(|(_, known)| example.given().len() < known.given().len()) {
            self.found.insert(key, ((new.place, old.place), example));
        }
    }
}

/// The rules that take some of the region, up to the first that takes all that is left.
fn deciding<'a>(region: &Region, rules: &[&'a Rule<'a>]) -> Vec<&'a Rule<'a>> {
    let mut deciding = Vec::new();
    for rule in rules.iter().filter(|rule| region.meets(&rule.bounds)) {
        deciding.push(*rule);
        if region.open_axes(&rule.bounds).next().is_none() {
            break;
        }
    }
    deciding
}

/// The same for two parts that the same rules cut up in the same way, such as the gaps between
/// many addresses.
fn digest(region: &Region, rules: &Rules) -> u64 {
    let mut hasher = DefaultHasher::new();
    // These decide whether an example can exist.
    let mut axes = 1 << Axis::Family as u32 | 1 << Axis::Length as u32;
    for side in rules {
        side.len().hash(&mut hasher);
        for rule in side {
            rule.place.hash(&mut hasher);
            axes = region.open_axes(&rule.bounds).fold(axes, |axes, axis| axes | 1 << axis as u32);
        }
    }
    region.0.iter().enumerate().filter(|(axis, _)| axes >> axis & 1 == 1).for_each(|part| part.hash(&mut hasher));
    hasher.finish()
}

/// The median of the places on an axis, inside the region, where some rule starts or stops.
fn middle_cut(region: &Region, axis: Axis, rules: &Rules) -> u128 {
    let (low, high) = region.on(axis);
    let on_axis = rules.iter().flatten().flat_map(|rule| &rule.bounds.0).filter(|(own, _)| *own == axis);
    let mut cuts: Vec<u128> = (on_axis.flat_map(|(_, intervals)| region.overlapping(axis, intervals)))
        .flat_map(|(start, end)| [(*start > low).then_some(*start), (*end < high).then(|| end + 1)])
        .flatten()
        .collect();
    let middle = cuts.len() / 2;
    *cuts.select_nth_unstable(middle).1
}
