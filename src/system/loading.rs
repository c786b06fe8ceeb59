//! Loads rules: in their turn, or on a thread of their own while the trees are built.

use std::panic::resume_unwind;
use std::thread::{self, JoinHandle};

use super::faults::Fault;
use super::tables::{self, REMEMBERED_RULES, Tables};
use crate::engine::Cause;
use crate::error::Result;
use crate::firewall::{self, cgroups};
use crate::journal::Journal;
use crate::model::Table;
use crate::plan::{RulesetChange, Step};

pub fn load(table: Table, change: &RulesetChange, journal: Option<&Journal>) -> Result<()> {
    let (file, lines) = match table {
        Table::Ipset => ("ipsets", firewall::ipset_creations(change)),
        _ => ("cgroups", cgroups::needed(table, change).iter().map(|path| path.display().to_string()).collect()),
    };
    if let Some(journal) = journal.filter(|_| !lines.is_empty()) {
        journal.remember_for_boot(file, &lines)?;
    }
    firewall::load(table, change)
}

pub struct Loading(JoinHandle<Vec<Batch>>);

struct Batch {
    table: Table,
    change: Box<RulesetChange>,
    fault: Fault,
    /// `None` until it has been tried.
    result: Option<Result<()>>,
}

impl Batch {
    /// The two families' rules need nothing of each other. But legacy iptables would wait for its own
    /// lock, and one load's stand-ins for cgroups would vanish under the other.
    fn can_overlap(&self) -> bool {
        firewall::is_iptables_nft(self.table) && cgroups::needed(self.table, &self.change).is_empty()
    }

    fn has_loaded(&self) -> bool {
        matches!(self.result, Some(Ok(())))
    }
}

impl Loading {
    pub fn start(steps: &[Step], journal: Option<Journal>) -> Self {
        let batch = |step: &Step| match step.clone() {
            Step::Firewall { table, change } => Some(Batch { table, change, fault: Fault::next(), result: None }),
            _ => None,
        };
        let mut batches = Vec::from_iter(steps.iter().filter_map(batch));
        Self(thread::spawn(move || {
            load_all(&mut batches, journal.as_ref());
            batches
        }))
    }

    pub fn finish(self, tables: &mut Tables) -> std::result::Result<(), Cause> {
        let mut outcome = Ok(());
        for Batch { table, change, result, .. } in self.0.join().unwrap_or_else(|panic| resume_unwind(panic)) {
            match result {
                None => {}
                Some(Ok(())) => tables.note_change(table, Some(change.chains)),
                Some(Err(error)) => {
                    tables.note_change(table, None);
                    outcome = outcome.and(Err(Cause::at(&Step::Firewall { table, change }, error)));
                }
            }
        }
        outcome
    }
}

fn load_all(batches: &mut [Batch], journal: Option<&Journal>) {
    for group in batches.chunk_by_mut(|a, b| a.can_overlap() && b.can_overlap()) {
        thread::scope(|threads| {
            for Batch { table, change, fault, result } in group.iter_mut() {
                threads.spawn(|| *result = Some(fault.around(|| load(*table, change, journal))));
            }
        });
        if !group.iter().all(Batch::has_loaded) {
            return;
        }
    }
    // The reading back then finds the listing remembered, unless the firewall has changed again.
    let is_remembered =
        |batch: &&Batch| batch.change.added >= REMEMBERED_RULES && firewall::is_iptables_nft(batch.table);
    batches.iter().filter(is_remembered).for_each(|batch| drop(tables::read(batch.table, journal)));
}
