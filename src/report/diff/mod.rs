//! A plan, told by class name and in human units.

mod classes;
mod effects;
mod render;

use std::collections::BTreeSet;

use serde::Serialize;

pub use render::{code, json, markdown, text};

use super::count;
use super::properties::{Property, property};
use crate::analyze::effects::Effects;
use crate::model::{Direction, Handle, State, Tree};
use crate::plan::{Cost, Plan, Step, Tc};

/// One side of a comparison.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub state: &'a State,
    pub trees: &'a [Tree],
}

pub struct Diff<'a> {
    pub changes: Vec<Change>,
    pub steps: &'a [Step],
    /// Known only between two policies.
    pub effects: Option<Vec<Effects>>,
}

#[derive(Serialize)]
pub struct Change {
    /// `None` for the firewall, which interfaces share.
    pub interface: Option<String>,
    pub direction: Option<Direction>,
    pub object: Object,
    pub name: String,
    pub action: Verb,
    pub settings: Vec<Setting>,
    pub cost: Cost,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Object {
    Link,
    Class,
    Filters,
    Device,
    Firewall,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verb {
    Add,
    Change,
    Remove,
}

#[derive(Serialize)]
pub struct Setting {
    pub name: String,
    pub from: Option<String>,
    pub to: Option<String>,
}

impl Setting {
    fn new(name: &str, from: Option<&str>, to: Option<&str>) -> Self {
        Self { name: name.into(), from: from.map(String::from), to: to.map(String::from) }
    }

    /// A remark that has no earlier value.
    fn remark(name: &str, text: &str) -> Self {
        Self::new(name, None, Some(text))
    }
}

impl<'a> Diff<'a> {
    pub fn new(old: Side, new: Side, plan: &'a Plan) -> Self {
        let mut changes = Vec::new();
        let same = |a: &Tree, b: &Tree| (&a.interface, a.direction) == (&b.interface, b.direction);
        for tree in new.trees {
            // With no records, today's names are the best guess at what is there.
            let earlier = old.trees.iter().find(|earlier| same(earlier, tree)).unwrap_or(tree);
            classes::compare((earlier, old.state), (tree, new.state), &plan.steps, &mut changes);
        }
        let gone: Vec<&Tree> = old
            .trees
            .iter()
            .filter(|tree| tree.scheduler(old.state).is_some() && !new.trees.iter().any(|kept| same(kept, tree)))
            .collect();
        for tree in &gone {
            let settings = vec![Setting::new("classes", Some(&tree.classes.len().to_string()), None)];
            changes.push(Change {
                action: Verb::Remove,
                settings,
                cost: Cost::Rebuild,
                ..Change::in_tree(tree, Object::Link, "link")
            });
        }
        let told: BTreeSet<&str> = new.trees.iter().chain(gone).map(|tree| tree.device.as_str()).collect();
        let devices: BTreeSet<&String> = old.state.devices.keys().chain(new.state.devices.keys()).collect();
        changes.extend(
            devices
                .into_iter()
                .filter_map(|name| device(name, old.state, new.state, told.contains(name.as_str()), &plan.steps)),
        );
        changes.extend(plan.steps.iter().filter_map(firewall));
        Self { changes, steps: &plan.steps, effects: None }
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.steps.is_empty()
    }

    pub fn cost(&self) -> Cost {
        self.steps.iter().map(Step::cost).max().unwrap_or_default()
    }
}

impl Change {
    fn new(interface: Option<&str>, object: Object, name: &str) -> Self {
        Self {
            interface: interface.map(String::from),
            direction: None,
            object,
            name: name.into(),
            action: Verb::Change,
            settings: Vec::new(),
            cost: Cost::Nothing,
        }
    }

    fn in_tree(tree: &Tree, object: Object, name: &str) -> Self {
        Self { direction: Some(tree.direction), ..Self::new(Some(&tree.interface), object, name) }
    }
}

/// The settings whose values differ. Of those on one side only, the notable ones.
fn differences(old: &[Property], new: &[Property]) -> Vec<Setting> {
    let changed = new.iter().filter_map(|new| match old.iter().find(|old| old.name == new.name) {
        Some(old) => (old.value != new.value).then(|| Setting::new(&new.name, Some(&old.value), Some(&new.value))),
        None => new.notable.then(|| Setting::remark(&new.name, &new.value)),
    });
    // Another kind's parameters go with it, and need no mention.
    let same_kind =
        old.first().map(|first| (&first.name, &first.value)) == new.first().map(|first| (&first.name, &first.value));
    let has_kind = new.first().is_some_and(|first| ["qdisc", "scheduler"].contains(&first.name.as_str()));
    let dropped =
        old.iter().filter(|old| old.notable && (same_kind || !has_kind) && new.iter().all(|new| new.name != old.name));
    changed.chain(dropped.map(|old| Setting::new(&old.name, Some(&old.value), None))).collect()
}

/// What happens to a device apart from a tree that was told by class.
fn device(name: &str, old: &State, new: &State, tree_is_told: bool, steps: &[Step]) -> Option<Change> {
    let settings = |state: &State| -> Vec<Property> {
        state
            .devices
            .get(name)
            .into_iter()
            .flat_map(|device| &device.settings)
            .map(|(setting, value)| property(setting.name(), setting.show(*value)))
            .collect()
    };
    let mut change = Change {
        settings: differences(&settings(old), &settings(new)),
        ..Change::new(Some(name), Object::Device, "device")
    };
    let is_new_ifb = steps.contains(&Step::AddIfb { device: name.into() });
    for step in steps.iter().filter(|step| step.device() == Some(name)) {
        let remark = match step {
            Step::Set { .. } => None,
            Step::RaiseIfb { .. } if !is_new_ifb => Some(("ifb", "brought up")),
            Step::DeleteIfb { .. } if !tree_is_told => Some(("ifb", "removed")),
            Step::Tc { change, .. } => Some(match change {
                Tc::AddIngress { .. } => ("ingress qdisc", "added"),
                Tc::DeleteIngress { .. } => ("ingress qdisc", "removed"),
                Tc::PutFilter { parent: Handle::INGRESS_FILTERS, .. } => ("redirect of downloads", "set"),
                Tc::DeleteFilter { parent: Handle::INGRESS_FILTERS, .. } => ("redirect of downloads", "removed"),
                Tc::DeleteQdisc { parent: Handle::ROOT, .. } if !tree_is_told => ("root qdisc", "removed"),
                _ if !tree_is_told => ("root qdisc", "set"),
                _ => continue,
            }),
            _ => continue,
        };
        change.cost = change.cost.max(step.cost());
        if let Some((name, text)) =
            remark.filter(|(name, _)| change.settings.iter().all(|setting| setting.name != *name))
        {
            change.settings.push(Setting::remark(name, text));
        }
    }
    (!change.settings.is_empty()).then_some(change)
}

fn firewall(step: &Step) -> Option<Change> {
    let Step::Firewall { table, change } = step else { return None };
    let noun = if change.chains.is_empty()
        && change.removed_chains.is_empty()
        && change.hooks.is_empty()
        && change.removed_hooks.is_empty()
    {
        "address"
    } else {
        "rule"
    };
    let counts = [("adds", change.added), ("removes", change.removed)].into_iter().filter(|(_, number)| *number > 0);
    let mut settings: Vec<Setting> = counts.map(|(verb, number)| Setting::remark(verb, &count(number, noun))).collect();
    if settings.is_empty() {
        settings.push(Setting::remark("rules", "put in order"));
    }
    Some(Change { settings, ..Change::new(None, Object::Firewall, table.name()) })
}
