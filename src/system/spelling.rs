//! The planner compares rules as text, and each release of nft lists some in its own way. So the
//! installed nft is asked how it lists the compiled rules, in a namespace that no packet enters.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use super::System;
use crate::firewall;
use crate::model::{Ruleset, State, Table};
use crate::netlink;
use crate::plan::RulesetChange;

/// The compiled text of each rule that nft lists in another way, by its listing.
#[derive(Default)]
pub struct Spellings(HashMap<String, String>);

impl Spellings {
    /// What is loaded is the compiled text, since a listing need not mean the same when read back.
    pub fn as_compiled<'a>(&self, change: &'a RulesetChange) -> Cow<'a, RulesetChange> {
        if self.0.is_empty() {
            return Cow::Borrowed(change);
        }
        let mut change = change.clone();
        for rule in change.chains.values_mut().flatten().chain(change.hooks.iter_mut().map(|hook| &mut hook.rule)) {
            self.0.get(rule).inspect(|compiled| rule.clone_from(compiled));
        }
        Cow::Owned(change)
    }
}

impl System {
    /// Rewrites the nftables rules of `wanted` as this machine lists them. Where no namespace can
    /// be made, they stay as they are.
    pub fn respell(&mut self, wanted: &mut State, observed: &State) {
        let Some(compiled) = wanted.firewall.get_mut(&Table::Nft) else { return };
        let live: HashSet<&String> = observed.firewall.get(&Table::Nft).into_iter().flat_map(rules).collect();
        if rules(compiled).all(|rule| live.contains(rule)) {
            return;
        }
        let Some(listed) = listing_of(compiled) else { return };
        let mut adopt = |rule: &mut String, listing: &String| {
            if rule != listing {
                self.spellings.0.insert(listing.clone(), std::mem::replace(rule, listing.clone()));
            }
        };
        for (name, chain) in &mut compiled.chains {
            let listings = listed.chains.get(name).filter(|listings| listings.len() == chain.len());
            chain.iter_mut().zip(listings.into_iter().flatten()).for_each(|(rule, listing)| adopt(rule, listing));
        }
        for hook in &mut compiled.hooks {
            if let Some(listing) = listed.hooks.iter().find(|listing| listing.chain == hook.chain) {
                adopt(&mut hook.rule, &listing.rule);
            }
        }
    }
}

fn rules(ruleset: &Ruleset) -> impl Iterator<Item = &String> {
    ruleset.chains.values().flatten().chain(ruleset.hooks.iter().map(|hook| &hook.rule))
}

fn listing_of(ruleset: &Ruleset) -> Option<Ruleset> {
    let mut load = RulesetChange::new(Table::Nft, &Ruleset::default(), ruleset);
    // Elements are compared as addresses, and there may be many.
    load.sets.values_mut().for_each(|set| set.elements.clear());
    netlink::in_scratch_namespace(|| {
        firewall::change(Table::Nft, &load).and_then(|()| firewall::read(Table::Nft)).ok()
    })?
}
