//! The generations.

use std::time::SystemTime;

use super::{
    Deployment, Generation, Journal, Note, Operation, STAGED, TRIAL, Trial, VERSION, namespace, read, version_of,
    write_as,
};
use crate::error::{During, Error, ErrorKind, Result};

const KEPT_GENERATIONS: usize = 20;

fn file(number: u64) -> String {
    format!("generation-{number}.json")
}

impl Journal {
    /// Oldest first.
    pub fn numbers(&self) -> Vec<u64> {
        let number = |name: &String| name.strip_prefix("generation-")?.strip_suffix(".json")?.parse().ok();
        let mut numbers: Vec<u64> = self.records.names().iter().filter_map(number).collect();
        numbers.sort();
        numbers
    }

    /// Generation 0 is the machine before qosctl.
    pub fn generation(&self, number: u64) -> Result<Generation> {
        if number == 0 {
            return Ok(Generation::default());
        }
        read(&self.records, &file(number))?.ok_or_else(|| {
            Error::new(ErrorKind::Usage, format!("there is no generation {number}"))
                .fix("`qosctl history` lists those that are kept")
        })
    }

    /// Newest first, from a revert that the disk has had no room for.
    pub fn history(&self) -> impl Iterator<Item = Result<Generation>> {
        self.unwritten_revert().map(Ok).into_iter().chain(self.written())
    }

    fn written(&self) -> impl Iterator<Item = Result<Generation>> {
        self.numbers().into_iter().rev().map(|number| self.generation(number))
    }

    /// The newest generation that can be read; the damaged ones go to `skipped`.
    pub fn latest(&self, skipped: &mut Vec<Error>) -> Generation {
        self.history().find_map(|read| read.map_err(|error| skipped.push(error)).ok()).unwrap_or_default()
    }

    /// Whether someone's command has had the last word on the interface, later than `since`.
    pub fn was_chosen_after(&self, interface: &str, since: SystemTime) -> bool {
        let written = |number| self.records.path.join(file(number)).metadata().and_then(|file| file.modified());
        let mut history = self.written().flatten().peekable();
        while let Some(generation) = history.next().filter(|own| written(own.number).is_ok_and(|time| time >= since)) {
            let source = |generation: &Generation| generation.holder(interface).map(|own| own.source.clone());
            if source(&generation) != history.peek().and_then(source) {
                return generation.action != Operation::Hook;
            }
        }
        false
    }

    pub fn successor(&self, latest: &Generation, action: Operation, deployments: Vec<Deployment>) -> Generation {
        let previous = match action {
            Operation::Rollback { to } => self.generation(to).map_or(0, |target| target.previous),
            _ => latest.number,
        };
        let number = self.numbers().last().map_or(1, |last| last.saturating_add(1));
        let time = jiff::Timestamp::now().as_second();
        Generation { number, time, action, previous, deployments, ..Generation::default() }
    }

    fn unwritten_revert(&self) -> Option<Generation> {
        let trial = self.is_revert_unwritten().then(|| self.trial_record().ok().flatten())??;
        self.revert_of(trial)
    }

    pub fn is_revert_unwritten(&self) -> bool {
        self.has_trial_record() && self.has_note(TRIAL, Note::Reverted)
    }

    /// `None` where the trial made no generation, or its revert is written already.
    fn revert_of(&self, trial: Trial) -> Option<Generation> {
        let latest = self.written().find_map(Result::ok).filter(|latest| latest.action != Operation::Revert)?;
        let tried = trial.generation.filter(|number| *number <= latest.number)?;
        let mut deployments = latest.deployments_of(|name| !trial.scope.interfaces.contains(name));
        deployments.extend(trial.replaced);
        deployments.sort_by(|a, b| a.interfaces.cmp(&b.interfaces));
        // If other interfaces have changed meanwhile, the next rollback undoes that first.
        let overtaken = (tried != latest.number).then(|| self.generation(tried).ok()).flatten();
        let previous = overtaken.map_or(trial.previous, |generation| generation.previous);
        Some(Generation { previous, ..self.successor(&latest, Operation::Revert, deployments) })
    }

    /// Ends a trial that has been undone, with a generation that says so.
    pub fn write_revert(&self) -> Result<()> {
        if let Some(generation) = self.trial_record()?.and_then(|trial| self.revert_of(trial)) {
            self.stage(&generation).and_then(|()| self.commit_staged(&generation))?;
        }
        self.end_trial()
    }

    /// Writes a generation aside, so that a full disk shows before the kernel is touched.
    pub fn stage(&self, generation: &Generation) -> Result<()> {
        // An earlier release's watcher would pass over a newer format, and its revert forget this change.
        let trial = self.records.read(TRIAL).ok().flatten().and_then(|bytes| version_of(&bytes));
        write_as(trial.unwrap_or(VERSION).clamp(1, VERSION), &self.records, STAGED, generation, true)
    }

    pub fn commit_staged(&self, generation: &Generation) -> Result<()> {
        let name = file(generation.number);
        let renamed = self.records.rename(STAGED, &name).and_then(|()| self.records.sync());
        renamed.during(ErrorKind::Io, || format!("write {}", self.records.path.join(name).display()))?;
        // A run of rollbacks must not push out the generations that it is on its way to.
        let kept = KEPT_GENERATIONS * if matches!(generation.action, Operation::Rollback { .. }) { 2 } else { 1 };
        self.numbers().into_iter().rev().skip(kept).for_each(|old| drop(self.records.remove(&file(old))));
        namespace::forget_earlier_boots(&self.root, &self.instance);
        Ok(())
    }
}
