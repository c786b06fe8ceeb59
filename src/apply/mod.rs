//! The transaction: lock, observe, plan, journal, run, read back, and commit or roll back.

pub mod hook;
mod prepare;
mod rollback;
mod session;
mod signals;
pub mod transaction;
pub mod trial;

pub use prepare::{Prepared, Request};
pub use session::{Commit, Session};
pub use transaction::Outcome;

use crate::error::{Error, Result};
use crate::model::{State, Table};
use crate::plan::{Scope, Step};

pub trait Kernel {
    /// Devices outside `scope` may lack all but their root and their redirects.
    fn observe(&mut self, scope: &Scope) -> Result<State>;
    /// The firewall tables that the last observation could not read, and shows as empty.
    fn blind_spots(&self) -> Vec<(Table, Error)>;
    fn run(&mut self, step: &Step) -> Result<()>;
}
