//! What the journal stores. Later releases must read all of it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::model::{Features, Qdisc, Setting, State, Tree};
use crate::plan::Scope;
use crate::source::Source;

/// Everything that qosctl had installed after one change.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Generation {
    pub number: u64,
    /// Seconds since 1970.
    pub time: i64,
    pub action: Action,
    /// Where a plain `rollback` leads from here.
    pub previous: u64,
    /// The interfaces on which this change replaced someone else's root.
    pub displaced: BTreeSet<String>,
    pub deployments: Vec<Deployment>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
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
    pub before: State,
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
    pub before: State,
    /// What the scope's interfaces had.
    pub replaced: Vec<Deployment>,
}

impl Generation {
    pub fn deployment(&self, interface: &str) -> Option<&Deployment> {
        self.deployments.iter().find(|deployment| deployment.interfaces.iter().any(|name| name == interface))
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
    pub fn same_as(&self, other: &Self) -> bool {
        let same_policy = self.digest == other.digest || self.source.text == other.source.text;
        same_policy
            && (&self.interfaces, &self.trees, &self.originals) == (&other.interfaces, &other.trees, &other.originals)
    }
}
