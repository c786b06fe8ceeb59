//! What the journal stores. Later releases must read all of it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Journal;
use crate::compile::{Compiled, Extent, Target};
use crate::diagnostic::Diagnostics;
use crate::firewall::Listing;
use crate::model::{Device, Directory, Features, Label, LinkFacts, Qdisc, Setting, State, Table, Tree, names};
use crate::plan::Scope;
use crate::policy::RateChange;
use crate::source::{Input, Source};

/// Everything that qosctl had installed after one change.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Generation {
    pub number: u64,
    /// Seconds since 1970.
    pub time: i64,
    pub action: Operation,
    /// Where a plain `rollback` leads from here.
    pub previous: u64,
    /// The interfaces on which this change replaced someone else's root.
    pub displaced: BTreeSet<String>,
    pub deployments: Vec<Deployment>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    #[default]
    Apply,
    Hook,
    Clear,
    Rollback {
        to: u64,
    },
    /// A change on trial was not confirmed.
    Revert,
}

/// One copy of a policy.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Deployment {
    /// More than one share a budget.
    pub interfaces: Vec<String>,
    pub source: Source,
    /// What it was compiled for.
    pub features: Features,
    pub trees: Vec<Tree>,
    /// Of the compiled state: another text with the same digest is no new generation.
    pub digest: u64,
    /// The compiler's `RULE_DESIGN` at the time.
    #[serde(default)]
    pub rule_design: u32,
    /// By interface.
    pub originals: BTreeMap<String, Original>,
}

/// What an interface had before qosctl changed it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Original {
    pub root: Option<Qdisc>,
    pub settings: BTreeMap<Setting, u64>,
}

/// A change whose steps may be half run.
#[derive(Serialize, Deserialize)]
pub struct Pending {
    pub instance: String,
    /// Once this generation exists, the change is whole.
    pub generation: Option<u64>,
    pub on_trial: bool,
    pub scope: Scope,
    pub before: Snapshot,
    /// Other people's roots that the change puts back.
    #[serde(default)]
    pub built: BTreeMap<String, Qdisc>,
}

/// A change that is reverted unless it is confirmed.
#[derive(Serialize, Deserialize)]
pub struct Trial {
    pub instance: String,
    /// Milliseconds since boot, which no clock adjustment moves.
    pub deadline: u64,
    /// `None` where the change only repaired drift.
    pub generation: Option<u64>,
    /// The `previous` of the generation before it.
    pub previous: u64,
    pub scope: Scope,
    pub before: Snapshot,
    /// What the scope's interfaces had.
    pub replaced: Vec<Deployment>,
    /// Is carried out when the change is confirmed.
    #[serde(default)]
    pub saving: Option<Saving>,
}

/// Policies on their way to a configuration directory.
#[derive(Clone, Serialize, Deserialize)]
pub struct Saving {
    pub directory: PathBuf,
    pub sources: Vec<Source>,
}

/// The counters that only grow.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    /// Of the class that has counted them.
    #[serde(skip)]
    pub minor: u16,
    pub bytes: u64,
    pub packets: u64,
    pub drops: u64,
    pub ecn_marks: u64,
}

/// By device; and by the minor of an inner class or of the link, or by a leaf's name.
pub type Tallies = BTreeMap<String, BTreeMap<String, Tally>>;

impl Tally {
    pub fn plus(self, other: Self) -> Self {
        self.combined(other, u64::saturating_add)
    }

    pub fn less(self, other: Self) -> Self {
        self.combined(other, u64::saturating_sub)
    }

    fn combined(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            minor: 0,
            bytes: combine(self.bytes, other.bytes),
            packets: combine(self.packets, other.packets),
            drops: combine(self.drops, other.drops),
            ecn_marks: combine(self.ecn_marks, other.ecn_marks),
        }
    }
}

/// A state with its rules as text, which outlives any change to their types.
#[derive(Clone, Serialize, Deserialize)]
pub struct Snapshot {
    devices: BTreeMap<String, Device>,
    firewall: BTreeMap<Table, Listing>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    directories: BTreeMap<String, Directory>,
}

/// Rates that stand in for a deployment's own.
#[derive(Clone, Serialize, Deserialize)]
pub struct Tuning {
    /// Of the policy's text, its subscribers' tables, and the name of its group.
    policy: u64,
    pub changes: Vec<RateChange>,
    /// With those rates.
    pub trees: Vec<Tree>,
}

impl From<&State> for Snapshot {
    fn from(state: &State) -> Self {
        let firewall = state.firewall.iter().map(|(table, ruleset)| (*table, Listing::of(*table, ruleset))).collect();
        Self { devices: state.devices.clone(), firewall, directories: state.directories.clone() }
    }
}

impl From<Snapshot> for State {
    fn from(Snapshot { devices, firewall, directories }: Snapshot) -> Self {
        Self {
            devices,
            directories,
            firewall: firewall.iter().map(|(table, listing)| (*table, listing.parse(*table))).collect(),
        }
    }
}

impl Tuning {
    pub fn new(deployment: &Deployment, changes: Vec<RateChange>, trees: Vec<Tree>) -> Self {
        Self { policy: Self::key(deployment), changes, trees }
    }

