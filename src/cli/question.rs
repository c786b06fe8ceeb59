//! What `explain` and `simulate` share: a policy, a direction, and `NAME=VALUE` arguments.

use std::path::PathBuf;

use super::output::Format;
use super::{Exit, Globals, load};
use crate::analyze::Subject;
use crate::error::{Error, ErrorKind, Result};
use crate::model::Direction;
use crate::source::Source;
use crate::units::UnitError;

#[derive(clap::Args)]
pub struct Question {
    /// A policy file; `-` is standard input
    policy: PathBuf,
    /// Ask about downloads instead of uploads
    #[arg(long)]
    downlink: bool,
    #[arg(long, value_enum, default_value_t)]
    pub format: Format,
}

impl Question {
    /// Runs `answer` on that direction of each of the policy's interfaces; there is at least one.
    pub(super) fn ask(
        &self,
        globals: &Globals,
        answer: impl FnOnce(&Source, Vec<Subject>) -> Result<()>,
    ) -> Result<Exit> {
        let (mut input, links) = (load::input(&self.policy, globals)?, load::links());
        let compiled = input.compile_for_analysis(&links);
        // Warnings are `check`'s business, and would bury the answer.
        let Some(policy) = input.policy.as_ref().filter(|_| input.is_valid()) else {
            load::report(&mut input);
            return Ok(Exit::Refused);
        };
        let direction = if self.downlink { Direction::Downlink } else { Direction::Uplink };
        let mut subjects = Subject::all(policy, &compiled, &links);
        subjects.retain(|subject| subject.section.direction == direction);
        if subjects.is_empty() {
            let fix = if self.downlink { "leave --downlink out" } else { "add --downlink" };
            return Err(Error::new(ErrorKind::Usage, format!("{} has no {direction}", input.source.path)).fix(fix));
        }
        answer(&input.source, subjects).map(|()| Exit::Done)
    }
}

/// Hands `read` the two sides of each argument, and names the argument in any error.
pub fn read_pairs(
    arguments: &[String],
    example: &str,
    mut read: impl FnMut(&str, &str) -> std::result::Result<(), UnitError>,
) -> Result<()> {
    let mut seen = std::collections::HashSet::new();
    for argument in arguments {
        // A class's name may hold `=`, and a value seldom does.
        let result = match argument.rsplit_once('=') {
            None => Err(UnitError::new("there is no `=`", format!("write it like `{example}`"))),
            Some((name, _)) if !seen.insert(name) => {
                Err(UnitError::new(format!("`{name}` is given twice"), "keep one of them"))
            }
            Some((name, value)) => read(name, value),
        };
        result.map_err(|error| {
            Error::new(ErrorKind::Usage, format!("in `{}`: {}", argument.escape_debug(), error.cause)).fix(error.fix)
        })?;
    }
    Ok(())
}
