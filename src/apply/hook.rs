//! What interface events need beyond an apply: sweeping up after devices that went away.
//!
//! A sweep keeps the records, so that a device that returns gets its old class ids and marks, and
//! a flapping link does not push the operator's changes out of the history.

use std::path::Path;

use super::{Kernel, Prepared, Request, Session};
use crate::error::Result;
use crate::journal::{Action, Generation, Journal};
use crate::model::names;
use crate::plan::Scope;
use crate::source::Source;
use crate::system::System;

/// Whether an event on an interface with no policy file calls for a session. This takes no lock
/// and runs no program.
pub fn has_work(state_dir: &Path, name: &str) -> Result<bool> {
    let journal = Journal::at(state_dir);
    if journal.trial().is_ok_and(|trial| trial.is_some_and(|trial| trial.scope.interfaces.contains(name))) {
        return Ok(true);
    }
    let (latest, swept) = (journal.latest(&mut Vec::new()), journal.swept());
    let unswept: Vec<&String> = latest.interfaces().filter(|recorded| !swept.contains(*recorded)).collect();
    if unswept.is_empty() {
        return Ok(false);
    }
    let mut system = System::open()?;
    Ok(unswept.iter().any(|recorded| system.link(recorded).is_err())
        || (unswept.iter().any(|recorded| *recorded == name) && is_bare(&mut system, name)?))
}

/// Whether the device carries nothing that qosctl set up for it, as when it has been made anew.
pub fn is_bare(system: &mut System, name: &str) -> Result<bool> {
    Ok(!system.observe_devices(&Scope::default())?.devices.get(name).is_some_and(|device| {
        device.root.as_ref().is_some_and(|root| names::is_handle_of(name, root.handle))
            || device.redirects().any(names::is_ifb)
    }))
}

impl Session {
    /// The removal of what vanished devices left, and of all that `vacated` has.
    pub fn prepare_sweep(&mut self, vacated: Option<&str>) -> Result<Option<Prepared>> {
        let request = Request { remove: vacated.into_iter().map(String::from).collect(), ..Request::default() };
        Ok(self.prepare(request)?.map(|prepared| Prepared { deployments: self.latest.deployments.clone(), ..prepared }))
    }

    /// Call it after a change that succeeded, since each one sweeps.
    pub fn note_swept(&self, vacated: Option<&str>) {
        let mut swept = self.journal.swept();
        let is_clean = |name: &&String| vacated == Some(name.as_str()) || self.system.link(name).is_err();
        let known = swept.len();
        swept.extend(self.latest.interfaces().filter(is_clean).cloned());
        // Rules in a table that could not be read may still be there.
        if swept.len() > known && self.system.blind_spots().iter().all(|(_, error)| error.fix.is_none()) {
            self.journal.set_swept(&swept);
        }
    }

    /// Whether the interface's last change of policy was the revert of a trial of this very text.
    pub fn was_reverted(&self, name: &str, source: &Source) -> bool {
        let text = |generation: &Generation| generation.deployment(name).map(|it| it.source.text.clone());
        let current = text(&self.latest);
        if current.as_ref() == Some(&source.text) {
            return false;
        }
        let mut next_action = None;
        for generation in self.journal.numbers().into_iter().rev().filter_map(|it| self.journal.generation(it).ok()) {
            if text(&generation) != current {
                return next_action == Some(Action::Revert) && text(&generation).as_ref() == Some(&source.text);
            }
            next_action = Some(generation.action);
        }
        false
    }
}
