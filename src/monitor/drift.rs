//! Whether the kernel still holds what was applied.

use std::collections::BTreeSet;

use crate::apply::Kernel;
use crate::compile::{self, Machine};
use crate::error::Result;
use crate::journal::Deployment;
use crate::model::{State, Table};
use crate::netlink;
use crate::plan::{self, Scope};
use crate::report::diff::{Change, Diff, Object, Side};
use crate::system::System;

/// Of one deployment.
pub struct Drift {
    pub interfaces: Vec<String>,
    /// The file that the policy came from.
    pub path: String,
    /// Such as `uplink class voice` or `iptables rules`.
    pub differences: Vec<String>,
    /// What could not be compared, and why.
    pub unchecked: Option<String>,
    /// Marking rules are missing or changed.
    pub in_firewall: bool,
}

/// Compiles each recorded policy again, and plans against what is there. `system` reads the
/// firewall only once.
pub fn drift(system: &mut System, deployments: &[Deployment]) -> Result<Vec<Drift>> {
    if deployments.is_empty() {
        return Ok(Vec::new());
    }
    let scope = Scope::of(deployments.iter().flat_map(|deployment| &deployment.interfaces));
    let (observed, blind_spots) = if netlink::is_privileged() {
        let observed = system.observe(&scope)?;
        let reasons = system.blind_spots().into_iter().map(|(table, error)| (table, format!("the rules: {error}")));
        (observed, reasons.collect())
    } else {
        let reasons = Table::ALL.map(|table| (table, "the firewall rules, which only root can read".to_string()));
        (system.observe_devices(&scope)?, reasons.to_vec())
    };
    Ok(deployments.iter().map(|deployment| compare(deployment, system, &observed, &blind_spots)).collect())
}

fn compare(deployment: &Deployment, system: &mut System, observed: &State, blind_spots: &[(Table, String)]) -> Drift {
    let interfaces = &deployment.interfaces;
    let absent = interfaces.iter().filter(|name| system.link(name).is_err());
    let mut drift = Drift {
        interfaces: interfaces.clone(),
        path: deployment.source.path.clone(),
        differences: absent.map(|name| format!("{name} is gone")).collect(),
        unchecked: None,
        in_firewall: false,
    };
    if drift.differences.len() == interfaces.len() {
        return drift;
    }

    let mut input = deployment.input();
    let machine = Machine { features: &deployment.features, links: &system.link_facts() };
    let compiled = (input.policy.as_ref())
        .map(|policy| compile::compile(policy, interfaces, &machine, &deployment.trees, &mut input.problems));
    let Some(compiled) = compiled.filter(|_| input.is_valid()) else {
        drift.unchecked = Some("anything, since the recorded policy now has errors".into());
        return drift;
    };
    let mut wanted = compiled.state;
    for (table, reason) in blind_spots {
        if wanted.firewall.remove(table).is_some() {
            drift.unchecked = Some(reason.clone());
        }
    }

    system.respell(&mut wanted, observed);
    let scope = Scope::of(interfaces);
    scope.fit(&mut wanted, observed);
    let mut plan = plan::plan(observed, &scope.overlay(observed, &wanted));
    // The plan also tidies away ifbs that other interfaces have left.
    plan.steps.retain(|step| step.device().is_none_or(|device| wanted.devices.contains_key(device)));
    drift.in_firewall = plan.steps.iter().any(|step| step.table().is_some());

    let mut before = scope.part_of(observed);
    for (name, device) in &mut before.devices {
        let named = wanted.devices.get(name).map(|wanted| &wanted.settings);
        device.settings.retain(|setting, _| named.is_some_and(|named| named.contains_key(setting)));
    }
    let trees = &compiled.trees;
    let mut diff = Diff::new(Side { state: &before, trees }, Side { state: &wanted, trees }, &plan);
    // There may be thousands of classes, and only the first differences are shown.
    diff.changes.sort_by_key(|change| change.object == Object::Class);
    let mut seen = BTreeSet::new();
    drift.differences.extend(diff.changes.iter().flat_map(describe).filter(|text| seen.insert(text.clone())));
    if drift.differences.is_empty() && !plan.steps.is_empty() {
        drift.differences.push("qdiscs".into());
    }
    drift
}

fn describe(change: &Change) -> Vec<String> {
    let direction = change.direction.map(|direction| format!("{direction} ")).unwrap_or_default();
    match change.object {
        Object::Class => vec![format!("{direction}class {}", change.name)],
        Object::Link => vec![format!("{direction}shaper")],
        Object::Filters => vec![format!("{direction}filters")],
        Object::Device => change.settings.iter().map(|setting| setting.name.clone()).collect(),
        Object::Firewall => vec![format!("{} rules", change.name)],
    }
}

impl Drift {
    /// The first few differences, on one line.
    pub fn summary(&self) -> String {
        const MOST_NAMED: usize = 4;
        match self.differences.split_at_checked(MOST_NAMED).filter(|(_, rest)| !rest.is_empty()) {
            Some((first, rest)) => format!("{} and {} more", first.join(", "), rest.len()),
            None => self.differences.join(", "),
        }
    }
}
