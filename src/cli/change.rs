//! What `apply`, `rollback`, `clear` and `hook` share: the session, and the telling of a change.

use super::diff::Presentation;
use super::{Exit, Globals, output};
use crate::apply::{Commit, Outcome, Prepared, Session, trial};
use crate::error::{Error, Result};
use crate::journal::{Action, Journal};
use crate::netlink;
use crate::report::diff::{self, Diff, Side};
use crate::report::{self, outcome};

/// Runs `job` under the lock, and shows the session's warnings however it ends.
pub fn with_session<T>(globals: &Globals, job: impl FnOnce(&mut Session) -> Result<T>) -> Result<T> {
    let mut session = Session::open(&globals.state_dir, || output::note("waiting for another qosctl to finish\n"))?;
    show_warnings(&mut session);
    let result = job(&mut session);
    show_warnings(&mut session);
    result
}

fn show_warnings(session: &mut Session) {
    session.warnings.drain(..).for_each(|warning| output::warn(&warning));
}

/// The journal, for a command that only reads. With the privilege to, it first undoes a change
/// that was cut short or is overdue.
pub fn settled_journal(globals: &Globals) -> Result<Journal> {
    let journal = Journal::at(&globals.state_dir);
    let is_overdue = || {
        journal.trial().is_ok_and(|trial| {
            trial.is_some_and(|trial| trial.instance != journal.instance || trial::seconds_left(&trial) == 0)
        })
    };
    if journal.has_pending() || is_overdue() {
        match netlink::is_privileged() {
            true => with_session(globals, |_| Ok(()))?,
            false => output::warn(
                &Error::new("a change is under way, or was cut short").fix("any qosctl command run as root settles it"),
            ),
        }
    }
    Ok(journal)
}

pub fn diff_of(prepared: &Prepared) -> Diff<'_> {
    let (old, new) = (
        Side { state: &prepared.before, trees: &prepared.old_trees },
        Side { state: &prepared.wanted, trees: &prepared.new_trees },
    );
    Diff::new(old, new, &prepared.plan)
}

pub struct Change<'a> {
    pub action: Action,
    pub force: bool,
    /// Microseconds.
    pub confirm: Option<u64>,
    pub presentation: &'a Presentation,
}

impl Change<'_> {
    pub fn make(&self, session: &mut Session, prepared: &Prepared) -> Result<Exit> {
        if !self.force && !prepared.foreign.is_empty() {
            prepared.foreign.iter().for_each(|(name, root)| output::error(&outcome::foreign_root(name, root)));
            return Ok(Exit::Refused);
        }
        for (name, parts) in
            prepared.foreign.iter().filter_map(|(name, root)| Some((name, outcome::unrestorable(root)?)))
        {
            output::warn(&Error::new(format!("replacing the root of `{name}`; a rollback cannot bring back {parts}")));
        }
        prepared.plan.lost.iter().for_each(|part| output::warn(&Error::new(format!("{part} cannot be brought back"))));
        show_warnings(session);

        let had_trial = session.journal.has_trial();
        let commit = |progress: &_| {
            session.commit(prepared, &Commit { action: self.action, confirm: self.confirm, progress: Some(progress) })
        };
        match output::with_progress(prepared.plan.steps.len(), commit)? {
            Outcome::Done => {
                self.announce(session, prepared, self.confirm.filter(|_| !had_trial && session.journal.has_trial()));
                Ok(Exit::Done)
            }
            Outcome::RolledBack(cause) => {
                output::error(&outcome::cause(&cause));
                output::note("Rolled back: the earlier state is in place, and verified.\n");
                Ok(Exit::RolledBack)
            }
            Outcome::Broken(cause, remains) => {
                output::error(&outcome::cause(&cause));
                output::error(&outcome::remains(&remains));
                Ok(Exit::Broken)
            }
        }
    }

    fn announce(&self, session: &Session, prepared: &Prepared, on_trial: Option<u64>) {
        let diff = diff_of(prepared);
        let number = session.latest.number;
        if self.presentation.is_json() {
            let mut json = diff::json(&diff);
            json["generation"] = number.into();
            json["awaits_confirmation"] = on_trial.is_some().into();
            return output::announce(&report::json(&json));
        }
        let verb = match self.action {
            _ if diff.is_empty() => "No change".into(),
            Action::Rollback { to } => format!("Rolled back to generation {to}"),
            Action::Clear => "Cleared".into(),
            _ => "Applied".into(),
        };
        let listing = if diff.is_empty() { String::new() } else { self.presentation.render(&diff) };
        let generation = if number == 0 { String::new() } else { format!("; this is generation {number}") };
        output::announce(&format!("{listing}{verb}{generation}.\n"));
        if let Some(micros) = on_trial {
            output::announce(&format!(
                "Run `qosctl confirm` within {}, or the change is reverted.\n",
                crate::units::time(micros)
            ));
        }
    }
}

/// Reverts the change on trial, if there is one, and returns how that went.
pub fn revert_trial(session: &mut Session) -> Option<Exit> {
    let trial = session.trial()?;
    Some(match session.revert(trial) {
        Ok(()) => {
            output::note("Reverted the change that awaited confirmation.\n");
            Exit::Done
        }
        Err(remains) => {
            output::error(&outcome::remains(&remains));
            Exit::Broken
        }
    })
}
