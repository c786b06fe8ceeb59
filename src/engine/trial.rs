//! `apply --confirm`: a change that reverts by itself.

use std::collections::BTreeSet;

use super::prepare::Request;
use super::session::Session;
use super::{Event, Prepared, Remains, Transition, Undo};
use crate::error::{Error, ErrorKind, Result, Warning};
use crate::journal::{Deployment, Journal, Operation, Pending, Trial};

/// Whether a call of the engine would first undo something, or have something to tell.
pub fn needs_settling(journal: &Journal, now: u64) -> bool {
    let is_due = |trial: Option<Trial>| trial.is_some_and(|trial| trial.is_due(journal, now));
    journal.has_pending() || journal.trial().map_or(true, is_due)
}

impl Session<'_> {
    pub fn trial(&self) -> Option<Trial> {
        self.journal.trial().ok().flatten()
    }

    pub fn awaiting_confirmation(&self, trial: &Trial) -> Error {
        let message =
            format!("an earlier change awaits confirmation for another {} s", trial.seconds_left(self.machine.now()));
        Error::new(ErrorKind::Refused, message).fix("run `qosctl confirm` to keep it, or `qosctl rollback` to undo it")
    }

    /// While a change is on trial, its interfaces keep their policy, and only a hook may mend them.
    pub fn respect_trial(&mut self, request: &Request, prepared: &Prepared) -> Result<()> {
        let Some(trial) = self.trial() else { return Ok(()) };
        let policy_of = |deployments: &[Deployment], name: &String| {
            let deployment = deployments.iter().find(|deployment| deployment.interfaces.contains(name));
            deployment.map(|Deployment { interfaces, source, .. }| {
                (interfaces.clone(), source.text.clone(), source.bindings.files.clone())
            })
        };
        let is_replaced =
            |name: &String| policy_of(&self.latest.deployments, name) != policy_of(&prepared.deployments, name);
        let changes = !prepared.transition.plan.steps.is_empty() || self.is_news(request.operation, prepared);
        let is_by_hand = request.operation == Operation::Apply;
        let is_named = !trial.scope.interfaces.is_disjoint(&prepared.named);
        let waiting = self.awaiting_confirmation(&trial);
        if changes
            && (trial.scope.interfaces.iter().any(is_replaced) || request.confirm.is_some() || (is_by_hand && is_named))
        {
            return Err(waiting);
        }
        self.warn_all(is_by_hand.then_some(waiting));
        Ok(())
    }

    /// The watcher starts before the change, which may be what cuts this process off.
    pub fn start_trial(&mut self, undo: Undo, generation: Option<u64>, micros: u64) -> Result<Trial> {
        // A link that was merely swept may come back during the trial, and the revert must spare it.
        let (scope, before) = undo.scope.without_absent(undo.before);
        let trial = Trial {
            instance: self.journal.instance.clone(),
            deadline: self.machine.now() + micros / 1000,
            generation,
            previous: self.latest.previous,
            replaced: self.latest.deployments_of(|name| scope.interfaces.contains(name)),
            scope,
            before: (&before).into(),
            saving: self.saving.take(),
        };
        let started = self.journal.set_trial(&trial).and_then(|()| self.machine.start_watcher(super::Watcher::Trial));
        started.inspect_err(|_| drop(self.journal.end_trial())).map(|()| trial)
    }

    pub fn confirm(&mut self) -> Result<()> {
        let Some(trial) = self.trial() else {
            let fix = match self.latest.action {
                Operation::Revert => "the last one was reverted; apply it again",
                _ => "`qosctl apply --confirm 60s` makes one",
            };
            return Err(Error::new(ErrorKind::Usage, "no change awaits confirmation").fix(fix));
        };
        self.journal.end_trial()?;
        self.drop_stale_tunings();
        self.events.push(Event::Confirmed(self.latest.number));
        trial.saving.iter().for_each(|saving| self.save(saving));
        if trial.replaced.iter().flat_map(|deployment| &deployment.trees).any(|tree| !tree.sets.is_empty()) {
            self.repair(&BTreeSet::new(), false).unwrap_or_else(|error| self.warn(error));
        }
        Ok(())
    }

    pub fn expire_trial(&mut self, early: bool, may_retry: bool) {
        if self.journal.is_revert_unwritten() {
            let _ = self.journal.write_revert();
        }
        let trial = match self.journal.trial() {
            Ok(Some(trial)) if early || trial.is_due(self.journal, self.machine.now()) => trial,
            Ok(_) => return,
            Err(error) => {
                let fix = "if it should not stay, run `qosctl rollback`";
                self.warn(error.so("; the change that awaited confirmation cannot be reverted by it").fix(fix));
                return drop(self.journal.end_trial());
            }
        };
        let when =
            if trial.is_due(self.journal, self.machine.now()) { "in time" } else { "before its timer was stopped" };
        let warning = match self.revert(trial, may_retry) {
            Ok(_) => Warning::new(format!("a change was not confirmed {when}, and has been reverted")),
            Err(Remains { errors, .. }) => {
                let cause = errors.first().map(|error| format!(": {error}")).unwrap_or_default();
                Warning::new(format!("a change was not confirmed {when}, and could not be reverted in full{cause}"))
                    .fix("apply a policy again, or run `qosctl clear`")
            }
        };
        self.warn(warning);
    }

    /// What `revert` would do.
    pub fn plan_revert(&mut self, Trial { scope, before, replaced, .. }: Trial) -> Result<Prepared> {
        let trees = |all: &[Deployment]| all.iter().flat_map(|deployment| deployment.trees.clone()).collect();
        let observed = self.machine.observe(&scope)?;
        Ok(Prepared {
            old_trees: trees(&self.latest.deployments_of(|name| scope.interfaces.contains(name))),
            new_trees: trees(&replaced),
            named: scope.interfaces.clone(),
            transition: Transition::new(scope, &observed, before.into()),
            deployments: replaced,
            foreign: Default::default(),
        })
    }

    /// Returns the generation that is the latest afterwards.
    pub fn revert(&mut self, mut trial: Trial, may_retry: bool) -> std::result::Result<u64, Remains> {
        // If this is cut short too, the next command finishes it.
        if !trial.is_due(self.journal, self.machine.now()) {
            trial.deadline = 0;
            let _ = self.journal.set_trial(&trial);
        }
        let Trial { instance, scope, before, replaced, .. } = trial;
        let counted = self.tallies(&self.latest.deployments, &scope);
        // After a restart the kernel has neither state, and only the records need to go back.
        let restored = match instance == self.journal.instance {
            true => Undo { scope: scope.clone(), before: before.clone().into(), built: Default::default() }
                .restore(self.machine, &BTreeSet::new()),
            false => Ok(Vec::new()),
        };
        self.bequeath_counts(&counted, self.tallies(&replaced, &scope));
        let may_pass = restored.as_ref().is_err_and(|remains| remains.errors.iter().any(Error::may_pass));
        if !(may_pass && may_retry) {
            let noted = self.journal.note_reverted();
            let written = self
                .journal
                .write_revert()
                .map_err(|error| error.so("; the revert enters the history once that can be done"));
            self.warn_all(written.err().into_iter().flat_map(|error| [Some(error), noted.clone().err()]).flatten());
            self.latest = self.journal.latest(&mut Vec::new());
        }
        if may_pass && !may_retry {
            let built = Default::default();
            let _ = self.journal.set_pending(&Pending {
                instance,
                generation: None,
                on_trial: false,
                scope,
                before,
                built,
            });
        }
        restored.map(|remarks| self.warn_all(remarks)).map(|()| self.latest.number)
    }
}
