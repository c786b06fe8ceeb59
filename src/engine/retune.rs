//! The cheap path: other rates for what is installed, with no generation.

use std::collections::BTreeSet;

use super::session::Session;
use super::{BlindSpot, Change, Event, Kernel, Machine, Outcome, Permit, Prepared, Transition, transaction};
use crate::compile::upgrade;
use crate::diagnostic::Severity;
use crate::error::{Error, ErrorKind, Result};
use crate::journal::Tuning;
use crate::model::{Knob, State};
use crate::plan::{Scope, Step, Tc};
use crate::policy::RateChange;

/// A machine with only some devices, and no firewall.
struct Devices<'a> {
    machine: &'a mut dyn Machine,
    names: BTreeSet<String>,
}

impl Kernel for Devices<'_> {
    fn observe(&mut self, scope: &Scope) -> Result<State> {
        let mut state = self.machine.observe_devices(scope)?;
        state.devices.retain(|name, _| self.names.contains(name));
        Ok(state)
    }

    fn blind_spots(&self) -> Vec<BlindSpot> {
        Vec::new()
    }

    fn run(&mut self, step: &Step, permit: &Permit) -> Result<()> {
        self.machine.run(step, permit)
    }
}

fn is_in_place(step: &Step) -> bool {
    matches!(step, Step::Tc { change: Tc::PutClass { replaces: true, .. } | Tc::ChangeQdisc { .. }, .. })
}

impl Session<'_> {
    pub fn retune(&mut self, interface: &str, change: Option<RateChange>) -> Result<()> {
        self.require_interface(interface)?;
        let deployment = self.latest.deployment(interface).ok_or_else(|| {
            Error::new(ErrorKind::Usage, format!("no policy is applied to `{interface}`")).fix("apply one first")
        })?;
        let scope = Scope::of(deployment.devices());
        if let Some(trial) = self.trial().filter(|trial| !trial.scope.interfaces.is_disjoint(&scope.interfaces)) {
            return Err(self.awaiting_confirmation(&trial));
        }

        let earlier = self.journal.tunings();
        let mut tunings = earlier.clone();
        let present = tunings.extract_if(.., |tuning| tuning.is_for(deployment)).last();
        let old_trees = present.as_ref().map_or(&deployment.trees, |tuning| &tuning.trees).clone();
        let changes = change
            .map(|change| merged(present.map(|tuning| tuning.changes).unwrap_or_default(), change))
            .unwrap_or_default();
        let (mut compiled, problems) = deployment.compile(&changes, &self.machine.links());
        if let Some(error) = problems.into_sorted().into_iter().find(|problem| problem.severity == Severity::Error) {
            return Err(Error::new(ErrorKind::Usage, error.message).fix(error.fix));
        }
        tunings.extend((!changes.is_empty()).then(|| Tuning::new(deployment, changes, compiled.trees.clone())));

        compiled.state.firewall.clear();
        compiled.state.devices.values_mut().for_each(|device| device.settings.clear());
        let mut devices = Devices { machine: self.machine, names: compiled.state.devices.keys().cloned().collect() };
        let observed = devices.observe(&scope)?;
        if deployment.rule_design < upgrade::SHORT_QUEUES_DESIGN {
            // sfq's cannot change in place.
            upgrade::keep_longer_queues(&mut compiled.state, &observed, &[Knob::Depth]);
        }
        let transition = Transition::new(scope.clone(), &observed, compiled.state);
        if !transition.plan.steps.iter().all(is_in_place) {
            let message = format!("`{interface}` has drifted from its policy in more than rates");
            return Err(Error::new(ErrorKind::Refused, message).fix("apply the policy again, then set its rates"));
        }
        // If this is cut short, the next apply or hook finishes it.
        self.journal.set_tunings(&tunings)?;
        let outcome = transaction::run(&mut devices, &transition, &|_, _| true);
        if !matches!(outcome, Outcome::Done) {
            self.warn_all(self.journal.set_tunings(&earlier).err());
        }
        let prepared = Prepared {
            transition,
            old_trees,
            new_trees: compiled.trees,
            named: scope.interfaces,
            deployments: Vec::new(),
            foreign: Default::default(),
        };
        let generation = self.latest.number;
        self.events
            .push(Event::Changed(Change { prepared, operation: None, outcome, generation, on_trial: None }.into()));
        Ok(())
    }

    /// Rates last until their policy is replaced for good.
    pub fn drop_stale_tunings(&mut self) {
        let mut tunings = self.journal.tunings();
        let is_stale =
            |tuning: &mut Tuning| !self.latest.deployments.iter().any(|deployment| tuning.is_for(deployment));
        if !self.journal.has_trial() && tunings.extract_if(.., is_stale).count() > 0 {
            self.warn_all(self.journal.set_tunings(&tunings).err());
        }
    }
}

/// One change for each class, with what a later one leaves out kept.
fn merged(mut changes: Vec<RateChange>, new: RateChange) -> Vec<RateChange> {
    let old = changes.extract_if(.., |old| (old.direction, &old.class) == (new.direction, &new.class)).last();
    let (rate, ceil) = old.map(|old| (old.rate, old.ceil)).unwrap_or_default();
    changes.push(RateChange { rate: new.rate.or(rate), ceil: new.ceil.or(ceil), ..new });
    changes
}
