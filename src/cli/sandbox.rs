//! `apply --sandbox`: a real apply, where it can do no harm.

use std::collections::{BTreeMap, BTreeSet};

use super::diff::Presentation;
use super::{Exit, Globals, apply, change, load, output};
use crate::apply::{Commit, Outcome, Prepared};
use crate::error::Result;
use crate::model::{LinkFacts, Qdisc};
use crate::policy::Policy;
use crate::report::{self, count, diff, outcome};
use crate::source::Input;
use crate::system::sandbox::Sandbox;
use crate::system::settings;

pub fn run(mut inputs: Vec<Input>, presentation: &Presentation, globals: &Globals) -> Result<Exit> {
    let real_links = load::links();
    let mut sandbox = Sandbox::enter()?;
    let mut untried = BTreeSet::new();
    for policy in inputs.iter_mut().filter(|input| input.is_valid()).filter_map(|input| input.policy.as_mut()) {
        furnish(&mut sandbox, policy, &real_links, &mut untried)?;
    }

    let globals = Globals { state_dir: sandbox.state_dir, ..globals.clone() };
    apply::with_inputs(inputs, &globals, |session, prepared| match session.commit(prepared, &Commit::default())? {
        Outcome::Done => tell(prepared, &untried, presentation).map(|()| Exit::Done),
        Outcome::RolledBack(cause) | Outcome::Broken(cause, _) => {
            output::error(&outcome::cause(&cause));
            output::note("This happened in the sandbox; nothing outside it was touched.\n");
            Ok(Exit::RolledBack)
        }
    })
}

/// Makes the policy's interfaces, and takes out of it what a sandbox cannot hold.
fn furnish(
    sandbox: &mut Sandbox,
    policy: &mut Policy,
    real_links: &BTreeMap<String, LinkFacts>,
    untried: &mut BTreeSet<String>,
) -> Result<()> {
    for name in policy.interfaces.iter().map(|name| &name.value) {
        let link = sandbox.stand_in(name, real_links.get(name).copied().unwrap_or_default().mtu)?;
        let unsupported =
            policy.device.extract_if(.., |setting, value| settings::obstacle(&link, *setting, value.value).is_some());
        untried.extend(unsupported.map(|(setting, _)| format!("`{}`, which a stand-in lacks", setting.name())));
    }
    let classes = policy.sections.iter_mut().flat_map(|section| &mut section.classes);
    let cases = classes.flat_map(|class| &mut class.matches).flat_map(|entry| &mut entry.cases);
    for user in cases.filter_map(|case| case.user.as_mut()).filter(|user| **user != 0) {
        *user = 0;
        untried.insert("the ids in `user`, since root is the sandbox's only user".into());
    }
    Ok(())
}

fn tell(prepared: &Prepared, untried: &BTreeSet<String>, presentation: &Presentation) -> Result<()> {
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let (kernel, changes) = (kernel.trim(), change::diff_of(prepared));
    let interfaces: Vec<&str> = prepared.scope.interfaces.iter().map(String::as_str).collect();
    if presentation.is_json() {
        let mut json = diff::json(&changes);
        json["sandbox"] = serde_json::json!({"kernel": kernel, "stand_ins": interfaces, "not_tried": untried});
        return output::print(&report::json(&json));
    }
    let roots = prepared.wanted.devices.values().flat_map(|device| &device.root);
    let qdiscs: Vec<&Qdisc> = roots.flat_map(Qdisc::descendants).collect();
    let rules = prepared.wanted.firewall.values().flat_map(|ruleset| ruleset.chains.values()).map(Vec::len).sum();
    let untried: String = untried.iter().map(|part| format!("Not tried: {part}.\n")).collect();
    output::print(&format!(
        "{}Linux {kernel} took {}, {} and {} on a stand-in for {}, and all read back as compiled.\n\
         {untried}No traffic was sent, and nothing outside the sandbox was touched.\n",
        presentation.render(&changes),
        count(qdiscs.len(), "qdisc"),
        count(qdiscs.iter().map(|qdisc| qdisc.classes.len()).sum(), "class"),
        count(rules, "firewall rule"),
        interfaces.join(" and for "),
    ))
}
