//! The classes of one qdisc, with their leaves and filters.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::{Phase, Steps, Tc, filters};
use crate::model::names::{DETOUR_MINOR, DETOUR_PRIO};
use crate::model::{Class, Filter, FilterSlot, Handle, Qdisc, Verdict};

/// `leaf` plans a class's own qdisc; its flag tells whether the present one is still there.
pub fn diff(current: &Qdisc, wanted: &Qdisc, leaf: impl Fn(u16, bool, &mut Steps), steps: &mut Steps) {
    let id = |minor| Handle::new(wanted.handle, minor);
    let (was_inner, is_inner) = (current.inner_classes(), wanted.inner_classes());
    let in_the_way = in_the_way(current, wanted, &is_inner);

    let mut filters = current.filters.clone();
    let mut leftovers: Vec<u16> = current
        .classes
        .keys()
        .copied()
        .filter(|minor| !wanted.classes.contains_key(minor) && !in_the_way.contains(minor))
        .collect();
    // While the default class is missing, HTB sends its traffic unshaped and HFSC drops it.
    if let Some(default) = current.default_minor().filter(|minor| in_the_way.contains(minor)) {
        if !current.classes.contains_key(&DETOUR_MINOR) {
            steps.now(Tc::PutClass {
                id: id(DETOUR_MINOR),
                class: Class { parent: 0, ..current.classes[&default] },
                replaces: false,
            });
            leftovers.push(DETOUR_MINOR);
        }
        filters.entry(FilterSlot::at(DETOUR_PRIO)).or_insert_with(|| {
            let detour = Filter::catch_all(Verdict { class: Some(id(DETOUR_MINOR)), actions: Vec::new() });
            filters::add(id(0), FilterSlot::at(DETOUR_PRIO), &detour, steps.build, steps);
            detour
        });
    }
    filters::release(id(0), &mut filters, &in_the_way, steps);
    delete(current, in_the_way.iter().copied().collect(), steps.build, steps);

    // The default class and its ancestors come first: until it exists, nothing shapes its traffic.
    let urgent: BTreeSet<u16> = wanted.default_minor().into_iter().flat_map(|minor| wanted.lineage(minor)).collect();
    let is_settled = |minor: &u16, class: &Class| {
        (current.classes.get(minor), current.children.get(minor)) == (Some(class), wanted.children.get(minor))
            && was_inner.contains(minor) == is_inner.contains(minor)
            && !in_the_way.contains(minor)
    };
    let mut order = Vec::from_iter(wanted.classes.iter().filter(|(minor, class)| !is_settled(minor, class)));
    order.sort_by_cached_key(|(minor, _)| (!urgent.contains(minor), wanted.lineage(**minor).count()));
    for (&minor, &class) in order {
        let old = current.classes.get(&minor).filter(|_| !in_the_way.contains(&minor));
        let inner = is_inner.contains(&minor);
        // An inner class hides its prio and quantum, so one that becomes a leaf is told them anew.
        if old.is_none_or(|old| !old.shape.same_as(&class.shape, inner) || (was_inner.contains(&minor) && !inner)) {
            steps.now(Tc::PutClass { id: id(minor), class, replaces: old.is_some() });
        }
        if !inner {
            leaf(minor, old.is_some(), steps);
        }
    }

    filters::diff(id(0), &filters, &wanted.filters, filters::Phases { put: steps.build, remove: Phase::Prune }, steps);
    delete(current, leftovers, Phase::Prune, steps);
}

/// The present classes that must go before the wanted ones can be made: those that the kernel
/// cannot change into their namesakes, those under a class that is to be a leaf, and all below them.
fn in_the_way(current: &Qdisc, wanted: &Qdisc, is_inner: &BTreeSet<u16>) -> BTreeSet<u16> {
    let blocks = |minor: u16| {
        current.classes.get(&minor).is_some_and(|old| {
            let cannot_change = wanted
                .classes
                .get(&minor)
                .is_some_and(|new| new.parent != old.parent || !old.shape.can_become(&new.shape));
            cannot_change || (wanted.classes.contains_key(&old.parent) && !is_inner.contains(&old.parent))
        })
    };
    let blocking = BTreeSet::from_iter(current.classes.keys().copied().filter(|minor| blocks(*minor)));
    let is_below = |minor: &u16| !blocking.is_empty() && current.lineage(*minor).any(|own| blocking.contains(&own));
    current.classes.keys().copied().filter(is_below).collect()
}

fn delete(current: &Qdisc, mut minors: Vec<u16>, phase: Phase, steps: &mut Steps) {
    minors.sort_by_cached_key(|minor| Reverse(current.lineage(*minor).count()));
    for minor in minors {
        steps.at(phase, Tc::DeleteClass { id: Handle::new(current.handle, minor) });
    }
}
