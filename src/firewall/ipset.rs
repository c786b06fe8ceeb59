//! The address sets behind hashed look-up under iptables.

use super::program;
use crate::error::{During, Result};
use crate::model::names::CHAIN_PREFIX;
use crate::model::{Ruleset, Set};
use crate::netlink;
use crate::plan::RulesetChange;

/// Set by set, since other software's may hold millions of addresses.
pub fn read() -> Result<Ruleset> {
    let mut ruleset = Ruleset::default();
    let names = netlink::ipset_names().during(|| "list the ipsets".into())?;
    for name in names.iter().filter(|name| name.starts_with(CHAIN_PREFIX)) {
        ruleset.sets.insert(name.into(), parse(&program::run("ipset", &["save", name], "")?));
    }
    Ok(ruleset)
}

fn parse(listing: &str) -> Set {
    let mut set = Set::default();
    for line in listing.lines() {
        match line.splitn(3, ' ').collect::<Vec<_>>()[..] {
            ["create", _, declaration] => set.declaration = declaration.into(),
            ["add", _, element] => {
                let (key, value) = element.split_once(' ').unwrap_or((element, ""));
                let network = key.parse().or_else(|_| key.parse::<std::net::IpAddr>().map(ipnet::IpNet::from));
                set.elements.insert(network.map_or(key.into(), |network| network.to_string()), value.into());
            }
            _ => {}
        }
    }
    set
}

pub fn script(change: &RulesetChange) -> String {
    let mut lines = Vec::new();
    for (name, set) in &change.sets {
        lines.extend(change.new_sets.contains(name).then(|| format!("create {name} {}\n", set.declaration)));
        lines.extend(set.elements.iter().map(|(key, value)| format!("add {name} {key} {value}\n")));
    }
    lines.extend(
        change
            .removed_elements
            .iter()
            .flat_map(|(name, keys)| keys.iter().map(move |key| format!("del {name} {key}\n"))),
    );
    lines.extend(change.removed_sets.iter().map(|name| format!("destroy {name}\n")));
    lines.concat()
}
