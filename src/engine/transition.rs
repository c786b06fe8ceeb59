//! From what is there to what is wanted. Every change, diff and self-check is planned here.

use std::ops::Range;

use crate::model::{Device, Ingress, State};
use crate::plan::{self, Plan, Scope, Step};

pub struct Transition {
    pub scope: Scope,
    /// The scope's part of the state, as it is and as it should be.
    pub before: State,
    pub wanted: State,
    pub plan: Plan,
}

impl Transition {
    pub fn new(scope: Scope, observed: &State, mut wanted: State) -> Self {
        scope.fit(&mut wanted, observed);
        let plan = plan::plan(observed, &scope.overlay(observed, &wanted));
        let mut before = scope.part_of(observed);
        for (name, device) in &mut before.devices {
            let named = wanted.devices.get(name).map(|wanted| &wanted.settings);
            device.settings.retain(|setting, _| named.is_some_and(|named| named.contains_key(setting)));
        }
        Self { scope, before, wanted, plan }
    }

    /// The places of the firewall's steps, if they need not wait for those before them. Where nothing
    /// was shaped, a packet whose class is yet to come takes the default class, as it would with no rules.
    pub fn early_rules(&self) -> Option<Range<usize>> {
        let is_bare =
            |device: &Device| device.root.is_none() && device.ingress.iter().all(|own| own.filters.is_empty());
        let is_first = self.before.devices.values().all(is_bare) && self.before.directories.is_empty();
        // Only the first transmit queue has a default class.
        let steers = self.wanted.devices.values().flat_map(|device| &device.ingress).any(Ingress::steers);

        let (steps, is_rules) = (&self.plan.steps, |step: &Step| step.table().is_some());
        let places = steps.iter().position(is_rules)?..steps.iter().rposition(is_rules)? + 1;
        let only_adds = |step: &Step| matches!(step, Step::Firewall { change, .. } if change.removed == 0);
        (is_first && !steers && steps[places.clone()].iter().all(only_adds)).then_some(places)
    }
}
