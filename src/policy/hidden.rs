//! Finds `match` entries that can never decide, because earlier ones take all their packets.

use super::Section;
use crate::diagnostic::{Code, Diagnostics};
use crate::matching::{Case, CaseIndex, Family, Packet};

/// Bounds, in intervals handled, the work on entries that many earlier ones hide between them.
const MOST_WORK: usize = 5_000_000;

pub fn report(section: &Section, problems: &mut Diagnostics) {
    let (mut earlier, mut owners, mut work_left) = (CaseIndex::default(), Vec::new(), MOST_WORK);
    for class in &section.classes {
        for entry in &class.matches {
            // A wider entry before `per_host` is how single hosts are excepted from it.
            let taker = (!class.per_host).then(|| first_taker(&entry.cases, &earlier, &mut work_left)).flatten();
            if let Some(&(other, span)) = taker.and_then(|place| owners.get(place)) {
                let message = format!("this match of `{}` is hidden: `{other}` takes its packets first", class.name);
                problems
                    .warn(Code::HiddenMatch, entry.span, message, "move the narrower class up, or remove the entry")
                    .see(span, "matched here first");
            }
            for case in &entry.cases {
                earlier.push(case);
                owners.push((&class.name, entry.span));
            }
        }
    }
}

/// The place of one of the earlier cases, if between them they take all of `cases`.
fn first_taker(cases: &[Case], earlier: &CaseIndex, work_left: &mut usize) -> Option<usize> {
    let by_family = cases.iter().flat_map(|case| Family::BOTH.map(|family| case.within(family))).flatten();
    let (mut left, mut first): (Vec<Case>, _) = (by_family.rev().collect(), None);
    while let Some(piece) = left.pop() {
        let (place, taker) = earlier.first(&Packet::sample(&piece))?;
        first = first.or(Some(place));
        if !taker.covers(&piece) {
            *work_left = work_left.checked_sub(10 + piece.size() + taker.size())?;
            left.extend(piece.without(taker));
        }
    }
    first
}
