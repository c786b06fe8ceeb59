use super::change::Call;
use super::diff::Presentation;
use super::{Exit, Globals};
use crate::engine::Intent;
use crate::error::{Error, ErrorKind, Result};

/// Return to an earlier generation
///
/// Each run goes one generation further back. A change that awaits confirmation is reverted.
#[derive(clap::Args)]
pub struct Args {
    /// The generation, as `history` lists it; 0 is the machine before the first apply
    #[arg(long, value_name = "N")]
    to: Option<u64>,
    /// Show the change and make none; exit with 1 if there is one
    #[arg(long)]
    dry_run: bool,
    /// Replace a root qdisc that someone else has configured since
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    presentation: Presentation,
}

pub fn run(args: &Args, globals: &Globals) -> Result<Exit> {
    if globals.interface.is_some() {
        return Err(Error::new(ErrorKind::Usage, "a generation covers every interface")
            .fix("leave --interface out, or apply that interface's earlier policy"));
    }
    let call = Call { force: args.force, dry_run: args.dry_run, presentation: args.presentation, ..Call::default() };
    call.make(Intent::Rollback { to: args.to }, globals)
}
