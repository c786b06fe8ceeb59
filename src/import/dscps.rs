//! Someone else's rules that set a DSCP, as `set_dscp` and `wash`.

use std::collections::{BTreeMap, BTreeSet};

use super::accounts::Goal;
use super::draft::{PolicyDraft, SectionDraft};
use super::{Live, Notes, mangle};
use crate::matching::{Family, Field, Item, Syntax};
use crate::model::Direction;

/// What each leaf's packets leave with, by its minor; `None` where they keep their own.
type Written = BTreeMap<u16, Option<u8>>;

/// Returns the rules, as quoted, that the draft now stands for.
pub fn add(draft: &mut PolicyDraft, live: &Live, notes: &mut Notes) -> BTreeSet<String> {
    let (mut carried, mut kept) = (BTreeSet::new(), BTreeSet::new());
    for direction in [Direction::Uplink, Direction::Downlink] {
        let mut unread = Notes::default();
        let fates = Family::BOTH.map(|family| mangle::run(live, family, Goal::Dscp(direction), &mut unread));
        let rules = Vec::from_iter(fates.iter().flat_map(|fates| fates.dscp_rules.iter().cloned()));
        let section = draft.sections.iter_mut().find(|section| section.direction == direction);
        let section = section.filter(|section| !rules.is_empty() && unread.list.is_empty() && can_take_them(section));
        match section.and_then(|section| Some((by_class(section, fates)?, section))) {
            Some((written, section)) => {
                write(section, &written);
                notes.add(format!(
                    "{direction}: the rules that set a DSCP are now `set_dscp` or `wash`, for this interface alone"
                ));
                carried.extend(rules);
            }
            None => kept.extend(rules),
        }
    }
    &carried - &kept
}

/// A match would see the DSCP from before the policy's own, where it saw the rules'.
fn can_take_them(section: &SectionDraft) -> bool {
    let is_settled = section.leaves().into_iter().all(|class| {
        !class.has("mark") && !class.has_lost_match && class.cases.iter().all(|case| case.test(Field::Dscp).is_none())
    });
    !section.is_ours && section.has_classes() && is_settled
}

/// `None` if the rules tell packets apart that are in one class.
fn by_class(section: &SectionDraft, fates: [mangle::Fates; 2]) -> Option<Written> {
    let mut written = Written::new();
    for fates in fates {
        let mut both = fates.decisions.map(|marks| (marks.dscp, section.default));
        if section.direction == Direction::Downlink {
            both.entries.iter_mut().for_each(|(case, _)| *case = case.reversed());
        }
        for class in section.leaves().into_iter().rev() {
            both.apply(&class.cases, |(dscp, _)| (dscp, class.minor));
        }
        both.tidy();
        let agrees = both.entries.iter().all(|(_, (dscp, minor))| written.entry(*minor).or_insert(*dscp) == dscp);
        (agrees && !both.overflowed).then_some(())?;
    }
    Some(written)
}

fn write(section: &mut SectionDraft, written: &Written) {
    let washes = written.values().all(Option::is_some) && written.values().any(|dscp| *dscp == Some(0));
    section.wash = washes;
    section.for_each(|class| {
        let own = written.get(&class.minor).copied().flatten().filter(|dscp| !(washes && *dscp == 0));
        if let Some(dscp) = own {
            class.give("set_dscp", Syntax::Dscp.show(Item::one(dscp)));
        }
    });
}
