//! The model with policies on it: what `apply` does between reading a policy and journalling it.

use std::collections::BTreeMap;

use qosctl::apply::transaction::{self, Change};
use qosctl::apply::{Kernel, Outcome};
use qosctl::compile::Compiled;
use qosctl::model::{Features, Setting, State, Tree};
use qosctl::plan::{self, Plan, Scope};
use qosctl::report::diff::{Diff, Side};
use qosctl::source::Input;

use crate::model::Model;

pub const INTERFACES: &[&str] = &["wan0", "wan1"];

#[derive(Clone)]
pub struct Gateway {
    pub model: Model,
    pub trees: Vec<Tree>,
}

pub struct Planned {
    pub before: State,
    pub wanted: Compiled,
    pub plan: Plan,
}

pub fn scope() -> Scope {
    Scope { interfaces: INTERFACES.iter().map(|name| name.to_string()).collect(), ..Scope::default() }
}

pub fn compile(policy: &mut Input, features: &Features, earlier: &[Tree]) -> Compiled {
    let compiled = policy.compile(features, &BTreeMap::new(), earlier);
    assert!(policy.is_valid(), "{:?}", policy.problems);
    compiled
}

impl Gateway {
    pub fn bare() -> Self {
        Self { model: Model::with_interfaces(INTERFACES), trees: Vec::new() }
    }

    /// An interface that `wanted` does not name is cleared.
    pub fn plan(&mut self, mut wanted: Compiled) -> Planned {
        let observed = self.model.observe(&scope()).unwrap();
        scope().fit(&mut wanted.state, &observed);
        for device in wanted.state.devices.values_mut().filter(|device| device.ifb.is_none()) {
            device.settings.entry(Setting::Txqueuelen).or_insert(1000);
        }
        let plan = plan::plan(&observed, &scope().overlay(&observed, &wanted.state));
        Planned { before: scope().part_of(&observed), wanted, plan }
    }

    pub fn run(&mut self, planned: &Planned) -> Outcome {
        let Planned { before, wanted, plan } = planned;
        self.model.deleted.clear();
        self.model.emptied.clear();
        transaction::run(&mut self.model, &Change { scope: &scope(), before, wanted: &wanted.state, plan }, &|_| true)
    }

    /// The change must succeed, with traffic shaped and delivered throughout.
    #[track_caller]
    pub fn install(&mut self, wanted: Compiled) -> Planned {
        let planned = self.plan(wanted);
        let outcome = self.run(&planned);
        assert!(matches!(outcome, Outcome::Done), "{outcome:?}");
        assert_eq!(self.model.lapses, [""; 0]);
        self.trees = planned.wanted.trees.clone();
        planned
    }
}

impl Planned {
    pub fn diff<'a>(&'a self, old_trees: &[Tree]) -> Diff<'a> {
        let new = Side { state: &self.wanted.state, trees: &self.wanted.trees };
        Diff::new(Side { state: &self.before, trees: old_trees }, new, &self.plan)
    }
}
