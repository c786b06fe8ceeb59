use super::change::{self, Call};
use super::diff::Presentation;
use super::{Exit, Globals, parse_interface, question};
use crate::diagnostic::suggest;
use crate::engine::Intent;
use crate::error::Result;
use crate::model::Direction;
use crate::policy::RateChange;
use crate::units::{self, UnitError};

/// Change the rates of an applied policy in place
///
/// The rates are validated as the policy's are. They make no generation and are not drift, and last
/// until --reset, an apply that changes that policy, or a reboot. No firewall program runs, and
/// nothing is written to disk.
#[derive(clap::Args)]
pub struct Args {
    /// The interface
    #[arg(value_name = "IFACE", value_parser = parse_interface)]
    name: String,
    /// The rates, such as `rate=7mbit ceil=100%`
    ///
    /// A class's percentage is of its parent's, and the link's of the policy's rate.
    #[arg(value_name = "KEY=RATE", required_unless_present = "reset")]
    rates: Vec<String>,
    /// Change downloads instead of uploads
    #[arg(long)]
    downlink: bool,
    /// Change this class instead of the link
    #[arg(long, value_name = "NAME")]
    class: Option<String>,
    /// Return to the policy's rates, in both directions
    #[arg(long, conflicts_with_all = ["rates", "downlink", "class"])]
    reset: bool,
    #[command(flatten)]
    presentation: Presentation,
}

pub fn run(args: &Args, globals: &Globals) -> Result<Exit> {
    let direction = if args.downlink { Direction::Downlink } else { Direction::Uplink };
    let mut change = RateChange { direction, class: args.class.clone(), rate: None, ceil: None, is_adapted: false };
    question::read_pairs(&args.rates, "rate=7mbit", |key, value| {
        let slot = match key {
            "rate" => &mut change.rate,
            "ceil" => &mut change.ceil,
            _ => return Err(UnitError::new("there is no such key", suggest(key, ["rate", "ceil"]))),
        };
        *slot = Some(units::parse_share(value)?);
        Ok(())
    })?;
    let call = Call { patience: Some(change::PATIENCE), presentation: args.presentation, ..Call::default() };
    call.make(Intent::Retune { interface: args.name.clone(), change: (!args.reset).then_some(change) }, globals)
}
