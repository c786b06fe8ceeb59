//! From the kernel's counters to what each class is doing.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::Reading;
use crate::compile::scheduler;
use crate::journal::{Tallies, Tally};
use crate::model::names::LINK_MINOR;
use crate::model::{Handle, Label, Tree};
use crate::netlink::{Counters, Queues};
use crate::system::System;
use crate::units;

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub counters: Counters,
    /// `None` until there are two readings.
    pub bits_per_second: Option<u64>,
    /// Microseconds that the backlog takes to leave, at the present rate or at the guarantee,
    /// whichever is more. An inner class has the longest of its leaves'.
    pub delay: Option<u64>,
}

fn sum(a: Option<u64>, b: Option<u64>) -> Option<u64> {
    a.into_iter().chain(b).reduce(u64::saturating_add)
}

/// Whether the rate is within 5% of the ceiling, if both are known.
pub fn is_full(bits_per_second: Option<u64>, ceil: u64) -> Option<bool> {
    bits_per_second.filter(|_| ceil > 0).map(|now| now >= ceil / 100 * 95)
}

/// In `Tallies`, where no minor looks like it.
pub fn key_of_leaf(label: &Label) -> String {
    format!("leaf {}", label.name)
}

impl Usage {
    fn plus(self, other: Self) -> Self {
        let (a, b) = (self.counters, other.counters);
        Self {
            counters: Counters {
                bytes: a.bytes + b.bytes,
                packets: a.packets + b.packets,
                drops: a.drops + b.drops,
                ecn_marks: sum(a.ecn_marks, b.ecn_marks),
                backlog_bytes: a.backlog_bytes + b.backlog_bytes,
                backlog_packets: a.backlog_packets + b.backlog_packets,
            },
            bits_per_second: sum(self.bits_per_second, other.bits_per_second),
            delay: self.delay.max(other.delay),
        }
    }

    pub(super) fn inheriting(self, tally: Option<&Tally>) -> Self {
        let Some(&Tally { bytes, packets, drops, ecn_marks, .. }) = tally else { return self };
        let ecn_marks = Some(ecn_marks).filter(|marks| *marks > 0);
        self.plus(Self {
            counters: Counters { bytes, packets, drops, ecn_marks, ..Counters::default() },
            ..Self::default()
        })
    }
}

/// What the leaves below each inner class, and below the link, add up to; by minor.
fn sums(tree: &Tree, classes: &[Option<Usage>]) -> BTreeMap<u16, Usage> {
    let (mut below, mut sums) = (HashMap::<Option<&String>, Usage>::new(), BTreeMap::new());
    let mut counted_tins = BTreeSet::new();
    for (label, usage) in tree.classes.iter().zip(classes).rev() {
        let Some(own) = usage else { continue };
        let usage = if label.leaf { *own } else { below.remove(&Some(&label.name)).unwrap_or_default() };
        sums.extend((!label.leaf).then_some((label.minor, usage)));
        if !label.separate && label.tin.is_none_or(|tin| counted_tins.insert(tin)) {
            let total = below.entry(label.parent.as_ref()).or_default();
            *total = total.plus(usage);
        }
    }
    sums.extend(below.remove(&None).map(|link| (LINK_MINOR, link)));
    sums
}

/// Those sums and the leaves for the engine, which goes on without what cannot be read.
pub fn tallies(trees: &[&Tree]) -> Tallies {
    let Ok(mut system) = System::open() else { return Tallies::new() };
    let queues = system.queue_counters().unwrap_or_default();
    let mut of_tree = |tree: &Tree| {
        let queues = queues.get(&system.link(&tree.device).ok()?.index)?;
        let classes = of_classes(tree, &system.class_counters(&tree.device).ok()?, queues);
        let tally = |minor, Counters { bytes, packets, drops, ecn_marks, .. }| Tally {
            minor,
            bytes,
            packets,
            drops,
            ecn_marks: ecn_marks.unwrap_or(0),
        };
        let parents =
            sums(tree, &classes).into_iter().map(|(minor, sum)| (minor.to_string(), tally(minor, sum.counters)));
        let leaves = tree.classes.iter().zip(&classes).filter(|(label, _)| label.leaf && !label.is_classless());
        let leaves = leaves.filter_map(|(label, own)| Some((key_of_leaf(label), tally(label.minor, (*own)?.counters))));
        Some(parents.chain(leaves).collect())
    };
    trees.iter().map(|tree| (tree.device.clone(), of_tree(tree).unwrap_or_default())).collect()
}