    pub fn is_for(&self, deployment: &Deployment) -> bool {
        self.policy == Self::key(deployment)
    }

    /// Those with rates from `qosctl set`, as opposed to `run`.
    pub fn set_devices(&self) -> impl Iterator<Item = &String> {
        let is_set =
            |tree: &&Tree| self.changes.iter().any(|change| change.direction == tree.direction && !change.is_adapted);
        self.trees.iter().filter(is_set).map(|tree| &tree.device)
    }

    fn key(deployment: &Deployment) -> u64 {
        let Source { text, bindings, .. } = &deployment.source;
        let tables = bindings.files.values().filter(|_| text.contains("subscribers")).map(|table| names::hash(table));
        tables.fold(names::hash(&format!("{} {text}", deployment.group_name())), |key, table| names::mix(key) ^ table)
    }
}

impl Trial {
    pub fn seconds_left(&self, now: u64) -> u64 {
        self.deadline.saturating_sub(now).div_ceil(1000)
    }

    /// A restart counts as no confirmation.
    pub fn is_due(&self, journal: &Journal, now: u64) -> bool {
        self.instance != journal.instance || self.deadline <= now
    }
}

impl Generation {
    pub fn deployment(&self, interface: &str) -> Option<&Deployment> {
        self.deployments.iter().find(|deployment| deployment.interfaces.iter().any(|name| name == interface))
    }

    /// Also for the interface that queues a deployment's downloads.
    pub fn holder(&self, device: &str) -> Option<&Deployment> {
        self.deployments.iter().find(|deployment| deployment.devices().any(|name| name == device))
    }

    pub fn interfaces(&self) -> impl Iterator<Item = &String> {
        self.deployments.iter().flat_map(|deployment| &deployment.interfaces)
    }

    /// The deployments, cut down to the interfaces that `keep` chooses.
    pub fn deployments_of(&self, keep: impl Fn(&String) -> bool) -> Vec<Deployment> {
        let cut = |deployment: &Deployment| {
            let interfaces: Vec<String> = deployment.interfaces.iter().filter(|name| keep(name)).cloned().collect();
            (!interfaces.is_empty()).then(|| Deployment { interfaces, ..deployment.clone() })
        };
        self.deployments.iter().filter_map(cut).collect()
    }
}

impl Deployment {
    pub fn via(&self) -> Option<&String> {
        self.trees.iter().find_map(Tree::via)
    }

    pub fn cgroups(&self) -> impl Iterator<Item = &String> {
        self.trees.iter().flat_map(|tree| &tree.cgroups)
    }

    /// Those whose qdiscs it sets.
    pub fn devices(&self) -> impl Iterator<Item = &String> {
        self.interfaces.iter().chain(self.via())
    }

    /// The stored policy, for these interfaces and with these ids. It is compiled anew, so it
    /// suits the kernel and devices of today.
    pub fn input(&self) -> Input {
        let (name, members) = (self.group_name(), &self.interfaces);
        let departed =
            name.split(',').map(String::from).filter(|other| name != members.join(",") && !members.contains(other));
        Input {
            groups: vec![members.clone()],
            departed: departed.collect(),
            earlier: Some(self.trees.clone()),
            ..Input::new(self.source.clone())
        }
    }

    /// What should be live, with `changes` to the rates; of no use if the problems hold an error.
    pub fn compile(&self, changes: &[RateChange], links: &BTreeMap<String, LinkFacts>) -> (Compiled, Diagnostics) {
        let (mut input, target) = (self.input(), Target { features: &self.features, links });
        (input.compile_group(&self.interfaces, &target, &self.trees, changes), input.problems)
    }

    /// The same with no firewall, from an `input` of its own that has been kept.
    pub fn compile_devices(
        &self,
        input: &Input,
        changes: &[RateChange],
        links: &BTreeMap<String, LinkFacts>,
    ) -> (Compiled, Diagnostics) {
        let (target, mut problems) = (Target { features: &self.features, links }, Diagnostics::default());
        let mut compiled =
            input.compile_part(&self.interfaces, &target, &self.trees, changes, Extent::Devices, &mut problems);
        compiled.trees.iter_mut().zip(&self.trees).for_each(|(tree, own)| tree.sets = own.sets.clone());
        (compiled, problems)
    }

    /// With the interfaces that have left it since.
    fn group_name(&self) -> &str {
        self.trees.first().map_or("", |tree| &tree.interface)
    }

    pub fn has_policy_of(&self, other: &Self) -> bool {
        // Whether the classes have marks depends on the machine, and on the release.
        let unmarked = |tree: &Tree| Tree {
            classes: tree.classes.iter().map(|label| Label { mark: None, ..label.clone() }).collect(),
            counts_unclassified: false,
            ..tree.clone()
        };
        (self.digest == other.digest || self.source.says_the_same_as(&other.source))
            && (self.trees == other.trees || self.trees.iter().map(unmarked).eq(other.trees.iter().map(unmarked)))
    }

    pub fn same_as(&self, other: &Self) -> bool {
        self.has_policy_of(other) && (&self.interfaces, &self.originals) == (&other.interfaces, &other.originals)
    }
}
