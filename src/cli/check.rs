use std::path::PathBuf;

use super::{Exit, Globals, load, output};
use crate::error::Result;
use crate::model::Features;
use crate::report::{compiled, diagnostics};

/// Validate policies, with no root and no kernel
#[derive(clap::Args)]
pub struct Args {
    /// Policy files; `-` is standard input
    #[arg(required = true, value_name = "POLICY")]
    policies: Vec<PathBuf>,
    /// Exit with 1 on a warning
    #[arg(long)]
    strict: bool,
}

pub fn run(args: &Args, globals: &Globals) -> Result<Exit> {
    let links = load::links();
    let mut exit = Exit::Done;
    for path in &args.policies {
        let Ok(mut input) = load::input(path, globals).inspect_err(output::error) else {
            exit = Exit::Refused;
            continue;
        };
        let result = input.compile(&Features::default(), &links, &[]);
        let found = load::report(&mut input);
        if load::has_errors(&found) {
            exit = Exit::Refused;
            continue;
        }
        let verdict = if found.is_empty() { "ok".into() } else { diagnostics::tally(&found) };
        output::print(&format!("{}: {verdict}: {}\n", input.source.path, compiled::summary(&result.trees)))?;
        if args.strict && !found.is_empty() {
            exit = exit.max(Exit::Findings);
        }
    }
    Ok(exit)
}
