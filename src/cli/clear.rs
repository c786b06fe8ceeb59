use super::change::Call;
use super::diff::Presentation;
use super::{Exit, Globals, parse_interface};
use crate::engine::Intent;
use crate::error::Result;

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
    let interface = args.name.clone().or(globals.interface.clone());
    Call { presentation: args.presentation, ..Call::default() }.make(Intent::Clear { interface }, globals)
}
