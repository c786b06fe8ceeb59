//! The checks that every change must pass, and the records around its steps.

use std::sync::atomic::Ordering;

use super::prepare::Request;
use super::session::Session;
use super::{Change, Event, Machine, Outcome, Prepared, Undo, Watcher, admit, transaction};
use crate::error::{Error, Result, Warning};
use crate::journal::{Deployment, Generation, Operation, Pending, Trial};
use crate::plan::{self, Cost};
use crate::source::Input;

/// How far a request got.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Done,
    /// Its policies have errors, or its steps failed and were undone.
    Failed,
    /// It was only planned, or anything else would meet the same obstacle.
    Stopped,
}

impl Session<'_> {
    /// An `Err` means that nothing was touched.
    pub fn carry_out(&mut self, mut request: Request) -> Result<Ending> {
        let prepared = self.prepare(&mut request);
        // A stored policy's warnings have been shown before.
        let is_news = |input: &&mut Input| input.earlier.is_none() || !input.is_valid();
        self.events.extend(request.inputs.iter_mut().filter(is_news).filter_map(admit::problems));
        request.inputs = Vec::new();
        let Some(prepared) = prepared? else { return Ok(Ending::Failed) };
        if self.options.dry_run {
            self.events.push(Event::Planned(prepared.into()));
            return Ok(Ending::Stopped);
        }
        if (request.is_sweep || request.is_repair) && prepared.transition.plan.steps.is_empty() {
            return Ok(Ending::Done);
        }
        self.respect_trial(&request, &prepared)?;
        let is_agreed =
            |(name, root)| self.options.replace.get(name).is_some_and(|shown| plan::tree_steps(root, shown).is_empty());
        if !prepared.foreign.iter().all(is_agreed) {
            self.events.push(Event::Foreign(prepared.foreign));
            return Ok(Ending::Stopped);
        }
        self.warn_all(
            prepared.transition.plan.lost.iter().map(|part| Warning::new(format!("{part} cannot be brought back"))),
        );

        let (outcome, on_trial) = self.commit(&request, &prepared)?;
        let ending = match outcome {
            Outcome::Done => Ending::Done,
            Outcome::RolledBack(transaction::Cause::Interrupted, _) | Outcome::Broken(..) => Ending::Stopped,
            Outcome::RolledBack(..) => Ending::Failed,
        };
        if self.latest.deployments.iter().any(|deployment| deployment.cgroups().next().is_some()) {
            let failure = self.machine.start_watcher(Watcher::Cgroups).err();
            self.warn_all(failure);
        }
        let (operation, generation) = (Some(request.operation), self.latest.number);
        self.events.push(Event::Changed(Change { prepared, operation, outcome, generation, on_trial }.into()));
        Ok(ending)
    }

    /// Whether committing would add to the history. Repairing drift does not.
    pub fn is_news(&self, operation: Operation, prepared: &Prepared) -> bool {
        let (old, new) = (&self.latest.deployments, &prepared.deployments);
        !prepared.foreign.is_empty()
            || old.len() != new.len()
            || old.iter().zip(new).any(|(old, new)| !old.same_as(new))
            || matches!(operation, Operation::Rollback { to } if to != self.latest.number)
    }

    /// The generation to write, if any. One that an earlier release wrote is brought up to date in place.
    fn generation_for(&self, request: &Request, prepared: &Prepared) -> Option<Generation> {
        let deployments = || prepared.deployments.clone();
        if self.is_news(request.operation, prepared) {
            let successor = self.journal.successor(&self.latest, request.operation, deployments());
            return Some(Generation { displaced: prepared.foreign.keys().cloned().collect(), ..successor });
        }
        let is_outdated =
            |(old, new): (&Deployment, &Deployment)| (old.rule_design, &old.trees) != (new.rule_design, &new.trees);
        let amends =
            request.confirm.is_none() && self.latest.deployments.iter().zip(&prepared.deployments).any(is_outdated);
        amends.then(|| Generation { deployments: deployments(), ..self.latest.clone() })
    }

    /// Also returns the time to confirm, if the change is on trial now.
    fn commit(&mut self, request: &Request, prepared: &Prepared) -> Result<(Outcome, Option<u64>)> {
        let (generation, change) = (self.generation_for(request, prepared), &prepared.transition);
        if generation.is_none() && change.plan.steps.is_empty() {
            return Ok((Outcome::Done, None));
        }
        let records = self.write_ahead(request, prepared, generation.as_ref());
        if let Err(error) = records.as_ref().map_err(Error::clone) {
            self.journal.end_pending();
            // A link must be shaped at boot whatever the disk's state, but not on a false promise.
            if request.confirm.is_some() || !prepared.foreign.is_empty() {
                let fix = "mend the state directory, or name another with --state-dir";
                return Err(error.so(", so there would be no way back").fix(fix));
            }
            self.warn(
                error.so("; going on with no journal and no history").fix("mend the state directory, then apply again"),
            );
        }

        let progress = self.options.progress;
        let proceed = |machine: &dyn Machine, done| {
            for (counter, value) in progress.into_iter().flatten().zip([done, change.plan.steps.len()]) {
                counter.store(value, Ordering::Relaxed);
            }
            !machine.is_interrupted()
        };
        let may_lose_counts = change.plan.steps.iter().any(|step| step.cost() > Cost::Nothing);
        let counted = may_lose_counts.then(|| self.tallies(&self.latest.deployments, &change.scope));
        let outcome = transaction::run(self.machine, change, &|machine, done| proceed(machine, done));
        let is_done = matches!(outcome, Outcome::Done);
        if let Some(before) = counted {
            let live = if is_done { &prepared.deployments } else { &self.latest.deployments };
            // With nothing there before, a first apply need not read thousands of classes.
            let after = if before.is_empty() { Default::default() } else { self.tallies(live, &change.scope) };
            self.bequeath_counts(&before, after);
        }
        // After a broken change the pending record stays, and the next command tries again.
        let Some(trial) = records.ok().filter(|_| !matches!(outcome, Outcome::Broken(..))) else {
            return Ok((outcome, None));
        };
        if let Some(generation) = generation.filter(|_| is_done) {
            match self.journal.commit_staged(&generation) {
                Ok(()) => self.latest = generation,
                Err(error) => self.warn(error),
            }
        }
        let settled = match trial.zip(request.confirm) {
            // The time to confirm counts from the end of the change.
            Some((trial, micros)) if is_done => {
                self.journal.set_trial(&Trial { deadline: self.machine.now() + micros / 1000, ..trial })
            }
            Some(_) => self.journal.end_trial(),
            None => Ok(()),
        };
        self.warn_all(settled.err());
        self.journal.end_pending();
        self.drop_stale_tunings();
        Ok((outcome, request.confirm.filter(|_| is_done)))
    }

    /// Everything that must be on disk before the first step.
    fn write_ahead(
        &mut self,
        request: &Request,
        prepared: &Prepared,
        generation: Option<&Generation>,
    ) -> Result<Option<Trial>> {
        if request.is_repair && generation.is_none() {
            return Ok(None);
        }
        if self.journal.is_revert_unwritten() {
            self.journal.write_revert()?;
        }
        let undo = Undo::of(&prepared.transition);
        let number = generation.map(|generation| generation.number).filter(|number| *number != self.latest.number);
        self.journal.set_pending(&Pending {
            instance: self.journal.instance.clone(),
            generation: number,
            on_trial: request.confirm.is_some(),
            scope: undo.scope.clone(),
            before: (&undo.before).into(),
            built: undo.built.clone(),
        })?;
        generation.into_iter().try_for_each(|generation| self.journal.stage(generation))?;
        request.confirm.map(|micros| self.start_trial(undo, number, micros)).transpose()
    }
}
