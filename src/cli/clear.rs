use super::change::{self, Change};
use super::diff::Presentation;
use super::{Exit, Globals, output, parse_interface};
use crate::apply::Request;
use crate::error::Result;
use crate::journal::Action;

/// Remove all that qosctl installed, and nothing else
///
/// Device settings return to what they were. `rollback` undoes a clear.
#[derive(clap::Args)]
pub struct Args {
    /// Only this interface, which need not exist any more
    #[arg(value_name = "IFACE", value_parser = parse_interface)]
    name: Option<String>,
    #[command(flatten)]
    presentation: Presentation,
}

pub fn run(args: &Args, globals: &Globals) -> Result<Exit> {
    let name = args.name.as_ref().or(globals.interface.as_ref());
    change::with_session(globals, |session| {
        if let Some(unknown) = name
            .filter(|name| session.latest.deployment(name).is_none())
            .and_then(|name| session.system.link(name).err())
        {
            output::warn(&unknown);
        }
        // Left running, its revert would bring back what is cleared here.
        if session.trial().is_some_and(|trial| name.is_none_or(|name| trial.scope.interfaces.contains(name))) {
            change::revert_trial(session);
        }
        let request =
            Request { remove: name.into_iter().cloned().collect(), remove_all: name.is_none(), ..Request::default() };
        let change = Change { action: Action::Clear, force: false, confirm: None, presentation: &args.presentation };
        session.prepare(request)?.map_or(Ok(Exit::Refused), |prepared| change.make(session, &prepared))
    })
}
