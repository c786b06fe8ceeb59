//! Why a change failed, what remains of it, and what stands in its way.

use std::collections::BTreeMap;

use super::{count, tc};
use crate::apply::transaction::{Cause, Remains};
use crate::error::Error;
use crate::model::Qdisc;
use crate::plan::Step;

const MOST_STEPS_SHOWN: usize = 40;

fn steps(steps: &[Step]) -> String {
    let shown: String = steps.iter().take(MOST_STEPS_SHOWN).map(|step| format!("\n  {}", tc::command(step))).collect();
    shown
        + &steps
            .len()
            .checked_sub(MOST_STEPS_SHOWN + 1)
            .map(|more| format!("\n  and {} more", more + 1))
            .unwrap_or_default()
}

pub fn cause(cause: &Cause) -> Error {
    match cause {
        Cause::Step(step, error) => {
            Error { message: format!("{error}\n  at: {}", tc::command(step)), fix: error.fix.clone() }
        }
        Cause::ReadBack(left) => {
            Error::new(format!("every step was accepted, but reading back shows these still to do:{}", steps(left)))
        }
        Cause::Observation(error) => {
            Error { message: format!("the change could not be verified: {error}"), fix: error.fix.clone() }
        }
        Cause::Interrupted => Error::new("interrupted by a signal"),
    }
}

pub fn remains(remains: &Remains) -> Error {
    let mut message = "the rollback failed too, and the earlier state is not back".to_string();
    message.extend(remains.errors.iter().take(1).map(|error| format!(": {error}")));
    message.extend(remains.plan.lost.iter().map(|part| format!("\nlost: {part}")));
    if !remains.plan.steps.is_empty() {
        message += &format!("\nwhat remains to be undone:{}", steps(&remains.plan.steps));
    }
    Error::new(message).fix("the next qosctl command tries again; `qosctl clear` removes all that qosctl installed")
}

/// Such as `htb 1: with 3 classes, 2 sfq qdiscs and 2 fw filters`.
pub fn tree_summary(root: &Qdisc) -> String {
    let all = root.descendants();
    let mut parts: BTreeMap<String, usize> = BTreeMap::new();
    for qdisc in &all[1..] {
        *parts.entry(format!("{} qdisc", qdisc.discipline.name())).or_default() += 1;
    }
    for filter in all.iter().flat_map(|qdisc| qdisc.filters.values()) {
        *parts.entry(format!("{} filter", filter.classifier.name())).or_default() += filter.verdicts().len().max(1);
    }
    let classes = Some(all.iter().map(|qdisc| qdisc.classes.len()).sum())
        .filter(|classes| *classes > 0)
        .map(|classes| count(classes, "class"));
    let parts: Vec<String> =
        classes.into_iter().chain(parts.iter().map(|(noun, number)| count(*number, noun))).collect();
    format!(
        "{} {:x}:{}{}",
        root.discipline.name(),
        root.handle,
        if parts.is_empty() { "" } else { " with " },
        parts.join(", ")
    )
}

pub fn foreign_root(interface: &str, root: &Qdisc) -> Error {
    let way_back = match unrestorable(root) {
        None => "`qosctl rollback` then brings it back".into(),
        Some(parts) => format!("a rollback could not bring back {parts}"),
    };
    let message = format!("`{interface}` has a root qdisc that qosctl did not make: {}", tree_summary(root));
    Error::new(message).fix(format!("pass --force to replace it; {way_back}"))
}

pub fn unrestorable(root: &Qdisc) -> Option<String> {
    Some(root.unrestorable().into_iter().collect::<Vec<_>>().join(" or ")).filter(|parts| !parts.is_empty())
}
