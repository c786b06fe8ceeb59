//! Entries that name an interface, a VLAN or a cgroup that this machine lacks, and so match nothing.

use std::collections::BTreeMap;

use crate::diagnostic::{Code, Diagnostics, suggest};
use crate::matching::{Field, Values, interfaces, vlan};
use crate::model::LinkFacts;
use crate::policy::Policy;

/// As warnings, since it may come up later.
pub fn report(policy: &Policy, group: &[String], links: &BTreeMap<String, LinkFacts>, problems: &mut Diagnostics) {
    super::bridge::report(policy, group, links, problems);
    let own = || group.iter().filter_map(|name| links.get(name));
    let present = Values::each(links.keys().map(|name| interfaces::number(name)));
    let tags = Values::each(own().flat_map(|link| link.tags.values()).filter_map(|tags| vlan::value(tags)));
    let is_bridged = own().any(|link| !link.bridge_ports.is_empty());
    // Frames that cross the policy's own bridge do show their port.
    let is_routed = |master: &&String| !own().any(|link| link.uppers.contains(master));
    let ports =
        Vec::from_iter(links.iter().filter_map(|(name, link)| Some((name, link.master.as_ref().filter(is_routed)?))));
    let written = policy.sections.iter().filter(|section| !section.mirrored).flat_map(|section| &section.classes);
    for entry in written.flat_map(|class| &class.matches) {
        for (field, test) in entry.cases.iter().flat_map(|case| case.tests()) {
            if matches!(field, Field::From | Field::To) {
                for (name, master) in ports.iter().filter(|(name, _)| test.values.contains(interfaces::number(name))) {
                    if !test.values.contains(interfaces::number(master)) {
                        let message = format!("`{name}` is part of `{master}`, and routed packets have only that name");
                        let fix = format!("write `{master}` for all of it, or match by `mac` or an address");
                        problems.warn(Code::Interface, entry.span, message, fix);
                    }
                }
                for name in
                    interfaces::outline(&test.values).into_iter().filter(|name| present.overlapping(*name).is_empty())
                {
                    let name = interfaces::show(name, interfaces::WILDCARD);
                    let fix =
                        format!("if it is not still to come up: {}", suggest(&name, links.keys().map(String::as_str)));
                    problems.warn(Code::Interface, entry.span, format!("this machine has no interface `{name}`"), fix);
                }
            } else if let Field::Within(cgroup) = field
                && policy.cgroups.get(&cgroup) == Some(&None)
            {
                let message = format!("this machine has no cgroup `{}` just now", cgroup.path());
                let fix = "it is matched from when its service starts; `systemd-cgls` lists those that exist";
                problems.warn(Code::KernelLacks, entry.span, message, fix);
            } else if field == Field::Vlan && !is_bridged && !tags.meets(&test.values) {
                let message = format!("no VLAN on `{}` has such a tag", group.join(","));
                problems.warn(Code::Interface, entry.span, message, "name the card under the VLANs as the `interface`");
            }
        }
    }
}
