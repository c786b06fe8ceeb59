//! `explain`, `simulate`, `expect`, the effects in a diff, and the formats for other programs.

mod effects;
mod expect;
mod explain;
mod formats;
mod simulate;

use serde_json::Value;

use crate::qosctl;

const OFFICE: &str = include_str!("../../../examples/office.yaml");

#[track_caller]
fn json(arguments: &str, policy: &str) -> Value {
    let run = qosctl(&format!("{arguments} --format json"), policy);
    serde_json::from_str(&run.stdout).unwrap_or_else(|_| panic!("{}", run.stderr))
}

/// The command must exit with 2, and say this.
#[track_caller]
fn assert_refused(arguments: &str, policy: &str, words: &str) {
    let run = qosctl(arguments, policy);
    assert!(run.code == 2 && run.stderr.contains(words) && run.stdout.is_empty(), "{}: {}", run.code, run.stderr);
}
