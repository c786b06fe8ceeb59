//! Reads policies, and shows what is wrong with them.

use std::collections::BTreeMap;
use std::path::Path;

use super::{Globals, output};
use crate::analyze::{Subject, expect};
use crate::diagnostic::{Diagnostic, Severity};
use crate::error::Result;
use crate::model::{Features, LinkFacts};
use crate::report::diagnostics;
use crate::source::{Input, Source};
use crate::system::System;

pub fn input(path: &Path, globals: &Globals) -> Result<Input> {
    Source::read(path, globals.interface.as_deref()).map(Input::new)
}

/// This machine's interfaces, which anyone may list. A sandbox that forbids it has none.
pub fn links() -> BTreeMap<String, LinkFacts> {
    System::open().map(|system| system.link_facts()).unwrap_or_default()
}

/// Prints the problems found so far, and returns them.
pub fn report(input: &mut Input) -> Vec<Diagnostic> {
    let found = std::mem::take(&mut input.problems).into_sorted();
    output::note(&diagnostics::text(&input.source, &found));
    if has_errors(&found) {
        output::note(&format!("{}: {}\n", input.source.path, diagnostics::tally(&found)));
    }
    found
}

pub fn has_errors(found: &[Diagnostic]) -> bool {
    found.iter().any(|diagnostic| diagnostic.severity == Severity::Error)
}

/// Prints every input's problems; returns whether all are free of errors.
pub fn report_all(inputs: &mut [Input]) -> bool {
    inputs.iter_mut().map(report).filter(|found| has_errors(found)).count() == 0
}

/// Runs the `expect` entries of valid inputs, and prints those that fail.
pub fn expectations_hold(inputs: &mut [Input]) -> bool {
    let has_entries = |input: &&mut Input| input.policy.as_ref().is_some_and(|policy| !policy.expectations.is_empty());
    let fails = |input: &mut Input| {
        // Compiling for this machine's kernel reports the policy's other problems.
        let (others, links) = (std::mem::take(&mut input.problems), links());
        let compiled = input.compile(&Features::default(), &links, &[]);
        let compiles = std::mem::take(&mut input.problems).errors() == 0;
        for subject in
            input.policy.iter().filter(|_| compiles).flat_map(|policy| Subject::all(policy, &compiled, &links))
        {
            expect::run(&subject, &mut input.problems);
        }
        let found = report(input);
        input.problems = others;
        !found.is_empty()
    };
    inputs.iter_mut().filter(has_entries).map(fails).filter(|fails| *fails).count() == 0
}
