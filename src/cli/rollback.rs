use serde_json::json;

use super::change::{self, Change};
use super::diff::Presentation;
use super::{Exit, Globals, load, output};
use crate::apply::Request;
use crate::error::{Error, Result};
use crate::journal::Action;
use crate::report;

/// Return to an earlier generation
///
/// Each run goes one generation further back. A change that awaits confirmation is reverted.
#[derive(clap::Args)]
pub struct Args {
    /// The generation, as `history` lists it; 0 is the machine before the first apply
    #[arg(long, value_name = "N")]
    to: Option<u64>,
    /// Replace a root qdisc that someone else has configured since
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    presentation: Presentation,
}

pub fn run(args: &Args, globals: &Globals) -> Result<Exit> {
    if globals.interface.is_some() {
        return Err(Error::new("a generation covers every interface")
            .fix("leave --interface out, or apply that interface's earlier policy"));
    }
    change::with_session(globals, |session| {
        if let Some(number) = args.to {
            session.journal.generation(number)?;
        }
        if let Some(exit) = change::revert_trial(session).filter(|exit| *exit != Exit::Done || args.to.is_none()) {
            if exit == Exit::Done && args.presentation.is_json() {
                output::announce(&report::json(&json!({ "reverted": true, "generation": session.latest.number })));
            }
            return Ok(exit);
        }
        let mut goal = session.destination(args.to)?;
        let request = Request {
            inputs: &mut goal.inputs,
            remove: goal.remove,
            bring_back: goal.bring_back,
            skip_absent: true,
            ..Request::default()
        };
        let Some(prepared) = session.prepare(request)? else {
            load::report_all(&mut goal.inputs);
            return Ok(Exit::Refused);
        };
        Change {
            action: Action::Rollback { to: goal.number },
            force: args.force,
            confirm: None,
            presentation: &args.presentation,
        }
        .make(session, &prepared)
    })
}
