//! The chain that gives a packet the mark of the first class that matches it.

use std::collections::BTreeSet;

use super::lookup::{self, Run};
use super::writer::{Action, Guard, Writer};
use crate::compile::Context;
use crate::diagnostic::{Code, Diagnostics};
use crate::policy::{Backend, Case};

/// One step of the first-match order.
#[derive(Clone, Copy)]
pub struct Test<'a> {
    pub class: usize,
    /// `None` where the class takes what the user's firewall marked.
    pub case: Option<&'a Case>,
}

/// Writes the section's classifier into each of `chains`; the flag turns it around, for the
/// same connections' packets in the other direction. Returns the classes that no set serves.
pub fn write(
    writer: &mut Writer,
    context: &Context,
    chains: &[(&str, bool)],
    problems: &mut Diagnostics,
) -> BTreeSet<usize> {
    let mut tests = Vec::new();
    for (class, policy) in context.section.leaves() {
        tests.extend(policy.takes_marked.then_some(Test { class, case: None }));
        tests.extend(policy.matches.iter().flat_map(|entry| &entry.cases).map(|case| Test { class, case: Some(case) }));
    }
    let mut runs = lookup::split(&tests);
    let features = context.features;
    if writer.backend == Backend::Iptables
        && (!features.ipset || features.self_contained_rules)
        && runs.iter().any(|run| run.hashed)
    {
        if !features.ipset {
            let message = "`ipset` is not installed, so each packet is compared with every address in turn";
            problems.warn(Code::Fallback, context.section.span, message, "install it, or write `firewall: nftables`");
        }
        runs = vec![Run { tests: &tests, hashed: false }];
    }

    chains.iter().for_each(|(chain, _)| writer.declare(chain));
    let mut by_rule = BTreeSet::new();
    let mut hashed_so_far = 0;
    for run in runs {
        let needs_rules = !run.hashed || lookup::write(writer, context, run.tests, hashed_so_far, chains);
        if needs_rules {
            by_rule.extend(run.tests.iter().map(|test| test.class));
        }
        if run.hashed {
            hashed_so_far += 1;
        } else {
            chains.iter().for_each(|(chain, reversed)| in_turn(writer, context, run.tests, chain, *reversed));
        }
    }
    by_rule
}

/// One rule for each test, and one for each class that leaves the chain once its mark is set.
pub fn in_turn(writer: &mut Writer, context: &Context, tests: &[Test], chain: &str, reversed: bool) {
    let may_be_marked = super::has_user_marks(context);
    for tests in tests.chunk_by(|a, b| a.class == b.class) {
        let (name, mark) = (context.section.classes[tests[0].class].name.as_str(), context.ids[tests[0].class].mark);
        for case in tests.iter().filter_map(|test| test.case) {
            let case = if reversed { &case.reversed() } else { case };
            if mark.is_some() || may_be_marked {
                writer.rule(chain, case, &[], Action::SetMark(mark.unwrap_or(0)), Some(name));
            }
            // The default class has no mark to leave by.
            if mark.is_none() {
                writer.rule(chain, case, &[], Action::Return, Some(name));
            }
        }
        if let Some(mark) = mark {
            writer.when(chain, &[Guard::MarkIs(mark)], Action::Return);
        }
    }
}
