//! A policy that adapts. The kernel holds only the rates of the moment, and the journal the rest.

use std::collections::BTreeMap;

use super::draft::PolicyDraft;
use super::yaml;
use crate::journal::Deployment;
use crate::model::{Adapt, LinkFacts, State, Tree};
use crate::plan;
use crate::policy::{Policy, RateChange};
use crate::units::{self, Share, rate_literal};

/// Puts in `state` the queues that the deployment has at its full rates, and returns their labels and their
/// policy. `None` where it does not adapt, or the kernel holds something else than it should.
pub fn at_full_rates(
    deployment: &Deployment,
    changes: &[RateChange],
    links: &BTreeMap<String, LinkFacts>,
    state: &mut State,
) -> Option<(Vec<Tree>, Policy)> {
    let mut policy = deployment.input().policy.filter(Policy::adapts)?;
    let present = deployment.compile(changes, links).0;
    for tree in &present.trees {
        plan::tree_steps(tree.root(state)?, tree.root(&present.state)?).is_empty().then_some(())?;
    }
    let most =
        present.trees.iter().filter_map(|tree| Some(RateChange::adapted(tree.direction, tree.adapt.as_ref()?.most)));
    let full = deployment.compile(&Vec::from_iter(changes.iter().cloned().chain(most)), links).0;
    for tree in &full.trees {
        state.devices.get_mut(&tree.device)?.root = tree.root(&full.state).cloned();
    }
    policy.retune(changes, &mut Default::default());
    Some((full.trees, policy))
}

/// Guarantees are written as they were, since that decides how they follow the link.
pub fn add_keys(draft: &mut PolicyDraft, recorded: &Policy) {
    for section in &mut draft.sections {
        let Some(original) = recorded.section(section.direction) else { continue };
        if let Some(Adapt { min, start, most, delay, probes }) = original.adapt.as_ref().map(|adapt| &adapt.value) {
            let mut pairs = vec![("min", rate_literal(*min))];
            pairs.extend((*start != Adapt::usual_start(*min, *most)).then(|| ("start", rate_literal(*start))));
            pairs.extend(delay.map(|delay| ("delay", units::time_literal(delay))));
            section.adapt = Some(yaml::mapping(&pairs));
            draft.probes = probes.iter().map(|host| yaml::network((*host).into())).collect();
        }
        let written = BTreeMap::from_iter(original.classes.iter().map(|class| (&class.name, class.written[0])));
        section.for_each(|class| match written.get(&class.name) {
            Some(None) => class.share = Some(None),
            Some(Some(Share::Millionths(parts))) => class.share = Some(Some(format!("{}%", *parts as f64 / 1e4))),
            _ => {}
        });
    }
}
