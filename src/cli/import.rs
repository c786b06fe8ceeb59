use std::collections::BTreeSet;

use super::{Exit, Globals, change, output, parse_interface};
use crate::apply::{Kernel, Session};
use crate::compile::Needs;
use crate::error::{Error, Result};
use crate::firewall;
use crate::import::{self, Live};
use crate::model::{Action, Filter, Setting, State, Tree};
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
    let imported = change::with_session(globals, |session| {
        session.system.link(name)?;
        let state = observe(&mut session.system, name)?;
        let others = firewall::read_whole();
        let deployment = session.latest.deployment(name);
        let labels: Vec<Tree> = deployment.map(|deployment| deployment.trees.clone()).unwrap_or_default();
        let settings = chosen_settings(session, name)?;
        let needs = Needs {
            fw: !state.firewall.is_empty(),
            mark_restore: own_ingress(&state, name).flat_map(Filter::actions).any(|action| *action == Action::Connmark),
            ..Needs::default()
        };
        Ok(import::import(&Live {
            interface: name,
            features: &session.system.features(&needs, &state),
            state: &state,
            links: &session.system.link_facts(),
            firewall: &others,
            labels: &labels,
            settings,
        }))
    })?;
    imported.notes.into_iter().for_each(|note| output::warn(&Error::new(note)));
    let policy = imported.policy.ok_or_else(|| {
        Error::new(format!("`{name}` has no shaping that a policy can describe"))
            .fix("`qosctl init` starts a new policy")
    })?;
    output::print(&policy).map(|()| Exit::Done)
}

fn own_ingress<'a>(state: &'a State, name: &str) -> impl Iterator<Item = &'a Filter> {
    state.devices.get(name).into_iter().flat_map(|device| &device.ingress).flat_map(|slot| slot.filters.values())
}

/// The interface, and the ifbs that other software redirects its downloads to.
fn observe(system: &mut System, name: &str) -> Result<State> {
    let mut scope = Scope::of([&name.to_string()]);
    let shallow = system.observe_devices(&scope)?;
    let slots = shallow.devices.get(name).into_iter().flat_map(|device| &device.ingress);
    let targets = slots.flat_map(|slot| slot.foreign.values()).flat_map(Filter::redirects).flatten();
    scope.interfaces.extend(targets.map(String::from));
    system.observe(&scope)
}

/// The kernel cannot tell a choice from a driver's default. The journal lists what qosctl set;
/// elsewhere, segmentation that is off and could be on is taken for a choice.
fn chosen_settings(session: &Session, name: &str) -> Result<BTreeSet<Setting>> {
    if let Some(deployment) = session.latest.deployment(name) {
        return Ok(deployment.originals.get(name).into_iter().flat_map(|was| was.settings.keys().copied()).collect());
    }
    let link = session.system.link(name)?;
    let is_turned_off = |setting: &Setting| {
        settings::read(link, *setting) == Some(0) && settings::obstacle(link, *setting, 1).is_none()
    };
    Ok([Setting::Tso, Setting::Gso].into_iter().filter(is_turned_off).collect())
}
