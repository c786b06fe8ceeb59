//! Reads policies, and shows what is wrong with them.

use std::collections::BTreeMap;
use std::path::Path;

use super::{Globals, output};
use crate::diagnostic::{Diagnostic, Severity};
use crate::engine::Machine;
use crate::error::Result;
use crate::model::LinkFacts;
use crate::report::diagnostics;
use crate::source::{Input, Source};
use crate::system::System;

pub fn input(path: &Path, globals: &Globals) -> Result<Input> {
    Source::read(path, globals.interface.as_deref()).map(Input::new)
}

/// This machine's interfaces, which anyone may list. A sandbox that forbids it has none.
pub fn links() -> BTreeMap<String, LinkFacts> {
    System::open().map(|system| system.links()).unwrap_or_default()
}

/// Prints the problems found so far, and returns them.
pub fn report(input: &mut Input) -> Vec<Diagnostic> {
    let found = std::mem::take(&mut input.problems).into_sorted();
    show(&input.source, &found);
    found
}

pub fn show(source: &Source, found: &[Diagnostic]) {
    output::note(&diagnostics::text(source, found));
    if has_errors(found) {
        output::note(&format!("{}: {}\n", source.path, diagnostics::tally(found)));
    }
}

pub fn has_errors(found: &[Diagnostic]) -> bool {
    found.iter().any(|diagnostic| diagnostic.severity == Severity::Error)
}

/// Prints every input's problems; returns whether all are free of errors.
pub fn report_all(inputs: &mut [Input]) -> bool {
    inputs.iter_mut().map(report).filter(|found| has_errors(found)).count() == 0
}
