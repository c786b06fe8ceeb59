//! Holds the lock, finishes what an earlier run left, and journals each change.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::transaction::{self, Change, Outcome};
use super::{Prepared, signals};
use crate::error::{Error, Result};
use crate::journal::{Action, Deployment, Generation, Journal, Lock, Pending};
use crate::netlink;
use crate::system::System;

pub struct Session {
    pub system: System,
    pub journal: Journal,
    pub latest: Generation,
    /// What went wrong without stopping anything, for the caller to show.
    pub warnings: Vec<Error>,
    pub(super) lock: Lock,
}

#[derive(Default)]
pub struct Commit<'a> {
    pub action: Action,
    /// Microseconds until the change is reverted, unless it is confirmed.
    pub confirm: Option<u64>,
    /// Is kept at the number of steps that have run.
    pub progress: Option<&'a AtomicUsize>,
}

impl Session {
    /// Takes the lock, and undoes any change that was cut short or went unconfirmed.
    pub fn open(state_dir: &Path, on_wait: impl FnOnce()) -> Result<Self> {
        let mut session = Self::open_as_is(state_dir, on_wait)?;
        session.recover();
        session.expire_trial();
        Ok(session)
    }

    /// Takes the lock and changes nothing.
    pub fn open_as_is(state_dir: &Path, on_wait: impl FnOnce()) -> Result<Self> {
        if !netlink::is_privileged() {
            return Err(Error::new("this needs root, or CAP_NET_ADMIN")
                .fix("run it with sudo; `check`, `compile` and `diff OLD NEW` need no privilege"));
        }
        let lock = Lock::take(on_wait)?;
        let (journal, mut warnings) = (Journal::at(state_dir), Vec::new());
        Ok(Self { system: System::open()?, latest: journal.latest(&mut warnings), journal, warnings, lock })
    }

    fn recover(&mut self) {
        let pending = match self.journal.pending() {
            Ok(None) => return,
            Ok(Some(pending)) => Some(pending),
            Err(error) => {
                self.warnings.push(error);
                None
            }
        };
        let is_whole =
            |pending: &Pending| pending.generation.is_some_and(|number| self.journal.numbers().contains(&number));
        if let Some(pending) = pending.filter(|pending| !is_whole(pending)) {
            let message = if pending.instance == self.journal.instance {
                signals::hold();
                match transaction::restore(
                    &mut self.system,
                    &pending.scope,
                    &pending.before,
                    pending.before.firewall.keys().copied().collect(),
                ) {
                    Ok(()) => Error::new("an earlier change was cut short, and has now been rolled back"),
                    Err(_) => Error::new("an earlier change was cut short, and could not be rolled back in full")
                        .fix("apply the policy again, or run `qosctl clear`"),
                }
            } else {
                Error::new("a change was cut short before the last restart, and nothing of it remains")
            };
            self.warnings.push(message);
            if pending.on_trial {
                let _ = self.journal.end_trial();
            }
        }
        self.journal.end_pending();
    }

    pub(super) fn next_generation(&self, action: Action, deployments: Vec<Deployment>) -> Generation {
        let previous = match action {
            Action::Rollback { to } => self.journal.generation(to).map_or(0, |target| target.previous),
            _ => self.latest.number,
        };
        Generation {
            number: self.journal.next_number(),
            time: jiff::Timestamp::now().as_second(),
            action,
            previous,
            deployments,
            ..Generation::default()
        }
    }

    /// Whether committing would add to the history. Repairing drift does not.
    pub fn is_news(&self, prepared: &Prepared) -> bool {
        let (old, new) = (&self.latest.deployments, &prepared.deployments);
        !prepared.foreign.is_empty()
            || old.len() != new.len()
            || old.iter().zip(new).any(|(old, new)| !old.same_as(new))
    }

    /// Makes the change. An `Err` means that nothing was touched.
    pub fn commit(&mut self, prepared: &Prepared, options: &Commit) -> Result<Outcome> {
        let is_news =
            self.is_news(prepared) || matches!(options.action, Action::Rollback { to } if to != self.latest.number);
        let has_steps = !prepared.plan.steps.is_empty();
        if !is_news && !has_steps {
            return Ok(Outcome::Done);
        }
        let generation = is_news.then(|| Generation {
            displaced: prepared.foreign.keys().cloned().collect(),
            ..self.next_generation(options.action, prepared.deployments.clone())
        });
        let number = generation.as_ref().map(|generation| generation.number);

        signals::hold();
        let pending = Pending {
            instance: self.journal.instance.clone(),
            generation: number,
            on_trial: options.confirm.is_some(),
            scope: prepared.scope.clone(),
            before: prepared.before.clone(),
        };
        let written = self
            .journal
            .set_pending(&pending)
            .and_then(|()| generation.iter().try_for_each(|generation| self.journal.stage(generation)));
        let trial = written.and_then(|()| options.confirm.map(|micros| self.start_trial(pending, micros)).transpose());
        if let Err(error) = &trial {
            self.journal.end_pending();
            // A link must be shaped at boot whatever the disk's state, but not on a false promise.
            if options.confirm.is_some() || !prepared.foreign.is_empty() {
                return Err(Error::new(format!("{error}, so there would be no way back"))
                    .fix("mend the state directory, or name another with --state-dir"));
            }
            self.warnings.push(
                Error::new(format!("{error}; going on with no journal and no history"))
                    .fix("mend the state directory, then apply again"),
            );
        }

        let change =
            Change { scope: &prepared.scope, before: &prepared.before, wanted: &prepared.wanted, plan: &prepared.plan };
        let proceed = |done| {
            options.progress.inspect(|progress| progress.store(done, Ordering::Relaxed));
            !signals::interrupted()
        };
        let outcome = transaction::run(&mut self.system, &change, &proceed);
        let Ok(trial) = trial else { return Ok(outcome) };
        match (&outcome, generation) {
            (Outcome::Done, Some(generation)) => self.record(generation),
            // The pending record stays, and the next command tries again.
            (Outcome::Broken(..), _) => return Ok(outcome),
            _ => {}
        }
        if let (Some(trial), Some(micros)) = (trial, options.confirm) {
            let settled = if matches!(outcome, Outcome::Done) {
                self.restart_trial(trial, micros)
            } else {
                self.journal.end_trial()
            };
            self.warnings.extend(settled.err());
        }
        self.journal.end_pending();
        Ok(outcome)
    }

    /// Makes the staged generation the latest.
    pub(super) fn record(&mut self, generation: Generation) {
        match self.journal.commit_staged(generation.number) {
            Ok(()) => self.latest = generation,
            Err(error) => self.warnings.push(error),
        }
    }
}
