//! The chain that gives a packet the mark of the first class that matches it.

use std::collections::BTreeSet;

use super::lists::{MOST_MULTIPLIED, MOST_RULES};
use super::lookup::{self, Run};
use super::writer::Writer;
use crate::compile::Context;
use crate::diagnostic::{Code, Diagnostics};
use crate::matching::Case;
use crate::model::{Effect, Mark, Table, names};

/// One step of the first-match order.
pub struct Turn {
    pub class: usize,
    /// `None` where the class takes what the user's firewall marked.
    pub case: Option<Case>,
}

/// Writes the section's classifier into each of `chains`; the flag turns it around, for the
/// same connections' packets in the other direction. Returns the classes that no set serves.
pub fn write(
    writer: &mut Writer,
    context: &Context,
    chains: &[(&str, bool)],
    problems: &mut Diagnostics,
) -> BTreeSet<usize> {
    let mut turns = Vec::new();
    for (class, leaf) in context.section.leaves() {
        turns.extend(leaf.takes_marked.as_ref().map(|_| Turn { class, case: None }));
        // The order of a class's entries means nothing, so it does not show in the rules.
        let mut cases = Case::tidied(leaf.matches.iter().flat_map(|entry| entry.cases.iter().cloned()));
        cases.sort_by_key(|case| lookup::lone_address(case).is_some());
        turns.extend(cases.into_iter().map(|case| Turn { class, case: Some(case) }));
    }
    let mut runs = lookup::split(&turns);
    let features = context.features;
    if writer.abilities().set_table == Table::Ipset
        && (!features.ipset || features.self_contained_rules)
        && runs.iter().any(|run| run.hashed)
    {
        if !features.ipset {
            let message = "`ipset` is not installed, so each packet is compared with every address in turn";
            problems.warn(Code::Fallback, context.section.span, message, "install it, or write `firewall: nftables`");
        }
        runs = vec![Run { turns: &turns, hashed: false }];
    }
    check_default(writer, context, &turns, problems);

    chains.iter().for_each(|(chain, _)| writer.declare(chain));
    let mut by_rule = BTreeSet::new();
    let mut hashed_so_far = 0;
    for run in runs {
        let needs_rules = !run.hashed || lookup::write(writer, context, run.turns, hashed_so_far, chains);
        if needs_rules {
            by_rule.extend(run.turns.iter().map(|turn| turn.class));
        }
        if run.hashed {
            hashed_so_far += 1;
        } else {
            chains.iter().for_each(|(chain, reversed)| in_turn(writer, context, run.turns, chain, *reversed));
        }
    }
    by_rule
}

/// The rules for each case, and one for each class that leaves the chain once its mark is set.
pub fn in_turn(writer: &mut Writer, context: &Context, turns: &[Turn], chain: &str, reversed: bool) {
    for turns in turns.chunk_by(|a, b| a.class == b.class) {
        let (name, mark) = (context.section.classes[turns[0].class].name.as_str(), context.ids[turns[0].class].mark);
        let cases = turns.iter().filter_map(|turn| turn.case.as_ref());
        let cases: Vec<Case> = cases.map(|case| if reversed { case.reversed() } else { case.clone() }).collect();
        match mark {
            Some(mark) => set_and_leave(writer, chain, &cases, mark, Effect::Return, name),
            None => leave_unmarked(writer, context, chain, &cases, name),
        }
    }
}

fn set_and_leave(writer: &mut Writer, chain: &str, cases: &[Case], mark: u32, leave: Effect, class: &str) {
    cases.iter().for_each(|case| writer.rule(chain, case, &[], writer.set_mark(Mark::Packet, mark), Some(class)));
    writer.when(chain, &[writer.mark_is(mark)], leave);
}

/// The default class has no mark to leave by, so where its rules take further chains it borrows one.
fn leave_unmarked(writer: &mut Writer, context: &Context, chain: &str, cases: &[Case], class: &str) {
    let (unmark, clear) = (writer.name(names::UNMARK_ROLE), writer.set_mark(Mark::Packet, 0));
    match spare_mark(context).filter(|_| !cases.iter().all(|case| writer.can_leave_by(case, MOST_MULTIPLIED))) {
        Some(mark) => {
            if !writer.has_chain(&unmark) {
                writer.always(&unmark, clear);
            }
            set_and_leave(writer, chain, cases, mark, Effect::Goto(unmark), class);
        }
        None => {
            for case in cases {
                if super::has_user_marks(context) {
                    writer.rule(chain, case, &[], clear.clone(), Some(class));
                }
                writer.rule(chain, case, &[], Effect::Return, Some(class));
            }
        }
    }
}

/// Any mark will do that a packet cannot have on its way in.
fn spare_mark(context: &Context) -> Option<u32> {
    let users = context.section.classes.iter().filter(|class| class.takes_marked.is_some());
    let (taken, mask) = (BTreeSet::from_iter(users.filter_map(|class| Some(class.mark?.value))), context.mask);
    let next_in_mask = |mark: &u32| Some(mark.wrapping_sub(mask) & mask).filter(|mark| *mark != 0);
    std::iter::successors(next_in_mask(&0), next_in_mask).find(|mark| !taken.contains(mark))
}

fn check_default(writer: &Writer, context: &Context, turns: &[Turn], problems: &mut Diagnostics) {
    let default = context.section.default;
    let mut cases = turns.iter().filter(|turn| turn.class == default).filter_map(|turn| turn.case.as_ref());
    let has_no_mark = context.ids[default].mark.is_none() && spare_mark(context).is_none();
    if has_no_mark && !cases.all(|case| writer.can_leave_by(case, MOST_RULES)) {
        let class = &context.section.classes[default];
        let message =
            format!("the `match` of `{}` needs a mark, and your firewall uses all of `mark_mask`", class.name);
        problems.error(Code::MaskTooSmall, class.span, message, "add a bit to `mark_mask`");
    }
}
