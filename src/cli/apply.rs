use std::path::PathBuf;

use super::change::{self, Change};
use super::diff::Presentation;
use super::{Exit, Globals, load, output, sandbox};
use crate::apply::{Prepared, Request, Session, trial};
use crate::error::{Error, Result};
use crate::journal::Action;
use crate::model::Features;
use crate::report::outcome;
use crate::source::Input;
use crate::units;

/// Make the smallest change that installs policies, or none at all
///
/// The files are one transaction, and other interfaces are left alone. If any step fails, or the
/// result reads back differently, the earlier state is restored.
#[derive(clap::Args)]
pub struct Args {
    /// Policy files; `-` is standard input
    #[arg(required = true, value_name = "POLICY")]
    policies: Vec<PathBuf>,
    /// Show the change and make none; exit with 1 if there is one
    #[arg(long)]
    dry_run: bool,
    /// Revert after this time, such as 60s, unless `qosctl confirm` is run
    #[arg(long, value_name = "TIME", value_parser = parse_deadline)]
    confirm: Option<u64>,
    /// Replace a root qdisc that someone else configured
    #[arg(long)]
    force: bool,
    /// Apply to stand-in interfaces in throw-away namespaces, to prove that this kernel takes the
    /// policies; needs no root, and touches nothing outside
    #[arg(long, conflicts_with_all = ["dry_run", "confirm", "force"])]
    sandbox: bool,
    #[command(flatten)]
    presentation: Presentation,
}

fn parse_deadline(text: &str) -> std::result::Result<u64, String> {
    // Nobody confirms in milliseconds, so here `m` can only be minutes.
    let text = text.strip_suffix('m').map_or(text.into(), |number| format!("{number}min"));
    match units::parse_time(&text).map_err(|error| format!("{}; {}", error.cause, error.fix))? {
        micros @ 100_000..=86_400_000_000 => Ok(micros),
        _ => Err("write a time from 100ms to 1440min".into()),
    }
}

pub fn run(args: &Args, globals: &Globals) -> Result<Exit> {
    if args.sandbox {
        return sandbox::run(read_all(&args.policies, globals)?, &args.presentation, globals);
    }
    if args.dry_run {
        return dry_run(&args.policies, args.force, &args.presentation, globals);
    }
    with_prepared(&args.policies, globals, |session, prepared| {
        let changes = !prepared.plan.steps.is_empty() || session.is_news(prepared);
        if let Some(trial) = session.trial() {
            let waiting = Error::new(format!(
                "an earlier change awaits confirmation for another {} s",
                trial::seconds_left(&trial)
            ));
            let waiting = waiting.fix("run `qosctl confirm` to keep it, or `qosctl rollback` to undo it");
            if changes && (args.confirm.is_some() || !trial.scope.interfaces.is_disjoint(&prepared.scope.interfaces)) {
                return Err(waiting);
            }
            output::warn(&waiting);
        }
        Change { action: Action::Apply, force: args.force, confirm: args.confirm, presentation: &args.presentation }
            .make(session, prepared)
    })
}

pub fn dry_run(paths: &[PathBuf], force: bool, presentation: &Presentation, globals: &Globals) -> Result<Exit> {
    with_prepared(paths, globals, |_, prepared| {
        for (name, root) in prepared.foreign.iter().filter(|(_, root)| !force || outcome::unrestorable(root).is_some())
        {
            output::warn(&outcome::foreign_root(name, root));
        }
        presentation.show(&change::diff_of(prepared))
    })
}

/// Runs `job` on the plan for the policies at `paths`, if they are sound and suit this machine.
fn with_prepared(
    paths: &[PathBuf],
    globals: &Globals,
    job: impl FnOnce(&mut Session, &Prepared) -> Result<Exit>,
) -> Result<Exit> {
    with_inputs(read_all(paths, globals)?, globals, job)
}

fn read_all(paths: &[PathBuf], globals: &Globals) -> Result<Vec<Input>> {
    paths.iter().map(|path| load::input(path, globals)).collect()
}

pub(super) fn with_inputs(
    mut inputs: Vec<Input>,
    globals: &Globals,
    job: impl FnOnce(&mut Session, &Prepared) -> Result<Exit>,
) -> Result<Exit> {
    if !inputs.iter().all(Input::is_valid) {
        // Compiling finds the rest of the problems.
        inputs.iter_mut().for_each(|input| drop(input.compile(&Features::default(), &load::links(), &[])));
        load::report_all(&mut inputs);
        return Ok(Exit::Refused);
    }
    if !load::expectations_hold(&mut inputs) {
        return Ok(Exit::Findings);
    }
    change::with_session(globals, |session| {
        let prepared = session.prepare(Request { inputs: &mut inputs, ..Request::default() });
        load::report_all(&mut inputs);
        prepared?.map_or(Ok(Exit::Refused), |prepared| job(session, &prepared))
    })
}
