//! Interface events: which policy a link gets, and sweeping up after devices that went away.
//!
//! A sweep keeps the records, so that a device that returns gets its old class ids and marks, and
//! a flapping link does not push the operator's changes out of the history.

use super::commit::Ending;
use super::prepare::Request;
use super::session::Session;
use super::{Event, Machine};
use crate::config::Lookup;
use crate::error::{Error, ErrorKind, Result, Warning};
use crate::journal::{Generation, Journal, Operation};
use crate::model::names;
use crate::plan::Scope;
use crate::source::{Input, Source};

/// Whether an event calls for a session. This takes no lock and runs no program.
pub fn has_work(machine: &mut dyn Machine, journal: &Journal, name: &str, files: &Lookup) -> Result<bool> {
    let is_on_trial =
        || journal.trial().is_ok_and(|trial| trial.is_some_and(|trial| trial.scope.interfaces.contains(name)));
    if !files.policies.is_empty() || is_on_trial() {
        return Ok(true);
    }
    let (latest, swept, links) = (journal.latest(&mut Vec::new()), journal.swept(), machine.links());
    let unswept: Vec<&String> = latest.interfaces().filter(|recorded| !swept.contains(*recorded)).collect();
    Ok(lost_file(files, &latest, name).is_some()
        || unswept.iter().any(|recorded| !links.contains_key(*recorded))
        || (unswept.iter().any(|recorded| *recorded == name) && is_bare(machine, name)?))
}

/// Why a file that may have been the interface's, or any file, cannot even tell what it is for.
pub fn lost_file(files: &Lookup, latest: &Generation, name: &str) -> Option<Error> {
    files.failure.clone().or_else(|| {
        latest.deployment(name).filter(|_| files.policies.is_empty())?;
        let path = files.unusable.first()?.display();
        Some(Error::new(ErrorKind::Usage, format!("{path} may be the policy of `{name}`, and cannot be used")))
    })
}

/// Whether the device carries nothing that qosctl set up for it, as when it has been made anew.
fn is_bare(machine: &mut dyn Machine, name: &str) -> Result<bool> {
    Ok(!machine.observe_devices(&Scope::default())?.devices.get(name).is_some_and(|device| {
        device.root.as_ref().is_some_and(|root| names::is_handle_of(name, root.handle))
            || device.redirects().any(names::is_ifb)
    }))
}

impl Session<'_> {
    /// `objections` are those to the files.
    pub fn hook(&mut self, name: &str, is_going: bool, files: Lookup, mut objections: Vec<Event>) -> Result<()> {
        let trial = self.trial().filter(|trial| trial.scope.interfaces.contains(name));
        let absence = self.require_interface(name).err();
        if is_going || absence.is_some() {
            self.warn_all(absence.filter(|_| !is_going && !files.policies.is_empty()));
            // Shaping that no hook could bring back stays for as long as its device does.
            return self.sweep(name, trial.is_some() || (files.policies.len() == 1 && objections.is_empty()));
        }

        let recorded = self.latest.holder(name).cloned();
        let keeps_record = match (trial, &files.policies[..]) {
            (Some(trial), _) => {
                let seconds = trial.seconds_left(self.machine.now());
                let message = format!(
                    "a change to `{name}` awaits confirmation for another {seconds} s, so the hook keeps to that change"
                );
                Some(Warning { message, ..self.awaiting_confirmation(&trial).into() })
            }
            (None, [file]) if was_reverted(self.journal, name, &file.source) => {
                let path = &file.source.path;
                let message =
                    format!("{path} was tried on `{name}` and not confirmed, so the hook keeps to what came before");
                Some(Warning::new(message).fix("mend the file, or run `qosctl apply` on it"))
            }
            _ => None,
        };
        if let Some(reason) = keeps_record {
            self.warn(reason);
            return match recorded {
                Some(deployment) => self.install(vec![deployment.input()]).map(drop),
                None => self.sweep(name, false),
            };
        }

        objections.extend(lost_file(&files, &self.latest, name).map(Event::Refused));
        let is_recorded = matches!((&files.policies[..], &recorded), ([file], Some(last)) if file.source.says_the_same_as(&last.source));
        if objections.is_empty() {
            if files.policies.is_empty() {
                return self.sweep(name, false);
            }
            match self.install(files.policies) {
                Ok(Ending::Failed) if !is_recorded => {}
                Err(error) if !is_recorded => objections.push(Event::Refused(error)),
                ended => return ended.map(drop),
            }
        }
        self.events.append(&mut objections);
        let Some(last) = recorded else { return Ok(()) };
        self.warn(Warning::new(format!(
            "`{name}` gets its last good policy instead, from generation {}",
            self.latest.number
        )));
        self.install(vec![last.input()]).map(drop)
    }

    fn install(&mut self, inputs: Vec<Input>) -> Result<Ending> {
        let ending = self.carry_out(Request { inputs, ..Request::new(Operation::Hook) })?;
        if ending == Ending::Done {
            self.note_swept(None);
        }
        Ok(ending)
    }

    /// Removes the remains of vanished devices and, if `vacate`, all that `name` has.
    fn sweep(&mut self, name: &str, vacate: bool) -> Result<()> {
        let vacated = (vacate || is_bare(self.machine, name)?).then_some(name);
        let remove = vacated.into_iter().map(String::from).collect();
        if self.carry_out(Request { remove, is_sweep: true, ..Request::new(Operation::Clear) })? == Ending::Done {
            self.note_swept(vacated);
        }
        Ok(())
    }

    /// Every change that succeeds has swept.
    fn note_swept(&self, vacated: Option<&str>) {
        let (mut swept, links) = (self.journal.swept(), self.machine.links());
        let is_clean = |name: &&String| vacated == Some(name.as_str()) || !links.contains_key(*name);
        let known = swept.len();
        swept.extend(self.latest.interfaces().filter(is_clean).cloned());
        if swept.len() > known {
            self.journal.set_swept(&swept);
        }
    }
}

/// Whether this very text was last on the interface as a trial that was reverted.
pub fn was_reverted(journal: &Journal, name: &str, source: &Source) -> bool {
    let mut next_operation = None;
    for generation in journal.history().flatten() {
        if generation.holder(name).is_some_and(|deployment| deployment.source.says_the_same_as(source)) {
            return next_operation == Some(Operation::Revert);
        }
        next_operation = Some(generation.action);
    }
    false
}
