//! Runs a plan, and trusts only what it reads back.

use std::collections::BTreeSet;

use super::Kernel;
use crate::error::{Error, Result};
use crate::model::{State, Table};
use crate::plan::{self, Plan, Scope, Step};

/// A rollback meets the same kernel that just failed, so it gets a second try.
const RESTORE_ATTEMPTS: usize = 2;

#[derive(Debug)]
pub enum Outcome {
    Done,
    /// The earlier state is back, verified.
    RolledBack(Cause),
    Broken(Cause, Remains),
}

#[derive(Debug)]
pub enum Cause {
    Step(Box<Step>, Error),
    /// Every step was acknowledged, and these are still needed.
    ReadBack(Vec<Step>),
    Observation(Error),
    Interrupted,
}

/// What stands between the kernel and the state that should have been restored.
#[derive(Debug, Default)]
pub struct Remains {
    pub plan: Plan,
    pub errors: Vec<Error>,
}

pub struct Change<'a> {
    pub scope: &'a Scope,
    /// The scope's part of the state, as it is and as it should be.
    pub before: &'a State,
    pub wanted: &'a State,
    pub plan: &'a Plan,
}

/// `proceed` is told how many steps have run, and stops the change by answering no.
pub fn run(kernel: &mut dyn Kernel, change: &Change, proceed: &dyn Fn(usize) -> bool) -> Outcome {
    let mut touched = BTreeSet::new();
    let Err(cause) = attempt(kernel, change, &mut touched, proceed) else { return Outcome::Done };
    match restore(kernel, change.scope, change.before, touched) {
        Ok(()) => Outcome::RolledBack(cause),
        Err(remains) => Outcome::Broken(cause, remains),
    }
}

fn attempt(
    kernel: &mut dyn Kernel,
    change: &Change,
    touched: &mut BTreeSet<Table>,
    proceed: &dyn Fn(usize) -> bool,
) -> std::result::Result<(), Cause> {
    for (index, step) in change.plan.steps.iter().enumerate() {
        touched.extend(step.table());
        kernel.run(step).map_err(|error| Cause::Step(step.clone().into(), error))?;
        if !proceed(index + 1) {
            return Err(Cause::Interrupted);
        }
    }
    let left = plan_towards(kernel, change.scope, change.wanted, touched).map_err(Cause::Observation)?;
    match left.steps.is_empty() {
        true if proceed(change.plan.steps.len()) => Ok(()),
        true => Err(Cause::Interrupted),
        false => Err(Cause::ReadBack(left.steps)),
    }
}

/// Brings the scope back to a snapshot, from wherever a failure or a crash left it. `touched`
/// holds the tables that may have changed.
pub fn restore(
    kernel: &mut dyn Kernel,
    scope: &Scope,
    snapshot: &State,
    touched: BTreeSet<Table>,
) -> std::result::Result<(), Remains> {
    let mut errors = Vec::new();
    let mut attempts = 0;
    loop {
        let observed = kernel.observe(scope).map_err(|error| Remains { errors: vec![error], ..Remains::default() })?;
        let blind: Vec<(Table, Error)> = kernel.blind_spots();
        let mut plan = plan::plan(&observed, &scope.overlay(&observed, snapshot));
        // What cannot be read cannot be mended, but the rest still can.
        plan.steps.retain(|step| blind.iter().all(|(table, _)| step.table() != Some(*table)));
        if plan.steps.is_empty() || attempts == RESTORE_ATTEMPTS {
            let unverified: Vec<Error> =
                blind.into_iter().filter(|(table, _)| touched.contains(table)).map(|(_, error)| error).collect();
            let is_whole = plan.steps.is_empty() && plan.lost.is_empty() && unverified.is_empty();
            return if is_whole { Ok(()) } else { Err(Remains { plan, errors: [errors, unverified].concat() }) };
        }
        errors.clear();
        for mut step in plan.steps {
            match &mut step {
                // A redirect to it may still stand, and would then drop all traffic.
                Step::DeleteIfb { device } if !errors.is_empty() && is_redirected_to(kernel, scope, device) => continue,
                // The neighbours that gave a jump its place may be gone.
                Step::Firewall { change, .. } if attempts > 0 => {
                    change.hooks.iter_mut().for_each(|hook| hook.position = None)
                }
                _ => {}
            }
            errors.extend(kernel.run(&step).err());
        }
        attempts += 1;
    }
}

fn is_redirected_to(kernel: &mut dyn Kernel, scope: &Scope, ifb: &str) -> bool {
    !kernel
        .observe(scope)
        .is_ok_and(|state| state.devices.values().all(|device| device.redirects().all(|target| target != ifb)))
}

fn plan_towards(kernel: &mut dyn Kernel, scope: &Scope, part: &State, touched: &BTreeSet<Table>) -> Result<Plan> {
    let observed = kernel.observe(scope)?;
    match kernel.blind_spots().into_iter().find(|(table, _)| touched.contains(table)) {
        Some((_, error)) => Err(error),
        None => Ok(plan::plan(&observed, &scope.overlay(&observed, part))),
    }
}
