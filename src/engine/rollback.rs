//! The return to an earlier generation.

use std::collections::BTreeMap;

use super::Event;
use super::prepare::Request;
use super::session::Session;
use crate::error::{Error, ErrorKind, Result};
use crate::journal::{Deployment, Operation};
use crate::model::Qdisc;

impl Session<'_> {
    /// A change on trial is reverted first, and that is all unless a number is given.
    pub fn roll_back(&mut self, to: Option<u64>) -> Result<()> {
        to.into_iter().try_for_each(|number| self.journal.generation(number).map(drop))?;
        match self.trial() {
            Some(trial) if !self.options.dry_run => {
                let reverted = self.revert(trial, false);
                let goes_on = reverted.is_ok() && to.is_some();
                self.events.push(Event::Reverted(reverted));
                if !goes_on {
                    return Ok(());
                }
            }
            Some(trial) if to.is_none() => {
                let planned = self.plan_revert(trial)?;
                self.events.push(Event::Planned(planned.into()));
                return Ok(());
            }
            _ => {}
        }
        self.carry_out(self.way_back(to)?).map(drop)
    }

    fn way_back(&self, to: Option<u64>) -> Result<Request> {
        let latest = &self.latest;
        if latest.number == 0 {
            return Err(Error::new(
                ErrorKind::Usage,
                format!("there is no history in {}", self.journal.root.display()),
            )
            .fix("`qosctl clear` removes what qosctl installed without one"));
        }
        if to.is_none() && latest.previous == 0 && latest.deployments.is_empty() {
            return Err(Error::new(ErrorKind::Usage, "there is nothing earlier to roll back to")
                .fix("`qosctl history` lists the generations, and --to names one"));
        }
        let target = self.journal.generation(to.unwrap_or(latest.previous))?;
        // What came before a forced apply is the tree that it replaced, whatever was recorded then.
        let is_taken_over = |name: &String| to.is_none() && latest.displaced.contains(name);
        let deployments = target.deployments_of(|name| !is_taken_over(name));
        let stays = |name: &String| deployments.iter().flat_map(Deployment::devices).any(|own| own == name);

        // A clear forgets what an interface had, so the generations before it are asked too.
        let goes = |name: &&String| !stays(name) && (to.is_some() || latest.holder(name).is_some());
        let later = self.journal.numbers().into_iter().filter(|number| *number > target.number);
        let later = later.filter_map(|number| self.journal.generation(number).ok());
        let mut originals: BTreeMap<String, Option<Qdisc>> = BTreeMap::new();
        for deployment in later.flat_map(|generation| generation.deployments).chain(latest.deployments.iter().cloned())
        {
            for name in deployment.devices().filter(goes) {
                originals.entry(name.clone()).or_insert_with(|| deployment.originals.get(name)?.root.clone());
            }
        }
        Ok(Request {
            inputs: deployments.iter().map(Deployment::input).collect(),
            remove: originals.keys().cloned().collect(),
            bring_back: originals.into_iter().filter_map(|(name, root)| Some((name, root?))).collect(),
            ..Request::new(Operation::Rollback { to: target.number })
        })
    }
}
