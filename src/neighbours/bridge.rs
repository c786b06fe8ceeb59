//! Frames that cross a bridge meet only the qdisc of the port that they leave by.

use std::collections::BTreeMap;

use crate::diagnostic::{Code, Diagnostics};
use crate::model::LinkFacts;
use crate::policy::Policy;

pub fn report(policy: &Policy, group: &[String], links: &BTreeMap<String, LinkFacts>, problems: &mut Diagnostics) {
    let Some(via) = policy.sections.iter().find_map(|section| section.via.as_ref()) else { return };
    let master = |name: &String| links.get(name)?.master.as_ref();
    let lan = &via.value;
    for name in group {
        for (part, whole) in [(name, lan), (lan, name)].into_iter().filter(|(part, whole)| master(part) == Some(whole))
        {
            let message =
                format!("`{part}` is part of `{whole}`, and what passes between its ports would not be shaped");
            problems.error(Code::Interface, via.span, message, format!("name a port in place of `{whole}`"));
        }
        let Some(bridge) = master(name).filter(|bridge| master(lan) == Some(bridge)) else { continue };
        let ports = links.keys().filter(|port| master(port) == Some(bridge) && *port != lan && !group.contains(port));
        for port in ports {
            let message = format!("downloads that leave `{bridge}` by `{port}` are not shaped");
            let fix = "if it leads to the LAN, put it and the other such ports behind one, such as a bond or a switch";
            problems.warn(Code::Interface, via.span, message, fix);
        }
    }
}
