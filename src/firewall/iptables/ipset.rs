//! Address sets under iptables.

use std::collections::BTreeSet;

use super::rule::show_masked;
use crate::error::{During, ErrorKind, Result};
use crate::firewall::listing::ListedSet;
use crate::firewall::{Listing, program, words};
use crate::matching::SetId;
use crate::model::names::CHAIN_PREFIX;
use crate::model::{AddressSet, Element};
use crate::netlink;
use crate::plan::RulesetChange;

pub fn names() -> Result<BTreeSet<String>> {
    let names = netlink::ipset_names().during(ErrorKind::Kernel, || "list the ipsets".into())?;
    Ok(names.into_iter().filter(|name| name.starts_with(CHAIN_PREFIX) || SetId::from_kernel(name).is_some()).collect())
}

/// Set by set, since other software's may hold millions of addresses.
pub fn list() -> Result<Listing> {
    let read = |name: String| match SetId::from_kernel(&name) {
        Some((_, family)) => {
            Ok((name, ListedSet { declaration: declaration(&AddressSet::open(family)), ..ListedSet::default() }))
        }
        None => Ok((name.clone(), parse(&program::run("ipset", &["save", &name], "")?))),
    };
    Ok(Listing { sets: names()?.into_iter().map(read).collect::<Result<_>>()?, ..Listing::default() })
}

/// `None` unless the set holds addresses alone, with no exceptions.
pub fn addresses(name: &str) -> Option<Vec<String>> {
    let listed = parse(&program::run("ipset", &["save", name], "").ok()?);
    let kind = listed.declaration.split(' ').next()?;
    let is_plain = ["hash:ip", "hash:net", "bitmap:ip"].contains(&kind)
        && !listed.declaration.contains("mask ")
        && !listed.elements.values().any(|options| options.contains("nomatch"));
    is_plain.then(|| listed.elements.into_keys().collect())
}

fn parse(listing: &str) -> ListedSet {
    let mut set = ListedSet::default();
    for line in listing.lines() {
        match line.splitn(3, ' ').collect::<Vec<_>>()[..] {
            ["create", _, declaration] => set.declaration = declaration.into(),
            ["add", _, element] => {
                let (key, value) = element.split_once(' ').unwrap_or((element, ""));
                set.elements.insert(key.into(), value.into());
            }
            _ => {}
        }
    }
    set
}

pub fn declaration(set: &AddressSet) -> String {
    format!(
        "hash:net family {} maxelem 1048576{}",
        set.family.map_or("inet", |family| family.pick("inet", "inet6")),
        if set.is_map { " skbinfo" } else { "" }
    )
}

pub fn spell_element(element: &Element) -> String {
    match element {
        Element::Mark(bits, class) => {
            let priority = class.map(|class| format!(" skbprio {:x}:{:x}", class.major, class.minor));
            format!("skbmark {}{}", show_masked(*bits), priority.unwrap_or_default())
        }
        Element::Unknown(text) => text.clone(),
        Element::Member | Element::Goto(_) => String::new(),
    }
}

pub fn parse_element(text: &str) -> Option<Element> {
    Some(match words::split(text, &[])[..] {
        [] => Element::Member,
        ["skbmark", bits] => Element::Mark(words::masked(bits)?, None),
        ["skbmark", bits, "skbprio", class] => Element::Mark(words::masked(bits)?, Some(words::handle(class)?)),
        _ => return None,
    })
}

pub fn creations(change: &RulesetChange) -> Vec<String> {
    let new = change.sets.iter().filter(|(name, _)| change.new_sets.contains(name));
    new.map(|(name, set)| format!("create {name} {}", declaration(set))).collect()
}

pub fn commands(change: &RulesetChange) -> Vec<String> {
    let mut lines = creations(change);
    for (name, set) in &change.sets {
        lines.extend(set.elements.iter().map(|(key, value)| format!("add {name} {key} {}", spell_element(value))));
    }
    for (name, keys) in &change.removed_elements {
        lines.extend(keys.iter().map(|key| format!("del {name} {key}")));
    }
    lines.extend(change.removed_sets.iter().map(|name| format!("destroy {name}")));
    lines
}
