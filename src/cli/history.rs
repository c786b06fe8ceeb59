use serde_json::json;

use super::output::Format;
use super::{Exit, Globals, change, output};
use crate::error::Result;
use crate::journal::{Generation, Operation};
use crate::{report, system};

/// List the generations that `rollback` can return to
#[derive(clap::Args)]
pub struct Args {
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

pub fn run(args: &Args, globals: &Globals) -> Result<Exit> {
    let journal = change::settled_journal(globals)?;
    let mut generations = Vec::from_iter(journal.history().filter_map(|read| read.map_err(output::warn).ok()));
    generations.reverse();
    let current = generations.last().map(|generation| generation.number);
    let seconds_left = journal.trial().ok().flatten().map(|trial| trial.seconds_left(system::now()));
    if generations.is_empty() {
        output::note(&format!("There is no history in {}.\n", journal.root.display()));
    }
    output::print(&match args.format {
        Format::Text => {
            let waiting =
                seconds_left.map(|seconds| format!("A change awaits confirmation for another {seconds} s.\n"));
            generations
                .iter()
                .map(|generation| line(generation, Some(generation.number) == current))
                .chain(waiting)
                .collect()
        }
        Format::Json => {
            let generations: Vec<_> = generations.iter().map(entry).collect();
            report::json(&json!({ "generations": generations, "current": current, "seconds_to_confirm": seconds_left }))
        }
    })?;
    Ok(Exit::Done)
}

fn time(generation: &Generation) -> String {
    jiff::Timestamp::from_second(generation.time).unwrap_or_default().to_string()
}

fn verb(action: Operation) -> &'static str {
    match action {
        Operation::Apply => "apply",
        Operation::Hook => "hook",
        Operation::Clear => "clear",
        Operation::Rollback { .. } => "rollback",
        Operation::Revert => "revert",
    }
}

fn rolled_back_to(action: Operation) -> Option<u64> {
    if let Operation::Rollback { to } = action { Some(to) } else { None }
}

fn line(generation: &Generation, is_current: bool) -> String {
    let action = verb(generation.action).to_string()
        + &rolled_back_to(generation.action).map(|to| format!(" to {to}")).unwrap_or_default();
    let policies: Vec<String> = generation
        .deployments
        .iter()
        .map(|deployment| format!("{}: {}", deployment.interfaces.join(","), deployment.source.path))
        .collect();
    let policies = if policies.is_empty() { "nothing installed".into() } else { policies.join("; ") };
    format!(
        "{} {:>3}  {}  {action:14}  {policies}\n",
        if is_current { '*' } else { ' ' },
        generation.number,
        time(generation)
    )
}

fn entry(generation: &Generation) -> serde_json::Value {
    let policies: Vec<_> = generation
        .deployments
        .iter()
        .map(|deployment| json!({ "interfaces": deployment.interfaces, "path": deployment.source.path }))
        .collect();
    json!({
        "number": generation.number,
        "time": time(generation),
        "action": verb(generation.action),
        "rolled_back_to": rolled_back_to(generation.action),
        "policies": policies,
    })
}