/// Each class by itself; `Reading::derive` adds the leaves to their ancestors.
pub fn of_classes(tree: &Tree, classes: &HashMap<Handle, Counters>, queues: &Queues) -> Vec<Option<Usage>> {
    let counts_arrivals = scheduler::at(&tree.device, tree.handle).is_some_and(|design| design.counts_arrivals);
    let own = |label: &Label| {
        if let Some(tin) = label.tin {
            return queues.tins.get(tin as usize - 1).copied();
        }
        if label.minor == 0 {
            let ecn_marks = queues.by_parent.values().map(|queue| queue.ecn_marks).fold(None, sum);
            return Some(Counters { ecn_marks, ..*queues.by_parent.get(&Handle::ROOT)? });
        }
        let class = *classes.get(&tree.classid(label))?;
        // A class does not count what its queue drops later on.
        Some(queues.by_parent.get(&tree.classid(label)).map_or(class, |queue| Counters {
            drops: queue.drops.max(class.drops),
            ecn_marks: queue.ecn_marks,
            ..if counts_arrivals { *queue } else { class }
        }))
    };
    tree.classes.iter().map(|label| Some(Usage { counters: own(label)?, ..Usage::default() })).collect()
}

impl Reading {
    pub(super) fn measure_rates(&mut self, earlier: &Self) {
        let micros = self.taken.duration_since(earlier.taken).as_micros().max(1);
        let before = earlier.tree.classes.iter().zip(&earlier.classes);
        let before: HashMap<Handle, u64> =
            before.filter_map(|(label, usage)| Some((earlier.tree.classid(label), (*usage)?.counters.bytes))).collect();
        for (label, usage) in self.tree.classes.iter().zip(&mut self.classes) {
            let Some(usage) = usage else { continue };
            // A class that is new, or was made anew, counts from zero.
            let start = before.get(&self.tree.classid(label)).filter(|bytes| **bytes <= usage.counters.bytes);
            let sent = u128::from(usage.counters.bytes - start.unwrap_or(&0));
            usage.bits_per_second = (sent * 8_000_000 / micros).try_into().ok();
        }
        self.derive();
        let is_under_link = |label: &Label| label.parent.is_none() && !label.separate;
        for (label, usage) in self.tree.classes.iter().zip(&self.classes).filter(|(label, _)| is_under_link(label)) {
            let rate = usage.and_then(|usage| usage.bits_per_second).unwrap_or(0);
            *self.bits_per_second_by_queue.entry(label.queue).or_default() += rate;
        }
        if self.tree.queues == 0 {
            // Classes may share a tin, which counts once.
            self.bits_per_second_by_queue.extend(self.link.and_then(|link| Some((0, link.bits_per_second?))));
        }
    }

    /// Works out the leaves' delays, and the figures of the inner classes and the link.
    pub(super) fn derive(&mut self) {
        for (label, usage) in self.tree.classes.iter().zip(&mut self.classes).filter(|(label, _)| label.leaf) {
            let Some(usage) = usage else { continue };
            let drain = usage.bits_per_second.unwrap_or(0).max(label.rate);
            usage.delay = (drain > 0).then(|| units::time_to_send(usage.counters.backlog_bytes, drain));
        }
        let sums = sums(&self.tree, &self.classes);
        let total = |minor: u16| Some(sums.get(&minor)?.inheriting(self.inherited.get(&minor.to_string())));
        for (label, usage) in self.tree.classes.iter().zip(&mut self.classes).filter(|(label, _)| !label.leaf) {
            let Some((usage, total)) = usage.as_mut().zip(total(label.minor)) else { continue };
            // HTB's inner classes also remember children that were removed by hand; HFSC's count nothing.
            let bytes = usage.counters.bytes.max(total.counters.bytes);
            let packets = usage.counters.packets.max(total.counters.packets);
            *usage = Usage { counters: Counters { bytes, packets, ..total.counters }, ..total };
        }
        self.link = total(LINK_MINOR);
    }
}
