//! What it takes to return to an earlier generation.

use std::collections::{BTreeMap, BTreeSet};

use super::Session;
use crate::error::{Error, Result};
use crate::journal::Deployment;
use crate::model::Qdisc;
use crate::source::Input;

/// The parts of a `Request`.
pub struct Destination {
    pub number: u64,
    pub inputs: Vec<Input>,
    pub remove: BTreeSet<String>,
    pub bring_back: BTreeMap<String, Qdisc>,
}

impl Deployment {
    /// The stored policy, for these interfaces and with these ids. It is compiled anew, so it
    /// suits the kernel and devices of today.
    pub fn input(&self) -> Input {
        Input {
            groups: vec![self.interfaces.clone()],
            earlier: Some(self.trees.clone()),
            ..Input::new(self.source.clone())
        }
    }
}

impl Session {
    pub fn destination(&self, to: Option<u64>) -> Result<Destination> {
        let latest = &self.latest;
        if latest.number == 0 {
            return Err(Error::new(format!("there is no history in {}", self.journal.root.display()))
                .fix("`qosctl clear` removes what qosctl installed without one"));
        }
        if to.is_none() && latest.previous == 0 && latest.deployments.is_empty() {
            return Err(Error::new("there is nothing earlier to roll back to")
                .fix("`qosctl history` lists the generations, and --to names one"));
        }
        let target = self.journal.generation(to.unwrap_or(latest.previous))?;
        // What came before a forced apply is the tree that it replaced, whatever was recorded then.
        let is_taken_over = |name: &String| to.is_none() && latest.displaced.contains(name);
        let deployments = target.deployments_of(|name| !is_taken_over(name));
        let stays = |name: &String| deployments.iter().any(|deployment| deployment.interfaces.contains(name));

        // A clear forgets what an interface had, so the generations before it are asked too.
        let goes = |name: &&String| !stays(name) && (to.is_some() || latest.deployment(name).is_some());
        let later = self
            .journal
            .numbers()
            .into_iter()
            .filter(|number| *number > target.number)
            .filter_map(|number| self.journal.generation(number).ok());
        let mut originals: BTreeMap<String, Option<Qdisc>> = BTreeMap::new();
        for deployment in later.flat_map(|generation| generation.deployments).chain(latest.deployments.iter().cloned())
        {
            for name in deployment.interfaces.iter().filter(goes) {
                originals.entry(name.clone()).or_insert_with(|| deployment.originals.get(name)?.root.clone());
            }
        }
        Ok(Destination {
            number: target.number,
            inputs: deployments.iter().map(Deployment::input).collect(),
            remove: originals.keys().cloned().collect(),
            bring_back: originals.into_iter().filter_map(|(name, root)| Some((name, root?))).collect(),
        })
    }
}
