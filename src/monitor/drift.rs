//! Whether the kernel still holds what was applied.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::compile::{RULE_DESIGN, upgrade};
use crate::diff::{Diff, Difference, Object, Side};
use crate::engine::{Machine, Transition};
use crate::error::Result;
use crate::journal::{Deployment, Journal, Tuning};
use crate::model::{Handle, State, Steerer, Table, names};
use crate::plan::{Scope, Step, Tc};

const SECOND_LOOKS: usize = 10;
const BETWEEN_LOOKS: Duration = Duration::from_millis(20);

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

/// Compiles each recorded policy again, and plans against what is there.
pub fn drift(machine: &mut dyn Machine, deployments: &[Deployment], journal: &Journal) -> Result<Vec<Drift>> {
    if deployments.is_empty() {
        return Ok(Vec::new());
    }
    let scope = Scope::of(deployments.iter().flat_map(Deployment::devices));
    let (mut observed, blind_spots) = if machine.check_privilege().is_ok() {
        let observed = machine.observe(&scope)?;
        let reasons =
            machine.blind_spots().into_iter().map(|blind| (blind.table, format!("the rules: {}", blind.error)));
        (observed, reasons.collect())
    } else {
        let reasons = Table::ALL.map(|table| (table, "the firewall rules, which only root can read".to_string()));
        (machine.observe_devices(&scope)?, reasons.to_vec())
    };
    let (mut tunings, mut all) = (journal.tunings(), Vec::new());
    for deployment in deployments {
        let mut drift = compare(deployment, &tunings, machine, &observed, &blind_spots);
        // `qosctl run` may have changed rates between the two readings, and nothing here takes the lock.
        for _ in 0..if deployment.trees.iter().any(|tree| tree.adapt.is_some()) { SECOND_LOOKS } else { 0 } {
            if !drift.differences.is_empty() {
                std::thread::sleep(BETWEEN_LOOKS);
                (observed.devices, tunings) = (machine.observe_devices(&scope)?.devices, journal.tunings());
                drift = compare(deployment, &tunings, machine, &observed, &blind_spots);
            }
        }
        all.push(drift);
    }
    Ok(all)
}

fn compare(
    deployment: &Deployment,
    tunings: &[Tuning],
    machine: &dyn Machine,
    observed: &State,
    blind_spots: &[(Table, String)],
) -> Drift {
    let (interfaces, links) = (&deployment.interfaces, machine.links());
    let absent = deployment.devices().filter(|name| !links.contains_key(*name));
    let mut drift = Drift {
        interfaces: interfaces.clone(),
        path: deployment.source.path.clone(),
        differences: absent.map(|name| format!("{name} is gone")).collect(),
        unchecked: None,
        in_firewall: false,
    };
    if !interfaces.iter().any(|name| links.contains_key(name)) {
        return drift;
    }

    // Shapers stay in place on queues that no packet can reach any more.
    for tree in deployment.trees.iter().filter(|tree| tree.queues > 0) {
        let Some(now) = machine.transmitter(&tree.device) else { continue };
        let is_overruled = now.has_xps && deployment.features.steerer == Some(Steerer::Ebpf);
        drift
            .differences
            .extend((now.queues < tree.queues.into()).then(|| format!("{}'s transmit queues", tree.device)));
        drift.differences.extend(is_overruled.then(|| format!("XPS on {}", tree.device)));
    }
    let changes = tunings.iter().find(|tuning| tuning.is_for(deployment)).map_or(&[][..], |tuning| &tuning.changes);
    let (compiled, problems) = deployment.compile(changes, &links);
    if problems.errors() > 0 {
        drift.unchecked = Some("anything, since the recorded policy now has errors".into());
        return drift;
    }
    let mut wanted = compiled.state;
    for (table, reason) in blind_spots {
        if wanted.firewall.remove(table).is_some() {
            drift.unchecked = Some(reason.clone());
        }
    }
    if machine.check_privilege().is_err() {
        wanted.directories.clear();
    }
    let has_earlier_queues = deployment.rule_design < upgrade::SHORT_QUEUES_DESIGN
        && upgrade::keep_longer_queues(&mut wanted, observed, &upgrade::SHORTENED);

    let Transition { before, wanted, mut plan, .. } =
        Transition::new(Scope { keeps_jumps: true, ..Scope::of(deployment.devices()) }, observed, wanted);
    // The plan also tidies away ifbs that other interfaces have left.
    plan.steps.retain(|step| step.device().is_none_or(|device| wanted.devices.contains_key(device)));
    let has_earlier_rules = deployment.rule_design != RULE_DESIGN
        && !plan.steps.iter().any(hooks_rules_in)
        && plan.steps.extract_if(.., |step| is_of_classifier(step)).count() > 0;
    let earlier = match (has_earlier_rules, has_earlier_queues) {
        (true, true) => Some("the queues' lengths and the rules"),
        (true, false) => Some("the rules"),
        (false, true) => Some("the queues' lengths"),
        (false, false) => None,
    };
    if let Some(parts) = earlier {
        let unread = drift.unchecked.map(|reason| format!("; nor {reason}")).unwrap_or_default();
        drift.unchecked = Some(format!("{parts}, which an earlier release wrote; the next apply renews them{unread}"));
    }
    drift.in_firewall = plan.steps.iter().any(|step| step.device().is_none());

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

fn is_of_classifier(step: &Step) -> bool {
    match step {
        Step::Tc { change: Tc::PutFilter { parent, .. } | Tc::DeleteFilter { parent, .. }, .. } => {
            parent.major != Handle::INGRESS.major
        }
        step => step.table().is_some(),
    }
}

/// Whether the step brings packets to rules that they do not get to now.
fn hooks_rules_in(step: &Step) -> bool {
    let Step::Firewall { change, .. } = step else { return false };
    !change.inlets.is_empty() || change.chains.keys().any(|name| names::chain_tag(name).is_none())
}

fn describe(change: &Difference) -> Vec<String> {
    let direction = change.direction.map(|direction| format!("{direction} ")).unwrap_or_default();
    match change.object {
        Object::Class => vec![format!("{direction}class {}", change.name)],
        Object::Shares => vec![format!("{direction}shares")],
        Object::Link => vec![format!("{direction}shaper")],
        Object::Filters => vec![format!("{direction}filters")],
        Object::Device => change.settings.iter().map(|setting| setting.name.clone()).collect(),
        Object::Firewall if change.direction.is_some() => vec![format!("{direction}subscribers' addresses")],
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
