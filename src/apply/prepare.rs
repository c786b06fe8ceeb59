//! From a request to a plan. Nothing is changed here.

use std::collections::{BTreeMap, BTreeSet};

use super::{Kernel, Session};
use crate::compile::{self, Machine, Needs};
use crate::diagnostic::Code;
use crate::error::{Error, Result};
use crate::journal::{Deployment, Original};
use crate::model::names::{self, DOWNLINK_IFB_PREFIX};
use crate::model::{Device, Features, Qdisc, State, Tree};
use crate::plan::{self, Plan, Scope};
use crate::source::Input;
use crate::system::settings;

#[derive(Default)]
pub struct Request<'a> {
    /// Valid policies. Compiling adds to their problems.
    pub inputs: &'a mut [Input],
    /// Interfaces that lose all of ours.
    pub remove: BTreeSet<String>,
    /// Roots of other people's to put back on some of those.
    pub bring_back: BTreeMap<String, Qdisc>,
    /// Also remove whatever else of ours there is, recorded or not.
    pub remove_all: bool,
    /// An interface that does not exist is passed over, not refused.
    pub skip_absent: bool,
}

pub struct Prepared {
    pub scope: Scope,
    /// The scope's part of the state, as it is and as it should be.
    pub before: State,
    pub wanted: State,
    pub plan: Plan,
    pub old_trees: Vec<Tree>,
    pub new_trees: Vec<Tree>,
    /// All that will be installed afterwards, on every interface.
    pub deployments: Vec<Deployment>,
    /// Roots that someone else configured, which the plan replaces.
    pub foreign: BTreeMap<String, Qdisc>,
}

impl Session {
    /// `Ok(None)` where compiling for this machine found errors in the inputs.
    pub fn prepare(&mut self, request: Request) -> Result<Option<Prepared>> {
        let named = self.named_interfaces(&request)?;
        let (scope, observed, renamed) = self.survey(&named, request.remove_all)?;
        let features = self
            .system
            .features(&Needs::of(request.inputs.iter().filter_map(|input| input.policy.as_ref())), &observed);
        let replaced = |name: &String| named.contains(name) || request.remove_all;

        let mut wanted = State::default();
        let mut deployments = Vec::new();
        for input in request.inputs.iter_mut() {
            for group in input.groups.clone() {
                deployments.extend(self.compile(input, group, &features, &mut wanted));
            }
        }
        if !request.inputs.iter().all(Input::is_valid) {
            return Ok(None);
        }
        self.check_firewall(&wanted)?;
        self.system.respell(&mut wanted, &observed);
        scope.fit(&mut wanted, &observed);

        let mut foreign = BTreeMap::new();
        for (name, device) in observed.devices.iter().filter(|(name, _)| scope.interfaces.contains(*name)) {
            let target = wanted.devices.entry(name.clone()).or_default();
            target.root = request.bring_back.get(name).cloned().or(target.root.take());
            let displaced = device.root.as_ref().filter(|root| {
                !scope.owns(root.handle) && target.root.as_ref().is_some_and(|new| plan::changes_tree(root, new))
            });
            foreign.extend(displaced.map(|root| (name.clone(), root.clone())));
            self.warn_of_surprises(name, device, target, &scope);

            let recorded_as = renamed.get(name).unwrap_or(name);
            let earlier =
                self.latest.deployment(recorded_as).and_then(|deployment| deployment.originals.get(recorded_as));
            let original = keep_original(earlier.cloned().unwrap_or_default(), device, displaced, target);
            if let Some(deployment) = deployments
                .iter_mut()
                .find(|deployment| deployment.interfaces.contains(name))
                .filter(|_| original != Original::default())
            {
                deployment.originals.insert(name.clone(), original);
            }
        }

        let mut before = scope.part_of(&observed);
        for (name, device) in &mut before.devices {
            device.settings.retain(|setting, _| {
                wanted.devices.get(name).is_some_and(|target| target.settings.contains_key(setting))
            });
        }
        let trees =
            |deployments: &[Deployment]| deployments.iter().flat_map(|deployment| deployment.trees.clone()).collect();
        let (old_trees, mut new_trees): (Vec<Tree>, Vec<Tree>) =
            (trees(&self.latest.deployments_of(replaced)), trees(&deployments));
        new_trees.retain(|tree| tree.root(&wanted).is_some());
        deployments.extend(self.latest.deployments_of(|name| !replaced(name)));
        deployments.sort_by(|a, b| a.interfaces.cmp(&b.interfaces));
        let plan = plan::plan(&observed, &scope.overlay(&observed, &wanted));
        Ok(Some(Prepared { scope, before, wanted, plan, old_trees, new_trees, deployments, foreign }))
    }

    fn named_interfaces(&self, request: &Request) -> Result<BTreeSet<String>> {
        let mut owners: BTreeMap<&String, &String> = BTreeMap::new();
        for (name, input) in
            request.inputs.iter().flat_map(|input| input.groups.iter().flatten().map(move |name| (name, input)))
        {
            if let Some(other) = owners.insert(name, &input.source.path) {
                return Err(Error::new(format!("both {other} and {} are for `{name}`", input.source.path))
                    .fix("give each interface one policy"));
            }
            if !request.skip_absent {
                self.system.link(name)?;
            }
        }
        Ok(owners.into_keys().chain(&request.remove).cloned().collect())
    }

