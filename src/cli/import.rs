use std::collections::BTreeSet;

use super::change::{self, Call};
use super::{Exit, Globals, output, parse_interface};
use crate::compile::Needs;
use crate::engine::{Kernel, Machine};
use crate::error::{Error, ErrorKind, Result, Warning};
use crate::firewall;
use crate::import::{self, Live};
use crate::journal::{Deployment, Journal};
use crate::model::{Action, Filter, Ingress, Setting, State, Tree};
use crate::plan::Scope;
use crate::system::{System, settings};

/// Print an interface's live tc and iptables set-up as a policy
///
/// It reads the kernel and changes nothing, so it serves whatever made the set-up. Values that
/// equal qosctl's defaults are left out. Whatever a policy cannot express, and whatever `check`
/// would refuse, is named in a comment and on standard error. Needs root.
#[derive(clap::Args)]
pub struct Args {
    /// The interface; its downloads are followed to their ifb
    #[arg(value_name = "IFACE", value_parser = parse_interface)]
    name: String,
}

pub fn run(args: &Args, globals: &Globals) -> Result<Exit> {
    let name = args.name.as_str();
    let (events, found) = change::engine(globals)?.inspect(&change::options(), |system, latest| {
        system.link(name)?;
        let (mut state, deployment) = (observe(system, name)?, latest.deployment(name));
        let needs = Needs {
            classifies: !state.firewall.is_empty(),
            fw: !state.firewall.is_empty(),
            bpf: own_ingress(&state, name).next().is_some(),
            basic: own_ingress(&state, name).next().is_some(),
            mark_restore: own_ingress(&state, name).flat_map(Filter::actions).any(|action| *action == Action::Connmark),
            ..Needs::default()
        };
        let mut survey = firewall::survey();
        survey.tables.iter_mut().for_each(|table| firewall::read_sets(table, import::sets_to_read(table)));
        survey.failures.extend(
            system
                .blind_spots()
                .into_iter()
                .filter(|blind| blind.may_hold(&Scope::of([&args.name])))
                .map(|blind| blind.error),
        );
        let recorded = deployment.map(|deployment| {
            let tuning = Journal::at(&globals.state_dir).tunings().into_iter().find(|tuning| tuning.is_for(deployment));
            let changes = tuning.map(|tuning| tuning.changes).unwrap_or_default();
            match import::at_full_rates(deployment, &changes, &system.links(), &mut state) {
                Some((labels, policy)) => (labels, Some(policy)),
                None => (deployment.trees.clone(), deployment.input().policy),
            }
        });
        let (labels, recorded): (Vec<Tree>, _) = recorded.unwrap_or_default();
        let roots = system.observe_roots(&system.links().into_keys().collect())?;
        Ok((
            roots,
            system.features(&needs, &state),
            state,
            system.links(),
            survey,
            labels,
            recorded,
            chosen_settings(system, deployment, name)?,
        ))
    });
    let exit = Call::default().tell_all(events)?;
    let Some((roots, features, state, links, survey, labels, recorded, settings)) = found else { return Ok(exit) };
    let imported = import::import(&Live {
        interface: name,
        features: &features,
        state: &state,
        links: &links,
        firewall: &survey,
        labels: &labels,
        recorded: recorded.as_ref(),
        settings,
        roots: &roots,
    });
    imported.notes.into_iter().for_each(|note| output::warn(Warning::new(note)));
    let policy = imported.policy.ok_or_else(|| {
        Error::new(ErrorKind::Usage, format!("`{name}` has no shaping that a policy can describe"))
            .fix("`qosctl init` starts a new policy")
    })?;
    output::print(&policy).map(|()| Exit::Done)
}

fn own_ingress<'a>(state: &'a State, name: &str) -> impl Iterator<Item = &'a Filter> {
    state
        .devices
        .get(name)
        .into_iter()
        .flat_map(|device| &device.ingress)
        .flat_map(Ingress::arriving)
        .map(|(_, own)| own)
}

/// The interface, and the devices that queue its downloads.
fn observe(system: &mut System, name: &str) -> Result<State> {
    let mut scope = Scope::of([&name.to_string()]);
    let shallow = system.observe_devices(&scope)?;
    let slots = shallow.devices.get(name).into_iter().flat_map(|device| &device.ingress);
    let targets = slots.flat_map(|slot| slot.foreign.values()).flat_map(Filter::redirects).flatten();
    scope.interfaces.extend(targets.map(String::from));
    let state = system.observe(&scope)?;
    let Some(via) = import::via(name, &state) else { return Ok(state) };
    scope.interfaces.insert(via.clone());
    system.observe(&scope)
}

/// The kernel cannot tell a choice from a driver's default. The journal lists what qosctl set;
/// elsewhere, segmentation that is off and could be on is taken for a choice.
fn chosen_settings(system: &System, deployment: Option<&Deployment>, name: &str) -> Result<BTreeSet<Setting>> {
    if let Some(deployment) = deployment {
        return Ok(deployment.originals.get(name).into_iter().flat_map(|was| was.settings.keys().copied()).collect());
    }
    let link = system.link(name)?;
    let is_turned_off = |setting: &Setting| {
        settings::read(link, *setting) == Some(0) && settings::obstacle(link, *setting, 1).is_none()
    };
    Ok([Setting::Tso, Setting::Gso].into_iter().filter(is_turned_off).collect())
}
