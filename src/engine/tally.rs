//! The counts that a change takes from the kernel. A leaf's go to its parents, and to its successor of the same name.

use super::session::Session;
use crate::journal::{Deployment, Tallies, Tally};
use crate::model::Tree;
use crate::plan::Scope;

impl Session<'_> {
    pub fn tallies(&self, deployments: &[Deployment], scope: &Scope) -> Tallies {
        let is_touched = |deployment: &&Deployment| deployment.devices().any(|name| scope.interfaces.contains(name));
        let trees: Vec<&Tree> =
            deployments.iter().filter(is_touched).flat_map(|deployment| &deployment.trees).collect();
        self.options.tally.filter(|_| !trees.is_empty()).map(|read| read(&trees)).unwrap_or_default()
    }

    /// `before` is from before the change. A parent that is gone or new starts from nothing.
    pub fn bequeath_counts(&self, before: &Tallies, after: Tallies) {
        let earlier = self.journal.inherited();
        let mut inherited = earlier.clone();
        inherited.retain(|device, _| !before.contains_key(device) && !after.contains_key(device));
        for (device, classes) in after {
            for (key, now) in classes {
                let of = |tallies: &Tallies| tallies.get(&device)?.get(&key).copied();
                let lost = |then: Tally| if then.minor == now.minor { then.less(now) } else { then };
                let total = of(before).map(|then| lost(then).plus(of(&earlier).unwrap_or_default()));
                if let Some(total) = total.filter(|total| *total != Default::default()) {
                    inherited.entry(device.clone()).or_default().insert(key, total);
                }
            }
        }
        if inherited != earlier {
            self.journal.set_inherited(&inherited);
        }
    }
}