    /// Observes `named`, and whatever interfaces that are gone or renamed have left behind. Also
    /// returns each renamed device's recorded name.
    fn survey(
        &mut self,
        named: &BTreeSet<String>,
        everything: bool,
    ) -> Result<(Scope, State, BTreeMap<String, String>)> {
        let recorded: BTreeSet<String> = self.latest.interfaces().cloned().collect();
        let mut scope = Scope { interfaces: named.clone(), all_rules: everything, ..Scope::default() };
        scope.interfaces.extend(recorded.iter().filter(|name| everything || self.system.link(name).is_err()).cloned());
        let observed = self.system.observe(&scope)?;

        let (mut renamed, known) = (BTreeMap::new(), scope.interfaces.len());
        for (name, device) in observed.devices.iter().filter(|(_, device)| device.ifb.is_none()) {
            let former = recorded
                .iter()
                .chain(named)
                .find(|former| !was_set_up_as(name, device) && was_set_up_as(former, device));
            renamed.extend(former.map(|former| (name.clone(), former.clone())));
            let has_redirect = device.ingress.as_ref().is_some_and(|ingress| !ingress.filters.is_empty());
            if (former.is_some() && !recorded.contains(name))
                || (everything && (has_redirect || was_set_up_as(name, device)))
            {
                scope.interfaces.insert(name.clone());
            }
        }
        scope.former_names = renamed.values().cloned().collect();
        let observed = if scope.interfaces.len() > known { self.system.observe(&scope)? } else { observed };
        Ok((scope, observed, renamed))
    }

    fn compile(
        &self,
        input: &mut Input,
        group: Vec<String>,
        features: &Features,
        wanted: &mut State,
    ) -> Option<Deployment> {
        let policy = input.policy.as_ref()?;
        let live = group.iter().find_map(|name| self.latest.deployment(name)).map(|deployment| &deployment.trees);
        let earlier = input.earlier.as_ref().or(live).map_or(&[][..], Vec::as_slice);
        let compiled = compile::compile(
            policy,
            &group,
            &Machine { features, links: &self.system.link_facts() },
            earlier,
            &mut input.problems,
        );

        let present: Vec<_> = group.iter().filter_map(|name| self.system.link(name).ok()).collect();
        for (link, (setting, value)) in
            present.iter().flat_map(|link| policy.device.iter().map(move |setting| (link, setting)))
        {
            if let Some(obstacle) = settings::obstacle(link, *setting, value.value) {
                input.problems.error(Code::KernelLacks, value.span, obstacle.message, obstacle.fix.unwrap_or_default());
            }
        }
        let digest = names::hash(&serde_json::to_string(&compiled.state).unwrap_or_default());
        if !present.is_empty() {
            wanted.absorb(compiled.state);
        }
        // An absent member of a shared budget keeps its record, or its flapping would make generations.
        let absent = group.iter().filter(|name| self.system.link(name).is_err());
        let originals = absent
            .filter_map(|name| Some((name.clone(), self.latest.deployment(name)?.originals.get(name)?.clone())))
            .collect();
        Some(Deployment {
            interfaces: group,
            source: input.source.clone(),
            features: features.clone(),
            trees: compiled.trees,
            digest,
            originals,
        })
    }

    /// A table that cannot be read matters only if the change, or an earlier one, needs it.
    fn check_firewall(&mut self, wanted: &State) -> Result<()> {
        for (table, error) in self.system.blind_spots() {
            if wanted.firewall.contains_key(&table) {
                return Err(error);
            }
            if error.fix.is_some() && !wanted.firewall.contains_key(&crate::model::Table::Nft) {
                self.warnings
                    .push(Error { message: format!("{error}; any rules of qosctl's there stay as they are"), ..error });
            }
        }
        Ok(())
    }

    fn warn_of_surprises(&mut self, name: &str, device: &Device, target: &Device, scope: &Scope) {
        let is_ours = |device: &Device| device.root.as_ref().is_some_and(|root| scope.owns(root.handle));
        if self.latest.number == 0 && is_ours(device) && is_ours(target) {
            let message = format!(
                "`{name}` is shaped by qosctl, but {} has no record of it, so its history is lost",
                self.journal.root.display()
            );
            self.warnings.push(Error::new(message));
        }
        let redirects = target.ingress.as_ref().is_some_and(|ingress| !ingress.filters.is_empty());
        let foreign = device.ingress.iter().flat_map(|ingress| ingress.foreign.values());
        if let Some(other) = foreign.flat_map(|filter| filter.redirects()).flatten().next().filter(|_| redirects) {
            let message = format!(
                "another ingress filter on `{name}` redirects to `{other}` first, and what it takes misses the downlink"
            );
            self.warnings.push(Error::new(message).fix("stop the software that set it up"));
        }
    }
}

/// Whether the device carries what qosctl installs on an interface called `name`.
fn was_set_up_as(name: &str, device: &Device) -> bool {
    let ifb = format!("{DOWNLINK_IFB_PREFIX}{}", names::tag(name));
    device.root.as_ref().is_some_and(|root| names::is_handle_of(name, root.handle))
        || device.redirects().any(|target| target == ifb)
}

/// Remembers what `target` overwrites, and has it give back the settings that it no longer names.
fn keep_original(mut original: Original, device: &Device, displaced: Option<&Qdisc>, target: &mut Device) -> Original {
    original.root = displaced.cloned().or(original.root);
    let released: Vec<_> =
        original.settings.extract_if(.., |setting, _| !target.settings.contains_key(setting)).collect();
    for (setting, value) in device.settings.iter().filter(|(setting, _)| target.settings.contains_key(setting)) {
        original.settings.entry(*setting).or_insert(*value);
    }
    target.settings.extend(released.into_iter().filter(|(setting, _)| device.settings.contains_key(setting)));
    original
}
