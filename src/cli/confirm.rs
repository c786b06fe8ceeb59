use super::{Exit, Globals, change, output};
use crate::apply::trial;
use crate::error::{Error, Result};
use crate::journal::Action;

pub fn run(globals: &Globals) -> Result<Exit> {
    change::with_session(globals, |session| {
        if session.trial().is_none() {
            let too_late = session.latest.action == Action::Revert;
            let fix = if too_late {
                "the last one was reverted; apply it again"
            } else {
                "`qosctl apply --confirm 60s` makes one"
            };
            return Err(Error::new("no change awaits confirmation").fix(fix));
        }
        session.journal.end_trial()?;
        output::announce(&format!("Confirmed generation {}.\n", session.latest.number));
        Ok(Exit::Done)
    })
}

/// The process that `apply --confirm` leaves behind. It has no terminal to report to.
pub fn watch(globals: &Globals) -> Result<Exit> {
    output::copy_notes_to_syslog();
    trial::watch(&globals.state_dir)?.iter().for_each(output::warn);
    Ok(Exit::Done)
}
